"""The peer of `workers.py`, for torchrun: prints the median seconds of a DDP step."""

import time
from statistics import median

import torch
import torch.distributed as dist
import torchvision

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torchvision.models.resnet18())
optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)
images, labels = torch.randn(8, 3, 64, 64), torch.randint(1000, (8,))
times = []
for _ in range(14):
    start = time.perf_counter()
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(model(images), labels).backward()
    optimizer.step()
    times.append(time.perf_counter() - start)
if dist.get_rank() == 0:
    print(median(times[4:]))
dist.destroy_process_group()
