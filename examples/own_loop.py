"""IP-IRM in your own training loop. From the repository root: python -m examples.own_loop"""

from functools import partial

import torch
from sklearn.datasets import load_digits
from torch import nn

from simclr_ipirm import find_partition, ipirm_loss, subset_risks

torch.manual_seed(0)
digits = torch.tensor(load_digits().data, dtype=torch.float32) / 16
red = torch.rand(len(digits), 1) < 0.5  # a hidden factor, never shown to the loss
data = torch.cat([digits * red, digits * ~red], 1)
model = nn.Sequential(nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 32))
augment, optimizer = nn.Dropout(0.2), torch.optim.Adam(model.parameters())
sides = torch.zeros(len(data), 0)  # a column of zeros and ones per partition

for epoch in range(12):
    if epoch % 5 == 2:  # 1. now and then, add a partition
        side = find_partition(model(augment(data)), model(augment(data)))
        sides = torch.cat([sides, side[:, None]], 1)
        print(f"epoch {epoch}: {red[side == 1].float().mean():.0%} of subset 1 is red")
    for index in torch.randperm(len(data)).split(128):  # 2. keep each batch's indices
        z1, z2 = model(augment(data[index])), model(augment(data[index]))
        loss, _ = ipirm_loss(z1, z2, sides[index], partial(subset_risks, temperature=0.5), lambda1=0.2)  # 3. the loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
