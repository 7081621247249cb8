"""What is particular to the portable kernels: their tiling, and their two ways to reach memory.

The CPU's tiles are so large that most test inputs fit in one. Here they are tiny, and the loads and
stores that a GPU would run are interpreted too.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl

from jaxflash.kernels import portable
from jaxflash.kernels.portable import tiles
from jaxflash.spec import Extras, Spec

needs_triton = pytest.mark.skipif(portable.missing_lowering() is not None, reason="no Triton lowering")


@pytest.fixture(params=["cpu", pytest.param("triton", marks=needs_triton)])
def interpret(request, monkeypatch):
    """The kernels' `interpret` argument. Either way they are interpreted, with tiny tiles."""
    tiny = tiles.Tiles(32, 16) if request.param == "cpu" else tiles.Tiles(16, 32)
    monkeypatch.setattr(tiles, "CPU", tiny)
    monkeypatch.setattr(tiles, "GPU", {key: dict.fromkeys(row, tiny) for key, row in tiles.GPU.items()})
    call = pl.pallas_call
    monkeypatch.setattr(pl, "pallas_call", lambda *args, **kw: call(*args, **kw | {"interpret": True}))
    return request.param == "cpu"


def run(spec, q, k, v, extras, d_out, d_lse, *, interpret):
    out, lse = portable.forward(spec, q, k, v, extras, interpret=interpret)
    return out, lse, *portable.backward(spec, q, k, v, extras, out, lse, d_out, d_lse, interpret=interpret)


def layout(spec, extras, batch, q_rows, kv_rows):
    """Which queries exist, which keys exist, and which keys each query sees by position."""
    q_real, kv_real = np.zeros((batch, q_rows), bool), np.zeros((batch, kv_rows), bool)
    seen = np.zeros((batch, q_rows, kv_rows), bool)
    for b, s in np.ndindex(batch, extras.sequences):
        mine = jax.tree.map(lambda x, b=b: x[b % len(x)], extras)
        q0, q1 = mine.cu_seqlens_q[s : s + 2] if extras.packed else (0, q_rows)
        k0, k1 = mine.cu_seqlens_k[s : s + 2] if extras.packed else (0, kv_rows)
        q_stop = q1 - q0 if mine.q_lengths is None else mine.q_lengths[s]
        kv_stop = k1 - k0 if mine.kv_lengths is None else mine.kv_lengths[s]
        offset = kv_stop - q_stop if extras.packed else kv_rows - q_rows
        offset = offset if mine.q_offset is None else mine.q_offset
        left = spec.window_left if mine.window_left is None else mine.window_left
        right = 0 if spec.causal else spec.window_right if mine.window_right is None else mine.window_right
        i, j = np.arange(q_stop), np.arange(0 if mine.kv_starts is None else mine.kv_starts[s], kv_stop)
        ahead = j - i[:, None] - offset
        q_real[b, q0 + i], kv_real[b, k0 + j] = True, True
        seen[b, q0 + i[:, None], k0 + j] = (ahead >= -(np.inf if left is None else left)) & (
            ahead <= (np.inf if right is None else right)
        )
    return q_real, kv_real, seen


def plain(spec, q, k, v, extras, d_out, d_lse, seen):
    """The five results from the whole score matrix, in the dtype of the NumPy inputs."""
    scale = spec.scale if extras.scale is None else extras.scale[:, None, None, None]
    group = q.shape[2] // k.shape[2]
    q, k, v, d_out = (x.swapaxes(1, 2) for x in (q, k.repeat(group, 2), v.repeat(group, 2), d_out))
    seen = seen[:, None] & (True if extras.mask is None else extras.mask)
    scores = np.where(seen, q @ k.mT * scale, -np.inf)
    lse = np.logaddexp.reduce(scores, axis=3, keepdims=True)
    weights = np.exp(scores - np.where(lse == -np.inf, 0, lse))
    d_weights = d_out @ v.mT
    d_scores = weights * (d_weights - (weights * d_weights).sum(3, keepdims=True) + d_lse.mT[..., None])
    dq = d_scores @ k * (1 if spec.raw_dq else scale)
    dk, dv = (
        x.reshape(len(x), -1, group, *x.shape[2:]).sum(2)
        for x in (d_scores.mT @ q * scale, weights.mT @ d_out)
    )
    return [x.swapaxes(1, 2) for x in (weights @ v, lse[..., 0], dq, dk, dv)]


def ints(*rows):
    return np.array(rows, np.int32)


def coins(*shape):
    return np.random.default_rng(1).random(shape) < 0.7


def inputs(q_rows, kv_rows, dtype=np.float32):
    """q, k, v, d_out and d_lse for a batch of 2, with groups of 3 heads and dims that Triton must fill."""
    shapes = (q_rows, 6, 24), (kv_rows, 2, 24), (kv_rows, 2, 8), (q_rows, 6, 8), (q_rows, 6)
    rng = np.random.default_rng(0)
    return [rng.standard_normal((2, *shape)).astype(dtype) for shape in shapes]


def make_spec(**options):
    return Spec(**{"out_dtype": np.dtype(np.float32), "scale": 0.2} | options)


PACKED = Extras(
    cu_seqlens_q=ints([3, 3, 70, 71, 100], [0, 32, 64, 64, 107]),
    cu_seqlens_k=ints([0, 25, 110, 110, 131], [40, 41, 105, 120, 125]),
)
CASES = {
    "full": ({}, Extras()),
    "causal": ({"causal": True}, Extras(q_offset=ints(-40, 7))),
    "window": ({"window_left": 70, "window_right": 9}, Extras()),
    "traced": (
        {"scale": None, "raw_dq": True},
        Extras(window_left=ints(0, 90), window_right=ints(3), scale=np.float32([0, -0.3])),
    ),
    "padded": (
        {},
        Extras(q_lengths=ints([107], [50]), kv_lengths=ints([97], [128]), kv_starts=ints([97], [19])),
    ),
    "packed": ({"causal": True}, PACKED),
    "packed-lengths": (
        {"window_left": 50},
        PACKED._replace(kv_lengths=ints([9, 80, 0, 21], [1, 64, 3, 0]), kv_starts=ints([0, 17, 0, 0])),
    ),
    "mask": ({"causal": True}, Extras(mask=coins(2, 6, 107, 131))),
    "mask-of-keys": ({}, Extras(mask=coins(2, 1, 1, 131))),
    "mask-of-queries": ({}, Extras(mask=coins(1, 6, 107, 1))),
    "mask-of-heads": ({}, Extras(mask=coins(2, 6, 1, 1))),
}


@pytest.mark.parametrize("case", CASES)
def test_many_tiles_with_nan_in_all_padding(case, interpret):
    options, extras = CASES[case]
    spec = make_spec(**options)
    q, k, v, d_out, d_lse = clean = inputs(107, 131)
    q_real, kv_real, seen = layout(spec, extras, 2, 107, 131)
    rough = plain(spec, q, k, v, extras, d_out, d_lse, seen)
    wide = [x.astype(np.float64) for x in clean]
    exact = plain(spec, *wide[:3], extras, *wide[3:], seen)
    q[~q_real] = d_out[~q_real] = k[~kv_real] = v[~kv_real] = d_lse[exact[1] == -np.inf] = np.nan

    results = jax.jit(functools.partial(run, spec, interpret=interpret))(q, k, v, extras, d_out, d_lse)

    for ours, theirs, truth in zip(results, rough, exact, strict=True):
        real = np.isfinite(truth)
        floor = 8 * np.finfo(np.float32).eps * np.abs(truth[real]).max()
        allowed = 2 * np.abs(theirs[real] - truth[real]).max() + floor
        np.testing.assert_allclose(ours, truth, rtol=0, atol=allowed)


def test_wild_offsets_leave_no_row_unwritten(interpret):
    """The interpreter fills outputs with NaN first."""
    extras = Extras(
        cu_seqlens_q=ints([-9, 60, 20, 80, 2**31 - 1], [90, 5, -(2**31), 7, 3]),
        cu_seqlens_k=ints([50, 10, 999, 0, 4], [-1, -1, 70, 30, 100]),
        kv_lengths=ints([2**31 - 1, -5, 40, 2]),
    )
    q, k, v, d_out, d_lse = inputs(107, 131)
    call = jax.jit(functools.partial(run, make_spec(causal=True), interpret=interpret))
    assert not any(jnp.isnan(x).any() for x in call(q, k, v, extras, d_out, d_lse))


def test_a_jax_without_the_lowering_says_so(monkeypatch):
    monkeypatch.setattr(portable.target, "_TRITON", "jax.experimental.pallas.removed")
    q, k, v, *_ = inputs(16, 16)
    with pytest.raises(NotImplementedError, match="no Triton lowering"):
        portable.forward(make_spec(), q, k, v, Extras(), interpret=False)
