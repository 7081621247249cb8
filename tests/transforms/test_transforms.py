"""Attention under JAX's transformations gives what the reference gives under the same ones."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxflash
from tests.support.accuracy import AS_WRITTEN, assert_accurate, assert_within_rule, differentiate, on_cpu
from tests.support.problems import check, dense, documents, judge, normal, packed, poisoned, run, slopes

interpret, newest = pytest.mark.interpret, pytest.mark.newest


def compare(program, arguments, backend, *, varlen=False, ours=None):
    """Judges `program(attend, *arguments)`. `ours` replaces the program on our side."""
    function = jaxflash.varlen_attention if varlen else jaxflash.attention
    oracle = jaxflash.varlen_reference if varlen else jaxflash.reference
    attend = functools.partial(function, backend=backend)
    ours = jax.jit(functools.partial(ours or program, attend))
    actual = jax.device_get(ours(*arguments))

    def references(*arguments):
        wide = jax.tree.map(lambda x: x.astype(np.float32) if x.dtype == jnp.bfloat16 else x, arguments)
        return program(oracle, *wide), program(oracle, *arguments)

    with on_cpu():
        exact, plain = jax.device_get(jax.jit(references, compiler_options=AS_WRITTEN)(*arguments))

    def judge_leaf(path, actual, exact, plain):
        # Even a float32 result has passed through bfloat16 products.
        finite = np.abs(exact[np.isfinite(exact)])
        floor = float(jnp.finfo(jnp.bfloat16).eps) * finite.max(initial=0)
        assert_within_rule(actual, exact, plain, floor=floor, name=jax.tree_util.keystr(path))

    jax.tree.map_with_path(judge_leaf, actual, exact, plain)


def gradients(attend, q, k, v, d_out, **options):
    out, pullback = jax.vjp(functools.partial(attend, **options), q, k, v)
    return out, *pullback(d_out.astype(out.dtype))


@interpret
def test_hard_case_17_vmap_of_grad_with_unmapped_keys(backend):
    q, k, v, d_out, _ = dense(20, 30, batch=(3, 1)).arrays

    def program(attend, q, k, v, d_out):
        return jax.vmap(lambda q, d_out: gradients(attend, q, k, v, d_out, causal=True))(q, d_out)

    compare(program, (q, k[0], v[0], d_out), backend)


def test_hard_case_17_jacrev(backend):
    def program(attend, q, k, v):
        return jax.jacrev(lambda *x: attend(*x)[0, :, 0, :2], argnums=(0, 1, 2))(q, k, v)

    compare(program, dense(3, 20).arrays[:3], backend)


def test_nested_vmap_over_inner_axes_lengths_and_windows(backend):
    q, k, v, d_out, _ = dense(40, batch=(2, 3)).arrays
    lengths, lefts = np.array([[40, 7], [1, 33], [0, 20]], np.int32), np.array([3, 50], np.int32)

    def program(attend, q, k, v, d_out, lengths, lefts):
        def one(k, lengths, left):
            return gradients(attend, q, k, v, d_out, kv_lengths=lengths, q_lengths=35, window=(left, 2))

        return jax.vmap(jax.vmap(one, (1, 0, None)), (None, None, 0))(k, lengths, lefts)

    compare(program, (q[:, 0], k, v[:, 0], d_out[:, 0], lengths, lefts), backend)


@pytest.mark.gpu_too
def test_vmap_over_cu_seqlens(backend):
    def program(attend, q, k, v, d_out, offsets):
        attend = functools.partial(attend, cu_seqlens_k=[0, 25, 50], causal=True)
        return jax.vmap(lambda cu: gradients(attend, q, k, v, d_out, cu_seqlens_q=cu))(offsets)

    offsets = np.array([[0, 10, 50], [3, 3, 41]], np.int32)
    compare(program, (*packed([0, 50]).arrays[:4], offsets), backend, varlen=True)


def test_vmap_over_masks(backend):
    def program(attend, q, k, v, d_out, masks):
        return jax.vmap(lambda mask: gradients(attend, q, k, v, d_out, mask=mask))(masks)

    masks = np.random.default_rng(0).random((3, 20, 20)) < 0.5
    compare(program, (*dense(20, batch=(2,)).arrays[:4], masks), backend)


def stacked_options():
    """Two values of each option, for a call of two sequences and two heads: the floats, and the others."""
    floats = {"bias": normal(2, 2, 20, 20), "sinks": normal(2, 2), "alibi_slopes": slopes(2, 2, 2)}
    ids = documents([(0, 8), (1, 12)], [(5, 17), (-1, 3)])
    return floats, {"dropout_key": np.array([[0, 1], [2, 3]], np.uint32), "segment_ids": ids}


def with_options(attend, q, k, v, floats, others):
    return attend(q, k, v, softcap=4.0, dropout_rate=0.2, **floats, **others)


def pulled_back(function, d_out, *inputs):
    out, pullback = jax.vjp(function, *inputs)
    return out, *pullback(jnp.broadcast_to(d_out, out.shape).astype(out.dtype))


@newest
@pytest.mark.parametrize(
    ("mapped", "vmap_outside"),
    [(("bias", "dropout_key", "alibi_slopes"), False), (("sinks", "segment_ids"), True)],
    ids=["grad-of-vmap", "vmap-of-grad"],
)
@pytest.mark.exhaustive
def test_vmap_over_some_options_and_not_others(backend, mapped, vmap_outside):
    axes = [{name: 0 if name in mapped else None for name in group} for group in stacked_options()]
    options = [{name: x if name in mapped else x[0] for name, x in g.items()} for g in stacked_options()]

    def program(attend, q, k, v, d_out, floats, others):
        call = functools.partial(with_options, attend)

        def step(floats, others):
            return pulled_back(functools.partial(call, others=others), d_out, q, k, v, floats)

        if vmap_outside:
            return jax.vmap(step, axes)(floats, others)
        call = jax.vmap(call, (None, None, None, *axes))
        return pulled_back(lambda *inputs: call(*inputs, others), d_out, q, k, v, floats)

    compare(program, (*dense(20, batch=(2,), heads=(2, 1), dims=(16, 16)).arrays[:4], *options), backend)


def test_vmap_over_cu_seqlens_with_learned_slopes(backend):
    def program(attend, q, k, v, d_out, offsets, slopes):
        def step(offsets):
            return pulled_back(lambda slopes: attend(q, k, v, offsets, alibi_slopes=slopes), d_out, slopes)

        return jax.vmap(step)(offsets)

    offsets = np.array([[0, 10, 20], [3, 3, 17]], np.int32)
    arrays = packed([0, 20], heads=(2, 1), dims=(16, 16)).arrays[:4]
    compare(program, (*arrays, offsets, slopes(2, 2)), backend, varlen=True)


@interpret
def test_vmap_over_nothing(backend):
    def program(attend, *arrays):
        return jax.vmap(functools.partial(gradients, attend))(*arrays)

    compare(program, dense(5, batch=(0, 2)).arrays[:4], backend)


@pytest.mark.gpu_too
def test_gradient_of_a_traced_scale_with_nan_in_the_padding(backend):
    lengths = {"q_lengths": [33], "kv_lengths": [25]}
    problem = poisoned(dense(40, lse_gradient=True, **lengths))

    def program(attend, q, k, v, d_out, d_lse, scales):
        def one(scale):
            call = functools.partial(attend, return_lse=True, **lengths)
            (out, _), pullback = jax.vjp(lambda q, k, scale: call(q, k, v, scale=scale), q, k, scale)
            return pullback((d_out.astype(out.dtype), d_lse))

        return jax.vmap(one)(scales)

    compare(program, (*problem.arrays, np.array([0.125, 0, -0.2, 0.05], np.float32)), backend)


def test_gradient_of_lse_alone(backend):
    def program(attend, q, k, v):
        return jax.grad(lambda *x: attend(*x, causal=True, return_lse=True)[1].sum(), (0, 1, 2))(q, k, v)

    compare(program, dense(50).arrays[:3], backend)


def steps(jaxpr):
    for equation in jaxpr.eqns:
        yield equation.params.get("step")
        for inner in () if "step" in equation.params else jaxprs_in_params(equation.params):
            yield from steps(inner)


@newest
@pytest.mark.parametrize(("saved", "forwards"), [((), 2), (jaxflash.RESIDUAL_NAMES, 1)])
def test_a_remat_policy_can_spare_the_second_forward(saved, forwards):
    def program(attend, *arrays):
        policy = jax.checkpoint_policies.save_only_these_names(*saved)
        return gradients(jax.checkpoint(functools.partial(attend, causal=True), policy=policy), *arrays)

    arrays = dense(40).arrays[:4]
    traced = jax.make_jaxpr(functools.partial(program, jaxflash.attention))(*arrays)
    assert list(steps(traced.jaxpr)).count("forward") == forwards
    compare(program, arrays, None)


@newest
def test_scan_over_rematerialised_layers_with_their_own_windows(backend):
    def program(attend, q, k, v, d_out, lefts, scales):
        def model(q, k, v):
            @jax.checkpoint
            def layer(x, options):
                return x + attend(x, k, v, causal=True, window=(options[0], None), scale=options[1]), None

            return jax.lax.scan(layer, q, (lefts, scales))[0]

        return gradients(model, q, k, v, d_out)

    options = np.array([4, 1000], np.int32), np.array([0.125, 0.1], np.float32)
    compare(program, (*dense(60).arrays[:4], *options), backend)


@newest
@pytest.mark.exhaustive
@pytest.mark.slow
def test_scan_over_rematerialised_layers_with_their_own_options(backend):
    """The layers share a bias. The recomputed forward must drop what the first one did."""

    def program(attend, q, k, v, d_out, floats, others):
        def model(q, k, v, bias, floats):
            @jax.checkpoint
            def layer(x, own):
                return x + with_options(attend, x, k, v, own[0] | {"bias": bias}, own[1]), None

            return jax.lax.scan(layer, q, (floats, others))[0]

        own = {name: x for name, x in floats.items() if name != "bias"}
        return pulled_back(model, d_out, q, k, v, floats["bias"][0], own)

    arrays = dense(20, batch=(2,), heads=(2, 1), dims=(16, 16)).arrays[:4]
    compare(program, (*arrays, *stacked_options()), backend)


def two_devices(axis_type):
    """A mesh of two devices, or of one where that is all there is."""
    return Mesh(jax.devices()[:2], "x", axis_types=(axis_type,))


@newest
@pytest.mark.parametrize(
    ("q_spec", "kv_spec"), [(P("x"), P("x")), (P(None, None, "x"), P())], ids=["batch", "heads-mqa"]
)
def test_shard_map(backend, q_spec, kv_spec):
    def sharded(attend, *arrays):
        local = functools.partial(attend, causal=True, kv_lengths=45)
        specs = {"in_specs": (q_spec, kv_spec, kv_spec), "out_specs": q_spec}
        return gradients(jax.shard_map(local, mesh=two_devices(AxisType.Auto), **specs), *arrays)

    program = functools.partial(gradients, causal=True, kv_lengths=45)
    compare(program, dense(50, batch=(2,), heads=(4, 1)).arrays[:4], backend, ours=sharded)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_sharded_inputs(backend, axis_type):
    arrays, mesh = dense(50, batch=(2,), heads=(4, 1)).arrays[:4], two_devices(axis_type)
    program = functools.partial(
        differentiate, jaxflash.attention, causal=True, kv_lengths=45, backend=backend
    )
    with jax.set_mesh(mesh):
        results = jax.device_get(jax.jit(program)(*jax.device_put(arrays, NamedSharding(mesh, P("x")))))
    assert_accurate(results, *arrays, causal=True, kv_lengths=45)


@newest
def test_export(backend):
    arrays = dense(50).arrays[:4]
    program = jax.jit(functools.partial(differentiate, jaxflash.attention, causal=True, backend=backend))
    # JAX promises no compatibility across its versions for a Triton call, and so asks for consent.
    consent = [jax.export.DisabledSafetyCheck.custom_call("__gpu$xla.gpu.triton")]
    exported = jax.export.export(program, disabled_checks=consent)(*arrays)
    assert_accurate(exported.call(*arrays), *arrays, causal=True)


def test_without_jit():
    arrays = dense(20).arrays[:4]
    with jax.disable_jit():
        results = differentiate(jaxflash.attention, *arrays)
    assert_accurate(results, *arrays)


@newest
def test_x64_changes_nothing(backend):
    options = {"window": (np.int64(9), None), "q_offset": np.array([3]), "scale": np.array(0.1)}
    problem = dense(30, 40, causal=True, **options)
    with jax.enable_x64(True):
        judge(problem, run(problem.with_options(kv_lengths=np.array([2**40])), backend))


def test_x64_changes_nothing_when_packed(backend):
    with jax.enable_x64(True):
        check(packed([0, 30, 200], heads=(2, 1), window=(50, 4), lse_gradient=True), backend)
