"""Dropout's bits: their statistics, and that the kernels apply the ones that `dropout_mask` tells."""

import itertools

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxflash
from tests.support.meshes import cpu_mesh
from tests.support.problems import dense, dropout, run

SHAPE = 4, 6, 256, 256


def mask(seed=0, rate=0.5, shape=SHAPE, **options):
    return np.asarray(jaxflash.dropout_mask(**dropout(rate, seed), shape=shape, **options))


def assert_like_coins(bits, chance=0.5, axis=None):
    """Each count along `axis` is within 6 standard deviations, which one count in 500 million is not."""
    counts = bits.sum(axis)
    trials = bits.size // counts.size
    assert np.abs(counts - trials * chance).max() <= 6 * np.sqrt(trials * chance * (1 - chance))


@pytest.mark.parametrize("rate", [0.0, 0.1, 0.5, 0.999, 1.0])
def test_the_rate_holds_overall_and_for_each_head_query_and_key(rate):
    kept = mask(rate=rate)
    for axis in (None, (2, 3), (0, 1, 3), (0, 1, 2)):
        assert_like_coins(kept, 1 - rate, axis)


@pytest.mark.parametrize("axis", range(4), ids=["batch", "heads", "queries", "keys"])
def test_any_two_slices_are_independent(axis):
    slices = np.moveaxis(mask(), axis, 0).reshape(SHAPE[axis], -1)
    for distance in range(1, len(slices)):
        assert_like_coins(slices[distance:] == slices[:-distance], axis=1)


def test_no_head_repeats_another_of_any_sequence_or_its_own_transpose():
    heads = mask().reshape(-1, *SHAPE[2:])
    for first, second in itertools.combinations(heads, 2):
        assert_like_coins(first == second)
    assert_like_coins((heads == heads.swapaxes(1, 2))[:, *np.triu_indices(SHAPE[2], 1)], axis=1)


def test_the_corners_of_a_rectangle_are_independent():
    """The weak spot of bits that come from one word a query and one word a key."""
    kept = mask()
    for step in (1, 2, 16, 128):
        rows = kept[:, :, step:] ^ kept[:, :, :-step]
        assert_like_coins(rows[..., step:] ^ rows[..., :-step])


def test_keys_that_differ_in_one_bit_are_independent():
    first = mask()
    for word, bit in itertools.product(range(2), (0, 1, 15, 31)):
        key = np.roll(np.uint32([1 << bit, 0]), word)
        assert_like_coins(np.asarray(jaxflash.dropout_mask(key, 0.5, SHAPE)) == first, axis=(2, 3))


def test_hard_case_21_heads_of_a_long_sequence_differ():
    last_rows = mask(shape=(5, 4, 32768))
    assert_like_coins(last_rows[0] == last_rows[4], axis=1)


def test_bits_depend_on_ids_and_positions_alone():
    whole = mask()
    part = mask(shape=(2, 3, 10, 100), batch_ids=[3, 1], head_ids=[5, 5, 0], q_offset=[40, 7])
    np.testing.assert_array_equal(part[0], whole[3, [5, 5, 0], 40:50, :100])
    np.testing.assert_array_equal(part[1], whole[1, [5, 5, 0], 7:17, :100])


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_typed_and_raw_keys_agree(impl):
    typed = jax.random.key(2**31 - 1, impl=impl)
    raw = np.asarray(jax.random.key_data(typed))
    first, *others = (jaxflash.dropout_mask(key, 0.5, (2, 8, 64)) for key in (typed, raw, raw.view(np.int32)))
    assert_like_coins(np.asarray(first))
    assert all(np.array_equal(first, other) for other in others)


def code(rows):
    """`[rows, 64]`. Each row is a bit of its own, so a sum of rows tells which took part."""
    row = np.arange(rows)[:, None]
    return (row % 64 == np.arange(64)) << (row // 64)


def test_the_kernels_apply_the_mask_forward_and_backward(backend):
    """With equal weights, the output sums the codes of the kept keys, and dV those of the kept queries."""
    queries, keys, rate = 150, 200, 0.3
    problem = dense(queries, keys, batch=(2,), heads=(2, 2), dropout_rate=rate, dropout_key=jax.random.key(7))
    problem.q[:], problem.v[:], problem.d_out[:] = 0, code(keys)[:, None], code(queries)[:, None]
    results = run(problem, backend)
    kept = mask(7, rate, (2, 2, queries, keys))
    for name, expected in (("out", kept @ code(keys)), ("dv", kept.swapaxes(2, 3) @ code(queries))):
        sums = results[name].astype(np.float32).swapaxes(1, 2) * keys * (1 - rate)
        np.testing.assert_array_equal(np.rint(sums), expected)


def masks_of_shards(attend, spec, check_vma=True, modes=(AxisType.Auto,) * 2, **options):
    """`[2, 2, 64, 64]`: what a call inside `shard_map` keeps on each device of a 2 by 2 mesh."""
    mesh = cpu_mesh({"data": 2, "model": 2}, modes)
    v = np.broadcast_to(np.eye(64, dtype=np.float32)[:, None], (2, 64, 2, 64))

    def local(v):
        return attend(0 * v, v, v, dropout_rate=0.5, dropout_key=jax.random.key(0), **options)[:1, :, :1]

    whole = jax.P("data", None, "model")
    with jax.set_mesh(mesh):
        sharded = jax.shard_map(local, in_specs=spec, out_specs=whole, check_vma=check_vma)
        return np.asarray(jax.jit(sharded)(jax.device_put(v, spec))).swapaxes(1, 2) > 0


@pytest.mark.parametrize("check_vma", [True, False])
def test_hard_case_42_shards_drop_other_weights(check_vma):
    spec = jax.P("data", None, "model")
    kept = masks_of_shards(jaxflash.attention, spec, check_vma)
    for first, second in itertools.combinations(kept.reshape(4, -1), 2):
        assert_like_coins(first == second)

    def asked(q, k, v, dropout_rate, dropout_key):
        return jaxflash.dropout_mask(dropout_key, dropout_rate, (1, 1, 64, 64)).swapaxes(1, 2)

    def packed(q, k, v, **options):
        return jaxflash.varlen_attention(q[0], k[0], v[0], [0, 64], **options)[None]

    for same in (jaxflash.reference, packed) if check_vma else (jaxflash.reference, packed, asked):
        np.testing.assert_array_equal(masks_of_shards(same, spec, check_vma), kept)
    with pytest.raises(ValueError, match="cannot tell over which"):
        masks_of_shards(asked, spec)


def test_hard_case_42_replicas_drop_the_same_weights():
    kept = masks_of_shards(jaxflash.attention, jax.P("data"), modes=(AxisType.Explicit,) * 2)
    np.testing.assert_array_equal(kept[:, 0], kept[:, 1])
    assert_like_coins(kept[0, 0] == kept[1, 0])


@pytest.mark.parametrize("check_vma", [True, False])
def test_hard_case_42_ids_that_are_given_decide(check_vma):
    kept = masks_of_shards(
        jaxflash.attention, jax.P("data", None, "model"), check_vma, batch_ids=0, head_ids=0
    )
    np.testing.assert_array_equal(kept, np.broadcast_to(mask(0, 0.5, (1, 64, 64)), kept.shape))


def test_hard_case_42_in_a_shard_map_over_some_axes():
    mesh = cpu_mesh({"data": 2, "model": 2}, (AxisType.Auto,) * 2)
    v = np.broadcast_to(np.eye(64, dtype=np.float32)[:, None], (2, 64, 1, 64))

    def local(v):
        return jaxflash.attention(0 * v, v, v, dropout_rate=0.5, dropout_key=jax.random.key(0))

    specs = dict.fromkeys(("in_specs", "out_specs"), jax.P("data"))
    first, second = np.asarray(jax.jit(jax.shard_map(local, mesh=mesh, axis_names={"data"}, **specs))(v)) > 0
    assert_like_coins(first == second)
