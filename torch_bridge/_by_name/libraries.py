"""Brings up to date what transformers and diffusers remember of flash-attn, if they have been imported.

Each looks for it once, and neither has a public way to make it look again.
"""

import importlib.metadata
import sys
from typing import Any

from torch_bridge._by_name.modules import TOP_LEVEL

_DIFFUSERS_IMPORTS = {  # What its `attention_dispatch` imports, and from where.
    "flash_attn_func": ("flash_attn", "flash_attn_func"),
    "flash_attn_varlen_func": ("flash_attn", "flash_attn_varlen_func"),
    "_wrapped_flash_attn_forward": ("flash_attn.flash_attn_interface", "_wrapped_flash_attn_forward"),
    "_wrapped_flash_attn_backward": ("flash_attn.flash_attn_interface", "_wrapped_flash_attn_backward"),
    "flash_attn_3_func": ("flash_attn_interface", "flash_attn_func"),
    "flash_attn_3_varlen_func": ("flash_attn_interface", "flash_attn_varlen_func"),
}


def refresh() -> None:
    installed = {name: list(importlib.metadata.distributions(name=name)) for name in TOP_LEVEL}
    _refresh_transformers(installed)
    _refresh_diffusers(installed)


def _globals(module: str) -> dict[str, Any]:
    """Those of a module that has been imported. For any other, a dict that nothing else reads."""
    return getattr(sys.modules.get(module), "__dict__", {})


def _refresh_transformers(installed: dict[str, list[Any]]) -> None:
    utils = _globals("transformers.utils.import_utils")
    for name, x in utils.items():
        if name.startswith(("is_flash_attn", "_package_distribution_mapping")) and hasattr(x, "cache_clear"):
            x.cache_clear()
    mapping = utils.get("PACKAGE_DISTRIBUTION_MAPPING", {})  # In older releases. Other modules share it.
    for name, modules in TOP_LEVEL.items():
        for module in modules:
            others = [x for x in mapping.pop(module, ()) if x.replace("-", "_") != name]
            if names := [x.name for x in installed[name]] + others:
                mapping[module] = names
    loaded = _globals("transformers.modeling_flash_attention_utils")
    if (loaded.get("_loaded_implementation") or "").endswith(("flash_attention_2", "flash_attention_3")):
        loaded["_loaded_implementation"] = None


def _refresh_diffusers(installed: dict[str, list[Any]]) -> None:
    utils, dispatch = (
        _globals("diffusers.utils.import_utils"),
        _globals("diffusers.models.attention_dispatch"),
    )
    for name, found in installed.items():
        utils[f"_{name}_available"], utils[f"_{name}_version"] = (
            bool(found),
            found[0].version if found else "N/A",
        )
        dispatch[f"_CAN_USE_{name.upper()}"] = sys.modules.get(name) is not None
    for name, (module, function) in _DIFFUSERS_IMPORTS.items():
        dispatch[name] = _globals(module).get(function)
