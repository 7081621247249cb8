"""The Hopper kernels, compiled for an H100 whether or not there is one, and read as machine code."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxflash
from jaxflash import masks
from jaxflash._core.spec import Extras, Spec
from jaxflash._kernels import hopper
from jaxflash._kernels.hopper import tuning
from jaxflash._kernels.mosaic import launch
from tests.support import offline, problems
from tests.support.problems import documents, dropout, normal, slopes

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="a GPU runs these kernels instead")
CALLS = [  # The head dims, the length, the group, and whether it is packed.
    (64, 64, 512, 1, False),
    (64, 64, 8192, 1, False),
    (96, 96, 4096, 2, False),
    (128, 128, 512, 4, True),
    (128, 128, 2048, 1, False),
    (128, 128, 8192, 4, True),
    (128, 128, 8192, 8, False),
    (64, 128, 8192, 1, False),
    (192, 128, 4096, 1, False),
    (256, 256, 4096, 2, True),
    (512, 512, 4096, 1, False),
]
newest, slow = pytest.mark.newest, pytest.mark.slow
TILES = tuning.QueryTiles, tuning.KeyTiles
QUICK = {(128, 128, 8192, 4, True): newest}


def arrays(dim, v_dim, length, group, packed):
    rows = (4 * length,) if packed else (4, length)
    shapes = [(8 * group, dim), (8, dim), (8, v_dim), (8 * group, v_dim)]
    tensors = [jax.ShapeDtypeStruct((*rows, *shape), jnp.bfloat16) for shape in shapes]
    return *tensors, jax.ShapeDtypeStruct((5,), jnp.int32) if packed else None


def forward_and_backward(q, k, v, d_out, offsets):
    def attend(*qkv):
        if offsets is None:
            return jaxflash.attention(*qkv, causal=True, backend="hopper")
        return jaxflash.varlen_attention(*qkv, offsets, causal=True, backend="hopper")

    out, pullback = jax.vjp(attend, q, k, v)
    return out, pullback(d_out)


@pytest.fixture
def compiled_cleanly(clean_kernels):
    """Compiles a function, checks its kernels, and returns the program and how many of them multiply."""

    def compile(function, *arguments):
        program = offline.compile_for_h100(function, *arguments)
        return program, sum("wgmma.mma_async" in kernel.ptx for kernel in clean_kernels())

    return compile


@pytest.mark.parametrize("call", [pytest.param(x, marks=QUICK.get(x, slow)) for x in CALLS], ids=str)
def test_kernels_compile_cleanly_with_nothing_between_them(call, compiled_cleanly):
    program, multiplying = compiled_cleanly(forward_and_backward, *arrays(*call))
    assert multiplying in ((4,) if call[0] > 256 else (2, 3))
    assert offline.operations_in(program) - offline.NO_WORK == {"custom-call"}


@pytest.mark.parametrize(
    ("options", "kernels"),
    [
        pytest.param({"softcap": 30.0, "sinks": normal(2)}, 2, marks=slow),
        pytest.param({"alibi_slopes": slopes(2), "segment_ids": documents([(0, 4096)])}, 3, marks=slow),
        pytest.param(dropout(0.1), 2, marks=slow),
        ({"bias": np.zeros((4096, 4096), jnp.bfloat16), "learn": ("bias",)}, 2),
        pytest.param({"bias": np.zeros((1, 4096), jnp.bfloat16), "learn": ("bias",)}, 3, marks=slow),
    ],
    ids=["softcap-sinks", "alibi-segments", "dropout", "bias", "bias-of-keys"],
)
def test_options_compile_cleanly(options, kernels, compiled_cleanly):
    problem = problems.dense(4096, heads=(2, 2), dims=(128, 128), causal=True, **options)
    static, arguments = problems.split_arguments(problem, "hopper")
    assert (
        compiled_cleanly(functools.partial(problems.forward_and_backward, static), *arguments)[1] == kernels
    )


@slow
def test_dropout_at_head_dim_64_keeps_off_the_tiles_that_would_spill(compiled_cleanly):
    static, arguments = problems.split_arguments(
        problems.dense(3072, heads=(8, 8), dims=(64, 64), **dropout(0.1)), "hopper"
    )
    assert compiled_cleanly(functools.partial(problems.forward_and_backward, static), *arguments)[1] == 3


@slow
@pytest.mark.parametrize("dim", [64, 256])
def test_padding_by_tables_compiles_cleanly(dim, compiled_cleanly):
    tables = {"segment_ids": documents([(0, 4096)]), "mask": np.ones((4, 1, 4096), bool)}
    static, arguments = problems.split_arguments(
        problems.dense(4096, heads=(4, 2), dims=(dim, dim), **tables), "hopper"
    )
    assert compiled_cleanly(functools.partial(problems.forward_and_backward, static), *arguments)[1] == 3


@slow
def test_functions_compile_cleanly(compiled_cleanly):
    def both_passes(q, k, v, d_out, ids, table):
        def attend(q, k, v, table):
            mask = masks.and_masks(masks.causal, masks.documents(ids))

            def relative(score, b, h, q, kv):
                return score + table[h, jnp.clip(q - kv, 0, 127)]

            return jaxflash.attention(q, k, v, mask=mask, score_mod=relative, backend="hopper")

        out, pullback = jax.vjp(attend, q, k, v, table)
        return out, pullback(d_out)

    ids, table = jax.ShapeDtypeStruct((4, 4096), jnp.int32), jax.ShapeDtypeStruct((8, 128), jnp.float32)
    assert compiled_cleanly(both_passes, *arrays(128, 128, 4096, 1, False)[:4], ids, table)[1] == 3


@pytest.mark.parametrize(
    ("dim", "queries", "fp8"),
    [
        pytest.param(256, 512, False, marks=slow),
        pytest.param(256, 1, True, marks=[newest, slow]),
        (128, 512, True),
    ],
)
def test_paged_kernels_compile_cleanly_with_nothing_between_them(dim, queries, fp8, compiled_cleanly):
    q = jax.ShapeDtypeStruct((64, queries, 32, dim), jnp.bfloat16)
    pages = jax.ShapeDtypeStruct((4096, 16, 8, dim), jnp.float8_e4m3fn if fp8 else jnp.bfloat16)
    table, lengths = (jax.ShapeDtypeStruct(shape, jnp.int32) for shape in ((64, 256), (64,)))

    def two_layers(q, *cache):
        descales = {"k_descale": 1.0, "v_descale": 1.0}
        attend = functools.partial(jaxflash.paged_attention, causal=True, backend="hopper", **descales)
        return attend(attend(q, *cache), *cache)

    program, multiplying = compiled_cleanly(two_layers, q, pages, pages, table, lengths)
    assert multiplying == 1
    assert offline.operations_in(program) - offline.NO_WORK - {"constant"} == {"custom-call"}


@newest
def test_a_decode_step_touches_no_memory_before_the_kernel_ahead_has_ended(clean_kernels):
    """ptxas is free to move a load through the read-only cache, so this reads the machine code."""
    shapes = (3, 1, 8, 64), (64, 16, 2, 64), (3, 128), (3,)
    q, pages, table, lengths = map(jax.ShapeDtypeStruct, shapes, [jnp.bfloat16] * 2 + [jnp.int32] * 2)
    attend = functools.partial(jaxflash.paged_attention, backend="hopper")
    offline.compile_for_h100(attend, q, pages, pages, table, lengths)
    firsts = [re.search(r"ACQBULK|LDG|STG|ATOMG|RED", x.sass)[0] for x in clean_kernels()]
    assert firsts == ["ACQBULK"] * 3


@pytest.mark.parametrize(
    ("dim", "length"),
    [(128, 4096), pytest.param(128, 8192, marks=newest), pytest.param(256, 4096, marks=slow)],
)
def test_fp8_compiles_cleanly_with_nothing_beside_it(dim, length, compiled_cleanly):
    x = jax.ShapeDtypeStruct((4, length, 8, dim), jnp.float8_e4m3fn)
    descales = dict.fromkeys(("q_descale", "k_descale", "v_descale"), np.ones((4, 8), np.float32))

    def attend(x, descales):
        return jaxflash.attention(x, x, x, causal=True, backend="hopper", **descales)

    program, multiplying = compiled_cleanly(attend, x, descales)
    assert multiplying == 1
    assert offline.operations_in(program) - offline.NO_WORK == {"custom-call"}


def test_a_block_of_a_bias_may_be_wider_than_a_warp_copies_at_once(compiled_cleanly):
    x, bias = jax.ShapeDtypeStruct((4, 8192, 8, 64), jnp.float8_e4m3fn), np.zeros((1, 8192), np.float32)

    def attend(x, bias):
        descales = dict.fromkeys(("q_descale", "k_descale", "v_descale"), 1.0)
        return jaxflash.attention(x, x, x, bias=bias, backend="hopper", **descales)

    assert compiled_cleanly(attend, x, bias)[1] == 1


@slow
@pytest.mark.parametrize("dim", [128, 256])
def test_selection_compiles_cleanly(dim, compiled_cleanly):
    def both_passes(q, k, v, d_out, indices):
        def attend(*qkv):
            return jaxflash.selection_attention(*qkv, indices, None, causal=True, backend="hopper")

        out, pullback = jax.vjp(attend, q, k, v)
        return out, pullback(d_out)

    indices = jax.ShapeDtypeStruct((4, 4096, 8, 16), jnp.int32)
    assert compiled_cleanly(both_passes, *arrays(dim, dim, 4096, 16, False)[:4], indices)[1] == 3


@pytest.mark.parametrize(
    ("heads", "fp8"), [pytest.param(128, False, marks=newest), pytest.param(16, True, marks=slow)]
)
def test_latent_decode_compiles_cleanly_with_nothing_between_its_kernels(heads, fp8, compiled_cleanly):
    q = jax.ShapeDtypeStruct((64, 2, heads, 576), jnp.bfloat16)
    pages = jax.ShapeDtypeStruct((4096, 64, 1, 576), jnp.float8_e4m3fn if fp8 else jnp.bfloat16)
    table, lengths = (jax.ShapeDtypeStruct(shape, jnp.int32) for shape in ((64, 64), (64,)))

    def attend(q, pages, *rest):
        return jaxflash.paged_attention(q, pages, None, *rest, v_dim=512, k_descale=1.0, backend="hopper")

    program, multiplying = compiled_cleanly(attend, q, pages, table, lengths)
    assert multiplying == 1
    assert offline.operations_in(program) - offline.NO_WORK - {"constant"} == {"custom-call"}


@slow
@pytest.mark.parametrize("heads", [16, 128])
def test_single_tokens_compile_cleanly(heads, compiled_cleanly):
    def both_passes(q, k, indices):
        def attend(q, k):
            options = {"v_dim": 512, "block_size": 1, "assume_unique": True, "causal": True}
            return jaxflash.selection_attention(q, k, None, indices, None, backend="hopper", **options)

        out, pullback = jax.vjp(attend, q, k)
        return out, pullback(out)

    q, k = (jax.ShapeDtypeStruct((*rows, 576), jnp.bfloat16) for rows in ((4096, heads), (32768, 1)))
    program, multiplying = compiled_cleanly(
        both_passes, q, k, jax.ShapeDtypeStruct((4096, 1, 2048), jnp.int32)
    )
    assert multiplying == 2 and "sort" not in program.as_text().split("ENTRY")[1]


class Choices(launch.ThroughXla):
    """Launches nothing, and notes the tiles that each kernel was given."""

    def __init__(self):
        self.tiles = set()

    def run(self, launch):
        self.tiles |= {(launch.name, x) for x in jax.tree.leaves(launch.operands) if isinstance(x, TILES)}
        return launch.updates, jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), launch.writes)


def tiles_taken(calls):
    def both_passes(q, k, v, d_out, offsets):
        spec = Spec(out_dtype=jnp.bfloat16, scale=1.0, causal=True)
        if offsets is not None:
            q, k, v, d_out = q[None], k[None], v[None], d_out[None]
            offsets = offsets[None]
        call = spec, q, k, v, Extras(cu_seqlens_q=offsets, cu_seqlens_k=offsets)
        hopper.backward(*call, *hopper.forward(*call), d_out, None, None)

    token = launch.launcher.set(choices := Choices())
    try:
        for call in calls:
            jax.eval_shape(both_passes, *arrays(*call))
    finally:
        launch.launcher.reset(token)
    return choices.tiles


@pytest.mark.parametrize(("group", "is_fused"), [(2, True), (5, False), (6, True), (7, False), (16, True)])
def test_which_groups_take_five_matmuls(group, is_fused):
    assert ("jaxflash_backward" in dict(tiles_taken([(128, 128, 8192, group, False)]))) == is_fused


@pytest.mark.parametrize(("length", "is_fused"), [(1024, False), (1536, True)])
def test_short_causal_sequences_of_head_dim_64_take_two_passes(length, is_fused):
    assert ("jaxflash_backward" in dict(tiles_taken([(64, 64, length, 1, False)]))) == is_fused


@pytest.mark.parametrize(("mean_length", "is_fused"), [(1024, False), (2048, True)])
def test_packed_sequences_count_as_longer_than_their_mean(mean_length, is_fused):
    assert ("jaxflash_backward" in dict(tiles_taken([(128, 128, mean_length, 4, True)]))) == is_fused


def test_those_calls_take_all_tiles_that_a_plain_call_can():
    """At the corner of each row of the tables, as the kernels themselves choose within shared memory."""
    rows = *tuning.FORWARD, *tuning.FUSED_BACKWARD, *tuning.DQ, *tuning.DKV
    corners = {(row.dim, row.v_dim, max(2 * row.keys, 512), 1, False) for row in rows}
    assert tiles_taken(CALLS) >= tiles_taken(corners) > set()


@slow
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_a_forward_with_the_maxima_compiles_cleanly(dim, compiled_cleanly):
    attend = functools.partial(jaxflash.attention, causal=True, return_max=True, backend="hopper")
    assert compiled_cleanly(attend, *arrays(dim, dim, 4096, 1, False)[:3])[1] == 1


@pytest.mark.parametrize(
    ("dims", "options"),
    [
        pytest.param((128, 128), {}, marks=newest),
        pytest.param((64, 64), {"softcap": 30.0}, marks=slow),
        pytest.param((128, 128), {"softcap": 30.0, **dropout(0.1)}, marks=slow),
        pytest.param((192, 128), {"kv_lengths": np.int32([9]), "sinks": normal(8)}, marks=slow),
        pytest.param((256, 256), {"bias": normal(256, 256), "mask": normal(256, 256) < 1}, marks=slow),
    ],
    ids=["plain", "64", "options", "192", "256"],
)
def test_forward_mode_compiles_cleanly(dims, options, compiled_cleanly):
    def push(options, x, dx):
        traced = options | static
        return jax.jvp(functools.partial(jaxflash.attention, causal=True, backend="hopper", **traced), x, dx)

    static = {name: x for name, x in options.items() if isinstance(x, float)}
    qkv = problems.dense(256, heads=(8, 4), dims=dims).arrays[:3]
    program, multiplying = compiled_cleanly(push, {x: options[x] for x in options.keys() - static}, qkv, qkv)
    assert multiplying >= 2 and "gemm" not in program.as_text()


@pytest.mark.parametrize("backend_name", ["hopper", "ampere"])
def test_a_score_function_may_ignore_the_score_and_the_positions(backend_name):
    def attend(q, table):
        return jaxflash.attention(q, q, q, score_mod=lambda s, b, h, i, j: table[h], backend=backend_name)

    q, table = jax.ShapeDtypeStruct((1, 256, 2, 64), jnp.bfloat16), jax.ShapeDtypeStruct((2,), jnp.float32)
    assert "mosaic_gpu" in jax.jit(attend).trace(q, table).lower(lowering_platforms=("cuda",)).as_text()
