"""The plugin that gives vLLM the attention backend `JAXFLASH`.

vLLM runs it in each of its processes, whichever backend was chosen. So it lies outside the packages, whose
import would bring in JAX, and tells vLLM no more than where the backend is.
"""

from typing import Any

NAME, PATH = "JAXFLASH", "torch_bridge._adapters.vllm.backend.Backend"


def register() -> Any:
    """Returns the backend's member of `AttentionBackendEnum`, or None if vLLM is too old for new names."""
    try:
        from vllm.v1.attention.backends.registry import AttentionBackendEnum

        add = AttentionBackendEnum.register
    except (ImportError, AttributeError):
        return None
    if NAME not in AttentionBackendEnum.__members__:
        # A spawned engine unpickles its configuration, and so this member, before it loads any plugin.
        add(NAME, PATH).__reduce_ex__ = lambda protocol: (register, ())
    return AttentionBackendEnum[NAME]
