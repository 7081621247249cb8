"""The manual: its snippets run, its links resolve, and it names what the packages export.

`test_install.py` runs the snippets of the README, and `tests/vllm/test_engine.py` those of `vllm.md`.
"""

import re
from pathlib import Path

import jax
import numpy as np
import pytest
import torch

import jaxflash
import torch_bridge
from tests.support.accuracy import assert_accurate
from tests.support.tensors import to_numpy

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
PAGES = sorted(DOCS.glob("*.md"))
# A snippet, and what it prints if a block of text follows it.
SNIPPET = re.compile(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.DOTALL | re.MULTILINE)
FENCED = re.compile(r"^```.*?^```", re.DOTALL | re.MULTILINE)


def why_not(snippet):
    if "benchmarks.timing" in snippet:
        return "it times the reader's own function, and needs a GPU to itself"
    if "make_mesh((2, 4)" in snippet and jax.device_count() < 8:
        return "it needs 8 devices, which JAX_PLATFORMS=cpu gives"
    return None


def check_ring(names):
    q, k, v, ids, out = jax.device_get([names[name] for name in ("q", "k", "v", "ids", "out")])
    q, k, v = (jaxflash.from_zigzag(x, jax.device_count()) for x in (q, k, v))
    assert_accurate({"out": out}, q, k, v, causal=True, segment_ids=ids)


@pytest.mark.parametrize(
    "page",
    [x for x in PAGES if x.stem != "vllm" and SNIPPET.search(x.read_text())],
    ids=lambda page: page.stem,
)
def test_snippets_run(page, capsys):
    """In order, and each with the names that those before it have left."""
    text, names = page.read_text(), {"__name__": "__main__"}
    with jax.set_mesh(None):  # Puts back what the snippets set.
        for match in SNIPPET.finditer(text):
            snippet, printed = match.groups()
            line = text.count("\n", 0, match.start(1))
            code = compile("\n" * line + snippet, page, "exec")  # A traceback then shows the page's lines.
            if reason := why_not(snippet):
                pytest.skip(f"{page.name}, from line {line} on: {reason}")
            capsys.readouterr()
            exec(code, names)
            assert printed is None or capsys.readouterr().out == printed
            for name, x in names.items():
                if isinstance(x, jax.Array | torch.Tensor) and re.fullmatch("out|y|d[qkv]|d_.*", name):
                    assert np.isfinite(np.float32(to_numpy(x))).all(), f"{name}, after line {line}"
    if page.stem == "ring":
        check_ring(names)


def anchors(page):
    """As GitHub makes them from the headings. A repeated one gets a number."""
    found = []
    for heading in re.findall(r"^#+ +(.*)", FENCED.sub("", page.read_text()), re.MULTILINE):
        found.append(re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-"))
    return {f"{x}-{n}" if (n := found[:i].count(x)) else x for i, x in enumerate(found)}


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", ROOT / "CHANGELOG.md", *PAGES], ids=lambda page: page.stem
)
def test_links_resolve(page):
    prose = re.sub(r"`[^`]*`", "", FENCED.sub("", page.read_text()))
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)]*)\)", prose):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


@pytest.mark.parametrize(("package", "page"), [(jaxflash, "api.md"), (torch_bridge, "torch-api.md")])
def test_the_first_table_has_every_public_name(package, page):
    table = re.search(r"(^\|.*\n)+", (DOCS / page).read_text(), re.MULTILINE).group()
    assert not set(package.__all__) - set(re.findall(r"`(\w+)", table))


@pytest.mark.parametrize("page", ["architecture.md", "kernel-design.md", "contributing.md"])
def test_the_internals_name_files_that_exist(page):
    folders = "jaxflash", "torch_bridge", "tests", "benchmarks"
    paths = [f"{path}{'/' * path.is_dir()}" for name in folders for path in (ROOT / name).glob("**")]
    paths += [str(path) for name in folders for path in (ROOT / name).rglob("*.py")]
    named = re.findall(r"`([\w/]+(?:\.py|/))`", (DOCS / page).read_text())
    assert not [name for name in named if not any(path.endswith(f"/{name}") for path in paths)]
