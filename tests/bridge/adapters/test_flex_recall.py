"""A function is not traced twice, and yet no change to what it reads goes unnoticed."""

import functools
import math
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import and_masks, create_block_mask, noop_mask, or_masks

from torch_bridge._adapters.flex import blocks, closures, recall
from torch_bridge._adapters.flex.checks import check
from torch_bridge._adapters.flex.tape import Traced
from torch_bridge._adapters.flex.tracing import trace_mask, trace_score

CPU, SIZES = torch.device("cpu"), (2, 4, 8, 8)
FACTOR, KNOWN = 1, {}


@pytest.fixture(autouse=True)
def nothing_is_remembered():
    KNOWN.clear()


def recalled(function, trace=trace_score):
    return Traced(*recall.recalled(KNOWN, function, lambda watch: trace(function, CPU, SIZES, around=watch)))


class Layer(torch.nn.Module):
    def __init__(self, window=3):
        super().__init__()
        self.table = torch.nn.Parameter(torch.ones(4))
        self.config = types.SimpleNamespace(window=window, factors=[1.0])

    def distance(self, q, kv):
        return (q - kv).clamp(max=self.config.window)

    def score_mod(self, s, b, h, q, kv):
        return s * self.config.factors[0] + self.table[h] * self.distance(q, kv)

    @property
    def window(self):
        return self.config.window


def steady_functions():
    table, ids, window, options = torch.ones(4, 8), torch.arange(8), 3, {"cap": np.float32(2)}

    def near(b, h, q, kv, reach=2):
        return (abs(q - kv) <= max(window, reach)) & (ids[q] == ids[kv.clamp(max=len(ids) - 1)])

    return [
        (trace_mask, and_masks(noop_mask, or_masks(near, functools.partial(near, reach=5)))),
        (
            trace_score,
            lambda s, b, h, q, kv: F.softplus(s) * math.log(table.shape[0]) + table[h, q].to(s.dtype),
        ),
        (trace_score, lambda s, b, h, q, kv: torch.where(q > kv, s / options["cap"], -float("inf"))),
        (trace_score, lambda s, *_: sum(s**n for n in range(window))),
        (trace_score, Layer().score_mod),
    ]


@pytest.mark.parametrize("number", range(5))
def test_a_new_closure_over_new_tensors_is_not_traced(number, monkeypatch):
    monkeypatch.setattr(closures, "ALIGNMENT", 1)
    first = recalled(*steady_functions()[number][::-1])
    trace, function = steady_functions()[number]
    again, fresh = recalled(function, trace), trace(function, CPU, SIZES)
    assert again.graph is first.graph and again.graph == fresh.graph
    assert [*map(id, again.tensors)] == [*map(id, fresh.tensors)]


def in_a_cell(first, second, use=lambda s, x: s * x):
    def change():
        nonlocal first
        first = second

    return lambda s, *_: use(s, first), change


def in_a_tensor(use):
    x = torch.tensor(1)
    return lambda s, *_: use(s, x), lambda: x.data.add_(1)


def in_a_layer(make, change):
    layer = Layer()
    return make(layer), lambda: change(layer)


def in_a_function(name, value):
    def function(s, b, h, q, kv, a=1, *, c=1):
        return s * a + c

    return function, lambda: setattr(function, name, value)


def in_a_global(**entries):
    namespace = {"FACTOR": 1}
    function = types.FunctionType((lambda s, *_: sum(s * FACTOR for _ in "xy") + abs(s)).__code__, namespace)
    return function, lambda: namespace.update(entries)


def counting():
    counts = [0]

    def function(s, *_):
        counts[0] += 1
        return s * counts[0]

    return function, lambda: None


def through_an_alias():
    x = torch.ones(())
    x.factor = 1

    def function(s, *_):
        alias = x
        return s * alias.factor

    return function, lambda: setattr(x, "factor", 2)


def widen(layer):
    layer.config.window += 1


ONE, OTHER = torch.ones(3), torch.zeros(3)
CHANGES = {
    "a number": lambda: in_a_cell(1, 2),
    "its type": lambda: in_a_cell(1, 1.0),
    "the sign of 0": lambda: in_a_cell(0.0, -0.0),
    "a function": lambda: in_a_cell(torch.sin, torch.cos, lambda s, f: f(s)),
    "a dtype": lambda: in_a_cell(torch.ones(()), torch.ones(()).double()),
    "a shape": lambda: in_a_cell(ONE, torch.ones(4), lambda s, x: s * len(x)),
    "which tensors are one": lambda: in_a_cell(
        (ONE, ONE), (ONE, OTHER), lambda s, x: (s * x[0] - x[1]).sum()
    ),
    "a flag of a tensor": lambda: in_a_cell(
        ONE, torch.ones(3, requires_grad=True), lambda s, x: s * x.requires_grad
    ),
    "a global": lambda: in_a_global(FACTOR=2),
    "a builtin": lambda: in_a_global(abs=torch.neg),
    "a default": lambda: in_a_function("__defaults__", (2,)),
    "a keyword's default": lambda: in_a_function("__kwdefaults__", {"c": 2}),
    "the code": lambda: in_a_function("__code__", (lambda s, b, h, q, kv, a, *, c: s).__code__),
    "an attribute": lambda: in_a_layer(lambda x: x.score_mod, widen),
    "a list": lambda: in_a_layer(lambda x: x.score_mod, lambda x: x.config.factors.insert(0, 2.0)),
    "a parameter": lambda: in_a_layer(
        lambda x: x.score_mod, lambda x: setattr(x, "table", torch.nn.Parameter(torch.zeros(4)))
    ),
    "a method": lambda: in_a_layer(lambda x: x.score_mod, lambda x: setattr(x, "distance", torch.add)),
    "a property": lambda: in_a_layer(lambda x: lambda s, *_: s * x.window, widen),
    "getattr": lambda: in_a_layer(lambda x: lambda s, *_: s * getattr(x.config, "window", 0), widen),
    "either of two": lambda: in_a_layer(
        lambda x: lambda s, *_: s * (x if FACTOR else s).config.window, widen
    ),
    "an attribute of a tensor": through_an_alias,
    "a count of its own": counting,
    "item": lambda: in_a_tensor(lambda s, x: s * x.item()),
    "tolist": lambda: in_a_tensor(lambda s, x: s * x.tolist()),
    "if": lambda: in_a_tensor(lambda s, x: s if x > 1 else -s),
    "math": lambda: in_a_tensor(lambda s, x: s * math.exp(x)),
    "an index of a list": lambda: in_a_tensor(lambda s, x: s * (1, 2, 3)[x]),
    "the end of a slice": lambda: in_a_tensor(lambda s, x: (s * ONE)[:x].sum()),
    "work of PyTorch's": lambda: in_a_tensor(lambda s, x: s * x.exp()),
    "chance": lambda: (lambda s, *_: s * torch.rand(()), lambda: None),
}


def outcome(traced):
    return traced.graph, [x.tolist() for x in traced.tensors]


@pytest.mark.parametrize("name", CHANGES)
def test_no_change_goes_unnoticed(name):
    function, change = CHANGES[name]()
    recalled(function)
    before = outcome(recalled(function))
    change()
    assert outcome(recalled(function)) != before


def checked(rows, score_mod=None, block_mask=None):
    q, listed = torch.zeros(1, rows, 1, 8), block_mask and blocks.read(block_mask, (1, 1, rows, rows))
    return check({"q": q, "k": q, "v": q, "score_mod": score_mod, "mask_mod": None, "listed": listed})


def test_new_lengths_are_checked_against_the_tensors():
    def function(s, b, h, q, kv):
        return s + ONE[q]

    assert checked(3, function)[0] is checked(3, function)[0]
    with pytest.raises(IndexError, match="by q"):
        checked(4, function)


@pytest.mark.parametrize(
    ("mask_mod", "tables"), [(lambda b, h, q, kv: q >= kv, 0), (lambda b, h, q, kv: q.lgamma() > kv, 2)]
)
def test_a_block_masks_lists_are_read_in_each_call(mask_mod, tables, monkeypatch):
    monkeypatch.setattr(closures, "ALIGNMENT", 1)
    mask = create_block_mask(mask_mod, 1, 1, 8, 8, "cpu")
    mask.kv_num_blocks.data.zero_()
    assert not checked(8, block_mask=mask)[1][3].any()
    mask.kv_num_blocks.data.fill_(1)
    kinds, *others = checked(8, block_mask=mask)[1][3:]
    assert kinds.all() and len(others) == tables
