"""The layers of both packages, read from their source. Nothing is imported."""

import ast
import collections
import functools
import graphlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = {  # From the top. A module may import its own layer and those below.
    "jaxflash": ["_aot", "_api", "_ring", "_transforms", "_kernels", "_core", "_score_ir", "_base"],
    "torch_bridge": ["_by_name", "fa3", "ops", "_adapters", "_api", "_runtime"],
}
KERNEL_SETS = "hopper", "ampere", "portable"
MOST_MODULES = 20
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for package in LAYERS
    for path in sorted((ROOT / package).rglob("*.py"))
}


@functools.cache
def names_in(module):
    """The dotted names that it imports, also within functions, and those that it spells out."""
    imported, spelled = set(), set()
    for node in ast.walk(ast.parse(FILES[module].read_text())):
        if isinstance(node, ast.Import):
            imported |= {x.name for x in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            imported |= {f"{node.module}.{x.name}" for x in node.names}
        elif isinstance(node, ast.Attribute):
            spelled.add(ast.unparse(node))
    return imported, spelled


def imports(module):
    """The modules of both packages that it imports."""
    return {x if x in FILES else x.rpartition(".")[0] for x in names_in(module)[0]} & FILES.keys() - {module}


def edges(source, target):
    """Each import from the modules that match one pattern into those that match the other."""
    sources = [x for x in FILES if re.match(source, x)]
    return [f"{x} imports {y}" for x in sources for y in sorted(imports(x)) if re.match(target, y)]


def test_no_imports_form_a_circle():
    graphlib.TopologicalSorter({module: imports(module) for module in FILES}).prepare()


@pytest.mark.parametrize(("package", "layer"), [(x, layer) for x in LAYERS for layer in LAYERS[x]])
def test_imports_point_down(package, layer):
    layers = LAYERS[package]
    assert f"{package}.{layer}" in FILES
    above = "|".join([rf"{package}$", *(rf"{package}\.{x}\b" for x in layers[: layers.index(layer)])])
    assert not edges(rf"{package}\.{layer}\b", above)


def test_jaxflash_does_not_need_the_bridge():
    assert not edges(r"jaxflash(?!\.__main__)", "torch_bridge")


@pytest.mark.parametrize("folder", ["mosaic", *KERNEL_SETS])
def test_no_kernel_set_is_imported_by_another_or_by_what_they_share(folder):
    others = "|".join(x for x in KERNEL_SETS if x != folder)
    assert not edges(rf"jaxflash\._kernels\.{folder}\b", rf"jaxflash\._kernels\.({others})\b")


def test_no_folder_is_crowded():
    paths = [*FILES.values(), *(ROOT / "tests").rglob("*.py")]
    sizes = collections.Counter(path.parent for path in paths if path.stem != "__init__")
    assert not {folder: size for folder, size in sizes.items() if size > MOST_MODULES}


@pytest.mark.parametrize(
    ("private", "home"),
    [(r"jax\._src", "jaxflash._base.private_jax"), (r"torch\._(?!_)", "torch_bridge._private_torch")],
)
def test_private_names_have_one_home(private, home):
    users = {x for x in FILES if any(re.match(private, name) for names in names_in(x) for name in names)}
    assert users <= {home}
