"""What a ring's compiled program moves, when it does so, and how much memory it takes."""

import functools
import importlib.util
import re
from typing import NamedTuple

import jax
import numpy as np
import pytest
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding

from jaxflash._aot import compiler
from tests.support.accuracy import differentiate
from tests.support.rings import SEQUENCE, mesh_of, on_mesh
from tests.transforms.test_sharding import collectives

pytestmark = pytest.mark.slow


def lowered(mesh, shard, dim, backward=True, **options):
    def rows(heads):
        shape = 1, mesh.size * shard, heads, dim
        return jax.ShapeDtypeStruct(shape, "bfloat16", sharding=NamedSharding(mesh, SEQUENCE))

    function = functools.partial(differentiate, on_mesh(mesh), **options)
    return jax.jit(function).lower(rows(4), rows(2), rows(2), rows(4) if backward else None)


class Instruction(NamedTuple):
    name: str
    operation: str
    mentions: list[str]  # The instructions that it reads, and the computations that it calls.
    text: str


def computations(program):
    """The instructions of each, in the order in which they run."""
    found = {}
    for name, body in re.findall(r"^(?:ENTRY )?(%\S+) [^\n]*\{\n(.*?)^\}", program.as_text(), re.M | re.S):
        lines = re.findall(r"^ +(?:ROOT )?(%\S+) = .*? ([a-z-]+)\((.*)", body, re.M)
        found[name] = [Instruction(x, op, re.findall(r"%[\w.-]+", rest), rest) for x, op, rest in lines]
    return found


def loop_bodies(found):
    """Those that transfer."""
    names = (
        re.search(r"body=(%[\w.-]+)", x.text)[1]
        for xs in found.values()
        for x in xs
        if x.operation == "while"
    )
    return [found[name] for name in names if any("permute" in x.operation for x in found[name])]


def reaches(found, instruction, is_kernel):
    called = (x for name in instruction.mentions for x in found.get(name, ()))
    return is_kernel(instruction) or any(reaches(found, x, is_kernel) for x in called)


def downstream(body, sources):
    """The names of the instructions that need any of these."""
    needing = set()
    for x in body:
        if (needing | sources) & set(x.mentions):
            needing.add(x.name)
    return needing


@functools.cache
def on_cpus(devices, shard):
    return lowered(mesh_of(seq=devices), shard, 64, causal=True, zigzag=True).compile()


def test_only_neighbours_talk():
    program = on_cpus(8, 4096)
    assert collectives(program) == {"collective-permute"}
    pairs = set(re.findall(r"source_target_pairs=\{(\S+)\}", program.as_text()))
    assert pairs == {",".join(f"{{{d},{(d + 1) % 8}}}" for d in range(8))}


def test_each_transfer_has_kernels_beside_it_that_neither_wait_for_it_nor_hold_it_up():
    """But for the last, which takes the sums of dK and dV home."""
    found = computations(on_cpus(8, 4096))
    (body,) = (xs for xs in found.values() if any(x.operation == "collective-permute" for x in xs))
    *transfers, _ = (x.name for x in body if x.operation == "collective-permute")
    assert len(transfers) == 7 + 8
    # An interpreted kernel is a loop over its grid.
    kernels = [x.name for x in body if reaches(found, x, lambda x: x.operation == "while")]
    after = {name: downstream(body, {name}) for name in (*transfers, *kernels)}
    beside = [[x for x in kernels if x not in after[name] and name not in after[x]] for name in transfers]
    assert all(beside)
    assert sum(len(xs) for xs in beside) <= 2 * len(kernels), "transfers may run far ahead of their steps"


def test_on_cpus_no_loop_holds_a_transfer():
    """XLA would start the next transfer without waiting for such a loop, and hang."""
    assert not loop_bodies(computations(on_cpus(8, 4096)))


def scratch(program):
    return program.memory_analysis().temp_size_in_bytes


def test_memory_follows_the_shard_and_not_the_sequence():
    assert scratch(on_cpus(8, 4096)) < 1.05 * scratch(on_cpus(5, 4096))
    assert scratch(on_cpus(8, 8192)) < 2.05 * scratch(on_cpus(8, 4096))


def test_no_array_is_as_long_as_the_sequence():
    program = on_cpus(8, 4096)
    fp32_q = 4096 * 4 * 64 * 4
    assert scratch(program) < 8 * fp32_q
    assert not re.search(rf"\[1,{8 * 4096},", program.as_text().split("\n", 1)[1])


def test_a_window_leaves_transfers_out():
    """Keys go one device on, forward and backward, and the sums of their gradients one back."""
    text = lowered(mesh_of(seq=8), 16, 8, causal=True, window=(10, None)).as_text()
    assert re.findall(r"source_target_pairs = dense<\[\[0, (\d)\]", text) == ["1", "1", "7"]


def h100s(count):
    if jax.default_backend() != "cpu" or not importlib.util.find_spec("jax_plugins"):
        pytest.skip("compiles for GPUs that are not there, with JAX's CUDA plugin")
    from tests.support import offline

    offline.h100()
    shape = f"{count // 8}x1x8"
    gpus = topologies.get_topology_desc(
        "h100", "cuda", target_config=compiler.describe("9.0"), topology=shape
    ).devices
    return Mesh(np.array(gpus), ("seq",))


def test_it_lowers_to_the_hopper_kernels():
    text = lowered(h100s(8), 65536, 128, backward=False, causal=True, zigzag=True).as_text()
    assert "mosaic_gpu" in text and "triton" not in text


@pytest.mark.parametrize("zigzag", [True, False], ids=["zigzag", "plain"])
def test_on_h100s_the_kernels_run_while_a_transfer_is_in_flight(zigzag):
    program = lowered(h100s(8), 65536, 128, causal=True, zigzag=zigzag).compile()
    assert collectives(program) == {"collective-permute"}
    assert " collective-permute(" not in program.as_text(), "a transfer blocks"
    assert "triton" not in program.as_text()
    found = computations(program)
    bodies = loop_bodies(found)
    assert len(bodies) == 2
    for body in bodies:
        events = (
            "kernel" if reaches(found, x, lambda x: "mosaic_gpu" in x.text) else x.operation for x in body
        )
        start, *kernels, done = (x for x in events if x == "kernel" or "permute" in x)
        assert (start, set(kernels), done) == (
            "collective-permute-start",
            {"kernel"},
            "collective-permute-done",
        )


def test_on_h100s_memory_does_not_grow_with_the_ring():
    few, many = (lowered(h100s(n), 16384, 128, causal=True, zigzag=True).compile() for n in (8, 64))
    assert scratch(many) < 1.01 * scratch(few)


def test_a_window_over_documents_compiles_for_h100s():
    ids = np.arange(8 * 2048, dtype=np.int32)[None] // 1000
    program = lowered(h100s(8), 2048, 128, window=(1000, 1000), segment_ids=ids, sm_margin=8).compile()
    assert collectives(program) == {"collective-permute"}
    assert "mosaic_gpu" in program.as_text() and "triton" not in program.as_text()
