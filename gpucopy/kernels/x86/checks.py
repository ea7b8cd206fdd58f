"""Quick self-checks, which compile each kernel and compare it with a reference implementation before it is trusted."""

import numpy as np
import torch
from torch.nn.functional import linear, scaled_dot_product_attention


def pair_distances() -> None:
    from gpucopy.kernels.x86 import search

    queries, database = _normal(2, 8, 37)
    pairs = np.arange(8)
    found = np.empty(8)
    search.pair_distances(queries, database, pairs, pairs, found)
    _compare("distances", found, np.linalg.norm(queries.astype(np.float64) - database, axis=1), tolerance=1e-12)


def search() -> None:
    from gpucopy.kernels.x86 import search_tasks

    queries, rows = np.split(_normal(210, 70), [10])
    lists = search_tasks.nearest(queries, rows, k=3, radii=np.inf)
    distances = np.linalg.norm(queries[:, None].astype(np.float64) - rows, axis=2)  # (10, 200)
    _compare("neighbours", lists.rows, distances.argsort(axis=1)[:, :3], tolerance=0)


def int16_layers() -> None:
    from gpucopy.kernels.x86.attention import attend
    from gpucopy.kernels.x86.linear import QuantisedLinear

    weight, inputs = torch.from_numpy(_normal(2, 64, 32))
    bias = weight[:, 0]
    expected = linear(inputs.double(), weight.double(), bias.double())
    _compare("linear layer", QuantisedLinear(weight, bias)(inputs).numpy(), expected.numpy(), tolerance=1e-3)

    heads = torch.from_numpy(_normal(1, 20, 3, 1, 64))  # one image of 20 tokens, with one head
    queries, keys, values = heads.double().permute(2, 0, 3, 1, 4)
    expected = scaled_dot_product_attention(queries, keys, values).transpose(1, 2)
    _compare("attention", attend(heads, count=20).numpy(), expected.numpy(), tolerance=1e-3)


def _normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, dtype=np.float32)


def _compare(name: str, found: np.ndarray, expected: np.ndarray, tolerance: float) -> None:
    is_close = np.abs(found - expected) <= tolerance * np.abs(expected).max()
    if not is_close.all():
        raise ArithmeticError(f"the self-check of the {name} gave a wrong result")
