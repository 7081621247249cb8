"""What both models share: their sizes, and text that every Python has, the reference behind `help()`."""

from pydoc_data.topics import topics

import numpy as np

VOCABULARY = 128
BATCH, CONTEXT = 8, 128
LAYERS, HEADS, DIM = 2, 2, 64
WIDTH = HEADS * DIM


def batches(steps: int) -> np.ndarray:
    """Seeded random excerpts, `[steps, BATCH, CONTEXT + 1]`. The last token of each is only a target."""
    text = " ".join(" ".join(topics.values()).split())
    tokens = np.frombuffer(text.encode("ascii", errors="ignore"), np.uint8).astype(np.int32)
    starts = np.random.default_rng(0).integers(len(tokens) - CONTEXT, size=(steps, BATCH, 1))
    return tokens[starts + np.arange(CONTEXT + 1)]
