"""The modules of flash-attn 2 and FlashAttention-3 that the bridge stands in for, and their contents."""

import importlib.machinery
import importlib.util
from types import ModuleType
from typing import Any

from torch_bridge import fa3
from torch_bridge._adapters.flash_attn import bert_padding, dense, kvcache, rotary, varlen
from torch_bridge._by_name import private_functions

# The releases whose interfaces these are. They have no local label, which some readers cannot parse.
VERSIONS = {"flash_attn": "2.8.3", "flash_attn_3": "3.0.0"}
TOP_LEVEL = {"flash_attn": ("flash_attn",), "flash_attn_3": ("flash_attn_3", "flash_attn_interface")}


def _named(prefixes: str | tuple[str, ...], *modules: ModuleType) -> dict[str, Any]:
    return {name: x for module in modules for name, x in vars(module).items() if name.startswith(prefixes)}


_FA2 = _named("flash_attn_", dense, varlen, kvcache)
_FA2_PRIVATE = _named("_flash_attn_", private_functions)
_FA2_WRAPPED = {f"_wrapped{name}": x for name, x in _FA2_PRIVATE.items()}
_FA3 = _named((*fa3.__all__, "_flash_attn_"), fa3)
CONTENTS: dict[str, dict[str, Any]] = {  # Each package comes before its modules.
    "flash_attn": _FA2 | {"__version__": VERSIONS["flash_attn"]},
    "flash_attn.flash_attn_interface": _FA2 | _FA2_PRIVATE | _FA2_WRAPPED,
    "flash_attn.bert_padding": _named(("pad_", "unpad_", "index_"), bert_padding),
    "flash_attn.layers": {},
    "flash_attn.layers.rotary": dict.fromkeys(
        ("apply_rotary_emb", "apply_rotary_emb_func"), rotary.apply_rotary_emb
    ),
    "flash_attn.ops": {},
    "flash_attn.ops.triton": {},
    "flash_attn.ops.triton.rotary": {"apply_rotary": rotary.apply_rotary},
    "flash_attn_interface": _FA3,
    "flash_attn_3": {"__version__": VERSIONS["flash_attn_3"]},
    "flash_attn_3.flash_attn_interface": _FA3,
}


def build() -> dict[str, ModuleType]:
    """New modules, by name. A package has no path, so nothing of an installed flash-attn is found in it."""
    modules: dict[str, ModuleType] = {}
    for name, contents in CONTENTS.items():
        is_package = any(other.startswith(f"{name}.") for other in CONTENTS)
        spec = importlib.machinery.ModuleSpec(name, None, origin="torch_bridge", is_package=is_package)
        modules[name] = importlib.util.module_from_spec(spec)
        vars(modules[name]).update(contents)
        if "." in name:
            package, _, child = name.rpartition(".")
            setattr(modules[package], child, modules[name])
    return modules
