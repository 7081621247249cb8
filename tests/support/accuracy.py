"""The one rule by which results are judged, which is FlashAttention's.

Against the reference in a wider dtype, our largest error may be twice that of the same reference
run in the inputs' dtype, plus a floor for rounding. In fp8, the reference rounds the weights to e4m3,
as FlashAttention-3 does. A test sets a tolerance of its own only where it has no such pair of references.
"""

import contextlib
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

import jaxflash
from jaxflash._base.promotion import standard_promotion
from jaxflash._core.options import NUMBERS

EPS32 = float(np.finfo(np.float32).eps)
FP8 = jnp.float8_e4m3fn
EPS_FP8_SUM = 2.0**-12  # Hopper's tensor cores sum products of fp8 in about 13 bits.
# The options that are never traced. `learn` names the options whose gradients are wanted too.
STATIC = ("causal", "out_dtype", *NUMBERS, "deterministic", "precision", "learn")
# `functions` makes the options `mask` and `score_mod` from the option `table`, which they may close over.
STATIC += ("v_dim", "batch_invariant", "functions", "block_size", "assume_unique")
# Left to itself, XLA would skip some of the plain algorithm's roundings, and take longer to compile.
AS_WRITTEN = {"xla_allow_excess_precision": False, "xla_backend_optimization_level": 0}


def assert_within_rule(actual, exact, plain, *, floor=None, name="result"):
    """Applies the rule to one array. The floor defaults to one rounding of its largest value."""
    assert np.shape(actual) == np.shape(exact), f"{name} has shape {np.shape(actual)}, not {np.shape(exact)}"
    if floor is None:
        floor = float(jnp.finfo(actual.dtype).eps) * largest(exact)
    actual, exact, plain = (np.asarray(x).astype(np.float64) for x in (actual, exact, plain))
    assert not np.isnan(exact).any(), f"the reference's {name} holds NaN"
    assert not np.isnan(actual).any(), f"{name} holds NaN, first at {np.argwhere(np.isnan(actual))[0]}"
    with np.errstate(invalid="ignore"):
        error = np.where(actual == exact, 0, np.abs(actual - exact))  # Equal infinities are no error.
        plain_error = largest(plain - exact)
    if error.max(initial=0) > allowed(plain_error, floor):
        worst = tuple(map(int, np.unravel_index(error.argmax(), error.shape)))
        raise AssertionError(
            f"{name}{list(worst)} is {actual[worst]:.6g}, not {exact[worst]:.6g}. The error "
            f"{error[worst]:.3g} exceeds twice the plain algorithm's {plain_error:.3g} plus {floor:.3g}."
        )


def assert_accurate(results, q, k, v, d_out=None, d_lse=None, **options):
    """Judges the results of attention on q, k and v.

    Args:
        results: a dict with any of "out", "lse", "dq", "dk", "dv" and "d_" before a learned option.
        d_out, d_lse: the cotangents that gave the gradients.
        options: those of `attention`, or with `cu_seqlens_q` those of `varlen_attention`, or with
            `page_table` those of `paged_attention`.
    """
    bound = _score_bound(q, k, options) if q.dtype == FP8 else 0
    out_dtype = options.get("out_dtype") or jnp.bfloat16  # It matters in fp8 alone.

    def floors_for(exact):
        sizes = {name: largest(x) for name, x in exact.items()}
        return floors(sizes, q.dtype, out_dtype, max(q.shape[-1], exact["out"].shape[-1]), bound)

    _judge(results, floors_for, (q, k, v), d_out, d_lse, options)


def assert_strictly_accurate(results, q, k, v, d_out=None, d_lse=None, **options):
    """`assert_accurate` with a floor of one rounding. The usual floor grows with the lse and with `dO·O`."""

    def floors_for(exact):
        dtypes = {name: x.dtype if name == "lse" else q.dtype for name, x in results.items()}
        return {name: float(jnp.finfo(dtype).eps) * largest(exact[name]) for name, dtype in dtypes.items()}

    _judge(results, floors_for, (q, k, v), d_out, d_lse, options)


def _judge(results, floors_for, *call):
    """Most results are within the floor alone. Only the others pay for compiling what widens the bound."""

    def assert_all(exact, plain):
        floor = floors_for(exact)
        for name, actual in results.items():
            assert_within_rule(actual, exact[name], plain[name], floor=floor[name], name=name)

    exact = _evaluate(_exact, *call)
    with contextlib.suppress(AssertionError):
        return assert_all(exact, exact)
    plain, cancelled = _evaluate(_plain_and_cancelled, *call, exact["out"])
    assert_all(exact | cancelled, plain)


def allowed(plain_error, floor):
    return 2 * plain_error + floor


def floors(sizes, dtype, out_dtype, dim, score_bound):
    """Each result's floor for rounding, given the largest finite magnitude in each exact one."""
    # Even exact products are summed in fp32, and weights are recovered from an fp32 lse.
    summing = EPS32 * math.sqrt(dim)
    eps, of_scores = float(jnp.finfo(dtype).eps), 0.0
    if dtype == FP8:  # The inputs are exact, and the plain algorithm rounds the weights.
        eps, of_scores = float(jnp.finfo(out_dtype).eps) + EPS_FP8_SUM, EPS_FP8_SUM * score_bound
    rounding = eps + summing + of_scores + EPS32 * sizes["lse"]
    found = {name: rounding * max(size, sizes.get(f"cancelled_{name}", 0)) for name, size in sizes.items()}
    return found | {"lse": (EPS32 + summing) * max(1, sizes["lse"]) + of_scores}


def _score_bound(q, k, options):
    """What no partial sum of a scaled `q·k` exceeds."""
    factors = [np.linalg.norm(np.asarray(x, np.float32), axis=-1) for x in (q, k)]
    factors += [options.get("scale", q.shape[-1] ** -0.5), *(options.get(f"{x}_descale", 1) for x in "qk")]
    return math.prod(map(largest, factors))


def largest(x):
    """The largest finite magnitude in an array."""
    x = np.abs(np.asarray(x).astype(np.float64))
    return float(x.max(initial=0, where=np.isfinite(x)))


def differentiate(function, q, k, v, d_out=None, d_lse=None, learn=(), **options):
    """The results of an attention function by name, with the gradients if there is a `d_out`."""
    inputs = q, k, v, *(options.pop(name) for name in learn)

    def outputs(q, k, v, *learned):
        given = options | dict(zip(learn, learned, strict=True))
        if "functions" in given:
            given |= given.pop("functions")(given.pop("table", None))
        out, lse = function(q, k, v, return_lse=True, **given)
        return (out if d_lse is None else (out, lse)), {"out": out, "lse": lse}

    if d_out is None:
        return outputs(*inputs)[1]
    _, pullback, results = jax.vjp(outputs, *inputs, has_aux=True)
    d_out = d_out.astype(results["out"].dtype)
    gradients = pullback(d_out if d_lse is None else (d_out, d_lse.astype(results["lse"].dtype)))
    named = zip(("dq", "dk", "dv", *(f"d_{name}" for name in learn)), gradients, strict=True)
    return results | {name: x for name, x in named if x is not None}  # Latent attention has no dv.


def _evaluate(program, inputs, d_out, d_lse, options, *more):
    options = {name: x for name, x in options.items() if name not in ("backend", "return_lse", "plan")}
    static = tuple((name, options.pop(name)) for name in STATIC if name in options)
    if jnp.issubdtype(getattr(options.get("dropout_key"), "dtype", int), jax.dtypes.prng_key):
        options["dropout_key"] = jax.random.key_data(options["dropout_key"])
    with jax.enable_x64(inputs[0].dtype == np.float32), on_cpu():
        return jax.device_get(program(static, *jax.device_get((inputs, d_out, d_lse, options, *more))))


def _reference(inputs, d_out, d_lse, options):
    reference = jaxflash.varlen_reference if "cu_seqlens_q" in options else jaxflash.reference
    reference = jaxflash.paged_reference if "page_table" in options else reference
    return differentiate(reference, *inputs, d_out, d_lse, **options)


def _wide_reference(inputs, d_out, d_lse, options):
    wide = np.float64 if inputs[0].dtype == np.float32 else np.float32
    learned = {name: options[name].astype(wide) for name in options.get("learn", ())}
    inputs = jax.tree.map(lambda x: x.astype(wide), inputs)
    return _reference(inputs, d_out, d_lse, options | learned | {"out_dtype": None})


@functools.partial(jax.jit, static_argnums=0, compiler_options=AS_WRITTEN)
def _exact(static, inputs, d_out, d_lse, options):
    return _wide_reference(inputs, d_out, d_lse, dict(static) | options)


@functools.partial(jax.jit, static_argnums=0, compiler_options=AS_WRITTEN)
@standard_promotion()
def _plain_and_cancelled(static, inputs, d_out, d_lse, options, out):
    """The reference's results in the inputs' own dtype, and the terms that cancel within each gradient."""
    options = dict(static) | options
    plain = _reference(inputs, d_out, d_lse, options)
    if d_out is None:
        return plain, {}

    def through_lse(weight):
        return _wide_reference(inputs, jnp.zeros_like(out), weight, options)

    # dQ and dK are differences of two terms, and are rounded as coarsely as those are, however
    # small the difference. The second term is the gradient of lse, weighted by d_out·out.
    weight = jnp.linalg.norm(jnp.where(out == 0, 0, d_out * out), axis=-1)
    terms = through_lse(weight)
    cancelled = {"cancelled_dq": terms["dq"], "cancelled_dk": terms["dk"]}
    if learn := options.get("learn"):
        # An option's gradient sums such differences over many rows, whose errors add as squares. A
        # row's term is its weight times a probability, and for a slope times a distance.
        squares, farthest = through_lse(weight**2), inputs[0].shape[-3] + inputs[1].shape[-3]
        for name in learn:
            factor = {"alibi_slopes": farthest, "scale": inputs[0].shape[-1] ** 0.5}.get(name, 1)
            cancelled[f"cancelled_d_{name}"] = jnp.sqrt(factor * abs(squares[f"d_{name}"]))
    return plain, cancelled


def on_cpu():
    """A context for the reference, which at these sizes compiles far sooner for a CPU than for a GPU."""
    try:
        return jax.default_device(jax.devices("cpu")[0])
    except RuntimeError:  # JAX_PLATFORMS leaves the CPU out.
        return contextlib.nullcontext()
