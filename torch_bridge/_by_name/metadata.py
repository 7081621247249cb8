"""flash-attn's two distributions in `importlib.metadata`, with no files behind them."""

import importlib.metadata
import re
import sys
from importlib.metadata import DistributionFinder
from pathlib import Path
from typing import Any

from torch_bridge._by_name.modules import TOP_LEVEL, VERSIONS

_SUMMARY = "Summary: jaxflash's torch_bridge, after register_flash_attn()"


class Distribution(importlib.metadata.Distribution):
    def __init__(self, name: str) -> None:
        fields = "Metadata-Version: 2.1", f"Name: {name}", f"Version: {VERSIONS[name]}", _SUMMARY
        self._files = {"METADATA": "\n".join(fields), "top_level.txt": "\n".join(TOP_LEVEL[name])}

    def read_text(self, filename: str) -> str | None:
        return self._files.get(filename)

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parent / path


class Finder(DistributionFinder):
    """An entry of `sys.meta_path`. It finds no modules, since those are in `sys.modules` already."""

    def find_spec(self, *_: Any, **__: Any) -> None:
        return None

    def find_distributions(self, context: Any = None) -> list[Distribution]:
        context = context or DistributionFinder.Context()
        if context.path != sys.path:
            return []
        wanted = context.name and re.sub(r"[-_.]+", "_", context.name).lower()
        return [Distribution(name) for name in VERSIONS if not wanted or wanted == name]
