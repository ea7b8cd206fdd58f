"""What is particular to the Numba search. test_search.py runs it on awkward data with every other back end."""

import os
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch

from gpucopy.kernels import x86
from gpucopy.search import pair_distances
from gpucopy.search.int8 import Int8Filter
from tests.test_search import assert_exact, awkward, brute_force

if not x86.is_supported(torch.device("cpu")):
    pytest.skip("needs x86 with AVX2", allow_module_level=True)

from gpucopy.kernels.x86 import compiling, product, search_tasks, threads


def finds_at_its_own_distance(query, row):
    """Among rows at the origin, which is then the centre, and with a radius that leaves the bound no room."""
    rows = np.zeros((30, len(row)), np.float32)
    rows[1] = row
    queries = np.tile(query.astype(np.float32), (search_tasks.FEW_QUERIES + 1, 1))
    radius = brute_force(queries, rows[1:2], 1)[0][0, 0] * (1 + 1e-12) + 1e-300
    answers = (search_tasks.nearest(some, rows, 30, radius) for some in (queries, queries[:1]))
    return all(1 in lists.rows[0] and not lists.overflowed[0] for lists in answers)


@pytest.mark.parametrize("dimensions", [2, 17, 64, 700])
@pytest.mark.parametrize("scale", [1e-9, 1, 1e9])
@pytest.mark.parametrize("fractions", [(0.49, 0.51), (0, 0.51), (0.49, 1), (0, 1), (1, 1)])
def test_bound_holds_when_every_rounding_error_lines_up(dimensions, scale, fractions):
    """Random errors cancel, so that a far looser bound would pass on random data."""
    rng = np.random.default_rng(0)
    for _ in range(20):
        levels, signs = rng.integers(-3, 4, dimensions), rng.choice([-1, 1], dimensions)
        query, row = (levels + signs * np.float64(fraction) for fraction in fractions)
        query[0] = row[0] = product.INT8_MAX  # which sets the step
        assert finds_at_its_own_distance(query * scale, row * scale)


@pytest.mark.parametrize("dimensions", [2, 4, 6, 64, 65, 1030, 2**16])
@pytest.mark.parametrize("pattern", [[1], [-1], [1, -1], [1, 1, 0, 0], [0, 0, -1, -1], [1, 1, -1, -1], [1] + [0] * 299])
def test_the_largest_products_do_not_overflow(dimensions, pattern):
    point = np.resize(np.float64(pattern), dimensions)
    assert finds_at_its_own_distance(point, point)


def test_levels_that_all_round_up_do_not_overflow():
    rng = np.random.default_rng(0)
    for _ in range(300):
        point = rng.choice([1, rng.uniform(0.8, 1)], 64, p=[(share := rng.random()), 1 - share])
        assert finds_at_its_own_distance(point, point)


def test_bound_is_tight_enough_to_rule_rows_out():
    queries, rows = awkward("plain", 100, 20_000, 384)
    assert not search_tasks.nearest(queries, rows, 5, np.inf).overflowed.any()
    assert search_tasks.nearest(*awkward("constant", 100, 20_000, 384), 5, np.inf).overflowed.all()


@pytest.mark.parametrize("count", [1, 3, 64])
@pytest.mark.parametrize(("queries", "width", "k"), [(3, 20_000, 4), (9, 20_000, 4), (700, 3000, 4), (5000, 40, 40)])
@pytest.mark.parametrize("kind", ["grid", "duplicates"])
def test_any_number_of_threads_gives_the_same_answer(count, queries, width, k, kind, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: count)
    monkeypatch.setattr(search_tasks, "SETUP_COST", 1)
    monkeypatch.setattr(Int8Filter, "suits", lambda *_: True)
    assert_exact(*awkward(kind, queries, width, 24), k, "auto", "cpu")


@pytest.mark.parametrize("with_openmp", [True, False])
def test_threads_run_at_once_and_pass_on_a_failure(with_openmp, monkeypatch):
    if not with_openmp:
        monkeypatch.setattr(threads, "_openmp", None)
    meeting, before, done = threading.Barrier(3, timeout=30), torch.get_num_threads(), []
    threads.run(lambda task: done.append((meeting.wait(), task)[1]), range(6), 3)
    assert sorted(done) == list(range(6))
    assert torch.get_num_threads() == before

    def interrupted(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        threads.run(interrupted, range(6), 3)


@pytest.mark.parametrize("count", [2, 50])
def test_any_layout_and_mix_of_precisions(count):
    queries, rows = awkward("offset", count, 500, 21)
    unaligned = np.frombuffer(b"\0" + rows.tobytes(), np.float32, offset=1).reshape(rows.shape)
    assert_exact(np.asfortranarray(queries), unaligned, 3, "auto", "cpu")
    assert_exact(queries + np.float64(1e-7), rows, 3, "auto", "cpu")
    assert_exact(queries, rows + np.float64(1e-7), 3, "auto", "cpu")


def run(program, **environment):
    result = subprocess.run([sys.executable, "-c", program], env=os.environ | environment, capture_output=True)
    assert result.returncode == 0, (result.stdout + result.stderr).decode()


VNNI = {"avxvnni": ("alderlake", "ymm"), "avx512vnni": ("sapphirerapids", "zmm")}
NATIVE = next(name for name in ("avx512vnni", "avxvnni", "avx2") if name in compiling.INSTRUCTIONS)


@pytest.mark.parametrize("instructions", sorted({"avx2", *VNNI} - {NATIVE}))
def test_the_variants_for_other_processors(instructions):
    """An instruction that this one lacks is replaced by its definition."""
    program = f"""
import pytest, sys
from gpucopy.kernels.x86 import compiling
is_missing = "{instructions}" not in compiling.INSTRUCTIONS
compiling.INSTRUCTIONS = frozenset(["avx2", "{instructions}"])
from gpucopy.kernels.x86 import product, vectors

def call(builder, name, result, *operands):
    if "vpdp" not in name:
        return vectors.call_llvm(builder, name, result, *operands)
    sums, left, right = operands
    bits, extend = (8, builder.lshr) if "vpdpbusd" in name else (16, builder.ashr)
    for shift in range(0, 32, bits):
        first, second = (builder.shl(each, result(shift)) for each in (left, right))
        sums = builder.add(sums, builder.mul(extend(first, result(32 - bits)), builder.ashr(second, result(32 - bits))))
    return sums

assert product.HAS_VNNI == {instructions in VNNI}
if is_missing:
    product.call_llvm = call
files = "tests/test_x86.py", "tests/test_int16.py"
sys.exit(pytest.main(["-qx", "-p", "no:cacheprovider", *files, "-k", "rounding_error or overflow or float64"]))
"""
    run(program)


@pytest.mark.parametrize("instructions", sorted(set(VNNI) - {NATIVE}))
def test_vnni_variants_compile(instructions, tmp_path):
    processor, register = VNNI[instructions]
    program = f"""
import re, numpy as np
from gpucopy.kernels.x86 import compiling, search_tasks

def inspect(*arguments, compile=compiling._compile):
    (code,) = compile(*arguments).inspect_asm().values()
    assert len(re.findall("vpdpbusd.*{register}", code)) >= 12
    raise SystemExit(0)

compiling._compile = inspect
search_tasks.nearest(*np.zeros((2, 99, 1), np.float32), 1, np.inf)
raise SystemExit(1)
"""
    run(program, NUMBA_CACHE_DIR=str(tmp_path), NUMBA_CPU_NAME=processor, NUMBA_CPU_FEATURES=f"+avx2,+{instructions}")


def test_compiled_code_is_kept_but_never_needed(tmp_path):
    program = """
from gpucopy.kernels.x86 import checks
checks.pair_distances()
"""
    full_disk = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))"
    run(full_disk + program, NUMBA_CACHE_DIR=str(tmp_path), PYTHONDONTWRITEBYTECODE="1")
    run(program, NUMBA_CACHE_DIR=str(tmp_path))
    (code,) = tmp_path.rglob("*.nbc")
    code.write_bytes(code.read_bytes()[:100])
    for _ in range(2):
        run(program, NUMBA_CACHE_DIR=str(tmp_path))
    assert code.stat().st_size > 100


def test_the_kernels_pass_their_self_checks():
    """Otherwise every other test would quietly run on plain torch."""
    assert x86.can_search(torch.device("cpu"))
    assert x86.can_run_int16(torch.device("cpu"))


@pytest.mark.parametrize("position", [-1, 4, 10**10])
def test_no_pair_is_read_out_of_bounds(position):
    points, inside, outside = torch.ones(4, 8), torch.tensor([0]), torch.tensor([position])
    for rows, columns in (inside, outside), (outside, inside):
        with pytest.raises(IndexError):
            pair_distances(points, points, rows, columns)
