"""The ready-made masks, against boolean arrays that are written out as pictures or by loops."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxflash import masks

FORMS = {
    "list": lambda make, *arrays: table(make(*arrays)),
    "int64": lambda make, *arrays: table(make(*(np.array(x, np.int64) for x in arrays))),
    "traced": lambda make, *arrays: jax.jit(lambda *x: table(make(*x)))(*map(np.int32, arrays)),
}
every_form = pytest.mark.parametrize("evaluate", FORMS.values(), ids=FORMS)


def table(mask, sequences=2, length=6):
    """`[sequences, q, kv]`, from calls on int32 scalars."""
    indices = np.int32(np.indices((sequences, 1, length, length))[:, :, 0])
    return jax.jit(lambda *x: jnp.vectorize(mask)(*x))(*indices)


def check(actual, *pictures):
    """A picture has a word for each query. A single one stands for both sequences."""
    expected = np.array([[[c == "x" for c in row] for row in picture.split()] for picture in pictures])
    np.testing.assert_array_equal(actual, np.broadcast_to(expected, actual.shape), strict=True)


CAUSAL = "x..... xx.... xxx... xxxx.. xxxxx. xxxxxx"
ALL, NONE = "xxxxxx " * 6, "...... " * 6


def test_masks_combine():
    def first_key(b, h, q, kv):
        return kv == 0

    check(table(masks.causal), CAUSAL)
    check(table(masks.and_masks(masks.causal, masks.chunks(3))), "x..... xx.... xxx... ...x.. ...xx. ...xxx")
    check(table(masks.or_masks(first_key, masks.chunks(1))), "x..... xx.... x.x... x..x.. x...x. x....x")
    check(table(masks.and_masks(masks.causal, lambda b, h, q, kv: b == 1, lambda *_: True)), NONE, CAUSAL)
    check(table(masks.and_masks()), ALL)
    check(table(masks.or_masks()), NONE)


@every_form
def test_sliding_window(evaluate):
    check(evaluate(masks.sliding_window, 1), "x..... xx.... .xx... ..xx.. ...xx. ....xx")
    each = evaluate(masks.sliding_window, [0, 2**31 - 1], [2, 0])
    check(each, "xxx... .xxx.. ..xxx. ...xxx ....xx .....x", CAUSAL)


def test_a_window_may_be_open_or_huge():
    check(table(masks.sliding_window(None)), CAUSAL)
    check(table(masks.sliding_window(None, None)), ALL)
    check(table(masks.sliding_window(2**70, np.array([2**40, 2**32]))), ALL)


@every_form
def test_prefix_lm(evaluate):
    three = "xxx... xxx... xxx... xxxx.. xxxxx. xxxxxx"
    check(evaluate(masks.prefix_lm, 3), three)
    check(evaluate(masks.prefix_lm, [0, 3]), CAUSAL, three)


@every_form
def test_documents(evaluate):
    check(evaluate(masks.documents, [7, 7, 2, 7, -1, -1]), "xx.x.. xx.x.. ..x... xx.x.. ...... ......")
    short = evaluate(masks.documents, [[0, 0, 0, 1], [5, 5, 5, 5]])
    check(short, "xxx... xxx... xxx... ...xxx ...xxx ...xxx", ALL)


@every_form
def test_chunks(evaluate):
    four = "xxxx.. xxxx.. xxxx.. xxxx.. ....xx ....xx"
    check(evaluate(masks.chunks, 4), four)
    check(evaluate(masks.chunks, [4, 2**31 - 1]), four, ALL)


def test_a_query_before_the_first_key_is_in_no_chunk_of_keys():
    assert not masks.chunks(4)(0, 0, jnp.int32(-1), jnp.arange(6)).any()


@every_form
def test_bidirectional_ranges(evaluate):
    overlapping = "...... .xxx.. .xxx.. .xxxx. ...xx. ......"
    check(evaluate(masks.bidirectional_ranges, [(3, 5), (1, 4)]), overlapping)
    each = evaluate(masks.bidirectional_ranges, [[(0, 2), (2, 4)], [(0, 0), (-1, -1)]])
    check(each, "xx.... xx.... ..xx.. ..xx.. ...... ......", NONE)


def test_there_may_be_no_ranges_or_many():
    for none in ([], [[], []], np.zeros((2, 0, 2), int)):
        check(table(masks.bidirectional_ranges(none)), NONE)
    ranges, expected = [(3 * i, 3 * i + 2) for i in range(70)], np.zeros((210, 210), bool)
    for start, end in ranges:
        expected[start:end, start:end] = True
    np.testing.assert_array_equal(table(masks.bidirectional_ranges(ranges), 1, 210)[0], expected)


@every_form
def test_tree(evaluate):
    forked = "x..... xx.... xxx... xxxx.. xxx.x. xxxx.x"
    check(evaluate(masks.tree, [-1, 0, 0, 1], 2), forked)
    each = evaluate(masks.tree, [[-1, 0, 0, 1], [-1, -1, 1, 0]], [2, 0])
    check(each, forked, "x..... .x.... .xx... x..x.. xxxxx. xxxxxx")


@pytest.mark.parametrize("nodes", [1, 33])
def test_a_node_sees_what_a_walk_to_its_root_meets(nodes):
    random = np.random.default_rng(0)
    parents = np.stack([np.arange(nodes) - 1, *random.integers(-1, np.arange(nodes), (7, nodes))])
    expected = np.zeros((len(parents), nodes, nodes), bool)
    for b, q in np.ndindex(parents.shape):
        node = q
        while node >= 0:
            expected[b, q, node], node = True, parents[b, node]
    np.testing.assert_array_equal(table(masks.tree(parents, 0), len(parents), nodes), expected)


def test_bad_values_on_the_device_are_clamped():
    alone = "x..... .x.... ..x... ...x.. ....x. .....x"
    check(FORMS["traced"](masks.chunks, [0, -3]), alone)
    check(FORMS["traced"](masks.sliding_window, -1), alone)
    check(FORMS["traced"](masks.tree, [1, 1, 99, -7, 5, 5], -2), alone)


def test_wide_and_unsigned_integers_do_not_wrap():
    check(table(masks.prefix_lm(jnp.uint32(2**32 - 1))), ALL)
    with jax.enable_x64():
        check(table(masks.prefix_lm(jnp.int64(2**32))), ALL)
        check(table(masks.tree(jnp.arange(-1, 3), jnp.int64(1))), CAUSAL)


@pytest.mark.parametrize(
    "make",
    [
        lambda x: masks.prefix_lm(x),
        lambda x: masks.documents([0, x]),
        lambda x: masks.bidirectional_ranges([(0, x)]),
        lambda x: masks.tree([-1, 0, x - 2], x),
        lambda x: masks.sliding_window(np.array(x)),
    ],
)
def test_contents_are_not_compiled_in_and_shared_arrays_do_not_depend_on_the_sequence(make):
    masks_ = make(2), make(3)
    first, second = (str(jax.make_jaxpr(mask)(0, 0, 0, 0)) for mask in masks_)
    assert first == second
    masks_[0](None, None, 1, 1)


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda: masks.and_masks(masks.causal, np.ones((2, 2), bool)), TypeError, "Argument 2 .* ndarray"),
        (lambda: masks.or_masks([masks.causal]), TypeError, "Argument 1 of or_masks .* list"),
        (lambda: masks.and_masks(masks.sliding_window), TypeError, r"takes \(left, right\).* call it first"),
        (lambda: masks.and_masks(lambda b, h, q, kv: q - kv)(0, 0, 0, 0), TypeError, "returned int32"),
        (lambda: masks.sliding_window(-1), ValueError, "left is -1"),
        (lambda: masks.sliding_window(1, [2, -2]), ValueError, "right holds -2"),
        (lambda: masks.sliding_window(1.5), TypeError, "left must hold integers"),
        (lambda: masks.sliding_window(True), TypeError, "left must hold integers"),
        (lambda: masks.prefix_lm(-1), ValueError, "length holds -1"),
        (lambda: masks.prefix_lm(None), TypeError, "length must be an array or a number"),
        (lambda: masks.prefix_lm([[1]]), ValueError, r"length must be a scalar or \[sequences\]"),
        (lambda: masks.documents(3), ValueError, r"ids must be \[tokens\] or \[sequences, tokens\]"),
        (lambda: masks.documents([]), ValueError, "not empty"),
        (lambda: masks.documents([0, 2**32]), ValueError, "ids holds 4294967296"),
        (lambda: masks.chunks(0), ValueError, "size is 0, but must be at least 1"),
        (lambda: masks.bidirectional_ranges((1, 4)), ValueError, r"ranges must be \[ranges, 2\]"),
        (lambda: masks.bidirectional_ranges([(0, 1), (5, 2)]), ValueError, r"ranges holds \[5, 2\]"),
        (lambda: masks.bidirectional_ranges([[(0, 1)], []]), TypeError, "ranges must be an array"),
        (lambda: masks.tree([-1, 1], 0), ValueError, "parents holds 1, but .* before it"),
        (lambda: masks.tree([-1, 0], -1), ValueError, "start holds -1"),
        (lambda: masks.tree([[-1], [-1]], [0, 1, 2]), ValueError, "2 sequences, but start has 3"),
    ],
)
def test_bad_arguments_are_named(make, error, words):
    with pytest.raises(error, match=words):
        make()
