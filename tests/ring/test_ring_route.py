"""The steps that a ring plans, against the whole mask."""

import itertools

import numpy as np
import pytest

import jaxflash
from jaxflash._ring import loop
from jaxflash._ring.route import Kind, Route, legs
from jaxflash._ring.steps import turns


def band(queries, keys, left, right, offset=0):
    distance = np.arange(queries)[:, None] + offset - np.arange(keys)
    return (distance <= (np.inf if left is None else left)) & (
        -distance <= (np.inf if right is None else right)
    )


def calls(route, backward=False):
    """For each step its shift, and each device's calls, as `(queries, keys, the scores that they see)`."""
    shift = 0
    for leg in legs(route, backward):
        for step in range(leg.steps):
            made = [[] for _ in range(route.devices)]
            for (kind, *tables), device in itertools.product(leg.slots, range(route.devices)):
                needed, top, left, offset, _ = (table[step, device] for table in tables)
                assert kind.shifted or not offset
                if needed:
                    rows = top + np.arange(kind.queries), left + np.arange(kind.keys)
                    made[device].append((*rows, band(*kind[:4], offset)))
            yield shift, made
            shift += leg.onward


@pytest.mark.parametrize("zigzag", [False, True])
@pytest.mark.parametrize("devices", [1, 2, 3, 4, *(pytest.param(n, marks=pytest.mark.slow) for n in (5, 8))])
def test_each_score_is_computed_once_and_no_call_or_step_is_idle(devices, zigzag):
    tokens, bounds = np.arange(4 * devices), (None, 0, 1, 2, 3, 4, 5, 9, 14, 15, 31)
    shards = (jaxflash.to_zigzag(tokens, devices, 0) if zigzag else tokens).reshape(devices, 4)
    for left, right, backward in itertools.product(bounds, bounds, (False, True)):
        counts = np.zeros((tokens.size, tokens.size), int)
        for shift, made in calls(Route(devices, 4, 4, left, right, zigzag), backward):
            assert any(made)
            for device in range(devices):
                for queries, keys, seen in made[device]:
                    assert seen.any()
                    counts[np.ix_(shards[device][queries], shards[device - shift][keys])] += seen
        np.testing.assert_array_equal(counts, band(*counts.shape, left, right), f"window {left, right}")


def test_zigzag_order_gives_every_device_the_same_work_in_every_step():
    def work(zigzag):
        route = Route(8, 16, 16, right=0, zigzag=zigzag)
        return np.array([[sum(x[2].sum() for x in own) for own in made] for _, made in calls(route)])

    balanced, plain = work(True), work(False)
    assert balanced.tolist() == [[16 * 17 // 2] * 8] + [[16 * 16 // 2] * 8] * 7
    assert plain.max(1).sum() > 1.8 * balanced.max(1).sum()  # A step lasts as long as its slowest device.


@pytest.mark.parametrize(("zigzag", "rows"), [(False, 16), (True, 8)])
def test_a_causal_ring_makes_one_causal_call_and_then_only_full_ones(zigzag, rows):
    first, *others = legs(Route(8, 16, 16, right=0, zigzag=zigzag), backward=True)
    assert [slot.kind for slot in first.slots] == [Kind(16, 16, right=0)]
    assert {slot.kind for leg in others for slot in leg.slots} == {Kind(rows, rows)}
    branches = any(not isinstance(turn.needed, int) for leg in others for turn in turns(leg.slots, 0, 0))
    assert branches != zigzag


@pytest.mark.parametrize(
    ("window", "zigzag", "shifts"),
    [
        ((0, 0), False, [0]),
        ((16, 0), False, [0, 1]),
        ((17, 0), False, [0, 1, 2]),
        ((3, 20), False, [0, 1, 62, 63]),
        ((8, 0), True, [0, 1, 63]),
    ],
)
def test_a_window_leaves_steps_out(window, zigzag, shifts):
    assert [shift for shift, _ in calls(Route(64, 16, 16, *window, zigzag))] == shifts


def test_a_longer_ring_has_no_longer_program():
    for window, zigzag in itertools.product([(None, 0), (100, 100)], (False, True)):
        short, long = (legs(Route(devices, 16, 16, *window, zigzag), True) for devices in (32, 64))
        assert [len(leg.slots) for leg in short] == [len(leg.slots) for leg in long]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_a_parcel_keeps_every_bit(dtype):
    noise = np.random.default_rng(0).integers(0, 256, (2, 64, 3, 64), np.uint8)  # With NaN of many kinds.
    arrays = noise[0].view(dtype), None, noise[1].view(np.float32)
    parcel = loop.pack(arrays)
    first, nothing, second = loop.unpack(parcel, arrays)
    assert parcel.nbytes == noise.nbytes and nothing is None
    assert np.asarray(first).tobytes() + np.asarray(second).tobytes() == noise.tobytes()
