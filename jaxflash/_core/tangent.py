"""The maths of forward mode, as every kernel set traces it. A prime marks a tangent.

    for j in blocks of keys:
        P = exp(S - lse);  W = P * S',  where S' follows from Q' K_j^T + Q K'_j^T
        O += P V_j;  O' += W V_j + P V'_j;  row_sum += rowsum(P);  lse' += rowsum(W)
    O' -= lse' * O

The last step cancels whatever all keys of a row share, which is large when time moves every token of a
diffusion model alike. The forward's rounded output would leave its error times lse'. So O is summed again, at
the cost of a sixth matmul, and the row sums are those of P and W as the matmuls take them, after rounding.
"""

import jax
import jax.numpy as jnp

from jaxflash._core import softmax
from jaxflash._core.scores import Scorer, Scores


def weighted(scorer: Scorer, scores: Scores, p: jax.Array, qk_dot: jax.Array) -> jax.Array:
    """W, from the tangent of `Q K^T`. The options' chain rule is that of the backward."""
    return scores.to_qk(p) * (qk_dot * scorer.scale)


def with_sink(
    row_sum: jax.Array, sink: jax.Array | None, shift: jax.Array, origin: jax.Array | None
) -> jax.Array:
    """Adds the sink's weight. A huge one's is coarse, and must not vanish if it is the row's only weight."""
    if sink is None:
        return row_sum
    exponent = (sink if origin is None else sink - origin) * softmax.TWO.unit + shift
    return row_sum + jnp.exp2(jnp.clip(exponent, -100.0, 100.0))


def conclude(
    scorer: Scorer, out: jax.Array, out_dot: jax.Array, row_sum: jax.Array, lse_dot: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """`(O', lse')`, from the sums. `row_sum` is 1 but for rounding. Rows without keys come as NaN."""
    lse_dot /= row_sum
    out_dot -= softmax.across(lse_dot, out) * out
    return out_dot * softmax.across(scorer.gain(1 / row_sum), out), lse_dot
