"""The table of option cases. A new option needs a row, or `test_each_option_has_a_case` fails.

Each row makes a `Problem`, which runs forward and backward on every kernel set. `make test-gpu` has all of
`SPARSE`, and those of `SCORES` that are marked.
"""

import jax.numpy as jnp
import numpy as np
import pytest

from tests.support.problems import dense, documents, dropout, normal, packed, patchy_mask, slopes

interpret = pytest.mark.interpret
OFFSETS = [0, 5, 140, 140, 333], [0, 70, 205, 230, 500]


def case(name, problem, *marks):
    return pytest.param(problem, id=name, marks=marks)


def learning(**options):
    return options | {"learn": tuple(options)}


SCORES = [
    case("softcap", lambda: dense(300, 400, causal=True, softcap=2.0, dims=(128, 128))),
    case("softcap-fp16", lambda: dense(200, softcap=30.0, scale=1.0, dtype=jnp.float16)),
    case("softcap-scale", lambda: dense(200, softcap=1.5, **learning(scale=np.float32(-0.2)))),
    case("alibi", lambda: dense(333, 500, heads=(4, 2), causal=True, alibi_slopes=slopes(4))),
    case("alibi-both-ways", lambda: dense(500, batch=(2,), heads=(3, 3), alibi_slopes=slopes(2, 3))),
    case("alibi-negative", lambda: dense(100, 600, q_lengths=[3], q_offset=0, alibi_slopes=-slopes(1))),
    case(
        "alibi-learned",
        lambda: dense(200, heads=(2, 1), dtype=jnp.float16, **learning(alibi_slopes=slopes(2))),
    ),
    case(
        "sinks", lambda: dense(300, heads=(4, 2), causal=True, lse_gradient=True, **learning(sinks=normal(4)))
    ),
    case(
        "sinks-extreme", lambda: dense(70, heads=(3, 1), **learning(sinks=np.float32([-np.inf, 200, -200])))
    ),
    case("dropout", lambda: dense(300, 400, batch=(2,), heads=(4, 2), causal=True, **dropout(0.3))),
    case("dropout-of-all", lambda: dense(70, lse_gradient=True, **dropout(1.0))),
    case("deterministic", lambda: dense(1600, heads=(2, 1), deterministic=True)),
    case(
        "packed-mix",
        lambda: packed(
            *OFFSETS,
            tokens=(340, 505),
            heads=(2, 1),
            window=(100, 20),
            kv_starts=[3, 0, 0, 70],
            softcap=3.0,
            lse_gradient=True,
            **dropout(0.2),
            **learning(sinks=normal(2), alibi_slopes=slopes(4, 2)),
        ),
        pytest.mark.gpu_too,
    ),
]


SPARSE = [
    case("mask", lambda: dense(700, 1100, heads=(4, 2), mask=patchy_mask(4, 700, 1100))),
    case("mask-causal", lambda: dense(1700, causal=True, mask=patchy_mask(1700, 1700))),
    case("mask-of-keys", lambda: dense(200, 601, batch=(2, 2), mask=patchy_mask(2, 1, 1, 1, 601))),
    case("mask-of-queries", lambda: dense(601, 200, dims=(256, 256), mask=patchy_mask(601, 1))),
    case("mask-of-nothing", lambda: dense(200, mask=np.array(False))),
    case(
        "mask-left-padded",
        lambda: dense(600, batch=(2,), kv_starts=[77, 300], mask=patchy_mask(600, 600)),
    ),
    case(
        "segments",
        lambda: dense(
            1700,
            batch=(2,),
            heads=(4, 1),
            causal=True,
            segment_ids=documents([(1, 900), (2, 1), (3, 599), (0, 200)], [(64, 600), (32, 600), (-1, 500)]),
        ),
    ),
    case(
        "segments-that-recur",
        lambda: dense(
            300,
            700,
            segment_ids=(
                documents([(5, 140), (-3, 20), (2, 140)]),
                documents([(2, 300), (-3, 99), (5, 1), (2, 300)]),
            ),
            lse_gradient=True,
            **learning(sinks=normal(1)),
        ),
    ),
    case(
        "everything",
        lambda: dense(
            150,
            333,
            heads=(2, 1),
            q_lengths=[140],
            kv_starts=[5],
            kv_lengths=[330],
            q_offset=[170],
            window=(260, 30),
            segment_ids=(documents([(0, 100), (1, 50)]), documents([(0, 280), (1, 53)])),
            mask=normal(150, 333) < 1,
            softcap=4.0,
            alibi_slopes=slopes(2),
            **dropout(0.1),
            **learning(bias=normal(150, 333), sinks=normal(2), scale=np.float32(0.2)),
        ),
        interpret,
    ),
]
