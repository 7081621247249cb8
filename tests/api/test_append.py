"""`append_kv` against a Python loop over the new tokens."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxflash
from jaxflash import append_kv
from jaxflash._core import kv_append
from tests.support.accuracy import assert_within_rule

PAGES, SIZE, HEADS, DIM = 6, 4, 2, 8
FP8 = jnp.float8_e4m3fn
TABLE = np.array([[4, 1], [0, 5], [3, 2]])
ANGLES = np.arange(8)[:, None] * np.array([1.0, 0.3, 0.1, 0.03])
ROTARY = {"rotary_cos": np.cos(ANGLES), "rotary_sin": np.sin(ANGLES)}
ONES = {"k_descale": 1.0, "v_descale": 1.0}
WILD = [-1, -PAGES, PAGES, 2**30, 2**31 - 1, -(2**31)]


def normal(*shape, dtype="float32", seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def new(*tokens, dtype="float32"):
    return [normal(*tokens, HEADS, DIM, dtype=dtype, seed=seed) for seed in (1, 2)]


def cache(dtype="float32"):
    """Keys and values, stacked. Every pattern of bits must survive, NaN's among them."""
    bits = np.random.default_rng(3).bytes(2 * PAGES * SIZE * HEADS * DIM * jnp.dtype(dtype).itemsize)
    return np.frombuffer(bits, dtype).reshape(2, PAGES, SIZE, HEADS, DIM)


def written(pages, slots, rows):
    pages = pages.copy()
    for slot, row in zip(slots, np.reshape(rows, (-1, *pages.shape[-2:])), strict=True):
        if slot >= 0:
            pages[divmod(slot, pages.shape[1])] = row
    return pages


def assert_written(results, before, slots, *rows):
    for result, pages, x in zip(results, before, rows, strict=True):
        assert result.dtype == pages.dtype
        np.testing.assert_array_equal(
            np.asarray(result).view("uint8"), written(pages, slots, x).view("uint8")
        )


def rotated(x, positions, pairs=4, interleaved=False, offset=0, dtype="float64"):
    x = x.astype(dtype)
    out = x.copy()
    for (token, position), pair in itertools.product(enumerate(positions), range(pairs)):
        a, b = offset + np.array((2 * pair, 2 * pair + 1) if interleaved else (pair, pair + pairs))
        cos, sin = (table[position, pair].astype(dtype) for table in ROTARY.values())
        out[token, :, a] = x[token, :, a] * cos - x[token, :, b] * sin
        out[token, :, b] = x[token, :, a] * sin + x[token, :, b] * cos
    return out


def assert_rotated(actual, x, positions, **how):
    assert_within_rule(actual, rotated(x, positions, **how), rotated(x, positions, **how, dtype=x.dtype))


@pytest.mark.parametrize("to", [np.asarray, jnp.asarray])
@pytest.mark.parametrize(
    ("tokens", "places", "slots"),
    [
        ((3, 2), {"page_table": TABLE, "kv_lengths": [5, 2, 8]}, [19, 4, 0, 1, 10, 11]),
        (
            (3, 2),
            {"page_table": TABLE, "kv_lengths": [0, 2, 3], "kv_starts": [0, 1, 2]},
            [-1, -1, -1, 1, -1, 14],
        ),
        ((3, 2), {"page_table": [5, 0, 2], "kv_lengths": 3}, [21, 22, 1, 2, 9, 10]),
        ((3, 2), {"kv_lengths": [2, 3, 4]}, [0, 1, 5, 6, 10, 11]),
        ((3, 2), {"slots": [[7, -1], [23, 0], [-9, 8]]}, [7, -1, 23, 0, -1, 8]),
        ((6,), {"slots": [7, -1, 23, 0, -9, 8]}, [7, -1, 23, 0, -1, 8]),
        (
            (6,),
            {"page_table": TABLE, "kv_lengths": [6, 3, 1], "cu_seqlens_q": [1, 4, 4, 5]},
            [-1, 19, 4, 5, 12, -1],
        ),
    ],
)
def test_each_token_goes_to_its_slot_and_nothing_else_changes(tokens, places, slots, to):
    (k, v), before = new(*tokens), cache()
    assert_written(
        append_kv(k, v, *before, **{name: to(x) for name, x in places.items()}), before, slots, k, v
    )


def test_fused_latent_and_narrow_value_caches():
    (k, v), before, slots = new(3, 1, dtype="bfloat16"), cache("bfloat16"), [4, -1, 11]
    places = TABLE, [5, 0, 8]
    fused, none = append_kv(k, v, before, None, *places)
    assert_written(fused, before, slots, k, v)
    latent, also_none = append_kv(k, None, before[0], None, *places)
    assert_written([latent], before[:1], slots, k)
    assert none is also_none is None
    narrow = before[0], before[1, ..., :4].copy()
    assert_written(append_kv(k, v[..., :4], *narrow, *places), narrow, slots, k, v[..., :4])


@pytest.mark.parametrize("dtype", ["float32", FP8])
def test_hard_case_24_writes_out_of_range_are_dropped(dtype):
    (k, v), before = new(3, 2), cache(dtype)

    def check(slots, /, **places):
        places = {name: jnp.asarray(x) for name, x in places.items()}
        fused, _ = append_kv(k, v, before, None, **places, **ONES)
        assert_written(fused, before, slots, k, v)

    check([7, -1, -1, -1, 10, 11], page_table=TABLE, kv_lengths=[9, 10, 8])
    for wild in WILD:
        check([19, -1, -1, -1, 12, 13], page_table=[[4, wild], [wild, 5], [3, wild]], kv_lengths=[5, 2, 2])
        check([-1] * 6, page_table=TABLE, kv_lengths=[wild if wild != PAGES else 0] * 3)


def test_hard_case_24_by_slots_and_in_a_contiguous_cache():
    (k, v), before = new(3, 2), cache()
    slots = jnp.array([[24, 2**31 - 1], [-(2**31), -24], [23, 47]])
    assert_written(append_kv(k, v, *before, slots=slots), before, [-1, -1, -1, -1, 23, -1], k, v)
    assert_written(
        append_kv(k, v, *before, None, jnp.array([5, 6, 4])), before, [3, -1, -1, -1, 10, 11], k, v
    )


def test_integers_past_32_bits_do_not_wrap():
    (k, v), before = new(2), cache()
    with jax.enable_x64():
        assert_written(append_kv(k, v, *before, slots=jnp.array([2**32 + 1, 2])), before, [-1, 2], k, v)


@pytest.mark.parametrize(
    ("dtype", "how"),
    [
        ("float32", {}),
        ("bfloat16", {"pairs": 2}),
        ("float16", {"pairs": 3, "interleaved": True, "offset": 2}),
    ],
)
def test_rotary_turns_keys_and_queries_and_counts_from_the_left_padding(dtype, how):
    (k, v), q, before = new(3, 2, dtype=dtype), normal(3, 2, 4, DIM, dtype=dtype), cache(dtype)
    k_pages, v_pages, turned = append_kv(
        *(k, v, *before, TABLE, [5, 2, 8]),
        kv_starts=[0, 1, 2],
        q=q,
        **{name: x[:, : how.get("pairs")] for name, x in ROTARY.items()},
        rotary_interleaved=how.get("interleaved", False),
        rotary_first_column=how.get("offset", 0),
    )
    slots, positions, live = np.array([19, 4, -1, 1, 10, 11]), np.array([3, 4, 0, 0, 4, 5]), np.arange(6) != 2
    keys = np.asarray(k_pages).reshape(-1, HEADS, DIM)[slots]
    assert_written((k_pages, v_pages), before, slots, keys, v)
    assert_rotated(keys[live], k.reshape(6, HEADS, DIM)[live], positions[live], **how)
    assert (turned.shape, turned.dtype) == (q.shape, q.dtype)
    assert_rotated(turned.reshape(6, 4, DIM), q.reshape(6, 4, DIM), positions, **how)


def test_a_position_beyond_the_tables_drops_the_token():
    (k, v), before = new(4), cache()
    places = {"slots": jnp.array([0, 1, 2, 3]), "positions": jnp.array([7, 8, -1, 2])}
    k_pages, v_pages, q = append_kv(k, v, *before, q=k, **places, **ROTARY)
    assert_written((k_pages, v_pages), before, [0, -1, -1, 3], k_pages[0], v)
    assert_rotated(k_pages[0, ::3], k[::3], [7, 2])
    assert_rotated(q, k, [7, 0, 0, 2])


def test_fp8_divides_by_the_descales_and_saturates():
    (k, v), before = new(3, 1), cache(FP8)
    k[0, 0, 0, :6] = [1e30, -1e30, 3e38, -3e38, 470 / 8, 0]
    v[:, :, 1] = 0
    k_descale, v_descale = 2.0 ** np.arange(-3, 3).reshape(3, 2), np.array([2**-9, 0])
    results = append_kv(k, v, *before, TABLE, [1, 1, 1], k_descale=k_descale, v_descale=v_descale)
    scaled = k / k_descale[:, None, :, None], v * 2**9
    assert_written(results, before, [16, 0, 12], *(x.clip(-448, 448).astype("float32") for x in scaled))


@pytest.mark.parametrize(("dtype", "fused"), [("bfloat16", False), (FP8, True)])
@pytest.mark.parametrize("target", ["here", "h100"])
def test_a_donated_cache_past_2_31_elements_is_not_copied(fused, dtype, target):
    sharding = None
    if target == "h100":
        if jax.default_backend() != "cpu":
            pytest.skip("compiles for an H100 only where there is no GPU")
        sharding = jax.sharding.SingleDeviceSharding(pytest.importorskip("tests.support.offline").h100())

    def array(dtype, *shape):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)

    k, pages = array("bfloat16", 3, 2, HEADS, DIM), array(dtype, *[2] * fused, 2**24 + 8, 8, HEADS, DIM)
    places = array("int32", 3, 2), array("int32", 3)
    step = jax.jit(append_kv, donate_argnames=("k_pages", "v_pages"))
    lowered = step.lower(k, k, pages, None if fused else pages, *places, q=k, **ONES, **ROTARY)
    memory = lowered.compile().memory_analysis()
    assert memory.alias_size_in_bytes == pages.size * pages.dtype.itemsize * (2 - fused)
    assert memory.temp_size_in_bytes < 2**16


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", FP8])
def test_the_last_slot_of_a_cache_past_2_31_elements(dtype):
    pages, k = 2**16 + 2, jnp.ones((1, 8, 128), "bfloat16")
    step = jax.jit(append_kv, donate_argnames="k_pages")
    fused, _ = step(
        k, 2 * k, jnp.zeros((2, pages, 16, 8, 128), dtype), None, slots=jnp.array([pages * 16 - 1]), **ONES
    )
    assert fused[:, -1, -1].astype("float32").mean((1, 2)).tolist() == [1, 2]
    assert jax.jit(lambda x: x.astype("float32").sum())(fused) == 3 * k.size


def test_new_lengths_compile_nothing():
    (k, v), before = new(3, 2), cache()
    append_kv(k, v, *before, TABLE, [2, 2, 2])
    compiled = kv_append.append._cache_size()
    append_kv(k, v, *before, TABLE[::-1], [8, 0, 5])
    assert kv_append.append._cache_size() == compiled


@pytest.mark.parametrize(("axis_type", "dtype"), [(AxisType.Auto, "float32"), (AxisType.Explicit, FP8)])
def test_a_cache_sharded_over_heads_stays_where_it_is(axis_type, dtype):
    if jax.device_count() < 2:
        pytest.skip("needs two devices")
    (k, v), before = new(3, 1), cache(dtype)
    mesh = jax.make_mesh((2,), ("heads",), (axis_type,), devices=jax.devices()[:2])
    arrays = jax.device_put((k, v, *before), NamedSharding(mesh, P(None, None, "heads")))
    with jax.set_mesh(mesh):
        program = (
            jax.jit(lambda *x: append_kv(*x, TABLE, [1, 5, 0], k_descale=np.ones((3, 2)), v_descale=1.0))
            .lower(*arrays)
            .compile()
        )
        results = program(*arrays)
    assert_written(results, before, [16, 20, -1], k, v)
    assert results[0].sharding.is_equivalent_to(arrays[2].sharding, 4)
    assert "all-" not in program.as_text()


def test_empty_axes():
    before = cache()
    for tokens, places in [
        ((0, 2), {"kv_lengths": []}),
        ((3, 0), {"kv_lengths": 4}),
        ((0,), {"slots": [], "positions": []}),
        ((2,), {"kv_lengths": [], "cu_seqlens_q": [0]}),
        ((3, 1), {"kv_lengths": jnp.ones(3, int), "page_table": TABLE[:, :0]}),
    ]:
        k, v = new(*tokens)
        assert_written(append_kv(k, v, *before, **places, **ROTARY), before, [-1] * k[..., 0, 0].size, k, v)


BY_SLOTS = {"page_table": None, "kv_lengths": None}
BAD_VALUES = [
    ({"kv_lengths": [9, 1, 1]}, "kv_lengths holds 9"),
    ({"page_table": TABLE - 1}, "to page -1"),
    ({"page_table": TABLE + 2}, "to page 6"),
    (BY_SLOTS | {"slots": [[0], [24], [-1]]}, "slots holds 24"),
    ({name: x[:1] for name, x in ROTARY.items()}, "position 1"),
    (ROTARY | {"positions": [[0], [-2], [1]]}, "position -2"),
]


def call(changes):
    (k, v), (k_pages, v_pages) = new(3, 1), cache()
    given = {
        "k": k,
        "v": v,
        "k_pages": k_pages,
        "v_pages": v_pages,
        "page_table": TABLE,
        "kv_lengths": [1, 2, 3],
    }
    return append_kv(**given | changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        *BAD_VALUES,
        ({"kv_lengths": None}, "needs kv_lengths or slots"),
        ({"slots": [[0], [1], [2]]}, "slots takes the place"),
        (BY_SLOTS | {"slots": 0}, "slots has shape"),
        (BY_SLOTS | ROTARY | {"slots": [[0], [1], [2]]}, "needs positions"),
        ({"kv_lengths": [1.0, 2, 3]}, "must hold integers"),
        ({"page_table": TABLE[:2]}, "3 sequences"),
        ({"cu_seqlens_q": [0, 1, 2, 3]}, "With cu_seqlens_q"),
        ({"k": new(3)[0], "v": new(3)[1]}, "needs cu_seqlens_q or slots"),
        ({"k": None}, "k must be an array"),
        ({"v": None}, "latent"),
        ({"v_pages": None}, "latent"),
        ({"v": new(3, 2)[1]}, "v has shape"),
        ({"k": normal(3, 1, 4, DIM)}, "k has shape"),
        ({"k": new(3, 1, dtype=FP8)[0]}, "k has dtype"),
        ({"v_pages": cache(FP8)[1]}, "one dtype"),
        ({"k_pages": cache()}, "k_pages must be"),
        ({"k_descale": np.ones(3)}, "k_descale has shape"),
        ({"q": new(3, 1)[0]}, "needs rotary_cos"),
        (ROTARY | {"q": new(3)[0]}, "q has shape"),
        (ROTARY | {"rotary_sin": None}, "together"),
        (ROTARY | {"rotary_first_column": 2}, "head dim is 8"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(changes)


@pytest.mark.parametrize(("changes", "message"), BAD_VALUES)
def test_debug_checks_see_values_on_the_device(changes, message):
    changes = {
        name: x if x is None else jnp.asarray(x) for name, x in ({"kv_lengths": [1, 2, 3]} | changes).items()
    }
    with jaxflash.debug_checks(), pytest.raises(ValueError, match=message):
        call(changes)
