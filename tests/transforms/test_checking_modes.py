"""JAX's checking modes find no fault in a call that has none, and export says what it cannot do."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxflash
import jaxflash.flax
from tests.support import caches, problems, selections
from tests.support.accuracy import differentiate
from tests.support.problems import dropout, normal, slopes
from tests.support.rings import mesh_of, on_mesh
from tests.transforms.test_sharding import AUTO, BATCH, BOTH, EXPLICIT, OPTION_SPECS, every_option, place
from tests.transforms.test_sharding import mesh_of as two_axes

pytestmark = pytest.mark.newest
TINY = {"heads": (2, 1), "dims": (8, 8)}
Q, K, V = problems.dense(12, batch=(2,), **TINY).arrays[:3]


@contextlib.contextmanager
def strictly():
    with jax.checking_leaks(), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield


def functions(table):
    return {
        "mask": jaxflash.masks.and_masks(jaxflash.masks.causal, jaxflash.masks.documents(np.arange(12) // 5)),
        "score_mod": lambda score, b, h, q, kv: score + table[kv],
    }


PROBLEMS = {
    "dense": every_option,
    "functions": lambda: problems.dense(12, functions=functions, table=normal(12), learn=("table",), **TINY),
    "packed": lambda: problems.packed([0, 5, 12], alibi_slopes=slopes(2, 2), learn=("alibi_slopes",), **TINY),
    "fp8": lambda: problems.in_fp8(problems.dense(12, **TINY)),
    "paged": lambda: caches.paged([40, 7], [1, 3], causal=True, fp8=True, **TINY),
    "selection": lambda: selections.packed(
        [0, 5, 12], causal=True, sinks=normal(2), learn=("sinks",), **TINY
    ),
    "sparse-decode": lambda: selections.choosing(caches.paged([40, 7], 1, **TINY), 40, 3, 4),
}


@pytest.mark.parametrize("name", PROBLEMS)
def test_every_kind_of_call_lowers(name):
    static, arguments = problems.split_arguments(PROBLEMS[name](), None)
    with strictly():
        assert "out" in problems.forward_and_backward.lower(static, *arguments).out_info


@pytest.mark.parametrize("kernels", ["hopper", "ampere"])
def test_the_kernels_of_a_gpu_lower(kernels):
    attend = functools.partial(differentiate, jaxflash.attention, causal=True, backend=kernels)
    with strictly():
        text = jax.jit(attend).trace(Q, K, V, Q).lower(lowering_platforms=("cuda",)).as_text()
    assert "mosaic_gpu" in text


def rope():
    module = jaxflash.flax.MultiHeadAttention(
        2, 16, rope=nnx.RoPE(), use_sinks=True, decode=False, dtype=jnp.float32, rngs=nnx.Rngs(0)
    )
    return module(jnp.ones((2, 12, 16)), is_causal=True)


def append():
    pages, angles = jnp.zeros((4, 16, 1, 8), jnp.float8_e4m3fn), jnp.ones((32, 4), jnp.bfloat16)
    options = {"q": Q, "rotary_cos": angles, "rotary_sin": angles, "k_descale": 0.5, "v_descale": 0.5}
    return jaxflash.append_kv(K, V, pages, pages, jnp.int32([[0, 1], [2, 3]]), jnp.int32([12, 20]), **options)


OTHERS = {
    "append_kv": append,
    "block_mask": lambda: jaxflash.block_mask(functions(None)["mask"], 12, 12),
    "dot_product_attention": lambda: jaxflash.dot_product_attention(
        Q, K, V, key_value_seq_lengths=jnp.int32([3, 12]), local_window_size=(jnp.int16(3), -1)
    ),
    "dropout_mask": lambda: jaxflash.dropout_mask(jax.random.key(0), 0.5, (2, 2, 12, 12)),
    "flax": rope,
    "hessian": lambda: jax.hessian(lambda x: jaxflash.attention(Q, K, V, scale=x)[0, 0, 0, 0])(0.5),
    "merge_attention": lambda: jax.grad(
        lambda x: jaxflash.merge_attention(*[(x, jnp.zeros(x.shape[:-1]))] * 2)[0].sum()
    )(Q),
    "plan_paged": lambda: jaxflash.plan_paged(jnp.int32([40, 7]), heads=2, kv_heads=1),
    "quantize_fp8": lambda: jaxflash.quantize_fp8(Q, K, V),
    "vmap": lambda: jax.vmap(jax.grad(lambda q: jaxflash.attention(q, K[0], V[0]).sum()))(Q),
}


@pytest.mark.parametrize("name", OTHERS)
def test_every_other_function_lowers(name):
    with strictly():
        assert jax.tree.leaves(jax.jit(OTHERS[name]).lower().out_info)


@pytest.mark.parametrize("mode", [AUTO, EXPLICIT], ids=str)
def test_on_a_mesh(mode):
    mesh = two_axes(mode)
    program, *arguments = place(mesh, every_option(), BOTH, BATCH, **OPTION_SPECS)
    with jax.set_mesh(mesh), strictly():
        assert "d_bias" in jax.jit(program).lower(*arguments).compile().out_info


def test_in_a_ring():
    attend = on_mesh(mesh_of(AUTO, seq=2))
    options = {"causal": True, "sinks": normal(2), "alibi_slopes": slopes(2), **dropout(0.5)}
    with strictly():
        assert "dq" in jax.jit(functools.partial(differentiate, attend, **options)).lower(Q, K, V, Q).out_info


@pytest.mark.parametrize("checkpoint", [False, True])
def test_debug_infs_and_nans_pass_the_lse_of_padding(checkpoint):
    def loss(q):
        chosen = jaxflash.selection_attention(q, K, V, np.zeros((2, 12, 1, 1), int), 0)
        return jaxflash.attention(q + chosen, K, V, q_lengths=[12, 5]).sum()

    policy = jax.checkpoint_policies.save_only_these_names(*jaxflash.RESIDUAL_NAMES)
    with jax.debug_infs(), jax.debug_nans():
        dq = jax.grad(jax.checkpoint(loss, policy=policy) if checkpoint else loss)(Q)
    assert dq[1, :5].any() and not dq[1, 5:].any()


@pytest.mark.parametrize("shape", ["b, 12, 2, 8", "2, n, 2, 8"])
def test_export_names_a_symbolic_size(shape):
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), jnp.bfloat16)
    with pytest.raises(ValueError, match=r"q has the symbolic shape .*Export one program for each"):
        jax.export.export(jax.jit(jaxflash.attention))(x, x, x)


def test_what_has_no_kernel_exports_with_a_symbolic_size():
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 12, 2, 8"), jnp.float32)
    merge = jax.jit(lambda x: jaxflash.merge_attention(*[(x, x[..., 0])] * 2)[0])
    assert jax.export.export(merge)(x).out_avals[0].shape == x.shape
