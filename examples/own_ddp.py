"""IP-IRM in your own DDP loop. From the repository root: torchrun --nproc_per_node=2 -m examples.own_ddp

In such a loop, an image's negatives come from its own rank. NCCL gives up waiting for the search after ten minutes, so
on GPUs pass a longer `timeout` to `init_process_group`, and call `torch.cuda.set_device` first.
"""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from simclr_ipirm import find_partition, ipirm_loss, subset_risks


def find_shared_partition(z1: Tensor, z2: Tensor, index: Tensor, total: int, **options: Any) -> Tensor:
    """The same `total` sides on every rank. z1, z2: this rank's projections. index: their images' numbers."""
    own = torch.stack([z1, z2], 1).detach().cpu()  # n×2×D
    shares: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(shares, (index.cpu(), own))  # 1. gather

    z = own.new_zeros(total, *own.shape[1:])  # N×2×D, in the data set's order
    seen = torch.zeros(total, dtype=torch.bool)
    for numbers, projections in shares:  # an image that the sampler repeated as padding overwrites its first copy
        z[numbers] = projections
        seen[numbers] = True
    if not seen.all():
        raise ValueError("Some images were projected on no rank. Turn drop_last off for this pass.")

    side = torch.zeros(total, dtype=torch.long, device=z1.device)
    if dist.get_rank() == 0:  # 2. search
        all_z1, all_z2 = z.to(z1.device).unbind(1)
        side = find_partition(all_z1, all_z2, **options)
    dist.broadcast(side, 0)  # 3. broadcast
    return side


dist.init_process_group("gloo")
torch.manual_seed(0)  # every rank colours the digits alike
digits = torch.tensor(load_digits().data, dtype=torch.float32) / 16  # 1,797 of them, so two ranks need padding
red = torch.rand(len(digits), 1) < 0.5  # a hidden factor, never shown to the loss
data = torch.cat([digits * red, digits * ~red], 1)
dataset = TensorDataset(torch.arange(len(data)), data)  # each image comes with its number
sampler: DistributedSampler = DistributedSampler(dataset)
loader = DataLoader(dataset, batch_size=64, sampler=sampler)

torch.manual_seed(1 + dist.get_rank())  # each rank draws its own views
model = nn.Sequential(nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 32))
net = DistributedDataParallel(model)
augment, optimizer = nn.Dropout(0.2), torch.optim.Adam(model.parameters())
sides = torch.zeros(len(data), 0)  # a column of zeros and ones per partition

for epoch in range(12):
    sampler.set_epoch(epoch)
    if epoch % 5 == 2:  # now and then, all ranks add the same partition
        index, x = dataset[list(sampler)]  # this rank's share, which is small enough for one batch
        with torch.no_grad():
            z1, z2 = model(augment(x)), model(augment(x))
        side = find_shared_partition(z1, z2, index, len(dataset))
        sides = torch.cat([sides, side[:, None]], 1)
        print(f"epoch {epoch}, rank {dist.get_rank()}: {red[side == 1].float().mean():.0%} of subset 1 is red")
    for index, x in loader:
        z1, z2 = net(torch.cat([augment(x), augment(x)])).chunk(2)
        loss, _ = ipirm_loss(z1, z2, sides[index], partial(subset_risks, temperature=0.5), lambda1=0.2)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

dist.destroy_process_group()
