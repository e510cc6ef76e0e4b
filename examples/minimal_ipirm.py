"""IP-IRM (Wang et al., NeurIPS 2021) in one page, written to be read. docs/walkthrough.md goes through it.
It is for the CPU, and for batches that hold images of every subset: to copy the method, take simclr_ipirm.py's.

Digits are red or green at random. The method is never told so, and finds it: python minimal_ipirm.py
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import matplotlib.pyplot as plt
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn

TEMPERATURE, LAMBDA1, LAMBDA2 = 0.5, 0.2, 0.5  # τ, and the penalty's weights in Eq. 2 and in Eq. 3


def subset_risk(z1: Tensor, z2: Tensor, member: Tensor) -> tuple[Tensor, Tensor]:
    """Eq. 1 in one subset, and its penalty. z1, z2: B×D views. member: B, 1 inside, 0 outside, soft in the search."""
    z = F.normalize(torch.cat([z1, z2]))  # 2B×D
    member = member.repeat(2)  # 2B
    image = torch.arange(len(z1)).repeat(2)  # 2B: which image each row shows
    other_image = image[:, None] != image  # 2B×2B
    positive = (z * z.roll(len(z1), 0)).sum(1) / TEMPERATURE  # 2B: each row with its other view
    similarity = torch.exp(z @ z.T / TEMPERATURE)  # 2B×2B
    negatives = (similarity * other_image * member).sum(1)  # 2B: the subset's other images

    theta = torch.ones((), requires_grad=True)  # the dummy classifier
    p = torch.exp(theta * positive) / (torch.exp(theta * positive) + negatives)
    loss = (member * -p.log()).sum() / member.sum()
    (gradient,) = torch.autograd.grad(loss, theta, create_graph=True)  # in the graph, so that it can be minimised
    return loss, gradient**2


def training_loss(z1: Tensor, z2: Tensor, partitions: list[Tensor]) -> Tensor:
    """Eq. 2: the plain loss, plus the mean over the subsets of every partition. Each partition: B zeros and ones."""
    total, _ = subset_risk(z1, z2, torch.ones(len(z1)))
    for side in partitions:
        for member in (1 - side, side):
            loss, penalty = subset_risk(z1, z2, member)
            total = total + (loss + LAMBDA1 * penalty) / (2 * len(partitions))
    return total


def find_partition(z1: Tensor, z2: Tensor) -> Tensor:
    """Eq. 3: the split on which the frozen projections do worst. Each image's side is a sigmoid until the end."""
    logits = (0.01 * torch.randn(len(z1))).requires_grad_()
    optimizer = torch.optim.Adam([logits], lr=0.1, maximize=True)
    for _ in range(100):
        side = torch.sigmoid(logits)  # N: how far each image is in subset 1
        objective = torch.zeros(())
        for member in (1 - side, side):
            loss, penalty = subset_risk(z1, z2, member)
            objective = objective + loss + LAMBDA2 * penalty
        optimizer.zero_grad()
        objective.backward()
        optimizer.step()
    return (logits > 0).float()


def augment(images: Tensor) -> Tensor:
    """A view: some pixels dropped, and a little noise. It never changes the colour."""
    return F.dropout(images, 0.2) + 0.05 * torch.randn_like(images)


@dataclass
class Trained:
    model: nn.Module
    partitions: list[Tensor]
    projections: list[Tensor]  # those that each partition was found on


def train(images: Tensor, search: Callable[[Tensor, Tensor], Tensor] | None = find_partition) -> Trained:
    """IP-IRM. Without a search, it is SimCLR."""
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 8 * 8, 128), nn.ReLU(), nn.Linear(128, 32))
    optimizer = torch.optim.Adam(model.parameters())
    partitions, projections = [], []
    for epoch in range(30):
        if search and epoch in (2, 12, 22):  # step 2: search, with the model frozen
            with torch.no_grad():
                z1, z2 = model(augment(images)), model(augment(images))
            partitions.append(search(z1, z2).float())
            projections.append(F.normalize(z1))
        for batch in torch.randperm(len(images)).split(100):  # step 1: train
            z1, z2 = model(augment(images[batch])), model(augment(images[batch]))
            loss = training_loss(z1, z2, [side[batch] for side in partitions])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    return Trained(model, partitions, projections)


def colour_gap(z: Tensor, red: Tensor) -> float:
    """How much higher the cosine is between images of one colour than between images of two. z: N×D unit vectors."""
    cosine, same_colour = z @ z.T, red[:, None] == red
    other_image = ~torch.eye(len(z), dtype=torch.bool)
    return float(cosine[same_colour & other_image].mean() - cosine[~same_colour].mean())


@torch.no_grad()
def mean_cosine(model: nn.Module, x1: Tensor, x2: Tensor) -> float:
    return float(F.cosine_similarity(model(x1), model(x2)).mean())


def variance_share(run: Trained, images: Tensor) -> float:
    """With g a subset's gradient, the mean penalty is (mean g)² + var(g). This is var(g)'s share, on one batch."""
    z1, z2 = run.model(augment(images[:100])), run.model(augment(images[:100]))
    members = [member[:100] for side in run.partitions for member in (1 - side, side)]
    penalties = torch.stack([subset_risk(z1, z2, member)[1] for member in members]).detach()
    return float(penalties.sqrt().var(correction=0) / penalties.mean())  # every g is negative, so this is −g


def draw_subsets(images: Tensor, partitions: list[Tensor]) -> None:
    figure, axes = plt.subplots(len(partitions), 2, figsize=(8, 2.2), layout="constrained", squeeze=False)
    for p, side in enumerate(partitions):
        for k in (0, 1):
            row = torch.cat(list(images[side == k][:12]), dim=2)  # 3×8×96: twelve digits in a row
            axes[p, k].imshow(row.permute(1, 2, 0).numpy())
            axes[p, k].set(title=f"partition {p + 1}, subset {k}", xticks=[], yticks=[])
    figure.savefig("subsets.png")


def draw_similarities(projections: list[Tensor], partitions: list[Tensor], titles: Sequence[str] = ()) -> None:
    figure, axes = plt.subplots(1, len(partitions), figsize=(8, 2.6), layout="constrained", squeeze=False)
    for p, (z, side) in enumerate(zip(projections, partitions, strict=True)):
        z = z[side.argsort()][::5]  # every fifth image, subset 0 first
        picture = axes[0, p].imshow((z @ z.T).numpy(), vmin=-1, vmax=1, cmap="RdBu_r")
        axes[0, p].set(title=titles[p] if titles else f"at search {p + 1}", xticks=[], yticks=[])
    figure.colorbar(picture, label="cosine")
    figure.savefig("similarities.png")


if __name__ == "__main__":
    torch.manual_seed(0)
    digits = torch.tensor(load_digits().images[:500], dtype=torch.float32) / 16  # N×8×8
    red = torch.rand(len(digits), 1, 1) < 0.5  # the hidden factor
    images = torch.stack([digits * red, digits * ~red, digits * 0], dim=1)  # N×3×8×8

    torch.manual_seed(1)
    ipirm = train(images)
    for p, side in enumerate(ipirm.partitions):
        same = (side == red.flatten()).float().mean()
        sizes = f"{1 - side.mean():.0%} and {side.mean():.0%}"
        print(f"partition {p + 1} agrees with colour on {max(same, 1 - same):.0%} of the images; its sizes are {sizes}")
    draw_subsets(images, ipirm.partitions)

    torch.manual_seed(1)  # the control has the same first two epochs
    simclr = train(images, search=None)
    with torch.no_grad():
        stages = {"after 2 epochs": ipirm.projections[0]}
        stages["SimCLR, after 30"] = F.normalize(simclr.model(augment(images)))
        stages["IP-IRM, after 30"] = F.normalize(ipirm.model(augment(images)))
    for name, z in stages.items():
        print(f"{name}: the cosine is {colour_gap(z, red.flatten()):.2f} higher within a colour than across")
    draw_similarities(list(stages.values()), [red.flatten().float()] * 3, list(stages))

    views = mean_cosine(ipirm.model, augment(images), augment(images))
    recoloured = mean_cosine(ipirm.model, images, images[:, [1, 0, 2]])
    print(f"IP-IRM: a digit's two views have a cosine of {views:.2f}, and its two colours one of {recoloured:.2f}")
    print(f"IP-IRM: the variance between subsets is {variance_share(ipirm, images):.2%} of the penalty")
    print("See subsets.png and similarities.png.")
