"""The results and gradients of ring attention on meshes of CPU devices, and its errors."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxflash
from tests.support.accuracy import assert_accurate
from tests.support.problems import dense, documents
from tests.support.rings import SEQUENCE, check, mesh_of, on_mesh
from tests.transforms.test_sharding import collectives

slow = pytest.mark.slow
tiny = functools.partial(dense, 64, heads=(4, 2), dims=(8, 8))
# They cross shards, one id comes back later, and a whole shard is padding.
DOCUMENTS = documents([(0, 5), (1, 30), (0, 9), (-1, 20)], [(-1, 3), (7, 61)])


def case(name, zigzag, *marks, **options):
    return pytest.param(zigzag, options, marks=marks, id=f"{name}-{'zigzag' if zigzag else 'plain'}")


@pytest.mark.parametrize(
    ("zigzag", "options"),
    [
        case("causal", True, pytest.mark.newest, slow, causal=True, lse_gradient=True),
        case("causal", False, slow, causal=True, dtype=np.float32, dims=(6, 10)),
        case("window", False, window=(7, 3), softcap=2.0, batch=(2,), segment_ids=DOCUMENTS, dims=(6, 10)),
        case(
            "window", True, slow, scale=0.5, causal=True, window=(3, None), batch=(2,), segment_ids=DOCUMENTS
        ),
        case("full", False, slow, dtype=jnp.float16, out_dtype=jnp.float32),
        case("documents", True, slow, causal=True, batch=(2,), segment_ids=DOCUMENTS, dtype=np.float32),
        case("long-window", False, slow, causal=True, window=(37, None), dtype=np.float32),
        case("own-shard", False, slow, window=(0, 0)),
    ],
)
def test_on_eight_devices(zigzag, options):
    """test_ring_route.py has every window in both orders."""
    assert collectives(check(tiny(**options), mesh_of(seq=8), zigzag=zigzag)) <= {"collective-permute"}


@slow
@pytest.mark.parametrize(("devices", "zigzag"), [(1, True), (3, False), (5, True)])
def test_rings_of_other_sizes(devices, zigzag):
    check(dense(30, dims=(8, 8), causal=True, dtype=np.float32), mesh_of(seq=devices), zigzag=zigzag)


@slow
def test_more_keys_than_queries():
    ids = DOCUMENTS[:1, ::4], DOCUMENTS[:1]
    check(dense(16, 64, dims=(8, 8), segment_ids=ids), mesh_of(seq=2))


def test_no_keys():
    check(dense(16, 0, dims=(8, 8)), mesh_of(seq=2))


@slow
@pytest.mark.parametrize(
    ("mode", "check_vma"),
    [(AxisType.Explicit, True), (AxisType.Auto, False)],
    ids=["explicit", "auto-unchecked"],
)
def test_under_remat_beside_batch_and_head_axes_with_a_shared_kv_head_and_a_learned_scale(mode, check_vma):
    mesh, specs = mesh_of(mode, data=2, seq=2, model=2), (P("data", "seq", "model"), P("data", "seq"))
    problem = tiny(batch=(2,), heads=(4, 1), causal=True, scale=np.float32(0.3), learn=("scale",))
    attend = on_mesh(mesh, *specs, check_vma=check_vma)

    def rematerialised(q, k, v, scale, **options):
        return jax.checkpoint(functools.partial(attend, **options))(q, k, v, scale=scale)

    program = check(problem, mesh, *specs, attend=rematerialised)
    assert collectives(program) == {"collective-permute", "all-reduce"}


@slow
@pytest.mark.parametrize("zigzag", [False, True])
def test_in_a_shard_map_over_the_sequence_alone(zigzag):
    mesh = mesh_of(data=2, seq=2, model=2)
    problem, attend = tiny(batch=(2,), causal=True, segment_ids=DOCUMENTS), on_mesh(mesh, axis_names={"seq"})
    program = check(problem, mesh, P("data", "seq", "model"), zigzag=zigzag, attend=attend)
    assert collectives(program) == {"collective-permute"}


@slow
def test_under_remat_and_vmap():
    mesh = mesh_of(seq=2)

    def attend(q, k, v, **options):
        one = functools.partial(jaxflash.ring_attention, axis_name="seq", **options)
        return jax.shard_map(jax.checkpoint(jax.vmap(one)), out_specs=SEQUENCE)(q, k, v)

    check(tiny(batch=(2,), causal=True), mesh, zigzag=True, attend=attend)


@slow
def test_saved_residuals_spare_remat_the_second_ring():
    mesh, x = mesh_of(AxisType.Auto, seq=2), jax.ShapeDtypeStruct((1, 16, 1, 8), "float32")

    def transfers(policy):
        layer = jax.checkpoint(on_mesh(mesh), policy=policy)
        return (
            jax.jit(jax.value_and_grad(lambda x: layer(x, x, x).sum()))
            .lower(x)
            .as_text()
            .count("stablehlo.collective_permute")
        )

    saving = jax.checkpoint_policies.save_only_these_names(*jaxflash.RESIDUAL_NAMES)
    assert transfers(saving) == transfers(None) - 1


@slow
def test_inputs_that_are_the_same_on_every_device():
    def local():
        x = jnp.ones((1, 4, 1, 8))
        return jaxflash.ring_attention(x, x, x, axis_name="seq", causal=True, scale=0.0, return_lse=True)[1]

    lse = jax.jit(jax.shard_map(local, mesh=mesh_of(seq=4), in_specs=(), out_specs=SEQUENCE))()
    np.testing.assert_array_equal(np.exp(np.ravel(lse)).round(), np.arange(1, 17))


@slow
@pytest.mark.parametrize(
    ("batch", "mode", "x64"), [((), AxisType.Auto, False), ((2, 1), AxisType.Explicit, True)], ids=str
)
def test_numpy_inputs_and_int64_ids_with_any_batch_axes(batch, mode, x64):
    problem, ids = dense(16, batch=batch, heads=(2, 1), dims=(8, 8)), np.arange(16, dtype=np.int64) // 6
    mesh, spec = mesh_of(mode, seq=4), P(*[None] * len(batch), "seq")

    @jax.shard_map(mesh=mesh, in_specs=(spec, spec, spec, P("seq")), out_specs=spec)
    def attend(q, k, v, ids):
        return jaxflash.ring_attention(q, k, v, axis_name="seq", causal=True, zigzag=True, segment_ids=ids)

    mixed = [jaxflash.to_zigzag(x, 4, axis=-3) for x in problem.arrays[:3]] + [jaxflash.to_zigzag(ids, 4, 0)]
    with jax.set_mesh(mesh), jax.enable_x64(x64):
        if mode == AxisType.Explicit:
            mixed = jax.device_put(mixed, [spec, spec, spec, P("seq")])
        out = np.asarray(jaxflash.from_zigzag(attend(*mixed), 4, axis=-3))
    assert_accurate({"out": out}, *problem.arrays[:3], causal=True, segment_ids=ids)


def rows(count, dtype="bfloat16"):
    return jax.ShapeDtypeStruct((1, 4 * count, 2, 8), dtype)


@pytest.mark.parametrize(
    ("q", "k", "options", "error", "message"),
    [
        (rows(4), rows(4), {"axis_name": "x"}, ValueError, r"axis_name is 'x'.* has the axes \('seq',\)"),
        (rows(4), rows(4), {"axis_name": ("seq",)}, TypeError, "must name one mesh axis"),
        (rows(3), rows(3), {"zigzag": True}, ValueError, "has 3 queries.* multiple of 8"),
        (rows(4), rows(4), {"zigzag": "yes"}, TypeError, "zigzag must be True or False"),
        (rows(2), rows(4), {"causal": True}, ValueError, "has 2 queries and 4 keys"),
        (rows(2), rows(4), {"window": (1, None)}, ValueError, "as many queries as keys"),
        (rows(4), rows(4), {"window": (-1, 0)}, ValueError, "cannot be negative"),
        (rows(4), rows(4), {"segment_ids": np.zeros((1, 16), int)}, ValueError, "each of the 4 queries"),
        (rows(4), rows(4), {"sm_margin": -1}, ValueError, "sm_margin must lie from 0"),
        (rows(4), rows(4, "float16"), {}, TypeError, "one dtype"),
        (*[rows(4, "float8_e4m3fn")] * 2, {}, TypeError, "Cast it to bfloat16"),
    ],
)
def test_bad_arguments(q, k, options, error, message):
    def local(q, k):
        return jaxflash.ring_attention(q, k, k, **{"axis_name": "seq"} | options)

    mesh = mesh_of(AxisType.Auto, seq=4)
    with pytest.raises(error, match=message):
        jax.eval_shape(jax.shard_map(local, mesh=mesh, in_specs=SEQUENCE, out_specs=SEQUENCE), q, k)


def test_outside_shard_map():
    with pytest.raises(ValueError, match="there is no shard_map"):
        jaxflash.ring_attention(rows(4), rows(4), rows(4), axis_name="seq")


def test_a_traced_window():
    attend = on_mesh(mesh_of(AxisType.Auto, seq=4))
    with pytest.raises(TypeError, match="window must be ints or None"):
        jax.eval_shape(lambda x, left: attend(x, x, x, window=(left, 0)), rows(4), 3)


@slow
def test_forward_mode_is_refused():
    attend, x = on_mesh(mesh_of(AxisType.Auto, seq=2)), np.ones((1, 4, 1, 8), np.float32)
    with pytest.raises(NotImplementedError, match="ring_attention has no forward-mode"):
        jax.jit(lambda x: jax.jvp(lambda x: attend(x, x, x), (x,), (x,)))(x)


def test_zigzag_order():
    tokens = np.arange(12)[None]
    mixed = jaxflash.to_zigzag(tokens, 3)
    assert isinstance(mixed, np.ndarray)
    assert mixed.reshape(3, 4).tolist() == [[0, 1, 10, 11], [2, 3, 8, 9], [4, 5, 6, 7]]
    np.testing.assert_array_equal(jaxflash.from_zigzag(mixed, 3), tokens)
    np.testing.assert_array_equal(jaxflash.to_zigzag(jnp.asarray(tokens.T), 3, axis=-2), mixed.T)


def test_zigzag_order_keeps_an_explicit_sharding():
    tokens = np.arange(32).reshape(2, 16)
    with jax.set_mesh(mesh_of(data=2, seq=4)):
        mixed = jax.device_put(jaxflash.to_zigzag(tokens, 4), P("data", "seq"))
        back = jaxflash.from_zigzag(mixed, 4)
    assert back.sharding.is_equivalent_to(mixed.sharding, 2)
    np.testing.assert_array_equal(back, tokens)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((np.zeros((1, 12)), 4), ValueError, "has 12 tokens.* multiple of 8"),
        ((np.zeros(8), 4), ValueError, r"shape \(8,\), axis must lie from -1 to 0"),
        ((np.zeros((1, 8)), 0), ValueError, "devices must lie from 1"),
        ((np.zeros((1, 8)), "seq"), TypeError, "devices must be an int"),
        ((3, 1), ValueError, "is a scalar"),
    ],
)
def test_bad_arguments_of_the_order(arguments, error, message):
    with pytest.raises(error, match=message):
        jaxflash.to_zigzag(*arguments)
