"""The five VAE losses, and the faults that other ports have."""

import math
import re

import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT, build, log, pasted, patterned, refused, run
from torch import nn
from torch.distributions import Bernoulli, Normal, kl_divergence
from torch.testing import assert_close

import vaes
from benchmarks import total_correlation

MODELS = ("vae", "beta", "anneal", "tc", "factor")


def step(name, x, noise, index, ramp=0.5):
    torch.manual_seed(1)
    args, model = build("vaes", f"--model {name} --arch cnn --image-size 16")
    model.double()
    return model, *vaes.step_loss(model, model, x, noise, index, 100, ramp, args)


def batch():
    return torch.rand(6, 3, 16, 16).double(), torch.randn(6, 10).double(), torch.arange(6)


@pytest.mark.parametrize("name", MODELS)
def test_each_loss_matches_its_formula(name):
    x, noise, index = batch()
    model, _, logged = step(name, x, noise, index)
    mean, log_variance = model.encoder.outputs(x).chunk(2, 1)
    q = Normal(mean, (log_variance / 2).exp())
    z = mean + q.scale * noise
    r = -Bernoulli(logits=model.decoder(z), validate_args=False).log_prob(x).sum() / 6
    kl = kl_divergence(q, Normal(0, 1)).sum() / 6
    if name == "tc":
        expected = r
        for i in range(6):
            weights = torch.tensor([1 / 100 if j == i else 99 / 100 / 5 for j in range(6)], dtype=torch.float64)
            density = q.log_prob(z[i]).exp()  # q(z_id | x_j), j×d
            joint, marginals = (weights @ density.prod(1)).log(), (weights @ density).log().sum()
            prior = Normal(0, 1).log_prob(z[i]).sum()
            expected = (
                expected + (density[i].log().sum() - joint + 6 * (joint - marginals) + 0.5 * (marginals - prior)) / 6
            )
    elif name == "factor":
        real = model.discriminator(z).softmax(1)[:, 0]
        expected = r + kl + 0.5 * 6 * (real / (1 - real)).log().mean()
    else:
        expected = {"vae": r + 0.5 * kl, "beta": r + 0.5 * 4 * kl, "anneal": r + 100 * (kl - 12.5).abs()}[name]
    assert_close(logged["loss"], expected)
    assert_close(logged["kl_per_dimension"].sum(), kl)


def test_total_correlation_is_right_on_wide_posteriors():
    def estimate(mean, variance):
        z = mean + variance**0.5 * torch.randn_like(mean)
        return vaes.kl_terms(z, mean, torch.full_like(mean, math.log(variance)), torch.arange(len(z)), 50_000)[1]

    assert estimate(torch.zeros(256, 10), 1.0) == pytest.approx(0, abs=1e-4)
    assert estimate(0.5 * torch.randn(256, 10), 0.75) == pytest.approx(0, abs=0.1)
    correlation = 1 / 1.25
    assert estimate(torch.randn(1000, 1).repeat(1, 2), 0.25) == pytest.approx(
        -math.log(1 - correlation**2) / 2, abs=0.08
    )


def test_total_correlation_reads_too_low_on_independent_codes_as_the_docs_say():
    page = (ROOT / "docs" / "autoencoders.md").read_text(encoding="utf-8")
    stated = re.search(r"as low as (\S+) at batch 128, and (\S+) at\s+batch 2,048", page).groups()
    small, large = (total_correlation.reading(0.25, batch_size, codes=8192) for batch_size in (128, 2048))
    assert small < large < 0
    assert [small, large] == pytest.approx([float(cell.replace("−", "-")) for cell in stated], abs=0.05)


def test_the_discriminator_and_the_encoder_do_not_train_each_other():
    model, total, logged = step("factor", *batch())
    encoder, discriminator = list(model.encoder.parameters()), list(model.discriminator.parameters())

    def gradient(loss, weights):
        return torch.autograd.grad(loss, weights, retain_graph=True, allow_unused=True)

    assert all(g is None for g in gradient(logged["discriminator"], encoder) + gradient(logged["loss"], discriminator))
    assert_close(gradient(total, encoder), gradient(logged["loss"], encoder))
    assert gradient(logged["total_correlation"], encoder)[0].any() and gradient(total, discriminator)[0].any()


def test_the_discriminators_loss():
    discriminator, z, order = torch.nn.Linear(3, 2), torch.randn(8, 3), torch.rand(8, 3).argsort(0)
    permuted = torch.stack([z[order[:, d], d] for d in range(3)], 1)
    theirs = F.cross_entropy(discriminator(torch.cat([z, permuted])), torch.arange(16) // 8)
    assert_close(vaes.adversarial_terms(discriminator, z, order)[1], theirs)


@pytest.mark.parametrize("name", MODELS)
def test_a_duplicated_batch_gives_the_same_loss(name):
    once = batch()
    assert_close(step(name, *(torch.cat([part, part]) for part in once))[2]["loss"], step(name, *once)[2]["loss"])


def pasted_loss(block, name, logits, x, mean, log_variance, z, discriminator):
    r, kl = block.reconstruction_loss(logits, x).mean(), block.kl_per_dimension(mean, log_variance).sum()
    if name == "tc":
        return block.tc_loss(r, *block.kl_terms(z, mean, log_variance, torch.arange(len(z)), 100_000), 1.0, 2.0)
    if name == "factor":
        order = torch.rand(z.shape, generator=torch.Generator().manual_seed(0)).argsort(0)
        tc, discriminator_loss = block.adversarial_terms(discriminator, z, order)
        return block.factor_loss(r, kl, tc, 1.0, 2.0) + discriminator_loss
    if name == "anneal":
        return block.anneal_loss(r, kl, 1.0, 3.0, 2.0)
    return block.beta_loss(r, kl, 1.0, 2.0 if name == "beta" else 1.0)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("precision", [torch.float16, torch.bfloat16])
def test_the_pasted_block_trains_under_autocast(name, precision):
    """Images are black or white, so a code that says nothing leaves each pixel 0.5 off."""
    block, encoder, decoder, discriminator = pasted("vaes"), nn.Linear(48, 4), nn.Linear(2, 48), nn.Linear(2, 2)
    optimizer = torch.optim.Adam(nn.ModuleList([encoder, decoder, discriminator]).parameters(), 0.03)
    x = (torch.arange(32.0) % 2).view(32, 1, 1, 1).expand(32, 3, 4, 4)
    for _ in range(60):
        with torch.autocast("cpu", precision):
            mean, log_variance = encoder(x.flatten(1) - 0.5).chunk(2, 1)
            z = block.sample(mean, log_variance, torch.randn(32, 2))
            loss = pasted_loss(block, name, decoder(z).view_as(x), x, mean, log_variance, z, discriminator)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert (decoder(mean.float()).sigmoid().view_as(x) - x).abs().mean() < 0.15


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("precision", [torch.float16, torch.bfloat16])
def test_the_pasted_losses_take_16_bit_tensors(name, precision):
    """The posteriors are so narrow, and the data set so large, that fp16 would overflow."""
    block, discriminator, mean = pasted("vaes"), nn.Linear(3, 2), torch.randn(8, 3)
    inputs = torch.randn(8, 3, 4, 4), torch.rand(8, 3, 4, 4), mean, torch.full((8, 3), -12.0), mean
    inputs = [value.to(precision) for value in inputs]
    expected = pasted_loss(block, name, *(value.float() for value in inputs), discriminator)
    assert_close(pasted_loss(block, name, *inputs, discriminator.to(precision)), expected, rtol=1e-3, atol=0)


def test_annealing_completes_and_the_pictures_are_drawn(tiny, tmp_path):
    start = "vaes --model anneal --epochs 4 --batch-size 8 --dataset", tiny
    assert len(run(*start, "--out run")["kl_per_dimension"]) == 10
    ramps = [row["ramp"] for row in log("run")]
    assert ramps == pytest.approx([1 / 3, 5 / 6, 1, 1], abs=0.01)  # each epoch's mean; it takes half of the run
    assert {p.stem for p in tmp_path.glob("run/*.png")} == {
        "curves",
        "neighbours",
        "reconstructions",
        "samples",
        "traversals",
    }
    assert "never ends" in refused(*start, "--anneal-steps 1000")


@pytest.mark.parametrize("log_variance", [0.0, -4.0, -14.0])
def test_a_large_batch_gives_the_values_and_gradients_of_the_plain_formula(log_variance):
    """The batch repeats some images, and has a last block that is short."""
    mean, spread = (3 * torch.randn(300, 4)).requires_grad_(), (log_variance + torch.rand(300, 4)).requires_grad_()
    z, index = vaes.sample(mean, spread, torch.randn(300, 4)).detach().requires_grad_(), torch.arange(300) % 290

    same = index[:, None] == index
    copies = same.sum(1, keepdim=True).double()
    log_weight = torch.where(same, 1 / (1000 * copies), 999 / (1000 * (300 - copies))).log()
    pairs = torch.distributions.Normal(mean.double(), (spread.double() / 2).exp()).log_prob(z.double()[:, None])
    tc = ((pairs.sum(2) + log_weight).logsumexp(1) - (pairs + log_weight[..., None]).logsumexp(1).sum(1)).mean()
    ours = vaes.kl_terms(z, mean, spread, index, 1000).tc
    assert ours.item() == pytest.approx(tc.item(), abs=1e-5)
    for found, expected in zip(*(torch.autograd.grad(value, [z, mean, spread]) for value in (ours, tc)), strict=True):
        assert (found - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("flags", [dict(model="beta", beta=9.0), dict(model="factor", arch="mlp")])
def test_the_held_out_elbo_is_the_literal_one_and_changes_no_weight(flags, no_pictures, monkeypatch):
    """300 test images, so that the last batch of them is short."""
    images = patterned(range(340))
    flags |= dict(dataset={"x_train": images[:40], "x_test": images[40:]}, epochs=1, batch_size=8, seed=5)
    trained = vaes.fit(**flags, out="run")
    x = torch.from_numpy(images[40:]).permute(0, 3, 1, 2) / 255
    with torch.no_grad():
        mean, log_variance = trained.model.encoder.outputs(x).chunk(2, 1)
        posterior = torch.distributions.Normal(mean, (log_variance / 2).exp())
        z = mean + posterior.scale * torch.randn(300, 10, generator=torch.Generator().manual_seed(5))
        p = trained.model.decode(z).double()
    reconstruction = -(x * p.log() + (1 - x) * (1 - p).log()).sum().item() / 300
    kl = torch.distributions.kl_divergence(posterior, torch.distributions.Normal(0, 1)).sum().item() / 300
    found = [trained.results[f"test_{name}"] for name in ("reconstruction", "kl", "elbo")]
    assert found == pytest.approx([reconstruction, kl, -reconstruction - kl], rel=1e-5)

    monkeypatch.setattr(vaes, "held_out_elbo", lambda *_: {})
    assert_close(vaes.fit(**flags, out="without").model.state_dict(), trained.model.state_dict(), rtol=0, atol=0)
