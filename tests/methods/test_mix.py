"""MIX, the mixing autoencoder."""

import shutil

import pytest
import release
import torch
import torch.nn.functional as F
from helpers import build, log, pasted, refused, run
from torch import nn
from torch.testing import assert_close

import mix


@pytest.mark.parametrize("flags, weight", [("", 0.05), ("--lambda-adversarial 0.3", 0.3)])
def test_mix_matches_its_formula_and_each_player_gets_its_own_gradient(flags, weight):
    args, model = build("mix", f"--width 2 --num-chunks 3 --chunk-dim 4 {flags}")
    model, x1 = model.double(), torch.rand(4, 3, 64, 64).double()
    torch.manual_seed(1)
    total, _ = mix.step_loss(model, x1, 4, args)
    torch.manual_seed(1)
    m, x2 = (torch.rand(4, 3) < 0.5).double(), x1.roll(1, 0)
    f1, f2, each = model.encode(x1), model.encode(x2), m[:, :, None]
    x3 = model.decode(each * f1 + (1 - each) * f2)
    x4 = model.decode(each * model.encode(x3) + (1 - each) * f1)
    real, fake = model.discriminator(x1).sigmoid(), model.discriminator(x3).sigmoid()
    loss = 10 * F.mse_loss(2 * x4 - 1, 2 * x1 - 1) + 10 * F.mse_loss(model.decoder(f1), 2 * x1 - 1)
    loss = loss - weight * fake.log().mean()
    loss = loss + F.binary_cross_entropy(model.classifier(torch.cat([x1, x2, x3], 1)).sigmoid(), m)
    judged = -(real.log() + (1 - fake).log()).mean()
    assert_close(total, loss + judged)
    for name, child in model.named_children():
        weights, own = list(child.parameters()), judged if name == "discriminator" else loss
        assert_close(*(torch.autograd.grad(value, weights, retain_graph=True) for value in (total, own)))


def test_the_weights_start_as_the_authors_do():
    _, model = build("mix", "--width 16")
    deviations = {
        model.encoder.net[0]: 0.0088,  # 0.01, cut off at two deviations
        model.discriminator[0][0]: 0.0088,
        model.decoder[1]: 0.02,
        model.decoder[-2]: 0.02,
        model.discriminator[-1]: 0.02,
        model.classifier[0][0]: (2 / (64 * (9 + 24))) ** 0.5,  # Glorot's
    }
    for layer, deviation in deviations.items():
        assert layer.weight.std().item() == pytest.approx(deviation, rel=0.1)


def test_a_format_1_run_resumes_with_the_weight_it_was_trained_with(no_pictures):
    release.write_data()
    shutil.copytree(release.STORED[1] / "mix", "run")
    assert "--lambda-adversarial" in refused(release.RUNS[1]["mix"], "--out run --resume --lambda-adversarial 0.05")
    for epochs in (2, 3):  # the second time, the checkpoint has today's format
        run(release.RUNS[1]["mix"], "--out run --resume --epochs", epochs)
        row = log("run")[-1]
        terms = 10 * row["cycle"] + 10 * row["reconstruction"] + row["adversarial"] + row["classifier"]
        assert row["epoch"] == epochs and row["loss"] == pytest.approx(terms, rel=1e-4)


def test_the_whole_of_shapes3d_has_the_settings_of_table_4():
    args = mix.parse_args(["--dataset", "shapes3d_full"])
    assert (args.num_chunks, args.chunk_dim, args.lr, args.epochs) == (8, 64, 5e-5, 200)


def linear_networks():
    """E, G, D and C for images of 2×2 pixels, with two chunks of width 3."""
    return nn.ModuleList(
        [
            nn.Sequential(nn.Flatten(), nn.Linear(12, 6), nn.Unflatten(1, (2, 3))),
            nn.Sequential(nn.Flatten(), nn.Linear(6, 12), nn.Sigmoid(), nn.Unflatten(1, (3, 2, 2))),
            nn.Sequential(nn.Flatten(), nn.Linear(12, 1)),
            nn.Sequential(nn.Flatten(), nn.Linear(36, 2)),
        ]
    )


def two_factor_images():
    """Each row of pixels has a brightness of its own."""
    return torch.rand(32, 1, 2, 1).expand(32, 3, 2, 2)


@pytest.mark.parametrize("precision", [torch.float16, torch.bfloat16])
def test_the_pasted_block_trains_under_autocast(precision):
    block, networks, x1 = pasted("mix"), linear_networks(), two_factor_images()
    optimizer = torch.optim.Adam(networks.parameters(), 0.03)
    for _ in range(60):
        mask = torch.rand(32, 2) < 0.5
        with torch.autocast("cpu", precision):
            terms = block.loss_terms(block.mix_and_unmix(*networks, x1, x1.roll(1, 0), mask), x1, mask)
            loss = block.mix_loss(terms) + terms["discriminator"]
        optimizer.zero_grad()
        loss.mean().backward()
        optimizer.step()
    mean_image_error = 4 * x1.var(0).mean()
    assert terms["cycle"].mean() < 0.2 * mean_image_error and terms["reconstruction"].mean() < 0.2 * mean_image_error


@pytest.mark.parametrize("precision", [torch.float16, torch.bfloat16])
def test_the_pasted_block_takes_16_bit_networks(precision):
    block, networks, x1, mask = pasted("mix"), linear_networks(), two_factor_images(), torch.rand(32, 2) < 0.5

    def terms(networks, x1):
        return block.loss_terms(block.mix_and_unmix(*networks, x1, x1.roll(1, 0), mask), x1, mask)

    expected = terms(networks, x1)
    assert_close(terms(networks.to(precision), x1.to(precision)), expected, atol=0.01, rtol=0.01)
