"""Attention on q, k and v in float8_e4m3fn."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxflash
from tests.support import caches, problems
from tests.support.accuracy import FP8, assert_accurate, differentiate
from tests.support.caches import paged
from tests.support.meshes import cpu_mesh
from tests.support.problems import dense, documents, dropout, in_fp8, normal, packed, patchy_mask, slopes

ONES = {"q_descale": 1.0, "k_descale": 1.0, "v_descale": 1.0}
SIGNED = np.array([[-1, 0, 1, -1], [1, 1, 0, -1], [1, -1, 1, 0]], np.float32) / 64


def check(problem, backend):
    return (caches if "page_table" in problem.options else problems).check(in_fp8(problem), backend)


def functions(table):
    return {
        "mask": lambda b, h, q, kv: (q + kv) % 7 != h,
        "score_mod": lambda score, b, h, q, kv: score + table[(q - kv) % 16],
    }


TINY = {
    "dense": dense(70, 150, heads=(2, 1), causal=True),
    "packed": packed([2, 40, 45], [0, 140, 170], tokens=(50, 180), heads=(2, 2)),
    "paged": paged([140, 5], 2, heads=(4, 2), causal=True),
}
CASES = {
    "d128-gqa-causal": dense(400, batch=(2,), heads=(4, 2), dims=(128, 128), causal=True),
    "d256-lengths": dense(
        150, 400, batch=(2,), dims=(256, 256), q_lengths=[150, 77], kv_lengths=[391, 130], kv_starts=[3, 0]
    ),
    "d96-window-softcap-fp16": dense(
        300, heads=(2, 1), dims=(96, 96), window=(140, 9), softcap=3.0, out_dtype=jnp.float16
    ),
    "d192+128-alibi-sinks-fp32": dense(
        200, 330, heads=(2, 2), dims=(192, 128), alibi_slopes=slopes(2), sinks=normal(2), out_dtype=np.float32
    ),
    "d40+21-bias-dropout": dense(
        130, 260, heads=(2, 1), dims=(40, 21), bias=normal(130, 260), **dropout(0.2)
    ),
    "mask-segments": dense(
        330, mask=patchy_mask(330, 330), segment_ids=documents([(0, 200), (1, 100), (-1, 30)])
    ),
    "functions": dense(200, 300, heads=(2, 1), functions=functions, table=normal(16)),
    "negative-and-zero-descales": dense(
        140, heads=(4, 4), causal=True, **dict(zip(ONES, SIGNED, strict=True))
    ),
    "few-queries": dense(2, 2100, batch=(2,), heads=(8, 2), dims=(128, 128), kv_lengths=[2100, 1301]),
    "packed-d128-causal": packed(
        [3, 200, 200, 201, 460], tokens=(470, 470), heads=(4, 2), dims=(128, 128), causal=True
    ),
    "packed-few-queries": packed([0, 1, 4], [0, 1500, 2600], heads=(4, 2), kv_lengths=[1433, 1100]),
    "decode-d128": paged([1300, 0, 17], heads=(8, 2), dims=(128, 128), sinks=normal(8)),
    "decode-fused-d256-page1": paged(
        [300, 70], 2, page_size=1, heads=(4, 2), dims=(256, 256), layout="fused", window=(150, 0), softcap=4.0
    ),
    "prefill-d128-page256": paged(
        [600, 150, 90], [200, 150, 1], spare=(2, 3), page_size=256, heads=(4, 2), dims=(128, 128), causal=True
    ),
    "prefill-d96-page7-functions": paged(
        [200, 45], 40, page_size=7, dims=(96, 96), functions=functions, table=normal(16), kv_starts=[9, 0]
    ),
    "latent-d192+128": paged([260, 33], heads=(16, 1), dims=(192, 128), layout="latent"),
}


@pytest.mark.gpu_too
@pytest.mark.parametrize("name", TINY)
def test_tiny(backend, name):
    check(TINY[name], backend)


@pytest.mark.parametrize("name", CASES)
def test_forward(backend, name):
    check(CASES[name], backend)


@pytest.mark.gpu_too
@pytest.mark.parametrize("layout", ["packed", "paged"])
def test_a_sequence_without_keys_ignores_its_descales(backend, layout):
    """So do the spare tokens behind it."""
    if layout == "packed":
        problem = in_fp8(packed([0, 20, 30], [0, 20, 20], tokens=(40, 20)))
    else:
        problem = in_fp8(paged([20, 0], [2, 1], spare=(0, 3)))
    wild = {name: problem.options[name] * np.float32([[1], [np.nan]]) for name in ONES}
    results = problems.run(problem.with_options(**wild), backend)
    first = problem.options["cu_seqlens_q"][1]
    assert np.isfinite(results["out"].astype(np.float32)).all()
    assert (results["out"][first:] == 0).all() and (results["lse"][first:] == -np.inf).all()


@pytest.mark.parametrize("signs", [(-1, -1, -1), (1, -1, -1), (-1, 1, -1)], ids=str)
def test_blocks_of_negative_scores(backend, signs):
    """Each block of keys has one sign, and later ones are far nearer to 0. `row_max` orders those apart."""
    problem = dense(130, 384, heads=(2, 1), causal=True)
    problem.q[:] = np.abs(problem.q)
    problem.k[:] = np.abs(problem.k) * np.repeat(np.multiply(signs, [2, 1, 0.3]), 128)[:, None, None]
    check(problem, backend)


@pytest.mark.parametrize(
    "problem", [dense(40, dims=(320, 512)), paged([50, 9], dims=(40, 21))], ids=["wide", "odd-cache"]
)
def test_head_dims_that_only_the_portable_kernels_serve(problem):
    check(problem, "portable")


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [128, 256])
@pytest.mark.parametrize("layout", ["dense", "paged"])
def test_long_rows_lose_no_bits(backend, layout, dim):
    """Every key adds about as much to the output, so a short accumulator would soon round them all away.

    The keys must stay in one part. Many queries see to that in a dense call, and a plan in a paged one.
    """
    keys, heads, judged = 2**17, 32, np.s_[:, -16:, :1]
    sizes = {"heads": (heads, 1), "dims": (dim, dim), "scale": 0.1 / dim**0.5}
    if layout == "dense":
        problem = dense(1024, keys, **sizes)
    else:
        problem = caches.planned(paged([keys], 16, page_size=64, **sizes), num_splits=1)
    problem.v += 3
    problem = in_fp8(problem)
    results = {name: x[judged] for name, x in problems.run(problem, backend).items()}
    assert_accurate(results, problem.q[judged], problem.k, problem.v, **problem.options)


@pytest.mark.parametrize("layout", TINY)
def test_descales_are_factors_on_the_inputs(layout):
    """The oracle's own descales, against inputs that have been multiplied by them."""
    problem = in_fp8(TINY[layout])
    descales = {name: np.float32([1, -2])[: problem.k.shape[-2]] / n for n, name in enumerate(ONES, 60)}
    options = {name: x for name, x in problem.options.items() if name not in ONES}
    inputs = [
        x.astype(np.float32) * descale.repeat(x.shape[-2] // len(descale))[:, None]
        for x, descale in zip(problem.arrays, descales.values(), strict=False)
    ]
    oracles = jaxflash.reference, jaxflash.varlen_reference, jaxflash.paged_reference
    oracle = dict(zip(TINY, oracles, strict=True))[layout]
    results = jax.jit(functools.partial(differentiate, oracle, **options, **descales))(
        *(x.astype(np.float32) for x in problem.arrays[:3])
    )
    options = {name: np.asarray(x) if isinstance(x, list) else x for name, x in options.items()}
    assert_accurate(results, *inputs, **options)


def test_vmap_maps_descales_or_shares_them():
    problem = in_fp8(dense(40, batch=(3,), heads=(4, 2), v_descale=np.float32(0.02)))
    mapped = {name: problem.options[name] for name in ("q_descale", "k_descale")}

    def one(q, k, v, descales):
        return differentiate(jaxflash.attention, q, k, v, v_descale=0.02, **descales)

    problems.judge(problem, jax.device_get(jax.vmap(one)(*problem.arrays[:3], mapped)))


@pytest.mark.parametrize(
    ("axis_type", "kv_heads"), [(AxisType.Auto, 4), (AxisType.Auto, 2), (AxisType.Explicit, 2)]
)
def test_descales_are_sharded_with_their_heads(axis_type, kv_heads):
    """Two KV heads are shared between the devices."""
    mesh = cpu_mesh({"batch": 2, "heads": 4}, (axis_type,) * 2)
    problem = in_fp8(dense(24, batch=(2,), heads=(8, kv_heads)))

    def place(x):
        heads = None if x.shape[2 if x.ndim == 4 else 1] % 4 else "heads"
        spec = PartitionSpec("batch", None, heads) if x.ndim == 4 else PartitionSpec("batch", heads)
        return jax.device_put(x, NamedSharding(mesh, spec))

    arrays, descales = jax.tree.map(place, (problem.arrays[:3], problem.options))
    results = jax.jit(functools.partial(differentiate, jaxflash.attention))(*arrays, **descales)
    assert results["out"].sharding.is_equivalent_to(arrays[0].sharding, 4)
    problems.judge(problem, jax.device_get(results))


def zeros(dtype=FP8):
    return jnp.zeros((2, 4, 2, 16), dtype)


CALLS = {
    "dense": jaxflash.attention,
    "packed": lambda q, k, v, **options: jaxflash.varlen_attention(q[0], k[0], v[0], [0, 1, 4], **options),
    "paged": lambda q, k, v, **options: jaxflash.paged_attention(q, k, v, None, 4, **options),
}


def trace(layout, dtypes=(FP8,) * 3, **options):
    return jax.eval_shape(functools.partial(CALLS[layout], **options), *map(zeros, dtypes))


@pytest.mark.parametrize("layout", CALLS)
def test_hard_case_47_missing_descales_raise(layout):
    with pytest.raises(ValueError, match=r"no q_descale or v_descale\. Pass .* or 1\.0"):
        trace(layout, k_descale=2.0)
    assert trace(layout, **ONES).dtype == jnp.bfloat16


@pytest.mark.parametrize("layout", CALLS)
@pytest.mark.leaks
def test_a_gradient_is_refused(layout):
    def loss(q, descale):
        return CALLS[layout](q.astype(FP8), zeros(), zeros(), **ONES | {"v_descale": descale}).sum()

    for argument in (0, 1):
        with pytest.raises(NotImplementedError, match="fp8 has no derivative"):
            jax.eval_shape(jax.grad(loss, argument), zeros(jnp.bfloat16), 1.0)


@pytest.mark.parametrize("layout", CALLS)
@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"dtypes": (jnp.bfloat16,) * 3}, TypeError, "q_descale is for inputs in float8_e4m3fn"),
        ({"dtypes": (jnp.float8_e5m2,) * 3}, TypeError, "q has dtype float8_e5m2.*float8_e4m3fn"),
        ({"dtypes": (FP8, jnp.bfloat16, jnp.bfloat16)}, TypeError, "one dtype|must have the dtype of q"),
        ({"q_descale": np.ones(3)}, ValueError, "q_descale has shape .* kv_heads"),
        ({"out_dtype": FP8}, TypeError, "out_dtype must be"),
    ],
)
def test_bad_arguments(layout, changes, error, message):
    with pytest.raises(error, match=message):
        trace(layout, **ONES | changes)
