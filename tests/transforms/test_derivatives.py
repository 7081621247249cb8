"""Forward mode and second derivatives give the reference's, in linear memory."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxflash
from jaxflash._transforms import blockwise
from tests.support import problems, selections
from tests.support.problems import documents, dropout, normal, poisoned, slopes
from tests.transforms.test_sharding import AUTO, BATCH, BOTH, EXPLICIT, mesh_of, place, run
from tests.transforms.test_transforms import compare, steps

slow, newest = pytest.mark.slow, pytest.mark.newest
SMALL = {"heads": (4, 2), "dims": (6, 8), "dtype": np.float32}
REFERENCES = {
    jaxflash.attention: jaxflash.reference,
    jaxflash.varlen_attention: jaxflash.varlen_reference,
    jaxflash.selection_attention: jaxflash.selection_reference,
}


@pytest.fixture(autouse=True)
def several_blocks(monkeypatch):
    monkeypatch.setattr(blockwise, "_SCORES", 0)


def functions(table):
    def score_mod(score, b, h, q, kv):  # It has no value, and no slope, where the mask hides a key.
        bent = jnp.tanh(score) * table[h, q - kv] * jnp.log(jnp.float32(q - kv + 2))
        return bent + jax.lax.stop_gradient(score) * jnp.float32(b)

    return {"score_mod": score_mod, "mask": lambda b, h, q, kv: (kv <= q) & ((q + kv + h) % 5 > 0)}


def every_option():
    return problems.dense(
        37,
        45,
        batch=(2,),
        q_lengths=[37, 30],
        kv_starts=[5, 0],
        kv_lengths=[45, 40],
        q_offset=[8, 2],
        window=(20, 3),
        segment_ids=(documents([(0, 20), (1, 15), (-1, 2)]), documents([(0, 25), (-1, 2), (1, 18)])),
        mask=normal(4, 37, 45) < 1,
        softcap=4.0,
        bias=normal(2, 1, 37, 45),
        sinks=normal(4),
        alibi_slopes=slopes(2, 4),
        scale=np.float32(0.3),
        **dropout(0.2),
        **SMALL,
    )


def bending(table):
    """Its slope is NaN at the keys of earlier sequences, which stand before 0, and where a bias is -inf."""
    return {"score_mod": lambda score, b, h, q, kv: score * table[h] / jnp.sqrt(jnp.float32(kv + 1))}


OFFSETS = [2, 7, 7, 35], [0, 20, 25, 44]
PROBLEMS = {
    "every-option": every_option,
    "packed": lambda: problems.packed(
        *OFFSETS, tokens=(37, 45), causal=True, alibi_slopes=slopes(3, 4), **SMALL
    ),
    "functions": lambda: problems.dense(37, batch=(2,), functions=functions, table=normal(4, 37), **SMALL),
    "latent": lambda: problems.latent(problems.dense(20, heads=(2, 1), dims=(16, 8), dtype=np.float32)),
    "selection": lambda: selections.packed(*OFFSETS, block_size=4, causal=True, sinks=normal(4), **SMALL),
    "spare-rows": lambda: problems.packed(
        [0, 3, 6], tokens=(8, 8), functions=bending, table=slopes(4), **SMALL
    ),
    "bias-of-minus-inf": lambda: problems.dense(
        6, bias=np.triu(np.full((6, 6), -np.inf, np.float32), 1), functions=bending, table=slopes(4), **SMALL
    ),
    "no-keys": lambda: problems.dense(3, 0, sinks=normal(4), **SMALL),
    "row-at-minus-1e9": lambda: problems.dense(20, bias=np.float32([[0]] * 19 + [[-1e9]]), **SMALL),
}


def as_function(problem, attend):
    """`(out, lse)` as a function of all that is a float, and those arrays."""
    is_float = {name: getattr(x, "dtype", None) == np.float32 for name, x in problem.options.items()}
    floats = {name: x for name, x in problem.options.items() if is_float[name]}

    def function(floats):
        options = problem.options | floats
        if "functions" in options:
            options |= options.pop("functions")(options.pop("table"))
        out, lse = attend(**options, return_lse=True)
        return out, jnp.where(lse == -jnp.inf, 0, lse)

    return function, floats | {"q": problem.q, "k": problem.k, "v": problem.v}


def direction(floats):
    """It has NaN where they do."""
    return jax.tree.map(lambda x: jnp.cos(7 * jnp.clip(x, -9) + 1), floats)


def tangent(function, floats):
    return jax.jvp(function, (floats,), (direction(floats),))[1]


def gradient(function):
    return jax.grad(lambda floats: sum(jnp.sin(x.clip(-9)).sum() for x in function(floats)))


def forward_over_reverse(function, floats):
    return tangent(gradient(function), floats)


def reverse_over_reverse(function, floats):
    return jax.vjp(gradient(function), floats)[1](direction(floats))


def assert_close(actual, expected):
    def check(path, x, y):
        size = max(np.abs(y).max(initial=0), 1e-3)
        np.testing.assert_allclose(
            x, y, atol=5e-5 * size, equal_nan=False, err_msg=jax.tree_util.keystr(path)
        )

    jax.tree.map_with_path(check, actual, expected)


def case(name, derivative, *marks):
    return pytest.param(name, derivative, marks=marks, id=f"{name}-{derivative.__name__}")


@pytest.mark.gpu_too
@pytest.mark.parametrize(
    ("name", "derivative"),
    [
        *(case(name, tangent) for name in PROBLEMS),
        case("every-option", forward_over_reverse, slow),
        case("functions", reverse_over_reverse, slow),
        case("spare-rows", reverse_over_reverse, slow),
        case("bias-of-minus-inf", forward_over_reverse, slow),
        case("selection", forward_over_reverse, slow),
    ],
)
def test_in_every_float_with_nan_in_the_padding(name, derivative):
    def derive(problem, attend):
        function, floats = as_function(problem, attend)
        return jax.jit(functools.partial(derivative, function))(floats)

    problem = PROBLEMS[name]()
    attend = problems.function_for(problem.options)
    assert_close(derive(poisoned(problem), attend), derive(problem, REFERENCES[attend]))


@pytest.mark.gpu_too
def test_a_tangent_in_bfloat16(backend):
    def program(attend, q, k, v, d_q):
        return jax.jvp(functools.partial(attend, causal=True), (q, k, v), (d_q, v, k))

    compare(program, problems.dense(70, heads=(2, 1)).arrays[:4], backend)


Q, K, V = problems.dense(4, dims=(8, 8), dtype=np.float32).arrays[:3]


def loss_of_layers(attend, x):
    layer = jax.checkpoint(lambda q, _: (attend(q, x * K, V), None))
    return (jax.lax.scan(layer, x * Q, length=2)[0] ** 2).sum()


TRANSFORMS = {
    "jacfwd": jax.jacfwd,
    "linearize": lambda f: lambda x: jax.linearize(f, x)[1](x),
    "transposed": lambda f: lambda x: jax.linear_transpose(jax.linearize(f, x)[1], x)(x),
    "hessian": jax.hessian,
    "grad-of-grad": lambda f: jax.grad(jax.grad(f)),
    "grad-of-jacfwd": lambda f: jax.grad(jax.jacfwd(f)),
    "third": lambda f: jax.jacfwd(jax.jacfwd(jax.grad(f))),
}


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=newest if x in ("linearize", "hessian") else slow) for x in TRANSFORMS]
)
def test_through_scan_and_remat(name):
    losses = (functools.partial(loss_of_layers, x) for x in (jaxflash.attention, jaxflash.reference))
    assert_close(*(jax.jit(TRANSFORMS[name](loss))(np.float32(0.9)) for loss in losses))


def test_a_nan_tangent_in_padding_and_a_second_derivative_under_dropout():
    def derive(attend):
        call = functools.partial(attend, kv_lengths=3, **dropout(0.2))
        pushed = jax.jvp(
            lambda v: call(Q, K, v), (V,), (np.where(np.arange(4)[:, None, None] < 3, V, np.nan),)
        )
        return pushed, forward_over_reverse(lambda q: [call(q, K, V)], Q)

    assert_close(*(jax.jit(derive, static_argnums=0)(x) for x in (jaxflash.attention, jaxflash.reference)))


@newest
def test_mapped_tangents_and_mapped_keys_outside_jit():
    def tangents(attend):
        def of_keys(k):
            return jax.jacfwd(lambda q: attend(q, k, V))(Q)

        return jax.vmap(of_keys)(np.stack([K, V]))

    assert_close(tangents(jaxflash.attention), tangents(jaxflash.reference))


@newest
def test_reverse_mode_runs_only_kernels_and_under_the_custom_vjp():
    loss = functools.partial(loss_of_layers, jaxflash.attention)
    traced = jax.make_jaxpr(jax.grad(loss))(np.float32(1))
    assert [*steps(traced.jaxpr)].count("backward") == 1 and "dot_general" not in str(traced)
    assert "custom_vjp" in str(jax.make_jaxpr(loss)(np.float32(1)))


@newest
@pytest.mark.parametrize("moving", ["qkv", "q", "v"])
def test_forward_mode_runs_only_kernels(moving, monkeypatch):
    def push(attend, arrays):
        function = lambda x: attend(**arrays | x, sinks=normal(1))  # noqa: E731
        return tangent(function, {name: arrays[name] for name in moving})

    arrays = {"q": Q, "k": K, "v": V}
    ours, theirs = (jax.jit(functools.partial(push, x)) for x in (jaxflash.attention, jaxflash.reference))
    monkeypatch.delattr(blockwise, "forward")
    assert_close(ours(arrays), theirs(arrays))


@newest
@pytest.mark.parametrize("layers", [False, True], ids=["alone", "scan-and-remat"])
def test_training_beside_a_stopped_tangent_runs_only_kernels(layers):
    """As MeanFlow does."""

    def loss(attend, x):
        def model(t):
            return loss_of_layers(attend, x * t) if layers else attend(x * t * Q, x * K, t * V)

        u, du = jax.jvp(model, (np.float32(0.5),), (np.float32(1),))
        return ((u - jax.lax.stop_gradient(du)) ** 2).mean()

    ours, theirs = (
        jax.jit(jax.grad(functools.partial(loss, x))) for x in (jaxflash.attention, jaxflash.reference)
    )
    assert_close(ours(np.float32(0.9)), theirs(np.float32(0.9)))
    text = ours.lower(np.float32(0.9)).as_text(debug_info=True)
    assert "portable_dq" in text and "portable_tangent" in text and "hgd,khd" not in text


@pytest.mark.parametrize("mode", [AUTO, EXPLICIT], ids=["auto", "explicit"])
def test_a_tangent_whose_kv_heads_serve_several_devices(mode):
    def derive(attend, qkv):
        return tangent(lambda qkv: attend(*qkv, bias=normal(20, 20), return_lse=True), qkv)

    mesh, problem = mesh_of(mode), problems.dense(20, batch=(2,), heads=(8, 2), dims=(8, 8), dtype=np.float32)
    qkv = place(mesh, problem, BOTH, BATCH)[1][:3]
    results, moved = run(mesh, functools.partial(derive, jaxflash.attention), qkv)
    assert not moved
    assert_close(jax.device_get(results), derive(jaxflash.reference, [*problem.arrays[:3]]))


@pytest.mark.parametrize("name", ["jacfwd", "hessian", "grad-of-grad", "grad-of-jacfwd"])
@pytest.mark.leaks
def test_a_score_function_with_a_rule_of_its_own_has_first_derivatives_only(name):
    @jax.custom_jvp
    def surrogate(score):
        return jnp.round(score)

    surrogate.defjvp(lambda x, dx: (surrogate(*x), jnp.cos(*x) * dx[0]))

    def derive(attend):
        return jax.jit(TRANSFORMS[name](lambda x: attend(x * Q, K, V, score_mod=score_mod)[..., 0].sum()))

    def score_mod(score, b, h, q, kv):
        return surrogate(score)

    if name == "jacfwd":
        assert_close(*(derive(x)(np.float32(1)) for x in (jaxflash.attention, jaxflash.reference)))
    else:
        with pytest.raises(NotImplementedError, match="no second derivative"):
            derive(jaxflash.attention).lower(np.float32(1))


@slow
@pytest.mark.parametrize("derivative", [tangent, forward_over_reverse, reverse_over_reverse])
def test_memory_is_linear(derivative, monkeypatch):
    monkeypatch.undo()
    x = jax.ShapeDtypeStruct((1, 65536, 1, 8), np.float32)
    function = functools.partial(jaxflash.attention, causal=True)
    program = jax.jit(functools.partial(derivative, lambda qkv: [function(*qkv)])).lower([x] * 3).compile()
    assert program.memory_analysis().temp_size_in_bytes < 65536**2 * 4 / 8


@pytest.mark.parametrize(
    ("mode", "derivative"),
    [
        pytest.param(EXPLICIT, tangent, marks=newest),
        pytest.param(AUTO, tangent),
        pytest.param("shard_map", tangent, marks=slow),
        pytest.param(AUTO, forward_over_reverse, marks=slow),
        pytest.param(EXPLICIT, reverse_over_reverse, marks=slow),
        pytest.param("shard_map", forward_over_reverse, marks=slow),
    ],
    ids=lambda x: getattr(x, "__name__", str(x)),
)
def test_on_a_mesh_nothing_is_gathered(mode, derivative):
    def derive(attend, qkv):
        return derivative(lambda qkv: [attend(*qkv)], qkv)

    mesh = mesh_of(AUTO if mode == "shard_map" else mode)
    problem = problems.dense(20, batch=(2,), heads=(8, 4), dims=(8, 8), dtype=np.float32)
    attend, reference = (functools.partial(x, causal=True) for x in (jaxflash.attention, jaxflash.reference))
    if mode == "shard_map":
        attend = jax.shard_map(attend, in_specs=BOTH, out_specs=BOTH)
    results, moved = run(mesh, functools.partial(derive, attend), place(mesh, problem, BOTH, BOTH)[1][:3])
    assert not moved
    assert_close(
        jax.device_get(results), jax.jit(functools.partial(derive, reference))([*problem.arrays[:3]])
    )
