"""`register_flash_attn`, and its handle."""

import contextlib
import dataclasses
import sys
from typing import Any, Self

from torch_bridge._by_name import libraries, metadata, modules


@dataclasses.dataclass(frozen=True)
class Registration:
    """Undoes a call of `register_flash_attn`: by `remove()`, or at the end of a `with` block."""

    changes: contextlib.ExitStack

    def remove(self) -> None:
        self.changes.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self.remove()


def register_flash_attn() -> Registration:
    """Makes `flash_attn` and `flash_attn_interface` resolve to the bridge in this process.

    The package metadata then lists flash-attn 2 and 3, and an installed one is hidden. If the bridge has
    those names already, neither the call nor its handle changes anything.

    Raises:
        RuntimeError: if the real package has been imported, since its users would keep its kernels.
    """
    if any(isinstance(x, metadata.Finder) for x in sys.meta_path):
        return Registration(contextlib.ExitStack())
    for name in modules.CONTENTS:
        if (module := sys.modules.get(name)) is not None:
            raise RuntimeError(
                f"{name} has already been imported, as {module}, and the code that did so would go on using "
                "it. Call register_flash_attn() first, also before the models of diffusers, which import it."
            )
    with contextlib.ExitStack() as changes:
        changes.callback(libraries.refresh)
        for name, module in modules.build().items():
            sys.modules[name] = module
            changes.callback(sys.modules.pop, name, None)
        sys.meta_path.insert(0, finder := metadata.Finder())
        changes.callback(sys.meta_path.remove, finder)
        libraries.refresh()
        return Registration(changes.pop_all())
