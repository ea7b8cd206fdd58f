"""FLD straight from its definition, in float64 with autograd: an oracle for the tests and benchmarks."""

import math

import torch


def _squared_distances(points, centres):
    """Rounding is cut off, so that an exact copy is at distance zero."""
    squares = torch.cdist(points, centres).square()
    return squares.where(squares > 1e-9, 0)


def _log_normal(squared_distances, log_variances, dimensions):
    return -squared_distances / (2 * log_variances.exp()) - dimensions / 2 * (log_variances + math.log(2 * math.pi))


def _fit(centres, points, batch_size):
    count, dimensions = centres.shape
    distances = torch.cat([_squared_distances(part, centres) for part in points.split(1000)])
    to_mean = 0.81 * (points - points.mean(0)).square().sum(1)
    log_variances = ((distances.amin(0) + 1e-3) / dimensions).log().requires_grad_()
    background = points.new_zeros((), requires_grad=True)
    optimiser = torch.optim.Adam([log_variances, background], lr=0.5)
    losses = []
    for epoch in range(50):
        batches = torch.arange(len(points)).split(batch_size)
        losses.append(0.0)
        for batch in batches:
            optimiser.zero_grad()
            for rows in batch.split(250):  # the gradients add up, in little memory
                mixture = _log_normal(distances[rows], log_variances, dimensions).logsumexp(1) - math.log(count)
                likelihoods = mixture.logaddexp(_log_normal(to_mean[rows], background, dimensions))
                loss = -likelihoods.sum() / (len(batch) * dimensions)
                loss.backward()
                losses[-1] += loss.item() / len(batches)
            optimiser.step()
            log_variances.data.clamp_(-40, 40)
        if epoch >= 6 and all(abs(losses[-1] - loss) < 5e-4 for loss in losses[-5:]):
            break
    return log_variances.detach()


def _nll(points, centres, log_variances):
    count, dimensions = centres.shape
    parts = (_log_normal(_squared_distances(part, centres), log_variances, dimensions) for part in points.split(250))
    likelihoods = torch.cat([part.logsumexp(1) for part in parts]) - math.log(count)
    return -float(likelihoods.mean()) / dimensions


def plain_fld(generated, train, heldout, seed=0, batch_size=10_000):
    """FLD and its generalisation gap, for up to 10,000 samples."""
    std, mean = torch.std_mean(heldout.double(), 0)
    generated, train, heldout = ((each.double() - mean) / std for each in (generated, train, heldout))
    train = train[torch.randperm(len(train), generator=torch.Generator().manual_seed(seed))]

    log_variances = _fit(generated, train, batch_size)
    heldout_nll = _nll(heldout, generated, log_variances)
    train_nll = _nll(train, generated, log_variances)

    count = min(len(generated), len(train) // 2)
    baseline_nll = _nll(heldout, train[:count], _fit(train[:count], train[count:], batch_size))
    return 100 * (heldout_nll - baseline_nll), 100 * (train_nll - heldout_nll)
