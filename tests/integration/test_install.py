"""Installs the package outside the checkout and runs the README there, on this environment's dependencies."""

import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PACKAGES = ("jaxflash", "torch_bridge")


def pip(*arguments):
    offline = ("--quiet", "--no-deps", "--no-index", "--no-build-isolation")
    subprocess.run([sys.executable, "-m", "pip", *arguments, *offline], check=True)


def run_readme(site):
    snippets = re.findall(
        r"^```python\n(.*?)^```", (ROOT / "README.md").read_text(), re.DOTALL | re.MULTILINE
    )
    assert all(any(f"import {name}\n" in snippet for snippet in snippets) for name in PACKAGES)
    program = f"""
for snippet in {snippets!r}:
    exec(snippet, {{}})
for name in {PACKAGES!r}:
    assert __import__(name).__file__.startswith({str(site)!r}), name + " came from somewhere else"
"""
    path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path}
    if environment.get("JAX_PLATFORMS") == "cpu":
        environment.pop("XLA_FLAGS", None)  # The README runs on the emitter that users get.
    subprocess.run([sys.executable, "-c", program], cwd=site.parent, env=environment, check=True)


def modules(root):
    return {path.relative_to(root) for name in PACKAGES for path in (root / name).rglob("*.py")}


@pytest.mark.gpu_too
@pytest.mark.newest
def test_from_a_wheel(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    # A build leaves files beside its source, so it gets a copy.
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "__pycache__", "build", "*.egg-info"))
    pip("wheel", source, "--wheel-dir", tmp_path)
    (wheel,) = tmp_path.glob("jaxflash-*-py3-none-any.whl")
    pip("install", wheel, "--target", site)

    installed = {path.name for path in site.iterdir() if path.suffix != ".dist-info"} - {"__pycache__"}
    assert installed == {*PACKAGES, "jaxflash_vllm.py"}
    (distribution,) = importlib.metadata.distributions(path=[str(site)])
    assert [(x.group, x.module) for x in distribution.entry_points] == [
        ("vllm.general_plugins", "jaxflash_vllm")
    ]
    assert modules(site) == modules(source)
    assert all((site / name / "py.typed").exists() for name in PACKAGES)
    run_readme(site)


def test_from_a_git_url(tmp_path):
    if subprocess.run("git cat-file -e HEAD:pyproject.toml", shell=True, cwd=ROOT).returncode:
        pytest.skip("needs git, and a checkout with its history")
    pip("install", f"git+{ROOT.as_uri()}", "--target", tmp_path / "site")
    assert all((tmp_path / "site" / name / "__init__.py").exists() for name in PACKAGES)
