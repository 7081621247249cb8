"""What lies above the kernels of selection attention: arguments, transformations and sharding."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxflash
from jaxflash import selection_attention
from jaxflash._api.selection import arrange_selected, selection_call
from tests.support import caches
from tests.support.accuracy import differentiate
from tests.support.problems import latent, normal
from tests.support.selections import choosing, dense, judge, packed
from tests.transforms import test_sharding as sharding
from tests.transforms.test_sharding import AUTO, BOTH, EXPLICIT, HEADS, mesh_of, modes
from tests.transforms.test_transforms import steps

pytestmark = pytest.mark.newest
PACKED = packed([0, 21, 40], heads=(4, 2), dims=(16, 8), causal=True)
DENSE = dense(20, 40, batch=(2,), heads=(8, 4), dims=(8, 8), lse_gradient=True)


def attend(problem, function=selection_attention, **changes):
    return function(**dict(zip("qkv", problem.arrays, strict=False)) | problem.options | changes)


def test_what_is_returned():
    def types(**options):
        results = jax.eval_shape(lambda: attend(PACKED, **options))
        return jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", results)

    out = "bfloat16[40, 4, 8]"
    assert types() == out
    assert types(out_dtype=jnp.float32) == "float32[40, 4, 8]"
    assert types(return_lse=True) == (out, "float32[40, 4]")
    assert types(return_stats=True) == (out, "float32[40, 4, 1]", "float32[40, 4, 1]")


def test_by_default_blocks_have_64_keys_and_later_ones_are_seen():
    q, v = np.zeros((100, 1, 8), np.float32), np.arange(100, dtype=np.float32).reshape(100, 1, 1)
    out, m, total = selection_attention(q, q, v, np.arange(100).reshape(100, 1, 1) % 2, 1, return_stats=True)
    np.testing.assert_array_equal(m, 0)
    np.testing.assert_array_almost_equal_nulp(total[:2].ravel(), np.float32([64, 36]), 8)
    np.testing.assert_array_almost_equal_nulp(out[:2].ravel(), np.float32([v[:64].mean(), v[64:].mean()]), 8)


@pytest.mark.parametrize("on_device", [False, True])
def test_int64_saturates_instead_of_wrapping(on_device):
    integers = {
        name: np.int64(PACKED.options[name]) for name in ("block_indices", "block_counts", "cu_seqlens")
    }
    indices = integers["block_indices"]
    indices[indices < 0] = np.resize([2**32, -(2**32), 2**40 + 1], (indices < 0).sum())
    with jax.enable_x64(on_device):
        integers = jax.tree.map(jnp.asarray, integers) if on_device else integers
        function = functools.partial(selection_attention, **PACKED.options | integers)
        results = jax.device_get(differentiate(function, *PACKED.arrays))
    judge(PACKED, results)


@pytest.mark.parametrize("counts", [2, [1, 3], np.arange(40, dtype=np.uint8)[:, None] % 4], ids=np.shape)
def test_counts_broadcast(counts):
    problem = PACKED.with_options(block_counts=counts)
    out, lse = jax.device_get(attend(problem, return_lse=True))
    judge(type(problem)(*problem.arrays[:3], None, None, problem.options), {"out": out, "lse": lse})


@pytest.mark.parametrize(
    "queries, keys, choices, offsets",
    [(0, 9, 2, None), (9, 0, 2, None), (9, 9, 0, None), (9, 9, 2, [0]), (0, 0, 2, [0, 0])],
)
def test_empty_axes(queries, keys, choices, offsets):
    q, k = jnp.ones((queries, 2, 8)), jnp.ones((keys, 1, 8))
    indices = np.zeros((queries, 1, choices), int)

    def call(q, k, v):
        return selection_attention(q, k, v, indices, None, offsets, return_stats=True)

    (out, m, total), pullback = jax.vjp(call, q, k, k)
    np.testing.assert_array_equal(m, np.full((queries, 2, 1), -np.inf, np.float32), strict=True)
    gradients = pullback(jax.tree.map(jnp.ones_like, (out, m, total)))
    for x, like in zip((out, total, *gradients), (q, m, q, k, k), strict=True):
        np.testing.assert_array_equal(x, np.zeros_like(like), strict=True)


@pytest.mark.parametrize("shared", [False, True], ids=["own-blocks", "shared-blocks"])
def test_vmap(shared):
    integers = [DENSE.options[name][0 if shared else ...] for name in ("block_indices", "block_counts")]

    def one(arrays, indices, counts):
        return differentiate(
            selection_attention, *arrays, block_indices=indices, block_counts=counts, block_size=16
        )

    axis = None if shared else 0
    results = jax.jit(jax.vmap(one, (0, axis, axis)))(DENSE.arrays, *integers)
    indices, counts = (np.stack([x, x]) if shared else x for x in integers)
    judge(DENSE.with_options(block_indices=indices, block_counts=counts), jax.device_get(results))


def test_vmap_over_offsets_alone():
    def one(offsets):
        return differentiate(selection_attention, *PACKED.arrays, **PACKED.options | {"cu_seqlens": offsets})

    offsets = np.int32([[0, 21, 40], [3, 3, 38]])
    results = jax.device_get(jax.jit(jax.vmap(one))(offsets))
    for i, own in enumerate(offsets):
        judge(PACKED.with_options(cu_seqlens=own), {name: x[i] for name, x in results.items()})


def test_vmap_over_the_offsets_of_the_keys_alone():
    problem = packed(
        [0, 2, 9], [0, 21, 40], dims=(8, 8), block_size=2, choices=9, causal=True, assume_unique=True
    )

    def one(offsets):
        return differentiate(
            selection_attention, *problem.arrays, **problem.options | {"cu_seqlens_k": offsets}
        )

    offsets = np.int32([[0, 21, 40], [3, 4, 18]])
    results = jax.device_get(jax.jit(jax.vmap(one))(offsets))
    for i, own in enumerate(offsets):
        judge(problem.with_options(cu_seqlens_k=own), {name: x[i] for name, x in results.items()})


def test_unique_indices_reach_the_kernels_untouched():
    """At DeepSeek's sizes, where a pass over them would read a gigabyte."""
    q, k, v = (jax.ShapeDtypeStruct((2**17, *x), jnp.bfloat16) for x in ((128, 576), (1, 576), (1, 512)))

    def listed(q, k, v, indices):
        options = {"block_size": 1, "causal": True, "assume_unique": True, "latent": True}
        return arrange_selected(*selection_call(q, k, v, indices, None, [0, 2**17], **options))[3].selected

    program = jax.make_jaxpr(listed)(q, k, v, jax.ShapeDtypeStruct((2**17, 1, 2048), jnp.int32)).jaxpr
    assert program.outvars == program.invars[3:]


@pytest.mark.parametrize(("block_size", "forced"), [(8, False), (16, True), (128, True)])
def test_only_gathered_calls_may_add_atomically(block_size, forced):
    spec, *_ = selection_call(*PACKED.arrays[:3], **PACKED.options | {"block_size": block_size})
    assert spec.deterministic == forced


def test_remat_with_the_named_residuals_runs_one_forward():
    def forwards(policy):
        loss = jax.checkpoint(lambda q: attend(PACKED, q=q, return_stats=True)[2].sum(), policy=policy)
        return list(steps(jax.make_jaxpr(jax.value_and_grad(loss))(PACKED.q).jaxpr)).count("forward")

    assert forwards(jax.checkpoint_policies.save_only_these_names(*jaxflash.RESIDUAL_NAMES)) == 1
    assert forwards(None) == 2


def run_sharded(mesh, problem, q_spec, kv_spec):
    """Judges the results, and returns them with the collectives that they took."""
    placed = sharding.place(mesh, problem, q_spec, kv_spec, block_indices=kv_spec, block_counts=kv_spec)
    results, moved = sharding.run(mesh, *placed)
    judge(problem, jax.device_get(results))
    return results, moved


@modes
def test_batch_and_heads_need_no_communication(mode):
    mesh = mesh_of(mode)
    results, moved = run_sharded(mesh, DENSE, BOTH, BOTH)
    assert not moved
    for x in results.values():
        sharding.assert_sharded(x, mesh, BOTH)


@modes
def test_more_devices_than_kv_heads(mode):
    _, moved = run_sharded(mesh_of(mode), PACKED, P(None, "y"), P())
    assert moved == {"all-reduce"}  # Of dK and dV.


def test_a_latent_with_sinks_over_sharded_heads():
    options = {"block_size": 1, "choices": 9, "sinks": normal(4), "learn": ("sinks",), "causal": True}
    problem = latent(packed([0, 2, 9], [0, 21, 40], heads=(4, 1), dims=(16, 8), **options))
    mesh = mesh_of(EXPLICIT)
    results, moved = sharding.run(mesh, *sharding.place(mesh, problem, P(None, "y"), P(), sinks=P("y")))
    judge(problem, jax.device_get(results))
    assert moved == {"all-reduce"}


@pytest.mark.parametrize(("mode", "kv_heads", "kv_spec"), [(AUTO, 4, HEADS), (EXPLICIT, 2, P())])
def test_selection_over_a_sharded_cache(mode, kv_heads, kv_spec):
    mesh, problem = mesh_of(mode), caches.paged([40, 7], 2, heads=(8, kv_heads), dims=(8, 8), sinks=normal(8))
    problem = choosing(problem, 40, 5, 4)
    placed = sharding.place(mesh, problem, HEADS, kv_spec, block_indices=kv_spec, block_counts=kv_spec)
    results, moved = sharding.run(mesh, *placed)
    caches.judge(problem, jax.device_get(results))
    assert not moved


def test_inside_shard_map():
    mesh = mesh_of(EXPLICIT)
    program, *arguments = sharding.place(mesh, DENSE, BOTH, BOTH, block_indices=BOTH, block_counts=BOTH)
    results, moved = sharding.run(mesh, jax.shard_map(program, mesh=mesh, out_specs=BOTH), *arguments)
    judge(DENSE, jax.device_get(results))
    assert not moved


def test_indices_that_are_sharded_along_the_tokens_are_named():
    mesh = mesh_of(EXPLICIT)
    with pytest.raises(ValueError, match="block_indices is sharded along its sequence axis"):
        sharding.run(mesh, *sharding.place(mesh, DENSE, HEADS, HEADS, block_indices=P(None, "x")))


INDICES = PACKED.options["block_indices"]
IN_FP8 = {name: x.astype(jnp.float8_e4m3fn) for name, x in zip("qkv", PACKED.arrays, strict=False)}


@pytest.mark.parametrize(
    "changes, error, message",
    [
        ({"block_size": 256}, ValueError, "block_size must be a power of two from 1 to 128, but is 256"),
        ({"block_size": 24}, ValueError, "block_size must be a power of two from 1 to 128, but is 24"),
        ({"block_size": 0}, ValueError, "block_size must be a power of two from 1 to 128, but is 0"),
        ({"block_size": 16.0}, TypeError, "block_size must be an int"),
        ({"block_indices": INDICES * 1.0}, TypeError, "block_indices must hold integers"),
        ({"block_indices": None}, TypeError, "block_indices must be an array"),
        ({"block_indices": 3}, ValueError, r"block_indices has shape \(\)"),
        ({"block_indices": INDICES.repeat(2, 1)}, ValueError, r"\[tokens, kv_heads, choices\] = \(40, 2, "),
        ({"block_counts": INDICES[:, 0]}, ValueError, r"block_counts has shape \(40, 3\)"),
        ({"block_counts": 1.0}, TypeError, "block_counts must hold integers"),
        ({"block_counts": 4}, ValueError, "block_counts holds 4, but must lie from 0 to 3"),
        ({"block_counts": -1}, ValueError, "block_counts holds -1"),
        ({"cu_seqlens": [0, 41]}, ValueError, "cu_seqlens holds 41"),
        ({"cu_seqlens": [0, 30, 20]}, ValueError, "cu_seqlens falls from 30 to 20"),
        ({"cu_seqlens": [[0, 40]]}, ValueError, r"cu_seqlens must be \[sequences \+ 1\]"),
        ({"cu_seqlens_k": [0, 3, 41]}, ValueError, "cu_seqlens_k holds 41"),
        ({"cu_seqlens_k": [0, 40]}, ValueError, "the same number of sequences"),
        ({"cu_seqlens": None, "cu_seqlens_k": [0, 40]}, ValueError, "need cu_seqlens for the queries"),
        ({"sinks": np.ones(3)}, ValueError, r"sinks has shape \(3,\)"),
        ({"assume_unique": "yes"}, TypeError, "assume_unique must be True or False"),
        ({"v": None}, TypeError, "v_dim must say"),
        ({"q": PACKED.q[None]}, ValueError, r"q must be \[tokens, heads, dim\]"),
        ({"q": PACKED.q[:30]}, ValueError, "same tokens, but have 30 and 40"),
        ({"q": PACKED.q[:, :3]}, ValueError, "3 heads of q must be a multiple"),
        (IN_FP8, TypeError, "q has dtype float8_e4m3fn"),
        ({"return_lse": True, "return_stats": True}, ValueError, "both set"),
        ({"causal": "yes"}, TypeError, "causal must be True or False"),
        ({"out_dtype": jnp.int32}, (TypeError, ValueError), "out_dtype"),
        ({"backend": "triton"}, ValueError, "backend must be"),
    ],
    ids=lambda x: "+".join(x) if isinstance(x, dict) else "",
)
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match=message):
        attend(PACKED, **changes)


def test_debug_checks_read_counts_on_the_device():
    with jaxflash.debug_checks(), pytest.raises(ValueError, match="block_counts holds 9"):
        attend(PACKED, block_counts=jnp.int32(9))
