"""Validate during DistributedDataParallel training: torchrun --nproc-per-node 2 examples/ddp.py [FOLDER]"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from fashion_mnist import Classifier
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from torchvision.transforms import ToTensor

import torchtopk

on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu")
if on_gpus:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if on_gpus else "gloo")
out = Path(sys.argv[1] if len(sys.argv) > 1 else "runs/ddp")
torch.manual_seed(0)

sample = Path(__file__).parent / "fashion-mnist-sample"
labelled = torchtopk.load_dataset("fashion-mnist", sample, train=True, transform=ToTensor())
train_set, validation_set = torchtopk.split(labelled, 0.1)
train_loader = DataLoader(train_set, batch_size=64, sampler=DistributedSampler(train_set))
validation_loader = DataLoader(validation_set, batch_size=64, sampler=DistributedSampler(validation_set, shuffle=False))

model = DistributedDataParallel(Classifier().to(device))
optimizer = torch.optim.Adam(model.parameters())
validator = torchtopk.Validator(model, validation_loader, every=20, k=(1, 5), patience=5, save_best=out / "best.pt")

for epoch in range(3):
    train_loader.sampler.set_epoch(epoch)
    for images, labels in train_loader:
        optimizer.zero_grad()
        log_probs = model(images.to(device))
        torch.nn.functional.nll_loss(log_probs, labels.to(device)).backward()
        optimizer.step()
        validator.track(log_probs, labels)
        # Every rank calls step(), and every rank gets the result of the whole validation set.
        if (result := validator.step()) and dist.get_rank() == 0:
            print(f"step {validator.steps:3}  {result}")
    if validator.should_stop:  # true on all ranks or on none
        break

dist.barrier()
dist.destroy_process_group()
