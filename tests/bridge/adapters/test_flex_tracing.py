"""Mask and score functions, traced and evaluated in JAX, against the same functions in PyTorch."""

import functools
import itertools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import and_masks, noop_mask, or_masks

from jaxflash._api.checks import functions
from jaxflash._base.broadcast import Broadcast
from jaxflash._score_ir.derivatives import derivative
from jaxflash._score_ir.graph import INDICES, SCORE
from jaxflash._score_ir.intervals import everywhere
from tests.support.accuracy import AS_WRITTEN, EPS32, assert_within_rule, largest, on_cpu
from tests.support.tensors import DEVICE, to_numpy
from torch_bridge._adapters.flex.aten_to_jax import OPERATIONS
from torch_bridge._adapters.flex.evaluation import evaluate
from torch_bridge._adapters.flex.tracing import trace_mask, trace_score

CPU = torch.device("cpu")
GRID = itertools.product((-2.5, -1.0, -0.3, 0.0, 0.5, 1.0, 3.25), (-7, -4, -1, 0, 2, 6), (-3, -1, 2, 5))
SCORES, LEFT, RIGHT = map(torch.tensor, zip(*GRID, strict=True))
TABLE = torch.linspace(-2, 3, 8 * 6).reshape(8, 6)
CUBE = torch.linspace(-1, 1, 8 * 6 * 6).reshape(8, 6, 6)
POINTS = torch.arange(24).reshape(8, 3) * 5 % 7
FLAGS, BYTES, HALVES = TABLE > 0.4, (POINTS * 40).byte(), (TABLE * 1.37).bfloat16()
EDGES, SINGLE, DOUBLES = torch.tensor([-4, 0, 1, 5]), torch.tensor(0.7), TABLE.double()


def edited_in_place(s, i, j):
    mask, total = i > 0, s * 2
    alias = total
    mask &= j > 0
    mask |= i == -4
    mask ^= s > 0
    total += i
    total.mul_(j).clamp_(max=4)
    i = i + 0
    i //= j
    i <<= 2
    return mask, alias, i, mask.clone().logical_not_()


def unpacked(s, i, j):
    x, y, z = POINTS[i]
    return [x - y * z]


def without_gradient(s, i, j):
    with torch.no_grad():
        factor = s * 2
    return [s * factor]


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x)
    backward = staticmethod(lambda ctx, dx: -dx / 2)


class Gated(torch.autograd.Function):
    """Its backward is not the derivative of its forward."""

    @staticmethod
    def forward(ctx, x, limit, y):
        ctx.save_for_backward(x, y)
        ctx.limit = limit
        return x.round() * y

    @staticmethod
    def backward(ctx, d_out):
        x, y = ctx.saved_tensors
        return torch.where(x.abs() < ctx.limit, d_out * y, 0.0), None, d_out * x - d_out


@torch.library.custom_op("jaxflash_tests::steep", mutates_args=())
def steep(x: torch.Tensor) -> torch.Tensor:
    return torch.where(x > 0, x.sin(), 0.5)


steep.register_autograd(lambda ctx, dx: 3 * dx)


def with_backwards(s, i, j):
    edited = Reversed.apply(s * 2) * 1
    edited += s
    return (
        Reversed.apply(s),
        Reversed.apply(Reversed.apply(s)) * s,
        Gated.apply(s, 2, s * j),
        Gated.apply(s, 2, SINGLE) + Gated.apply(TABLE[i, j], 1, torch.where(i > 0, s, 1.0)),
        Gated.apply(i / 2, 2, j / 2) + s,
        steep(s * 2) * s + steep(i / 2),
        edited,
    )


def each(names, *operands):
    return [getattr(torch, name)(*operands) for name in names.split()]


# Each takes a score and two integers of either sign, the second of which is not 0.
EXPRESSIONS = {
    "arithmetic": lambda s, i, j: (s + i, 2 - s, i - j, i * j, -s, -i, 3 * s, s / j, 2 / (s + 9)),
    "alpha": lambda s, i, j: (torch.add(s, i, alpha=2), torch.sub(i, j, alpha=3), torch.rsub(s, j, alpha=2)),
    "backwards": with_backwards,
    "true division": lambda s, i, j: (i / j, i / 4, 3 / j, torch.true_divide(i, j)),
    "floor division": lambda s, i, j: (
        i // j,
        i // -3,
        7 // j,
        s // j,
        i // 1.5,
        i.div(j, rounding_mode="floor"),
    ),
    "truncation": lambda s, i, j: (i.div(j, rounding_mode="trunc"), s.div(0.75, rounding_mode="trunc")),
    "remainders": lambda s, i, j: (i % j, i % 4, i % -4, 5 % j, s % j, s % 0.75, i.fmod(j), s.fmod(-0.75)),
    "powers": lambda s, i, j: (s**2, i**3, (s + 4) ** -2, (s + 4) ** 0.5, 2**s, 2.0**i, 2**i, j**i, i**2.0),
    "comparisons": lambda s, i, j: (
        i == j,
        i != j,
        i < s,
        s <= 0.5,
        i > 1.5,
        j >= 2,
        s == -0.3,
        (i > 0) == 1,
    ),
    "bits": lambda s, i, j: (i & j, i | 5, i ^ j, ~i, i << 2, i >> 1, 1 << j.abs(), 3 & i),
    "named shifts": lambda s, i, j: each("bitwise_left_shift bitwise_right_shift", i, j.abs()),
    "logic": lambda s, i, j: (*each("logical_and logical_or logical_xor", i, s), s.logical_not(), ~(i > j)),
    "booleans": lambda s, i, j: (
        (i > 0) + (j > 0),
        (i > 0) * (j > 0),
        (i > 0) + 1,
        s * (i > 0),
        True & (i > 0),
    ),
    "any real": lambda s, i, j: each("exp exp2 expm1 sin cos tan atan sinh cosh tanh asinh sigmoid", s),
    "erf": lambda s, i, j: (s.erf(), F.gelu(s)),
    "positive": lambda s, i, j: each("log log2 log10 log1p sqrt rsqrt reciprocal acosh", s + 4),
    "within one": lambda s, i, j: each("asin acos atanh", s / 4),
    "integers to floats": lambda s, i, j: each("exp2 log sqrt tanh", j.abs()),
    "two reals": lambda s, i, j: (*each("atan2 logaddexp", s, j.float()), torch.lerp(s, i.float(), 0.3)),
    "rounding": lambda s, i, j: (
        *each("floor ceil trunc round frac sign sgn", s),
        *each("floor round sign", i),
    ),
    "kinks": lambda s, i, j: (s.abs(), abs(i), s.relu(), F.leaky_relu(s, 0.2), F.hardtanh(s), s.square()),
    "activations": lambda s, i, j: (F.silu(s), F.gelu(s, approximate="tanh"), F.softplus(s, 2, 5)),
    "more activations": lambda s, i, j: (
        F.elu(s, 0.5),
        F.selu(s),
        F.logsigmoid(s * 30),
        s.addcmul(s, s, value=2),
    ),
    "replaced values": lambda s, i, j: ((i / (j + 1)).nan_to_num(), (i / (j + 1)).nan_to_num(1, 2, 3)),
    "clamps": lambda s, i, j: (
        s.clamp(-1, 1),
        i.clamp(min=0),
        i.clamp(max=1.5),
        i.clip(3, 1),
        s.clamp(min=j),
    ),
    "bounds": lambda s, i, j: (s.clamp_min(0), i.clamp_max(j), *each("maximum minimum max min", s, j)),
    "where": lambda s, i, j: (
        torch.where(i > j, s, -math.inf),
        torch.where(i > j, 1, 0.5),
        torch.where(i > j, i, s),
        torch.where(i > j, True, False),
        torch.where(condition=i > j, input=s, other=0.0),
        s.where(i > j, SINGLE),
        s.masked_fill(i > j, -1e9),
    ),
    "special values": lambda s, i, j: each("isnan isinf isfinite isposinf isneginf", (s / i).detach()),
    "casts": lambda s, i, j: (
        s.long(),
        s.bool(),
        i.float(),
        i.int() + j,
        s.double(),
        i.type_as(s),
        i.to(s.device),
    ),
    "narrow types": lambda s, i, j: (BYTES[i, 0] * 3, BYTES[i, 0] - j, HALVES[i, j] * j, HALVES[i, j] + s),
    "rounded scores": lambda s, i, j: (s.bfloat16() * 3, s.half() + 1, HALVES[i, j] == -2.74),
    "new tensors": lambda s, i, j: (
        i.new_ones(()),
        i.new_zeros((), dtype=torch.bool),
        s.new_full((), 2.5),
        torch.zeros_like(s),
        torch.ones_like(i, dtype=torch.bool),
        torch.full_like(i, 3),
        s + torch.tensor(2.0, device=s.device),
    ),
    "NumPy's numbers": lambda s, i, j: (s * np.float32(0.1), i + np.int64(2), s * np.sqrt(2)),
    "lookups": lambda s, i, j: (
        TABLE[i, j],
        TABLE[i][j],
        TABLE[2, j],
        TABLE[..., j][i],
        FLAGS[i, j],
        TABLE[i, -1],
    ),
    "chained lookups": lambda s, i, j: (
        CUBE[i][0][j],
        CUBE[i, :, 1][j],
        CUBE[..., j, :][i][-1],
        CUBE[i].select(-2, 3)[j],
        CUBE[i].select(1, 3)[j],
        CUBE[i][j][None, 1:3].sum(),
        CUBE[i][j][[0, 2]].sum(),
        torch.ops.aten.alias(CUBE[i, j])[0],
    ),
    "nested lookups": lambda s, i, j: (TABLE[POINTS[i, 0], j.int()], DOUBLES[i, j] * s, SINGLE * s),
    "embedding": lambda s, i, j: (F.embedding(i.abs(), TABLE)[j], F.embedding(i.abs(), TABLE, 2)[j]),
    "searches": lambda s, i, j: (
        torch.bucketize(i, EDGES),
        torch.bucketize(s, EDGES, right=True),
        torch.searchsorted(EDGES, i),
        torch.searchsorted(EDGES, i, side="right"),
        torch.isin(i, EDGES),
        torch.isin(i, EDGES, invert=True),
    ),
    "reductions": lambda s, i, j: (
        *each("sum prod mean amax amin max min", TABLE[i] * (s + 0.1)),
        FLAGS[i].sum(-1),
    ),
    "vectors": lambda s, i, j: (
        ((POINTS[i] - POINTS[j]).abs() <= 3).all(),
        (POINTS[i] == POINTS[j]).any(dim=0),
        TABLE[i].dot(TABLE[j] * s),
        TABLE[i][1:5:2].sum(0, keepdim=True),
        TABLE[i].narrow(-1, 2, 3).sum(),
        TABLE[i][POINTS[j] % 6].sum(),
        torch.stack([i, j]).amax(0),
        torch.cat([s.view(1), TABLE[i]]).sum(),
    ),
    "norms": lambda s, i, j: [torch.linalg.vector_norm(TABLE[i] * s, order) for order in (0, 1, 2, math.inf)],
    "shapes": lambda s, i, j: (
        s.unsqueeze(0).squeeze(),
        s[None].expand(3).sum(),
        s.reshape(1, 1),
        s.detach() * s,
    ),
    "in place": edited_in_place,
    "unpacking": unpacked,
    "no_grad": without_gradient,
}


def in_torch(expression, dtype):
    """Each result on the grid, and its slope in the score."""
    scores = SCORES.to(dtype, copy=True).requires_grad_()
    rows = [expression(*point) for point in zip(scores, LEFT, RIGHT, strict=True)]
    for column in map(torch.stack, zip(*rows, strict=True)):
        slope = torch.zeros_like(scores)
        if column.requires_grad:
            try:
                (slope,) = torch.autograd.grad(
                    column.sum(), scores, retain_graph=True, materialize_grads=True
                )
            except RuntimeError as error:
                if not re.search("derivative for .*floor_divide.* is not implemented", str(error)):
                    raise
        yield column.detach().flatten(), slope


def traced(expression, number, device=CPU):
    return trace_score(lambda s, b, h, i, j: expression(s, i, j)[number], device)


def in_jax(graph, tensors):
    return functools.partial(evaluate, graph, [jnp.asarray(to_numpy(x)) for x in tensors])


def on_grid(node, arrays):
    """A node of jaxflash's own graph, which is what the kernels get."""
    known = dict(zip((SCORE, *INDICES), map(to_numpy, (SCORES, *[LEFT.int()] * 3, RIGHT.int())), strict=True))
    tables = [Broadcast(jnp.ravel(x)[None], (), ()) for x in arrays]
    return jnp.broadcast_to(everywhere(node, tables, 0, known), SCORES.shape)


def as_score(function):
    """Its values and slopes on the grid, as floats."""
    node, arrays = functions.trace_score(lambda *point: function(*point).astype(np.float32))
    return on_grid(node, arrays), on_grid(derivative(node, SCORE), arrays)


def as_mask(function):
    return on_grid(*functions.trace_mask(in_jax(*trace_mask(function, CPU)))).tolist()


def rounding(name, dtype):
    """Libraries differ in their transcendental functions, and the kernels never round to 16 bits."""
    if not dtype.is_floating_point:
        return 0
    return max((64 if name == "erf" else 8) * EPS32, torch.finfo(dtype).eps)


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_values_slopes_and_dtypes_are_pytorchs(name):
    expression = EXPRESSIONS[name]
    expected = list(in_torch(expression, torch.float32))
    with on_cpu():
        translated = [in_jax(*traced(expression, number)) for number in range(len(expected))]
        results = jax.jit(lambda: [*map(as_score, translated)], compiler_options=AS_WRITTEN)()
    for number, (function, actual, wanted) in enumerate(zip(translated, results, expected, strict=True)):
        dtype = jax.eval_shape(function, np.float32(0), *[np.int32(0)] * 4).dtype
        assert dtype == jax.dtypes.canonicalize_dtype(to_numpy(wanted[0]).dtype), number
        for what, x, y in zip(("value", "slope"), actual, map(to_numpy, wanted), strict=True):
            floor = rounding(name, wanted[0].dtype) * largest(y)
            assert_within_rule(x, y, y, floor=floor, name=f"{what} {number}")


def test_the_expressions_meet_every_translation():
    met = set()
    for expression in EXPRESSIONS.values():
        graph, _ = trace_score(lambda s, b, h, i, j, f=expression: f(s, i, j)[0], CPU)
        met |= {node.name for node in graph.nodes}
    assert set(OPERATIONS) - met == set()


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_graphs_are_the_same_without_autograd(mode):
    for name, expression in EXPRESSIONS.items():
        if name not in ("no_grad", "backwards"):
            with mode():
                graph = traced(expression, 0).graph
            assert graph == traced(expression, 0).graph, name


def test_pytorchs_own_masks():
    near, later = (lambda b, h, i, j: (i - j).abs() < 3), (lambda b, h, i, j: i >= j)
    for mask in noop_mask, and_masks(near, later), or_masks(near, and_masks(later, noop_mask)), or_masks():
        assert as_mask(mask) == [bool(mask(i, i, i, j)) for i, j in zip(LEFT, RIGHT, strict=True)]


def test_a_mask_may_start_from_a_plain_tensor():
    def mask(b, h, i, j):
        seen = torch.ones((), dtype=torch.bool)
        seen &= i >= j
        return seen

    assert as_mask(mask) == (LEFT >= RIGHT).tolist()


def test_only_the_structure_and_the_constants_tell_graphs_apart():
    def graph(constant, table=TABLE):
        return trace_score(lambda s, b, h, i, j: s * constant + table[i, j], CPU).graph

    assert len({graph(2.0), graph(2.0), graph(2.0, TABLE + 1), graph(2.0, torch.zeros(3, 9))}) == 1
    assert graph(math.nan) == graph(float("nan"))
    assert len({graph(x) for x in (0, 0.0, -0.0, False, 1, 1.0, True, 1 + 1e-9, -1, -2)}) == 10


def test_a_chain_of_lookups_reads_one_value():
    graph, tensors = trace_score(lambda s, b, h, i, j: s + CUBE[b][..., j][i], CPU)
    node, _ = functions.trace_score(in_jax(graph, tensors))
    assert [x.op for x in node.nodes()].count("read") == 1


def test_work_on_closed_over_tensors_alone_stays_in_pytorch():
    weights = torch.ones(4, requires_grad=True)
    graph, (tensor,) = trace_score(lambda s, b, h, i, j: s + weights.cumsum(0)[h], CPU)
    assert [node.name for node in graph.nodes] == ["closed_over", "index", "add"]
    assert torch.autograd.grad(tensor.sum(), weights)[0].tolist() == [4, 3, 2, 1]


@pytest.mark.parametrize("device", ["meta", DEVICE])
def test_tracing_reads_no_values(device):
    table, layer = TABLE.to(device), torch.tensor(2, device=device)
    _, tensors = trace_score(lambda s, b, h, i, j: s + table[layer, j] * (i > layer), torch.device(device))
    assert [x is y for x, y in zip(tensors, (table, layer), strict=True)] == [True, True]


class Clipped(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 1)
    backward = staticmethod(lambda ctx, dx: dx.clamp(-1, 1))


class Shifted(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 1)
    backward = staticmethod(lambda ctx, dx: dx + 1)


class InPlace(Reversed):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)


@torch.library.custom_op("jaxflash_tests::through_numpy", mutates_args=())
def through_numpy(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.numpy() + 1)


@torch.library.custom_op("jaxflash_tests::on_one_device", mutates_args=(), device_types="cpu")
def on_one_device(x: torch.Tensor) -> torch.Tensor:
    return x + 1


def through_a_view(s, b, h, i, j):
    row = TABLE[i] * 1
    row[0].add_(s)
    return row.sum()


def assigning(s, b, h, i, j):
    row = torch.zeros(2)
    row[0] = s
    return row.sum()


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda s, b, h, i, j: torch.lgamma(s), NotImplementedError, "score_mod uses aten.lgamma"),
        (lambda s, b, h, i, j: s + torch.rand_like(s), NotImplementedError, "aten.rand_like"),
        (lambda s, b, h, i, j: TABLE[i].max(0).values, NotImplementedError, "aten.max.dim"),
        (lambda s, b, h, i, j: TABLE[i][FLAGS[j]].sum(), NotImplementedError, "neither int32 nor int64"),
        (lambda s, b, h, i, j: TABLE[:, POINTS[i]].sum(), NotImplementedError, "vectors and slices"),
        (lambda s, b, h, i, j: Clipped.apply(s), NotImplementedError, "ClippedBackward.*not linear"),
        (lambda s, b, h, i, j: Shifted.apply(s), NotImplementedError, "ShiftedBackward.*not linear"),
        (lambda s, b, h, i, j: InPlace.apply(s * 1), NotImplementedError, "edits an input"),
        (lambda s, b, h, i, j: Reversed.apply(TABLE[i] * s).sum(), NotImplementedError, "on vectors"),
        (lambda s, b, h, i, j: through_numpy(s), NotImplementedError, "uses numpy"),
        (lambda s, b, h, i, j: on_one_device(s), NotImplementedError, "uses jaxflash_tests.on_one_device"),
        (lambda s, b, h, i, j: torch.zeros(()).add_(s), NotImplementedError, "in place with add_"),
        (through_a_view, NotImplementedError, "through another view"),
        (assigning, NotImplementedError, "assignment to an index"),
        (lambda s, b, h, i, j: s if i > j else -s, RuntimeError, "reads a value.*torch.where"),
        (lambda s, b, h, i, j: s * max(i, j), RuntimeError, "reads a value"),
        (lambda s, b, h, i, j: s * [1, 2][h], RuntimeError, "reads a value"),
        (lambda s, b, h, i, j: math.exp(s), RuntimeError, "reads a value"),
        (lambda s, b, h, i, j: TABLE[0, i : i + 2].sum(), RuntimeError, "reads a value"),
        (lambda s, b, h, i, j: s + TABLE[i], ValueError, r"one value, but returned shape \[6\]"),
        (lambda s, b, h, i, j: None, TypeError, "must return a tensor"),
        (TABLE, TypeError, "score_mod must be a function"),
    ],
)
def test_errors_say_what_the_function_did(function, error, message):
    with pytest.raises(error, match=message):
        trace_score(function, CPU)


def test_a_mask_must_be_boolean():
    with pytest.raises(TypeError, match="mask_mod must return a boolean"):
        trace_mask(lambda b, h, i, j: i - j, CPU)


def test_a_value_does_not_outlive_its_call():
    kept = []
    trace_score(lambda s, *_: kept.append(s * 2) or s, CPU)
    with pytest.raises(RuntimeError, match="kept from another call"):
        trace_score(lambda s, *_: s + kept[0], CPU)


def test_an_integer_constant_must_fit_32_bits():
    with pytest.raises(ValueError, match="32 bits, but one uses 2654435761"):
        as_mask(lambda b, h, i, j: i * 2654435761 % 7 == 0)
