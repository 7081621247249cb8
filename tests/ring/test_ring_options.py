"""Options that read positions give in a ring what they give on the whole sequence, as do sinks."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxflash
from tests.support.accuracy import differentiate
from tests.support.problems import dense, documents, dropout, judge, normal, slopes, split_arguments
from tests.support.rings import SEQUENCE, mesh_of

slow = pytest.mark.slow
tiny = functools.partial(dense, heads=(4, 2), dims=(8, 8), dtype=np.float32)


def on_whole_arrays(devices, zigzag, around):
    """`ring_attention` with the signature of `attention`. `around` maps a function over the shards."""

    def attend(q, k, v, segment_ids=None, **options):
        def local(q, k, v, segment_ids):
            return jaxflash.ring_attention(
                q, k, v, axis_name="seq", zigzag=zigzag, segment_ids=segment_ids, **options
            )

        def reordered(function, tree):
            return jax.tree.map(lambda x: function(x, devices), tree) if zigzag else tree

        results = around(local, reordered(jaxflash.to_zigzag, (q, k, v, segment_ids)))
        return reordered(jaxflash.from_zigzag, results)

    return attend


def in_shard_map(local, arrays):
    return jax.shard_map(local, in_specs=SEQUENCE, out_specs=SEQUENCE)(*arrays)


def in_vmap(local, arrays):
    shards = jax.tree.map(lambda x: x.reshape(len(x), 2, -1, *x.shape[2:]), arrays)
    results = jax.vmap(local, 1, 1, axis_name="seq")(*shards)
    return jax.tree.map(lambda x: x.reshape(len(x), -1, *x.shape[3:]), results)


def check(problem, attend, backend=None):
    static, arguments = split_arguments(problem, backend)
    function = functools.partial(differentiate, attend, **dict(static))
    program = jax.jit(lambda arrays, traced: function(*arrays, **traced))
    judge(problem, jax.device_get(program(*arguments)))


def functions(table):
    return {
        "mask": lambda b, h, q, kv: (kv < 7) | (q // 9 == kv // 9),
        "score_mod": lambda score, b, h, q, kv: score * (1 + q / 32) + table[h, kv],
    }


def far_rows(_):
    return {"score_mod": lambda score, b, h, q, kv: jnp.where(q % 7 == 0, score - 1e9, score)}


def per_head():
    return {"sinks": normal(4), "alibi_slopes": slopes(4), "learn": ("sinks", "alibi_slopes")}


PROBLEMS = {
    "functions": lambda: tiny(24, functions=functions, table=normal(4, 24), learn=("table",), **dropout(0.3)),
    "per-head": lambda: tiny(
        24,
        batch=(2,),
        window=(9, 4),
        segment_ids=documents([(0, 5), (1, 15), (-1, 4)], [(3, 24)]),
        lse_gradient=True,
        **per_head(),
        **dropout(0.3),
    ),
    "more-keys": lambda: tiny(12, 24, **per_head(), **dropout(0.3)),
    "rows-at-minus-1e9": lambda: tiny(24, causal=True, functions=far_rows, sinks=normal(4) - 1e9),
}


@pytest.mark.parametrize(
    ("name", "zigzag"),
    [
        ("functions", False),
        *(pytest.param(x, True, marks=slow) for x in ("functions", "per-head", "more-keys")),
        pytest.param("rows-at-minus-1e9", False, marks=slow),
    ],
)
def test_on_three_devices(name, zigzag):
    with jax.set_mesh(mesh_of(AxisType.Auto, seq=3)):
        check(PROBLEMS[name](), on_whole_arrays(3, zigzag, in_shard_map))


@slow
@pytest.mark.gpu_too
def test_shards_of_several_tiles_on_one_device(backend):
    def functions(table):
        return {"mask": lambda b, h, q, kv: (kv < 70) | (table[q] == table[kv])}

    options = {"functions": functions, "table": np.arange(1200) // 500, "causal": True, **per_head()}
    check(dense(1200, heads=(4, 2), **options, **dropout(0.3)), on_whole_arrays(2, False, in_vmap), backend)


@slow
def test_dropout_tells_the_shards_of_another_axis_apart():
    def local(x):
        return jaxflash.ring_attention(0 * x, x, x, axis_name="seq", **dropout(0.5))

    spec, x = P("data", "seq"), np.eye(8, dtype=np.float32)[None, :, None].repeat(2, 0)
    mesh = mesh_of(AxisType.Auto, data=2, seq=2)
    kept = np.asarray(jax.jit(jax.shard_map(local, mesh=mesh, in_specs=spec, out_specs=spec))(x)) > 0
    assert 0.25 < (kept[0] != kept[1]).mean() < 0.75


@pytest.mark.parametrize(
    ("mask", "error", "message"),
    [
        (lambda: np.ones((4, 4), bool), TypeError, "must be a plain function, but is a ndarray"),
        (lambda: jaxflash.masks.documents(np.zeros(4, int)), ValueError, "covers 4 positions.* has 8 tokens"),
    ],
)
def test_a_mask_for_one_shard_is_refused(mask, error, message):
    x, attend = np.zeros((1, 8, 1, 8), np.float32), on_whole_arrays(2, False, in_vmap)
    with pytest.raises(error, match=message):
        jax.eval_shape(functools.partial(attend, mask=mask()), x, x, x)


@pytest.mark.parametrize(
    "options", [{"sinks": np.float32([9, 0, 1, 2])}, {"score_mod": lambda s, *_: s - 30}]
)
def test_the_maxima_are_those_of_the_whole_sequence(options):
    arrays, options = (
        tiny(16).arrays[:3],
        options | {"window": (5, 0), "return_lse": True, "return_max": True},
    )
    results = jax.jit(functools.partial(on_whole_arrays(2, True, in_vmap), **options))(*arrays)
    for ours, expected in zip(results, jaxflash.reference(*arrays, **options), strict=True):
        np.testing.assert_allclose(ours, expected, rtol=1e-5, atol=1e-5)
