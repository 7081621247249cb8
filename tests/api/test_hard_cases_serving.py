"""Hard cases about descales, values that the host knows, and infinities in a cache or a merge."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxflash
from jaxflash import append_kv, masks, paged_attention
from jaxflash._api.append_kv import append_call
from jaxflash._core.kv_append import Places
from jaxflash._kernels.mosaic.append_kv_kernel import append as append_kernel
from tests.support.problems import normal

FP8 = jnp.float8_e4m3fn
PAGES, SIZE, DIM = 4, 4, 16
ANGLES = dict.fromkeys(("rotary_cos", "rotary_sin"), np.ones((8, DIM // 2), np.float32))


def cache(dtype="float32"):
    return np.zeros((PAGES, SIZE, 1, DIM), dtype)


def tokens(*shape, dtype="float32"):
    return normal(*shape, 1, DIM).astype(dtype)


def test_hard_case_47_an_fp8_cache_is_neither_written_nor_read_without_descales():
    x, places = tokens(1, 1, dtype="bfloat16"), ([[2]], [1])
    descales = {"k_descale": 0.01, "v_descale": 0.01}
    pages = append_kv(x, x, cache(FP8), cache(FP8), *places, **descales)
    out = paged_attention(x, *pages, *places, **descales)
    np.testing.assert_allclose(np.float32(out), np.float32(x), rtol=0.07)
    for given, missing in (({}, "k_descale or v_descale"), ({"k_descale": 0.01}, "v_descale")):
        for call in functools.partial(paged_attention, x), functools.partial(append_kv, x, x):
            with pytest.raises(ValueError, match=rf"cache is float8_e4m3fn.* no {missing}\. Pass .* or 1\.0"):
                call(*pages, *places, **given)


def test_hard_case_47_a_latent_cache_needs_one_descale():
    x, places = tokens(1, 1, dtype="bfloat16"), ([[2]], [1])
    pages, _ = append_kv(x, None, cache(FP8), None, *places, k_descale=0.01)
    attend = functools.partial(paged_attention, x, pages, None, *places, v_dim=8)
    np.testing.assert_allclose(np.float32(attend(k_descale=0.01)), np.float32(x[..., :8]), rtol=0.07)
    unscaled = attend(k_descale=0.01, v_descale=1.0)
    np.testing.assert_allclose(np.float32(unscaled), 100 * np.float32(x[..., :8]), rtol=0.07)
    with pytest.raises(ValueError, match="no k_descale"):
        attend()


BAD_APPENDS = {
    "one slot twice": ((3,), {"slots": [5, -1, 5]}, "slots sends two new tokens to slot 5"),
    "a shared page": ((2, 1), {"page_table": [[1], [1]], "kv_lengths": [2, 2]}, "two .* row 1 of page 1"),
    "a page twice": ((1, 5), {"page_table": [[3, 3]], "kv_lengths": [5]}, "two .* row 0 of page 3"),
    "a shared slot": ((2, 1), {"page_table": [2, 2], "kv_lengths": 1}, "two .* row 0 of page 2"),
    "uncounted": ((1, 3), {"kv_lengths": [1]}, "holds 1 for a sequence with 3 new tokens"),
    "uncounted, packed": ((4,), {"kv_lengths": 2, "cu_seqlens_q": [0, 1, 4]}, "holds 2 .* 3 new"),
}


@pytest.mark.parametrize(("shape", "places", "message"), BAD_APPENDS.values(), ids=BAD_APPENDS)
def test_hard_case_51_appends_that_would_lose_a_token(shape, places, message):
    append = functools.partial(append_kv, tokens(*shape), tokens(*shape), cache(), cache())
    with pytest.raises(ValueError, match=message):
        append(**places)
    on_device = {name: jnp.asarray(x) for name, x in places.items()}
    with jaxflash.debug_checks():
        with pytest.raises(ValueError, match=message):
            append(**on_device)
        with pytest.raises(jax.errors.JaxRuntimeError, match=message):
            jax.block_until_ready(jax.jit(append)(**on_device))


def test_hard_case_51_skipped_tokens_may_share_a_slot():
    x = tokens(3, 1)
    keys, _ = append_kv(x, x, cache(), cache(), [[1], [1], [1]], [0, 2, 0])
    np.testing.assert_array_equal(keys[1, 1], x[1, 0])
    keys, _ = append_kv(x[:, 0], x[:, 0], cache(), cache(), slots=[-1, 5, -1])
    np.testing.assert_array_equal(keys[1, 1], x[1, 0])


@pytest.mark.parametrize("bad", [PAGES, -2, 2**40])
@pytest.mark.parametrize("on_device", ["kv_lengths", "kv_starts"])
def test_hard_case_51_a_bad_page_beside_lengths_on_the_device(on_device, bad):
    x, lengths = tokens(1, 1), {"kv_lengths": [2], "kv_starts": [0]}
    lengths[on_device] = jnp.array(lengths[on_device])
    for call in functools.partial(paged_attention, x), functools.partial(append_kv, x, x):
        with pytest.raises(ValueError, match=f"page_table holds {bad}, but must lie from 0 to 3"):
            call(cache(), cache(), [[bad, 0]], **lengths)
        jax.eval_shape(functools.partial(call, cache(), cache(), [[3, -1]], **lengths))


@pytest.mark.parametrize(
    ("places", "message"),
    [
        ({"slots": [0, 16]}, "slots holds 16"),
        ({"slots": [3, 3]}, "two new tokens"),
        ({"slots": [0, 1], "positions": [0, 8], **ANGLES}, "positions holds 8"),
    ],
)
def test_hard_case_51_bad_slots_beside_offsets_on_the_device(places, message):
    with pytest.raises(ValueError, match=message):
        append_kv(tokens(2), tokens(2), cache(), cache(), cu_seqlens_q=jnp.array([0, 2]), **places)


def masked(layout, mask, to=np.array, **options):
    """Two sequences, the longer of which has 7 tokens."""
    x, pages = tokens(2, 7), (cache(), cache(), [[0, 1], [2, 3]])
    if layout == "dense":
        return jaxflash.attention(x, x, x, mask=mask, **options)
    if layout == "packed":
        return jaxflash.varlen_attention(*[tokens(12)] * 3, to([0, 7, 12]), mask=mask)
    return paged_attention(x[:, :1], *pages, to([5, 7]), mask=mask)


every_layout = pytest.mark.parametrize("layout", ["dense", "packed", "paged"])


@every_layout
@pytest.mark.parametrize(
    "wrap",
    [
        lambda mask: mask,
        lambda mask: masks.and_masks(masks.causal, mask),
        lambda mask: jax.jit(lambda b, h, q, kv: mask(b, h, q, kv) | (kv == 0)),
        lambda mask: jaxflash.block_mask(mask, 7, 7),
    ],
    ids=["plain", "joined", "jitted", "sorted"],
)
def test_hard_case_51_fewer_ids_than_tokens(layout, wrap):
    with pytest.raises(ValueError, match=r"ids of masks\.documents covers 6 positions, .* has 7 tokens"):
        masked(layout, wrap(masks.documents(jnp.zeros(6, int))))
    jax.eval_shape(lambda: masked(layout, wrap(masks.documents([0] * 7))))


@pytest.mark.parametrize("layout", ["packed", "paged"])
def test_hard_case_51_fewer_ids_than_the_lengths_on_the_device(layout):
    with jaxflash.debug_checks(), pytest.raises(ValueError, match="covers 6 positions"):
        masked(layout, masks.documents([0] * 6), jnp.array)


def test_hard_case_51_ids_cover_positions_and_not_padding():
    short = masks.documents([0] * 6)
    jax.eval_shape(lambda: masked("dense", short, q_lengths=[6, 2], kv_lengths=[6, 2]))
    jax.eval_shape(lambda: masked("dense", lambda b, h, q, kv: short(b, h, q % 6, kv % 6)))
    with pytest.raises(ValueError, match="has 9 tokens"):
        masked("dense", masks.documents([0] * 7), q_offset=2)


def test_hard_case_51_a_query_before_the_first_key_is_in_no_document():
    q, k = tokens(6), tokens(4)
    out = jaxflash.attention(q, k, k, mask=masks.documents([0, 0, 1, 1]))
    assert not out[:2].any() and out[2:].all()


@every_layout
@pytest.mark.parametrize(
    ("make", "rows"),
    [
        (masks.documents, [[0] * 7] * 3),
        (masks.prefix_lm, [1, 2, 3]),
        (masks.chunks, [1, 2, 3]),
        (masks.sliding_window, [1, 2, 3]),
        (masks.bidirectional_ranges, [[(0, 2)]] * 3),
        (lambda rows: masks.tree(rows, 0), [[-1, 0]] * 3),
        (lambda rows: masks.tree([-1, 0], rows), [1, 2, 3]),
    ],
)
def test_hard_case_51_a_mask_for_another_number_of_sequences(layout, make, rows):
    with pytest.raises(ValueError, match=r"of masks\.\w+ has rows for 3 sequences, but the call has 2"):
        masked(layout, make(rows))


def by_the_kernel(k, v, k_pages, v_pages, *, slots, **descales):
    """As direct launch appends."""
    absent = dict.fromkeys(("q", "rotary_cos", "rotary_sin", *Places._fields))
    options = absent | descales | {"slots": slots, "rotary_interleaved": False, "rotary_first_column": 0}
    layout, *caches, new = append_call(k, v, k_pages, v_pages, **options)
    return append_kernel(layout.rotary, (*map(jnp.asarray, caches),), new)[0]


@pytest.mark.interpret
@pytest.mark.parametrize("descale", [1.0, np.full((1, 1), 0.25, np.float32)], ids=["one", "scaled"])
@pytest.mark.parametrize("dtype", [FP8, jnp.float16, jnp.bfloat16])
def test_hard_case_52_only_finite_values_saturate(backend, dtype, descale):
    x, largest = np.zeros((1, 1, 1, DIM), np.float32), float(jnp.finfo(dtype).max)
    x[..., :6] = np.inf, -np.inf, np.nan, 3.4e38, -3.4e38, 2
    append = append_kv if backend == "portable" else by_the_kernel
    results = append(x, x, cache(dtype), cache(dtype), slots=[[5]], k_descale=descale, v_descale=descale)
    infinity = np.nan if dtype == FP8 else np.inf
    for pages in results:
        expected = [infinity, -infinity, np.nan, largest, -largest, 2 / np.max(descale)]
        np.testing.assert_array_equal(np.float32(pages[1, 1, 0, :6]), expected)


@pytest.mark.parametrize("empty", [0.0, np.nan])
def test_hard_case_52_flash_attns_empty_row_has_no_weight(empty):
    out, lse = normal(3, 4), np.float32([0.5, np.inf, -np.inf])
    nothing = np.full_like(out, empty), np.full_like(lse, np.inf)

    def total(*parts):
        merged = jaxflash.merge_attention(*parts)
        return merged[0].sum() + merged[1][0], merged

    gradients, merged = jax.grad(total, (0, 1), has_aux=True)((out, lse), nothing)
    np.testing.assert_array_equal(merged[0], out * [[1], [0], [0]])
    np.testing.assert_array_equal(merged[1], [0.5, -np.inf, -np.inf])
    np.testing.assert_allclose(gradients[0][1], [1, 0, 0], atol=1e-6)
    assert not any(x.any() for x in gradients[1])
