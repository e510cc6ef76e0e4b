"""DisCont, and the scores of a chunked code."""

import math

import pytest
import torch
import torch.nn.functional as F
import torchvision.transforms.v2.functional as TF
from helpers import TRAINERS, build, pasted, refused, run
from torch import nn
from torch.distributions import Normal, kl_divergence
from torch.testing import assert_close

import common
import discont
from benchmarks import literal
from disentangled_io.chunks import informativeness, transfer_scores


def small(flags=""):
    return build("discont", f"--image-size 32 --width 2 --chunk-dim 4 --context-dim 5 {flags}")


@pytest.mark.parametrize("dataset", ["sprites", "shapes3d_full"])
def test_the_networks_of_table_2_and_the_settings_of_table_3(dataset):
    args = discont.parse_args(["--dataset", dataset])
    assert (args.batch_size, args.lr, args.epochs, args.chunk_dim, len(args.chunks)) == (64, 1e-4, 250, 32, 2)
    with torch.device("meta"):
        model = discont.build_model(args)
        decoded = model.decoder(model.encode(torch.empty(2, 3, 64, 64))[0])
    widths = [(m.in_features, m.out_features) for m in model.modules() if isinstance(m, nn.Linear)]
    assert widths == [(4608, 1024), (1024, 128), (96, 1024), (1024, 4608), (64, 4096), (4096, 200)]
    assert decoded.shape == (2, 3, 64, 64)


def test_the_decoder_can_paint_a_whole_batch_white():
    """BatchNorm and ReLU, as in the table, would start with half of all pixels at 0, where they get no gradient."""
    _, model = small()
    model.decoder[-2].bias.data += 10
    decoded = model.decoder(torch.randn(8, 3, 4))
    assert 0.99 < decoded.mean() and decoded.max() <= 1


def test_each_augmentation():
    x = 0.2 + 0.6 * torch.rand(60, 3, 64, 64)
    (draws,) = discont.draw_stages(1, 60, x.device)

    def choices(ours, options):
        return {
            next(i for i, option in enumerate(options) if torch.allclose(y, option(a), atol=1e-4))
            for a, y in zip(x, ours, strict=True)
        }

    assert choices(discont.grey(x, draws), [lambda a: TF.rgb_to_grayscale(a, 3)]) == {0}
    assert choices(discont.flip(x, draws), [TF.horizontal_flip, TF.vertical_flip]) == {0, 1}
    assert choices(discont.rotate(x, draws), [lambda a, d=d: TF.rotate(a, d) for d in (90, 180, 270)]) == {0, 1, 2}
    blurs = [lambda a, s=s: TF.gaussian_blur(a, 7, s) for s in (0.2, 0.5, 1.0)]  # σ = 0.1 and 0.2 look the same
    assert choices(discont.smooth(x, draws), blurs) == {0, 1, 2}
    assert_close(discont.hue(x, draws._replace(option=torch.full((60,), 1 / 3))), x.roll(1, 1))  # red turns green
    assert set((discont.cutout(x, draws)[:, 0] == 0).sum((1, 2)).tolist()) == {25, 100, 225, 400}
    box = common.random_boxes(draws.area, draws.aspect, draws.corner, 64, 64, 0.5)[0].int().tolist()
    assert_close(discont.crop(x, draws)[0], TF.resized_crop(x[0], *box, [64, 64]), atol=1e-4, rtol=0)
    levels = 255 * (discont.add_noise(x, draws, torch.randn_like(x)) - x).std((1, 2, 3))
    assert set(((2 * levels).round() / 2).tolist()) == {0.5, 1, 2, 5}


@pytest.mark.parametrize("chunks", [["grey", "cutout"], ["cutout", "flip+rotate", "grey", "crop"]])
def test_the_mask_says_which_chunks_augmentations_were_applied(chunks):
    x = torch.tensor([0.9, 0.5, 0.3]).view(3, 1, 1).expand(200, 3, 64, 64)
    augmented, mask = discont.augment(x, 200, chunks)
    assert mask.shape == (200, len(chunks)) and mask.float().mean() == pytest.approx(0.5, abs=0.08)
    assert torch.equal((augmented[:, 0] - augmented[:, 2]).mean((1, 2)) < 0.1, mask[:, chunks.index("grey")])
    cut, masked = augmented.amin((1, 2, 3)) < 0.1, mask[:, chunks.index("cutout")]
    assert not cut[~masked].any() and cut[masked].float().mean() > 0.8  # a later crop may leave the square out


def test_noise_and_smoothing_each_reach_half_of_the_images_and_leave_the_mask_alone():
    x = torch.full((400, 3, 16, 16), 0.5)
    augmented, mask = discont.augment(x, 400, ["grey"])
    noisy = (augmented - x).abs().amax((1, 2, 3)) > 1e-3
    assert noisy[mask[:, 0]].float().mean() == pytest.approx(0.5, abs=0.1)
    assert noisy[~mask[:, 0]].float().mean() == pytest.approx(0.5, abs=0.1)

    x[:, :, :, ::2] = 0.9  # stripes, which two of the four σ visibly flatten
    flattened = discont.augment(x, 400, ["grey"])[0].std((1, 2, 3)) < 0.15
    assert flattened.float().mean() == pytest.approx(0.25, abs=0.07)


def test_the_step_matches_equations_3_to_7():
    args, model = small("--lambda-kl 2 --lambda-centre 3 --lambda-augment 5 --lambda-swap 7")
    model.eval().context.normal_()
    model.context_started.fill_(True)
    x, context = torch.rand(6, 3, 32, 32), model.context.clone()
    torch.manual_seed(1)
    ours = discont.step_loss(model, model, x, 6, args)
    torch.manual_seed(1)
    (augmented, mask), noise = discont.augment(x, 6, args.chunks), torch.randn(6, 4)
    (z, log_variance), (a, _) = model.encode(x), model.encode(augmented)
    q = Normal(z[:, 2], (log_variance / 2).exp())
    sampled = torch.cat([z[:, :2], (q.mean + q.scale * noise)[:, None]], 1)
    swapped, copy, moved = sampled.clone(), torch.cat([a[:, :2], sampled[:, 2:]], 1), 0
    for i in range(6):
        moved = moved + (z[i, 2] - a[i, 2]).square().sum()
        for j in (j for j in range(2) if not mask[i, j]):
            moved = moved + (z[i, j] - a[i, j]).square().sum()
            swapped[i, j], copy[i, j] = a[i, j], z[i, j]
    terms = dict(
        reconstruction=F.mse_loss(model.decoder(sampled), x, reduction="sum") / 6,
        kl=kl_divergence(q, Normal(0, 1)).sum() / 6,
        centre=literal.centre_loss(model.project(z[:, :2]), context),
        augment=moved / 6,
        swap=F.mse_loss(model.decoder(torch.cat([swapped, copy])), torch.cat([x, augmented]), reduction="sum") / 6,
    )
    total = sum(weight * term for weight, term in zip((1, 2, 3, 5, 7), terms.values(), strict=True))
    assert_close(ours, terms | {"loss": total}, rtol=1e-4, atol=1e-6)


def test_each_of_the_four_losses_reaches_the_encoder():
    args, model = small()
    terms = discont.step_loss(model, model, torch.rand(8, 3, 32, 32), 8, args)
    assert set(terms) == {"loss", "reconstruction", "kl", "centre", "augment"}
    for term in terms.values():
        assert torch.autograd.grad(term, next(model.encoder.parameters()), retain_graph=True)[0].norm() > 1e-4


def test_contexts_take_a_gradient_step():
    projections, context = torch.randn(6, 2, 5), torch.randn(2, 5, requires_grad=True)
    (gradient,) = torch.autograd.grad(6 * literal.centre_loss(projections, context), context)
    assert_close(discont.context_step(context, projections, 0.01), context - 0.01 * gradient)
    assert_close(discont.context_step(context, projections, 9.0), projections.mean(0))


def test_chunk_flags_are_checked():
    assert "no augmentation 'gray'" in refused("discont --chunks gray flip")
    assert "twice" in refused("discont --chunks grey grey+flip")


@pytest.mark.parametrize("precision", [torch.float16, torch.bfloat16])
def test_the_pasted_block_trains_under_autocast(precision):
    """The copy differs in its first row of pixels, which the mask gives to chunk 0. Chunk 1 must learn to ignore it."""
    block, encoder, decoder, project = pasted("discont"), nn.Linear(12, 12), nn.Linear(12, 12), nn.Linear(4, 5)
    optimizer = torch.optim.Adam(nn.ModuleList([encoder, decoder, project]).parameters(), 0.03)
    x, context, mask = torch.rand(32, 3, 2, 2), torch.zeros(2, 5), torch.tensor([[True, False]] * 32)
    augmented, history = torch.cat([1 - x[:, :, :1], x[:, :, 1:]], 2), []
    for _ in range(100):
        with torch.autocast("cpu", precision):
            z, a = (encoder(images.flatten(1)).view(32, 3, 4) for images in (x, augmented))
            projections = project(z[:, :2])
            terms = [
                block.reconstruction_loss(decoder(z.flatten(1)).view_as(x), x),
                block.kl_loss(z[:, 2], torch.zeros_like(z[:, 2])),
                block.centre_loss(projections, context),
                block.augmentation_loss(z, a, mask),
            ]
            loss = block.discont_loss(*terms, lambda_augment=2).mean()
            context = block.context_step(context, projections, 0.01)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        history.append(torch.stack(terms).mean(1).detach())
    assert (history[-1] < 0.5 * history[0]).all()
    freed, held, _ = (z - a).float().square().sum(2).mean(0)
    assert held < 0.1 * freed


@pytest.mark.parametrize("precision", [torch.float16, torch.bfloat16])
def test_the_pasted_losses_take_16_bit_tensors(precision):
    """The values are so large that fp16 would overflow."""
    block, mask = pasted("discont"), torch.rand(6, 2) < 0.5

    def losses(images, chunks):
        return (
            block.reconstruction_loss(*images),
            block.kl_loss(chunks[0, :, 0], chunks[1, :, 0] / 16),
            block.centre_loss(chunks[0], chunks[1, 0]),
            block.context_step(chunks[1, 0], chunks[0], 0.01),
            block.augmentation_loss(*chunks, mask),
        )

    images, chunks = (200 * torch.randn(2, 6, 3, 4, 4)).to(precision), (200 * torch.randn(2, 6, 3, 4)).to(precision)
    assert_close(losses(images, chunks), losses(images.float(), chunks.float()))


def test_informativeness():
    assert informativeness(torch.zeros(50, 3)) == 0
    assert informativeness(torch.linspace(-3.96, 3.96, 100)[:, None]) == pytest.approx(math.log(100))
    gaussian = informativeness(0.8 * torch.randn(4000, 2), torch.full((4000, 2), math.log(0.36)))
    assert gaussian == pytest.approx(-math.log(0.36) / 2, abs=0.02)


def test_transfer_scores_tell_colour_from_outline():
    def image(channel, left):
        x = torch.zeros(1, 3, 16, 16)
        x[:, channel, 4:8, left : left + 4] = 1
        return x

    source, donor = image(0, 0), image(2, 9)
    assert transfer_scores(source, donor, image(2, 0)) == {"colour_moved": 1, "outline_kept": 1}
    assert transfer_scores(source, donor, image(0, 9)) == {"colour_moved": 0, "outline_kept": 0}


@pytest.mark.parametrize("method, chunks", [("discont", 3), ("mix", 2)])
def test_reports_and_scoring_by_eval_disentangle(method, chunks, tiny, tmp_path):
    results = run(TRAINERS[method], "--dataset", tiny, "--epochs 8 --lr 1e-2 --batch-size 8 --out run")
    assert len(results["informativeness"]) == chunks
    assert results["chunk_accuracy"].pop("majority") == {"class": pytest.approx(1 / 3)}
    if method == "discont":  # MIX's instance normalisation removes the overall tint that these classes differ in
        assert max(scores["class"] for scores in results["chunk_accuracy"].values()) > 0.9
        assert results["reconstruction_error"] < 0.07  # the mean colour gives 0.08
    drawn = {"curves", "neighbours", "reconstructions", "tsne", *(f"transfer_{i}" for i in range(chunks))}
    assert {path.stem for path in tmp_path.glob("run/*.png")} == drawn
    assert len(run("eval_disentangle --checkpoint run --fast --out scores")["importance"]) == 4 * chunks
