"""Mask and score functions in dense, packed and paged calls, on both kernel sets."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxflash
from jaxflash import masks
from tests.support import caches
from tests.support.accuracy import assert_accurate
from tests.support.meshes import cpu_mesh
from tests.support.problems import check, dense, documents, dropout, normal, packed, patchy_mask, run, slopes

gpu_too = pytest.mark.gpu_too
gpu = pytest.mark.gpu  # Some cases reach a path of their own only there, and on a CPU repeat another.
IDS = documents([(0, 130), (1, 300), (2, 70)], [(5, 64), (-1, 136), (2, 300)])
OFFSETS = [3, 8, 140, 140, 433], [0, 70, 205, 230, 600]


def case(name, problem, *marks):
    return pytest.param(problem, id=name, marks=marks)


def using(mask=None, score_mod=None, table=None, learn=(), **options):
    """Options for functions that take the table first. A table of floats is learned."""

    def functions(table):
        given = {"mask": mask, "score_mod": score_mod}
        return {name: lambda *x, f=f: f(table, *x) for name, f in given.items() if f}

    if table is not None:
        options["table"] = table
        learn += ("table",) * (score_mod is not None and jnp.issubdtype(table.dtype, jnp.floating))
    return {"functions": functions, "learn": learn, **options}


def causal(t, b, h, q, kv):
    return kv <= q


def in_documents(t, b, h, q, kv):
    return (kv <= q) & (t[b, q] == t[b, kv]) & (t[b, q] >= 0)


def streaming(t, b, h, q, kv):
    """Each sequence and head has a window of its own, and all see the first keys."""
    return (kv <= q) & ((kv < 4) | (q - kv < 40 + 50 * b + 30 * h))


def alibi(t, s, b, h, q, kv):
    return s - (q - kv) * t[h]


def relative(t, s, b, h, q, kv):
    return s + t[h, jnp.clip(q - kv, -20, 20) + 20]


def gated(t, s, b, h, q, kv):
    """Reads at the query, at the key and at both."""
    return jnp.tanh(s * t[b, q]) * 4 + t[0, kv] * t[b, (q + kv) % 7]


def singular(t, s, b, h, q, kv):
    """NaN wherever the key is hidden by `causal`, and at the queries from 150 on."""
    return s * jnp.sqrt(149.5 - q) / 12 - jnp.log(q - kv + 1.0)


def prepared(table):
    return {
        "mask": jaxflash.block_mask(masks.and_masks(masks.causal, masks.documents(table)), 500, 500, batch=2)
    }


DENSE = [
    case("constant-score", lambda: dense(150, causal=True, **using(score_mod=lambda *_: 0.5))),
    case("documents", lambda: dense(500, batch=(2,), heads=(2, 1), **using(in_documents, table=IDS))),
    case("prepared", lambda: dense(500, batch=(2,), kv_starts=[0, 33], functions=prepared, table=IDS)),
    case("streaming", lambda: dense(333, 700, batch=(2,), heads=(4, 2), dims=(96, 96), **using(streaming))),
    case(
        "array",
        lambda: dense(
            400, heads=(2, 2), **using(lambda t, b, h, q, kv: t[h, q, kv], table=patchy_mask(2, 400, 400))
        ),
    ),
    case("nothing", lambda: dense(70, **using(lambda *_: False, sinks=normal(1)))),
    case("alibi", lambda: dense(400, heads=(4, 4), dims=(128, 128), **using(causal, alibi, slopes(4)))),
    case(
        "relative",
        lambda: dense(130, 300, heads=(2, 1), **using(None, relative, normal(2, 41, dtype=jnp.bfloat16))),
        gpu_too,
    ),
    case(
        "gated",
        lambda: dense(200, batch=(2,), dtype=jnp.float16, causal=True, **using(None, gated, normal(2, 200))),
    ),
    case("singular", lambda: dense(200, q_lengths=[150], **using(causal, singular)), gpu_too),
    case(
        "hiding",
        lambda: dense(
            600,
            **using(
                None, lambda t, s, b, h, q, kv: jnp.where((kv > 300) & (q > 9), s, -jnp.inf), causal=True
            ),
        ),
    ),
    case(
        "lowest",
        lambda: dense(300, **using(None, lambda t, s, b, h, q, kv: jnp.where(kv <= q, s, np.finfo("f").min))),
    ),
    case(
        "rising",
        lambda: dense(900, dims=(128, 128), **using(causal, lambda t, s, b, h, q, kv: s + (q - kv) / 8)),
        gpu,
    ),
    case(
        "exact-fit",
        lambda: dense(130, **using(None, lambda t, s, b, h, q, kv: s + t[q] * t[kv], normal(130))),
    ),
    case(
        "wide",
        lambda: dense(
            200,
            dims=(256, 256),
            heads=(2, 1),
            **using(streaming, lambda t, s, b, h, q, kv: s * jax.nn.sigmoid(s)),
        ),
        gpu,
    ),
    case(
        "single-pass",
        lambda: dense(
            3100,
            dims=(128, 128),
            kv_starts=[5],
            q_lengths=[3000],
            **using(streaming, lambda t, s, *_: 9 * jnp.tanh(s / 9)),
        ),
        gpu,
    ),
    case(
        "few-queries",
        lambda: dense(3, 2100, batch=(2,), heads=(4, 1), **using(streaming, alibi, slopes(4))),
        gpu,
    ),
    case(
        "every-option",
        lambda: dense(
            200,
            batch=(2, 1),
            heads=(2, 1),
            window=(150, 9),
            softcap=5.0,
            lse_gradient=True,
            **using(streaming, gated, normal(2, 200), ("bias", "alibi_slopes", "scale", "sinks")),
            **{
                "bias": normal(200, 200),
                "alibi_slopes": slopes(2),
                "scale": np.float32(0.1),
                "sinks": normal(2),
            },
            **dropout(0.2),
            segment_ids=IDS[0, :200],
        ),
    ),
    case(
        "packed",
        lambda: packed(
            *OFFSETS,
            tokens=(440, 605),
            heads=(2, 1),
            kv_starts=[3, 0, 0, 70],
            **using(streaming, relative, normal(2, 41)),
        ),
        gpu_too,
    ),
    case(
        "packed-long",
        lambda: packed(
            [0, 3500, 6200], dims=(128, 128), **using(lambda t, b, h, q, kv: q // 700 >= kv // 700 + b)
        ),
        gpu,
    ),
]


@pytest.mark.parametrize("problem", DENSE)
@pytest.mark.exhaustive
@pytest.mark.promotes
def test_results_and_gradients(backend, problem):
    check(problem(), backend)


@pytest.mark.gpu_too
def test_float32():
    check(dense(150, batch=(2,), dtype=jnp.float32, **using(streaming, gated, normal(2, 150))), None)


SMALL = np.int16([3, -2, 0, 1, 5, -7, 2, 2])
# Of a float between -1 and 1, and of an integer of either sign.
OPERATIONS = {
    "circular": lambda x, n: jnp.sin(x) + jnp.cos(x) + jnp.tan(x),
    "inverse": lambda x, n: jnp.arcsin(x) + jnp.arccos(x / 2) + jnp.arctan(x) + jnp.arctan2(x, 2.0),
    "powers": lambda x, n: jnp.sqrt(x + 1) + lax.rsqrt(x + 2) + jnp.cbrt(x + 2) + (x + 2) ** x + jnp.exp2(x),
    "logarithms": lambda x, n: jnp.log1p(x) + jnp.log(abs(n) + 1.0) + jnp.log2(x + 2) + jnp.floor(n / 4) / 9,
    "hyperbolic": lambda x, n: jnp.sinh(x) + jnp.cosh(x) + jnp.expm1(x) + lax.erf(x) + jnp.maximum(x, -x / 2),
    "areas": lambda x, n: jnp.arcsinh(x * 9) + jnp.arccosh(x + 2) + jnp.arctanh(x) + lax.erf_inv(x),
    "floats": lambda x, n: lax.rem(n / 4, 2.5) + n / 4 % 1.5 + jnp.nextafter(x, 2.0),
    "integers": lambda x, n: n // 7 % 5 + abs(n) % (n * n % 3 + 2) + (n >> 5) + ((n << 2) & 9 ^ ~n | 1) / 32,
    "bits": lambda x, n: (lax.population_count(n) + lax.clz(n)) / 8 + lax.shift_right_logical(n, 30),
    "unsigned": lambda x, n: (n.astype(jnp.uint32) * jnp.uint32(2654435761)) >> 30,
    "narrow": lambda x, n: sum(x * jnp.asarray(SMALL, kind)[n & 7] for kind in (np.int16, np.int8, bool)),
}


@gpu
@pytest.mark.parametrize("name", OPERATIONS)
def test_every_operation(backend, name):
    def score_mod(t, s, b, h, q, kv):
        return s + OPERATIONS[name](kv / 40 - 0.9, q - kv)

    problem = dataclasses.replace(dense(70, dims=(256, 256), **using(None, score_mod)), d_out=None)
    assert_accurate(run(problem, backend), *problem.arrays, **problem.options)


@pytest.mark.parametrize(
    "problem",
    [
        case(
            "decode",
            lambda: caches.paged([700, 1, 0, 2100], heads=(8, 2), **using(streaming, alibi, slopes(8))),
        ),
        case(
            "mixed",
            lambda: caches.paged(
                [300, 90, 400],
                [70, 1, 3],
                spare=(2, 3),
                heads=(6, 2),
                kv_starts=[0, 9, 170],
                **using(streaming, relative, normal(6, 41)),
            ),
            pytest.mark.gpu_too,
        ),
        case(
            "prefill",
            lambda: caches.paged(
                [500, 420], [500, 200], dims=(128, 128), layout="fused", **using(in_documents, table=IDS)
            ),
        ),
        case(
            "split",
            lambda: caches.planned(caches.paged([900, 40], 2, **using(streaming)), num_splits=5),
            pytest.mark.gpu_too,
        ),
        case(
            "fp8",
            lambda: caches.paged(
                [333, 90],
                4,
                fp8=True,
                causal=True,
                **caches.descales(2, 1),
                **using(None, gated, normal(2, 333)),
            ),
        ),
    ],
)
@pytest.mark.promotes
def test_over_a_paged_cache(backend, problem):
    caches.check(problem().with_options(learn=()), backend)


def small(**options):
    q = normal(2, 40, 2, 8)
    return jaxflash.attention(q, q, q, **options)


def test_new_contents_compile_nothing():
    def attend(seed):
        ids, table = jnp.arange(40) // (seed + 7), jnp.asarray(normal(2, 41) + seed)
        return small(mask=masks.documents(ids), score_mod=lambda *x: relative(table, *x))

    attend(0)
    compiled = jaxflash._transforms.jit.flash_attention._cache_size()
    assert not np.array_equal(attend(1), attend(2))
    assert jaxflash._transforms.jit.flash_attention._cache_size() == compiled


@pytest.mark.promotes
def test_gradients_reach_what_an_array_was_made_from_also_under_vmap():
    q, parameters = normal(3, 2, 40, 2, 8), normal(3, 2)

    def gradient(function):
        def loss(log_slopes, q):
            return (
                function(q, q, q, mask=masks.chunks(9), score_mod=lambda *x: alibi(jnp.exp(log_slopes), *x))
                ** 2
            ).sum()

        each = jax.vmap(jax.grad(loss), (None, 0))(parameters[0], q)
        return each, jax.grad(lambda x: jax.vmap(loss)(x, q).sum())(parameters)

    ours, expected = (
        jax.jit(gradient, static_argnums=0)(f) for f in (jaxflash.attention, jaxflash.reference)
    )
    np.testing.assert_allclose(ours, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
def test_a_sharded_call_counts_the_whole_batch_and_all_heads(axis_type):
    mesh = cpu_mesh({"b": 2, "h": 2}, (jax.sharding.AxisType[axis_type],) * 2)
    q, table = normal(2, 150, 4, 8), normal(4, 41)

    @jax.jit(static_argnums=0)
    def gradients(function, q, table):
        def loss(q, table):
            options = using(streaming, relative)["functions"](table)
            return (function(q, q, q, **options) ** 2).sum()

        return jax.grad(loss, (0, 1))(q, table)

    expected = gradients(jaxflash.reference, q, table)
    with jax.set_mesh(mesh):
        ours = gradients(
            jaxflash.attention, jax.device_put(q, jax.P("b", None, "h")), jax.device_put(table, jax.P())
        )
    for actual, wanted in zip(ours, expected, strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=1e-3, atol=1e-3)


def test_ready_made_masks_and_block_masks_take_explicitly_sharded_arrays():
    mesh = cpu_mesh({"b": 2}, (jax.sharding.AxisType.Explicit,))
    ranges, parents, offsets = np.int32([[[3, 9]], [[20, 33]]]), np.int32([[-1, 0, 0], [-1, -1, 1]]), [0, -4]
    arrays = normal(2, 40, 2, 8), IDS[:, 50:90], ranges, parents, np.int32([37, 30]), np.int32(offsets)

    @jax.jit(static_argnums=0)
    def attend(function, q, ids, ranges, parents, start, offsets):
        mask = masks.or_masks(masks.tree(parents, start), masks.bidirectional_ranges(ranges))
        mask = masks.and_masks(mask, masks.documents(ids))
        return function(q, q, q, mask=jaxflash.block_mask(mask, 40, 40, q_offset=offsets, batch=2))

    expected = attend(jaxflash.reference, *arrays)
    with jax.set_mesh(mesh):
        ours = attend(jaxflash.attention, *jax.device_put(arrays, jax.P("b")))
    np.testing.assert_allclose(ours, expected, atol=1e-4)


def test_in_a_shard_map_the_gradient_of_a_shared_array_is_summed():
    mesh = cpu_mesh({"b": 2}, (jax.sharding.AxisType.Auto,))
    q, table = normal(2, 70, 2, 8), normal(2, 41)

    def attend(function, q, table, ids):
        return function(q, q, q, mask=masks.documents(ids * 2), score_mod=lambda *x: relative(table * 2, *x))

    def gradient(function):
        return jax.jit(jax.grad(lambda table: (function(q, table, IDS[:, 30:100]) ** 2).sum()))(table)

    specs = {"in_specs": (jax.P("b"), jax.P(), jax.P("b")), "out_specs": jax.P("b")}
    ours = gradient(jax.shard_map(lambda *x: attend(jaxflash.attention, *x), mesh=mesh, **specs))
    np.testing.assert_allclose(
        ours, gradient(lambda *x: attend(jaxflash.reference, *x)), rtol=1e-3, atol=1e-3
    )


def test_packed_and_paged_calls_take_no_array_for_a_mask():
    q = normal(8, 1, 8)
    with pytest.raises(TypeError, match="mask must be a function"):
        jaxflash.varlen_attention(q, q, q, [0, 8], mask=np.ones((8, 8), bool))
