"""The bias of β-TCVAE's total correlation, for docs/autoencoders.md: python -m benchmarks.total_correlation"""

import math

import torch

import vaes

IMAGES, DIMENSIONS = 50_000, 10
BATCH_SIZES = 128, 512, 2048


def reading(variance: float, batch_size: int, codes: int = 16_384) -> float:
    """The mean estimate on independent N(0, 1) dimensions, of whose variance this much is the posterior's."""
    log_variance = torch.full((batch_size, DIMENSIONS), math.log(variance))
    estimates = []
    for _ in range(codes // batch_size):
        mean = math.sqrt(1 - variance) * torch.randn_like(log_variance)
        z = vaes.sample(mean, log_variance, torch.randn_like(mean))
        estimates.append(vaes.kl_terms(z, mean, log_variance, torch.arange(batch_size), IMAGES).tc)
    return torch.stack(estimates).mean().item()


def main() -> None:
    torch.manual_seed(0)
    print("| Posterior variance |" + "".join(f" batch {size} |" for size in BATCH_SIZES))
    print("|" + " --- |" * (1 + len(BATCH_SIZES)))
    for variance in (0.75, 0.5, 0.25):
        print(f"| {variance} |" + "".join(f" {reading(variance, size):z.2f} |" for size in BATCH_SIZES))


if __name__ == "__main__":
    main()
