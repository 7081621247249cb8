"""Paged calls whose sizes need a GPU."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support.caches import check, descales, judge, paged
from tests.support.problems import run

pytestmark = pytest.mark.gpu


@functools.partial(jax.jit, static_argnums=2)
def spread(cache, ids, pages):
    """Puts the pages of a small cache into a large one that is otherwise NaN."""
    shape = (*cache.shape[:-4], pages, *cache.shape[-3:])
    bits = jax.lax.bitcast_convert_type(cache, f"int{8 * cache.dtype.itemsize}")
    return jax.lax.bitcast_convert_type(
        jnp.full(shape, -1, bits.dtype).at[..., ids, :, :, :].set(bits), cache.dtype
    )


@pytest.mark.gigabytes
@pytest.mark.parametrize("options", [{"layout": "fused"}, {"fp8": True, **descales(2)}], ids=["fused", "fp8"])
def test_cache_past_2_to_the_31(backend, options):
    """The keys alone have that many elements, and a ninth of the pages in use lie beyond."""
    small = paged([1500, 70], 2, heads=(8, 2), dims=(128, 128), causal=True, **options)
    pages, table = 9 * 2**28 // (16 * 2 * 128), small.options["page_table"]
    ids = np.linspace(0, pages - 1, small.k.shape[-4]).astype(np.int32)
    k, v = jax.tree.map(lambda x: spread(x, ids, pages), (small.k, small.v))
    large = dataclasses.replace(small, k=k, v=v).with_options(page_table=ids.take(table, mode="clip"))
    judge(small, run(large, backend))


def test_many_waves_of_sequences(backend):
    lengths = np.random.default_rng(0).integers(0, 40, 5000)
    check(paged([*lengths], heads=(4, 2), dims=(16, 16)), backend)
