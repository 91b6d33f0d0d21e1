"""Epochs under torchrun, with gradients shared by DDP, by FSDP2 or by the script's own all_reduce.

A fault that is asked for is on the last rank alone. Only rank 0 saves.
"""

import argparse
import os
import time

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, DistributedSampler

import toy

parser = argparse.ArgumentParser()
parser.add_argument("--sharing", default="ddp", choices=["ddp", "fsdp", "all_reduce", "none"])
parser.add_argument("--fault", choices=["lr", "loss", "hang", "exit", "raise", "loop", "data"])
parser.add_argument("--delay", type=float, default=0.05, help="a step, in the loop or the data")
parser.add_argument("--clip", type=float, default=10)
args = parser.parse_args()

dist.init_process_group("nccl" if toy.DEVICE == "cuda" else "gloo")
rank, size = dist.get_rank(), dist.get_world_size()
if toy.DEVICE == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
fault = args.fault if rank == size - 1 else None


def collate(samples):
    if fault == "data":
        time.sleep(args.delay)  # in the data
    return torch.utils.data.default_collate(samples)


model = toy.network()
if args.sharing == "ddp":
    model = torch.nn.parallel.DistributedDataParallel(model)
elif args.sharing == "fsdp":
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=init_device_mesh(toy.DEVICE, (size,)))
optimizer = torch.optim.SGD(model.parameters(), 0.02 if fault == "lr" else 0.01, momentum=0.9)
data, held_out = toy.dataset(int(os.environ.get("BATCHES", 400))), toy.dataset(40)
loader = DataLoader(data, toy.BATCH, sampler=DistributedSampler(data), collate_fn=collate)

for epoch in range(100):
    loader.sampler.set_epoch(epoch)
    for number, (x, y) in enumerate(loader):
        if fault == "loop":
            time.sleep(args.delay)  # in the loop
        if fault == "hang" and number == 8:
            time.sleep(999)
        if fault == "exit" and number == 8:
            os._exit(7)
        if fault == "raise" and number == 8:
            raise ValueError("a bad batch")
        loss = cross_entropy(model(x.to(toy.DEVICE)), y.to(toy.DEVICE))
        (2 * loss if fault == "loss" else loss).backward()
        for parameter in model.parameters() if args.sharing == "all_reduce" else ():
            dist.all_reduce(parameter.grad.div_(size))
        torch.nn.utils.clip_grad_norm_(model.parameters(), args.clip)
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0 and number % 100 == 99:
            torch.save(number, "progress.pt")
        toy.finish_step(loss)
    with torch.no_grad():
        for x, y in DataLoader(held_out, toy.BATCH):
            dist.all_reduce(cross_entropy(model(x.to(toy.DEVICE)), y.to(toy.DEVICE)))
