"""A ring's steps on one device, which is a GPU if there is one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxflash
from benchmarks.ring import Alone
from jaxflash._api.attention import dense_call
from jaxflash._ring.route import Route
from jaxflash._transforms.autodiff import attend
from tests.support import rings
from tests.support.accuracy import assert_within_rule, differentiate
from tests.support.problems import dense, documents, judge


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("devices", "zigzag", "options"),
    [
        (4, True, {"causal": True, "lse_gradient": True}),
        (2, False, {"window": (700, 300)}),
        (2, True, {"causal": True, "segment_ids": documents([(0, 300), (1, 1500), (-1, 248)])}),
    ],
    ids=["causal", "window", "documents"],
)
@pytest.mark.exhaustive
def test_a_whole_ring_side_by_side(backend, devices, zigzag, options):
    """`vmap` stands in for the mesh."""
    problem = dense(2048, heads=(2, 1), dims=(128, 128), **options)
    judge(problem, rings.run(problem, rings.on_one_device(devices), devices, zigzag, backend)[0])


def check_one_device_of_a_ring(backend, shard, dim, zigzag, devices=4, device=2):
    """Every shard has the same keys, so a transfer may return what it was given.

    Unlike under `vmap`, the program is then that of a real ring, with its branches and its slices in place.
    """
    problem, tokens = dense(shard, heads=(4, 1), dims=(dim, dim)), np.arange(devices * shard)
    positions = jaxflash.to_zigzag(tokens, devices, 0) if zigzag else tokens
    mask = positions <= positions.reshape(devices, shard, 1)[device]
    ring = Alone("seq", Route(devices, shard, shard, right=0, zigzag=zigzag), device)

    def ours(q, k, v, return_lse):
        spec, *inputs = dense_call(q, k, v, causal=True, backend=backend)
        return attend(spec, tuple(inputs), ring)

    def repeated(q, k, v, mask, **options):
        return jaxflash.reference(q, *(jnp.tile(x, (1, devices, 1, 1)) for x in (k, v)), mask=mask, **options)

    def reference(dtype):
        """On the same device, since a CPU takes long at this size."""
        program = jax.jit(
            lambda *x, mask: differentiate(repeated, *x, mask=mask),
            compiler_options={"xla_allow_excess_precision": False},
        )
        return program(*(x.astype(dtype) for x in problem.arrays[:4]), mask=mask)

    results = jax.jit(lambda *x: differentiate(ours, *x))(*problem.arrays[:4])
    exact, plain = reference(np.float32), reference(jnp.bfloat16)
    for name in ("out", "dq", "dk", "dv"):
        assert_within_rule(results[name], exact[name], plain[name], name=name)


@pytest.mark.gpu
@pytest.mark.parametrize("zigzag", [True, False], ids=["zigzag", "plain"])
def test_one_device_of_a_ring(backend, zigzag):
    """The shard is long enough for Hopper's backward to take a single pass, as it does in earnest."""
    check_one_device_of_a_ring(backend, 3072 if zigzag else 1536, 128, zigzag)


@pytest.mark.gpu_too
@pytest.mark.parametrize("backend", ["hopper"], indirect=True)
def test_one_device_of_a_small_ring(backend):
    check_one_device_of_a_ring(backend, 64, 64, True, devices=2, device=0)
