"""An ordinary training script on random data. The README's outputs are from it."""

import argparse

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--fused", action="store_true", help="use the fused Adam")
args = parser.parse_args()

device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
data = TensorDataset(torch.randn(20_000, 784), torch.randint(10, (20_000,)))
model = nn.Sequential(
    nn.Linear(784, 2048), nn.ReLU(), nn.Linear(2048, 2048), nn.ReLU(), nn.Linear(2048, 10)
).to(device)
optimizer = torch.optim.Adam(model.parameters(), 1e-4, fused=args.fused or None)

for epoch in range(20):
    for x, y in DataLoader(data, batch_size=32, shuffle=True):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x.to(device)), y.to(device))
        loss.backward()
        optimizer.step()
    print(f"epoch {epoch}: loss {loss.item():.3f}")
