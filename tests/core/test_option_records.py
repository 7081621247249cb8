"""A new score option takes a record and a line of `ScoreOptions`, and public functions show every keyword."""

import inspect
import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxflash
import jaxflash.flax
from jaxflash._base import private_jax
from jaxflash._core.options import NUMBERS, OPTIONS, PER_HEAD, traits
from jaxflash._core.spec import Extras, Spec

RECORDS = """
    Number("bend", lambda score, bend: score + bend * jnp.sin(score), within=(0, 1)),
    PerHead("fade", lambda score, fade, q, kv: score * jnp.exp(-fade * abs(q - kv))),
"""
KEYWORDS = "    bend: float | None\n    fade: Reals[Array] | None\n"


@pytest.mark.slow
def test_two_toy_options_need_only_their_records_and_their_keywords(tmp_path):
    copy = shutil.copytree(Path(jaxflash.__file__).parent, tmp_path / "jaxflash")
    for name, after, lines in (
        ("options.py", "\n_OPTIONS = (", RECORDS),
        ("keywords.py", "    softcap: float | None\n", KEYWORDS),
    ):
        path = copy / "_core" / name
        path.write_text(path.read_text().replace(after, after + lines, 1))
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "JAX_PLATFORMS": "cpu"}
    done = subprocess.run([sys.executable, __file__], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def check_the_toy_options():
    """Runs in the copy. The oracle has them as a `score_mod`, with ALiBi, which follows them."""
    random = np.random.default_rng(0)
    q, k, v = (random.standard_normal((2, 40, heads, 16), np.float32) for heads in (4, 2, 2))
    fade, slopes = random.uniform(0.01, 0.1, (2, 4)).astype(np.float32)
    shared = {"causal": True, "softcap": 4.0, "backend": "portable"}

    def ours(q, k, v, fade, slopes):
        return jaxflash.attention(q, k, v, bend=0.5, fade=fade, alibi_slopes=slopes, **shared)

    def exact(q, k, v, fade, slopes):
        def score_mod(s, b, h, i, j):
            return (s + 0.5 * jnp.sin(s)) * jnp.exp(-fade[h] * abs(i - j)) - slopes[h] * abs(i - j)

        return jaxflash.reference(q, k, v, score_mod=score_mod, **shared)

    def results(function):
        out, pull_back = jax.vjp(function, *map(jnp.asarray, (q, k, v, fade, slopes)))
        return out, *pull_back(jnp.asarray(q))

    actual, expected = (jax.jit(results, static_argnums=0)(function) for function in (ours, exact))
    for x, y in zip(actual, expected, strict=True):
        np.testing.assert_allclose(x, y, atol=1e-4 * abs(y).max())
    decoded = jaxflash.paged_attention(
        q[:, -1:], k, v, None, [40, 40], bend=0.5, fade=fade, alibi_slopes=slopes, **shared
    )
    np.testing.assert_allclose(decoded, expected[0][:, -1:], atol=1e-4)

    with pytest.raises(ValueError, match="bend must lie from 0 to 1"):
        jaxflash.attention(q, k, v, bend=2)
    with pytest.raises(ValueError, match=r"fade has shape \(3,\), but must broadcast to \[heads\]"):
        jaxflash.attention(q, k, v, fade=fade[:3])
    assert {"bend", "fade"} & inspect.signature(jaxflash.ring_attention).parameters.keys() == {"bend", "fade"}
    cautious = traits(Spec(out_dtype=q.dtype, scale=1.0, bend=0.5), Extras())
    assert {name for name, holds in cautious._asdict().items() if holds} == {
        "needs_scores_in_backward",
        "takes_registers",
        "takes_a_tile",
        "rises_toward_diagonal",
        "rises_anywhere",
        "may_make_nan",
    }


@pytest.mark.parametrize(
    "function",
    [
        jaxflash.attention,
        jaxflash.varlen_attention,
        jaxflash.paged_attention,
        jaxflash.reference,
        jaxflash.flax.dot_product_attention,
    ],
)
def test_a_signature_shows_each_record_and_refuses_other_keywords(function):
    parameters = inspect.signature(function).parameters
    assert all(x.kind is not x.VAR_KEYWORD for x in parameters.values())
    for name in (NUMBERS | PER_HEAD).keys() - {"dropout_rate"}:
        assert parameters[name].default is None
    with pytest.raises(TypeError, match="unexpected keyword argument 'soft_cap'"):
        function(soft_cap=1.0)


def test_a_function_refuses_the_keywords_of_another():
    with pytest.raises(TypeError, match=r"ring_attention\(\) got an unexpected keyword argument 'bias'"):
        jaxflash.ring_attention(bias=0.0)
    with pytest.raises(TypeError, match="unexpected keyword argument 'dropout_rate'"):
        jaxflash.paged_attention(dropout_rate=0.1)


@pytest.mark.parametrize("name", [name for name, option in OPTIONS.items() if option.by_hand])
def test_a_record_with_a_fast_path_still_says_what_the_option_does(name):
    q, option = np.random.default_rng(0).standard_normal((6, 1, 8), np.float32), OPTIONS[name]

    def score_mod(score, b, h, *positions):
        return option.on_scores(score, 0.7, *(positions if option.uses_positions else ()))

    both = jax.jit(
        lambda: [jaxflash.reference(q, q, q, **x) for x in ({name: 0.7}, {"score_mod": score_mod})]
    )
    np.testing.assert_allclose(*both(), atol=1e-5)


@pytest.mark.parametrize("check_vma", [False, True])
def test_check_vma_is_known_without_the_private_name(monkeypatch, check_vma):
    assert private_jax.find("no_such_module", "name") is private_jax.find("config", "no_such_name") is None
    monkeypatch.setattr(private_jax, "find", lambda *_: None)
    mesh, seen = jax.sharding.Mesh(jax.devices()[:1], "x"), []
    ask = jax.shard_map(
        lambda: seen.append(private_jax.tracks_variation()),
        mesh=mesh,
        in_specs=(),
        out_specs=None,
        check_vma=check_vma,
    )
    jax.eval_shape(ask)
    assert seen == [check_vma]


if __name__ == "__main__":
    check_the_toy_options()
