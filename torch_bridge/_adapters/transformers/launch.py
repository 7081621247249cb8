"""Tells the transformers adapter which transport a model's calls will take."""

import torch

from torch_bridge._runtime.admission import direct_gpu


def launches_directly(device: torch.device) -> bool:
    """Whether calls can be captured in a CUDA graph, read any strides, and compile nothing for new shapes."""
    return direct_gpu(device) is not None
