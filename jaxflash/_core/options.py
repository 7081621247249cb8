"""Each option of a call, defined once."""

from typing import NamedTuple

from jaxflash._core.scores import is_linear
from jaxflash._core.spec import Extras, Spec


class Traits(NamedTuple):
    """What kernels need to know of the options that are on. They ask this, and never for an option by name.

    Attributes:
        needs_scores_in_backward: `Scores.to_qk` reads the scores, so hidden ones must be -inf by then.
        takes_registers: a consumer has none to spare for its producer.
        rows_of_ds_sum_to_zero: the gradient of `Q K^T` sums to 0 over a row's keys.
        rises_toward_diagonal: scores are expected to grow as keys near the query's position.
        rises_anywhere: any block of keys may hold scores far above those of the others.
        may_make_nan: the score of a padded query or key may become NaN.
        wants_row_gradient: the backward is to give `Gradients.d_slopes`.
        wants_delta: likewise `Gradients.delta`.
        wants_d_bias: likewise `Gradients.d_bias`.
    """

    needs_scores_in_backward: bool
    takes_registers: bool
    rows_of_ds_sum_to_zero: bool
    rises_toward_diagonal: bool
    rises_anywhere: bool
    may_make_nan: bool
    wants_row_gradient: bool
    wants_delta: bool
    wants_d_bias: bool


def traits(spec: Spec, extras: Extras) -> Traits:
    capped, sloped = spec.softcap is not None, extras.alibi_slopes is not None
    return Traits(
        needs_scores_in_backward=not is_linear(spec),
        takes_registers=capped or sloped or bool(spec.dropout_rate or spec.functions),
        rows_of_ds_sum_to_zero=not capped and extras.sinks is None,
        rises_toward_diagonal=sloped or spec.score_function is not None,
        rises_anywhere=extras.bias is not None,
        may_make_nan=spec.score_function is not None,
        wants_row_gradient="alibi_slopes" in spec.learned,
        wants_delta="sinks" in spec.learned,
        wants_d_bias="bias" in spec.learned,
    )
