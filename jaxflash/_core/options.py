"""Each option on the scores, defined once. `OPTIONS` has the records, and this follows from them:

| What | Where |
|---|---|
| a field of `Spec`, or a member of `Extras` with the axes that broadcast and shard it | `spec.py` |
| the check of its argument | `_api/checks/options.py` |
| its maths on a tile of scores, and the derivatives | `scores.py` |
| the last sum of its gradient, on JAX arrays and on PyTorch tensors | `_transforms/around_kernels.py` |
| the properties that kernels ask for | `traits` |

A new one also takes a line of `keywords.ScoreOptions`, and its definition in `_reference/dense.py`.
"""

import dataclasses
import enum
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from jaxflash._score_ir.derivatives import derivative
from jaxflash._score_ir.graph import SCORE


class Effect(enum.Flag):
    """How an option gets in a kernel's way. `Traits` explains each."""

    NONE = 0
    NEEDS_SCORES = enum.auto()
    TAKES_REGISTERS = enum.auto()
    TAKES_A_TILE = enum.auto()
    UNBALANCES_DS = enum.auto()
    RISES_TOWARD_DIAGONAL = enum.auto()
    RISES_ANYWHERE = enum.auto()
    MAKES_NAN = enum.auto()


class RowTerms(NamedTuple):
    """What the last sum of a gradient may read, as arrays of `xp`: `jax.numpy` or `torch`."""

    xp: ModuleType
    q: Any  # [*batch, queries, heads, dim], for an option that needs dQ.
    result: jax.Array  # The member of `Gradients` that the option `needs`.
    lse: jax.Array  # [*batch, queries, heads]
    lse_error: jax.Array | float


@dataclasses.dataclass(frozen=True)
class Option:
    """An option. The defaults are safe: one that is left as it is costs speed, and never correctness.

    Attributes:
        name: that of its field in `Spec`, or of its member in `Extras`.
        on_scores: from `(score, value)`, or `(score, value, q_position, kv_position)`, to the new score.
            It is written on scalars, as a `score_mod` is, and acts after the softcap and before the bias.
        by_hand: whether `Scorer` has a faster form of `on_scores`.
        effects: by default all of them.
        axes: those of an array, after the batch's. None for what is compiled in.
        needs: the member of `Gradients` from which an array's gradient follows.
        gradient: each row's part of that gradient, `[*batch, queries, heads]`, given the array itself.
    """

    name: str
    on_scores: Callable[..., jax.Array] | None = None
    by_hand: bool = False
    effects: Effect = ~Effect.NONE
    axes: tuple[str, ...] | None = None
    needs: Literal["dq", "delta", "d_slopes", "d_bias"] = "d_slopes"
    gradient: Callable[[RowTerms, jax.Array], jax.Array] = lambda rows, _: rows.result

    @property
    def uses_positions(self) -> bool:
        return self.on_scores is not None and len(inspect.signature(self.on_scores).parameters) > 2


@dataclasses.dataclass(frozen=True)
class Number(Option):
    """A keyword that is compiled in. It lies `within` two bounds, or is `off`."""

    within: tuple[float, float] = (-1e38, 1e38)
    off: float | None = None


@dataclasses.dataclass(frozen=True)
class PerHead(Option):
    """A keyword that is an fp32 array with a gradient. Its axes may also be `("sequences", "heads")`."""

    axes: tuple[str, ...] = ("heads",)


_OPTIONS = (
    # The scores depend on `scale` and q only through their product. `dq` then lacks the factor `scale`.
    Option(
        "scale",
        axes=(),
        effects=Effect.NONE,
        needs="dq",
        gradient=lambda rows, _: (rows.q * rows.result).sum(-1),
    ),
    Number(
        "softcap",
        lambda score, cap: cap * jnp.tanh(score / cap),
        by_hand=True,
        within=(1e-6, 1e30),
        effects=Effect.NEEDS_SCORES | Effect.TAKES_REGISTERS | Effect.UNBALANCES_DS,
    ),
    PerHead(
        "alibi_slopes",
        lambda score, slope, q, kv: score - slope * abs(q - kv),
        by_hand=True,
        axes=("sequences", "heads"),
        effects=Effect.TAKES_REGISTERS | Effect.RISES_TOWARD_DIAGONAL,
    ),
    PerHead(  # A sink is a key whose value is 0.
        "sinks",
        effects=Effect.UNBALANCES_DS,
        needs="delta",
        gradient=lambda rows, sink: -rows.xp.exp(sink - rows.lse - rows.lse_error) * rows.result,
    ),
    Option("bias", axes=("heads", "q", "kv"), effects=Effect.RISES_ANYWHERE, needs="d_bias"),
    Option("score_function", effects=~(Effect.NEEDS_SCORES | Effect.TAKES_A_TILE | Effect.RISES_ANYWHERE)),
    Option("mask_function", effects=Effect.TAKES_REGISTERS),
    Number("dropout_rate", within=(0, 1), off=0.0, effects=Effect.TAKES_REGISTERS | Effect.TAKES_A_TILE),
)
OPTIONS = {option.name: option for option in _OPTIONS}
NUMBERS = {option.name: option for option in _OPTIONS if isinstance(option, Number)}
PER_HEAD = {option.name: option for option in _OPTIONS if isinstance(option, PerHead)}


def options_on(spec: Any, extras: tuple[Any, ...]) -> list[Option]:
    """Those that a call's `Spec` and `Extras` turn on. Both types are made from the records."""

    def is_on(option: Option) -> bool:
        if option.axes is not None:
            return getattr(extras, option.name) is not None
        return getattr(spec, option.name) != getattr(option, "off", None)

    return list(filter(is_on, _OPTIONS))


class Traits(NamedTuple):
    """The properties of the options that are on. Kernels ask for these, never for an option by name."""

    needs_scores_in_backward: bool  # `Scores.to_qk` reads the scores, so hidden ones must be -inf by then.
    takes_registers: bool  # A consumer has none to spare for its producer.
    takes_a_tile: bool  # The backward holds one more tile of registers, which a `tight` kernel lacks.
    ds_is_d_bias: bool  # Only sums lie between `scale * Q K^T` and the bias, so both have one gradient.
    rows_of_ds_sum_to_zero: bool  # The gradient of `Q K^T` sums to 0 over a row's keys.
    rises_toward_diagonal: bool  # Scores are expected to grow as keys near the query's position.
    rises_anywhere: bool  # Any block of keys may hold scores far above those of the others.
    may_make_nan: bool  # The score of a padded query or key may become NaN.
    is_elementwise: bool  # A score follows from its `q·k` by hand, whatever its head and its positions.
    is_plain: bool  # No option changes a score or drops a weight, though some may hide keys.
    wants_row_gradient: bool  # The backward is to give `Gradients.d_slopes`,
    wants_delta: bool  # `Gradients.delta`,
    wants_d_bias: bool  # or `Gradients.d_bias`.


def traits(spec: Any, extras: Any) -> Traits:
    """Of a call's `Spec` and `Extras`."""
    options = options_on(spec, extras)
    effects = {effect for option in options for effect in option.effects}
    if spec.score_function is not None and "score" in derivative(spec.score_function, SCORE).arguments:
        effects.add(Effect.NEEDS_SCORES)
    if spec.score_function is not None and Effect.NEEDS_SCORES in effects:
        effects.add(Effect.TAKES_A_TILE)
    wanted = {option.needs for option in _OPTIONS if option.name in spec.learned}
    return Traits(
        needs_scores_in_backward=Effect.NEEDS_SCORES in effects,
        takes_registers=Effect.TAKES_REGISTERS in effects,
        takes_a_tile=Effect.TAKES_A_TILE in effects,
        ds_is_d_bias=not any(
            x.on_scores and (Effect.NEEDS_SCORES in x.effects or not x.by_hand) for x in options
        ),
        rows_of_ds_sum_to_zero=Effect.UNBALANCES_DS not in effects,
        rises_toward_diagonal=Effect.RISES_TOWARD_DIAGONAL in effects,
        rises_anywhere=Effect.RISES_ANYWHERE in effects,
        may_make_nan=Effect.MAKES_NAN in effects,
        is_elementwise=not (spec.functions or spec.dropout_rate or extras.shifts_scores)
        and all(x.by_hand and not (x.axes or x.uses_positions) for x in options if x.on_scores),
        is_plain=not (extras.shifts_scores or spec.dropout_rate or any(x.on_scores for x in options)),
        wants_row_gradient="d_slopes" in wanted,
        wants_delta="delta" in wanted,
        wants_d_bias="d_bias" in wanted,
    )
