"""Every row of the Hopper kernels' tuning tables, on problems that are small enough for the reference.

Left alone, such problems would all take the rows for short sequences, and no block would meet a second tile.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxflash
from jaxflash._kernels.hopper import tuning
from jaxflash._kernels.mosaic import launch
from jaxflash._kernels.mosaic.bwd.last_wave import LastWave
from tests.support import caches
from tests.support.accuracy import assert_strictly_accurate, on_cpu
from tests.support.problems import (
    check,
    dense,
    documents,
    dropout,
    in_fp8,
    judge,
    normal,
    packed,
    patchy_mask,
    poisoned,
    run,
    slopes,
)

pytestmark = pytest.mark.parametrize("backend", ["hopper"], indirect=True)
gpu_too = pytest.mark.gpu_too
SHORT, MEDIUM, LONG = 0, 1000, 10_000


@pytest.fixture(autouse=True)
def pretend(monkeypatch, keys, backend):
    """Queries see `keys` keys, and the GPU has few multiprocessors."""
    real = launch.ThroughXla().num_sms
    monkeypatch.setattr(tuning, "_keys_seen", lambda *_: keys)
    monkeypatch.setattr(launch.ThroughXla, "num_sms", min(real, 2))
    jax.clear_caches()
    yield
    jax.clear_caches()


def case(dim, v_dim, keys, marks=()):
    return pytest.param((dim, v_dim), keys, marks=marks, id=f"{dim}-{v_dim}-{keys}")


@pytest.mark.parametrize(
    ("dims", "keys"),
    [
        case(64, 64, SHORT),
        case(40, 56, LONG, gpu_too),
        case(64, 128, LONG),
        case(88, 96, LONG),
        case(128, 128, SHORT),
        case(128, 128, MEDIUM),
        case(128, 72, LONG),
        case(192, 128, LONG),
        case(256, 256, LONG),
    ],
)
@pytest.mark.exhaustive
def test_window_over_padded_sequences(backend, dims, keys):
    lengths = {"q_lengths": [330, 37], "kv_starts": [0, 131], "kv_lengths": [201, 330]}
    check(dense(330, batch=(2,), dims=dims, window=(200, 70), lse_gradient=True, **lengths), backend)


@pytest.mark.parametrize(
    ("dims", "keys"),
    [
        case(64, 64, LONG),
        case(96, 96, LONG),
        case(128, 128, MEDIUM),
        case(128, 128, LONG, gpu_too),
        case(160, 128, LONG),
        case(224, 256, LONG),
    ],
)
def test_packed_groups(backend, dims, keys):
    cu_q, cu_k = [3, 8, 8, 270, 271], [0, 70, 99, 390, 390]
    heads = (3, 1) if jax.default_backend() == "cpu" else (12, 3 if dims[0] == 64 else 4)
    check(packed(cu_q, cu_k, tokens=(275, 391), heads=heads, dims=dims, causal=True), backend)


@pytest.mark.parametrize("keys", [LONG])
@pytest.mark.parametrize(
    ("heads", "dim"), [pytest.param((8, 1), 128, marks=pytest.mark.interpret), ((12, 2), 64)]
)
def test_large_groups_in_the_fused_backward(backend, heads, dim):
    check(dense(20, 300, heads=heads, dims=(dim, dim), causal=True), backend)


@pytest.mark.parametrize(("dims", "keys"), [case(64, 64, LONG), case(96, 96, LONG), case(128, 128, LONG)])
def test_climbing_scores_in_float16_with_a_learned_scale(backend, dims, keys):
    problem = dense(300, 700, dims=dims, dtype=np.float16, scale=np.float32(0.125), out_dtype=np.float32)
    problem.k[0, :, 0, 0] = np.linspace(0, 64, 700)
    problem.q[0, :, 0, 0] = np.repeat([0, 12, 1, -80, 80], 60)
    check(problem, backend)


@pytest.mark.parametrize(
    ("dims", "keys"),
    [
        case(64, 64, LONG),
        case(128, 128, LONG, pytest.mark.interpret),
        case(192, 128, LONG),
        case(256, 256, LONG),
    ],
)
@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16])
def test_row_terms_of_any_size_in_the_matmuls(backend, dims, dtype):
    """All scores of a row lie near one level. The first rows see no key, and so have a shift of -inf."""
    problem = dense(150, 140, dims=dims, dtype=dtype, causal=True, scale=0.11)
    problem.k[..., 0], problem.q[0, :, 0, 0] = 96, np.resize([0, 1, -7, 90, -300], 150)
    results = run(problem, backend)
    # A level changes no weight, so the gradients are those without it, but for the column that makes it.
    problem.k[..., 0] = problem.q[..., 0] = 0
    without = check(problem, backend)
    for name in ("dq", "dk", "dv"):
        ours, expected = (x[name][..., 1:].astype(np.float32) for x in (results, without))
        assert np.linalg.norm(ours - expected) <= 2 * float(jnp.finfo(dtype).eps) * np.linalg.norm(expected)


@pytest.mark.parametrize(("dims", "keys"), [case(128, 128, LONG, pytest.mark.interpret)])
def test_a_void_row_and_a_sink_that_takes_all_in_the_matmuls(backend, dims):
    problem = dense(9, 5, heads=(2, 1), dims=dims, causal=True, sinks=np.float32([-1e9, 1e9]))
    assert_strictly_accurate(run(problem, backend), *problem.arrays, **problem.options)
    problem.q[0, -1], problem.k[:] = 30_000, 30_000
    assert not np.isfinite(run(problem, backend)["dv"].astype(np.float32)).any()


@pytest.mark.parametrize(("dims", "keys"), [case(128, 128, LONG)])
@pytest.mark.parametrize("scale", [0.0, -0.09])
def test_a_scale_that_no_shift_can_be_divided_by(backend, dims, scale):
    check(dense(70, 150, dims=dims, causal=True, scale=scale), backend)


@pytest.mark.parametrize(("dims", "keys"), [case(64, 64, LONG), case(256, 256, LONG, gpu_too)])
def test_a_tile_of_left_padding_reads_no_query(backend, dims, keys):
    problem = dense(100, dims=dims, causal=True, kv_starts=[30])
    given = poisoned(problem)
    given.q[:, :30] = np.nan
    judge(problem, run(given, backend))


@pytest.mark.parametrize("keys", [LONG])
@pytest.mark.parametrize(
    ("dim", "length", "bias", "hiding"),
    [
        (64, 400, jnp.bfloat16, ()),
        pytest.param(128, 336, jnp.bfloat16, (), marks=gpu_too),
        (128, 403, jnp.float16, ()),
        (128, 400, np.float32, ()),
        (128, 400, None, ("segment_ids",)),
        (128, 403, jnp.bfloat16, ("segment_ids",)),
        (256, 400, jnp.float16, ()),
        (256, 403, np.float32, ("segment_ids", "mask")),
    ],
    ids=str,
)
@pytest.mark.exhaustive
def test_the_smaller_tiles_that_leave_room_for_tables(backend, dim, length, bias, hiding):
    """Rows of 336 or 400 values travel by TMA, and those of 403 do not."""
    tables = {"segment_ids": documents([(0, 290), (1, length - 290)]), "mask": patchy_mask(length, length)}
    options = {name: tables[name] for name in hiding}
    if bias is not None:
        options |= {"bias": normal(length, length, dtype=bias), "learn": ("bias",)}
    if jax.default_backend() != "cpu":
        check(dense(length, batch=(3,), heads=(4, 2), dims=(dim, dim), causal=True, **options), backend)
    check(dense(length, dims=(dim, dim), q_lengths=[140], **options), backend)


@pytest.mark.parametrize(("dims", "keys"), [case(64, 64, LONG), case(128, 128, LONG), case(192, 128, LONG)])
def test_score_options_in_long_sequences(backend, dims, keys):
    options = {"softcap": 3.0, "alibi_slopes": slopes(4), "sinks": normal(4), **dropout(0.2)}
    check(dense(500, 700, heads=(4, 2), dims=dims, causal=True, learn=("sinks",), **options), backend)


@pytest.mark.parametrize("keys", [LONG])
@pytest.mark.parametrize("shape", [(2, 150, 330), (2, 1, 1, 330), (150, 1)], ids=str)
def test_a_bias_gradient_in_cells_that_a_window_and_padding_cut(backend, shape):
    options = {"window": (70, 30), "kv_starts": [0, 131], "bias": normal(*shape), "learn": ("bias",)}
    check(dense(150, 330, batch=(2,), heads=(2, 1), dims=(128, 128), **options), backend)


@pytest.mark.parametrize(
    ("dims", "keys"), [case(64, 64, LONG), case(128, 128, LONG), case(128, 128, SHORT), case(256, 256, LONG)]
)
@pytest.mark.parametrize(
    "options",
    [{}, {"window": (200, 70), "q_lengths": [301], "kv_starts": [70], **dropout(0.2)}],
    ids=["equal", "padded"],
)
def test_the_queries_of_a_tile_in_splits(backend, dims, options, monkeypatch):
    """Some tiles have fewer blocks than splits."""
    monkeypatch.setattr(LastWave, "where_it_pays", lambda x, _: LastWave.of(x, x.count if options else 2, 5))
    check(dense(420, 330, heads=(2, 1), dims=dims, **options), backend)


@pytest.mark.interpret
@pytest.mark.parametrize("keys", [LONG])
def test_splits_of_a_causal_tile_with_blocks_that_one_consumer_skips(backend, monkeypatch):
    monkeypatch.setattr(LastWave, "where_it_pays", lambda x, _: LastWave.of(x, x.count, 3))
    check(dense(260, heads=(2, 1), dims=(128, 128), causal=True), backend)


@pytest.mark.parametrize(("dims", "keys"), [case(64, 64, LONG, pytest.mark.interpret), case(128, 128, LONG)])
@pytest.mark.parametrize(
    ("queries", "count", "options"),
    [(300, 300, {}), (290, 60, {}), (270, 333, {"window": (20, 0)})],
    ids=["diagonal", "first-queries-see-nothing", "narrow-window"],
)
def test_consumers_sit_out_the_blocks_beyond_their_diagonal(backend, dims, queries, count, options):
    batch = 1 if jax.default_backend() == "cpu" else 5
    check(dense(queries, count, batch=(batch,), dims=dims, causal=True, **options), backend)


@pytest.mark.interpret
@pytest.mark.parametrize("keys", [LONG])
def test_the_maxima_of_consumers_that_sit_out_blocks(backend):
    qkv, options = dense(300, dims=(64, 64)).arrays[:3], {"causal": True, "return_max": True}
    _, row_max = jaxflash.attention(*qkv, **options, backend=backend)
    with on_cpu():
        _, expected = jaxflash.reference(*(x.astype(np.float32) for x in qkv), **options)
    np.testing.assert_allclose(row_max, expected, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("keys", [LONG])
@pytest.mark.parametrize(
    ("dims", "options"),
    [
        ((40, 56), {"dtype": np.float16, "q_lengths": [141, 3, 0, 77], "kv_starts": [0, 9, 128, 130]}),
        ((128, 128), {"causal": True}),
        ((88, 72), {"scale": np.float32(0.125)}),
    ],
    ids=["padded", "causal", "equal"],
)
def test_head_groups_prepare_and_round_each_other(backend, dims, options):
    length, heads = (141, (2, 2)) if jax.default_backend() == "cpu" else (397, (12, 3))
    check(dense(length, batch=(4,), heads=heads, dims=dims, **options), backend)


@pytest.mark.parametrize("keys", [LONG])
@pytest.mark.parametrize(
    ("dim", "shape", "dtype"),
    [
        (128, (4, 1, 75, 150), jnp.bfloat16),
        (32, (75, 150), jnp.bfloat16),
        (72, (4, 2, 75, 150), np.float16),
    ],
    ids=str,
)
def test_a_bias_gradient_from_the_fused_backward(backend, dim, shape, dtype):
    options = {"q_lengths": [75, 0, 9, 66], "kv_lengths": [150, 150, 129, 70], "q_offset": 60}
    options |= {"bias": normal(*shape, dtype=dtype), "learn": ("bias",), "dtype": dtype}
    check(dense(75, 150, batch=(4,), heads=(2, 1), dims=(dim, dim), causal=True, **options), backend)


@pytest.mark.interpret
@pytest.mark.parametrize("keys", [LONG])
def test_a_padded_query_adds_nothing_to_a_bias_gradient_beside_a_value_that_is_not_finite(backend):
    bias = normal(2, 1, 72, 64, dtype=jnp.bfloat16)
    problem = dense(72, 64, batch=(2,), q_lengths=[9, 72], bias=bias, learn=("bias",))
    problem.v[0, 5, 0, 0] = np.inf
    d_bias = run(problem, backend)["d_bias"].astype(np.float32)
    assert not d_bias[0, 0, 9:].any() and np.isfinite(d_bias[1]).all() and d_bias[1].all()


@pytest.mark.parametrize("keys", [LONG])
def test_a_bias_gradient_in_float16_keeps_its_subnormal_terms(backend):
    bias = normal(150, 200, dtype=np.float16)
    problem = dense(150, 200, batch=(2,), dtype=np.float16, bias=bias, learn=("bias",))
    expected = run(problem, backend)["d_bias"].astype(np.float32) / 1024
    problem.d_out[:] /= 1024
    error = run(problem, backend)["d_bias"] - expected
    assert np.median(abs(expected)) < np.finfo(np.float16).smallest_normal
    assert np.linalg.norm(error) < 0.01 * np.linalg.norm(expected)


def banded_table(table):
    return {
        "mask": lambda b, h, q, kv: abs(q - kv) < 200 + 150 * h,
        "score_mod": lambda score, b, h, q, kv: score + table[(q - kv) % 16],
    }


FP8_PROBLEMS = {
    "window": dense(150, 700, dims=(96, 80), window=(520, 70), kv_starts=[131]),
    "packed": packed(
        [3, 8, 8, 270, 271], [0, 300, 399, 990, 990], tokens=(275, 991), dims=(128, 128), causal=True
    ),
    "options": dense(500, 700, heads=(4, 2), softcap=3.0, alibi_slopes=slopes(4), **dropout(0.2)),
    "bias": dense(130, 600, dims=(128, 128), bias=normal(130, 600), causal=True),
    "bias-of-keys": dense(130, 600, heads=(2, 1), bias=normal(1, 600)),
    "odd-bias-of-keys": dense(130, 603, heads=(2, 1), bias=normal(2, 1, 603)),
    "short-bias-of-keys": dense(130, 603, heads=(2, 1), bias=normal(2, 1, 603, dtype=jnp.bfloat16)),
    "narrow-mask": dense(300, 603, dims=(32, 32), mask=patchy_mask(300, 603)),
    "segments": dense(600, heads=(2, 1), segment_ids=documents([(0, 400), (1, 170), (-1, 30)])),
    "functions": dense(300, 900, heads=(2, 1), functions=banded_table, table=normal(16)),
}


@pytest.mark.parametrize("keys", [LONG])
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[gpu_too] * (name == "window")) for name in FP8_PROBLEMS]
)
def test_fp8_in_long_sequences(backend, name):
    check(in_fp8(FP8_PROBLEMS[name]), backend)


@pytest.mark.parametrize(("dims", "keys"), [case(96, 80, LONG), case(128, 128, SHORT), case(256, 256, LONG)])
def test_fp8_values_that_are_transposed_once(backend, dims, monkeypatch):
    """The first queries see no key."""
    monkeypatch.setattr(tuning, "TRANSPOSED_ONCE_QUERIES", 0)
    check(in_fp8(dense(730, 530, batch=(2,), heads=(4, 2), dims=dims, causal=True)), backend)


@pytest.mark.interpret
@pytest.mark.parametrize("keys", [SHORT])
def test_an_fp8_tile_without_keys_reads_no_transposed_value(backend, monkeypatch):
    monkeypatch.setattr(tuning, "TRANSPOSED_ONCE_QUERIES", 0)
    problem = in_fp8(dense(9, 140, batch=(2,), q_lengths=[9, 0]))
    problem.v[1] = np.nan
    assert not np.asarray(run(problem, backend)["out"][1], np.float32).any()


@pytest.mark.parametrize("keys", [LONG])
@pytest.mark.parametrize("queries", [2, [1, 150, 0, 1, 1, 3, 1, 40]], ids=["decode", "prefill"])
@pytest.mark.parametrize(
    ("dims", "fp8"),
    [((40, 56), False), ((128, 128), False), ((256, 200), False), ((80, 128), True), ((256, 208), True)],
    ids=str,
)
def test_paged_tiles_long_and_short(backend, dims, fp8, queries):
    options = {"causal": True, "sinks": normal(6), **(caches.descales(2) if fp8 else {})}
    lengths = [1, 700, 5, 0, 5000, 129, 2, 1000]
    problem = caches.paged(lengths, queries, page_size=7, heads=(6, 2), dims=dims, fp8=fp8, **options)
    problem.options["page_table"][4, [0, 300, 714]] = -1
    caches.check(problem, backend)
