"""Each of these compiles one family of kernels."""

import dataclasses

import torch

FP8 = torch.float8_e4m3fn


@dataclasses.dataclass(frozen=True)
class Configuration:
    """What stays the same from case to case.

    Attributes:
        layout: "dense", "packed", "paged", or "paged, packed" for packed queries over a cache.
        drawn: the options that get new values in each case, separated by spaces.
        fixed: the options that are compiled in.
        heads: of q and of k. Likewise `dims`, for q and for v.
        page_size: None is a contiguous cache.
    """

    layout: str
    drawn: str = ""
    fixed: dict = dataclasses.field(default_factory=dict)
    heads: tuple[int, int] = (4, 2)
    dims: tuple[int, int] = (64, 64)
    dtype: torch.dtype = torch.bfloat16
    cache_dtype: torch.dtype | None = None
    page_size: int | None = 16

    def on(self, backend):
        return dataclasses.replace(self, fixed=self.fixed | {"backend": backend})

    def has(self, option):
        return option in self.drawn.split()

    @property
    def is_paged(self):
        return self.layout.startswith("paged")

    @property
    def is_trained(self):
        return not self.is_paged and self.dtype != FP8


C, CAUSAL, HALF = Configuration, {"causal": True}, torch.float16
D128, D256 = (128, 128), (256, 256)
CONFIGURATIONS = {
    "dense-d64": C("dense", heads=(2, 2)),
    "dense-d128-causal": C("dense", "", CAUSAL, (2, 2), D128),
    "dense-d128-lengths-window": C("dense", "lengths window d_lse", {}, (4, 1), D128, HALF),
    "dense-d256-causal": C("dense", "lengths", CAUSAL, (2, 1), D256),
    "dense-d96-deterministic": C("dense", "lengths", CAUSAL | {"deterministic": True}, (3, 1), (96, 96)),
    "dense-softcap-alibi-sinks": C("dense", "alibi_slopes sinks", {"softcap": 5.0}, (4, 2), D128),
    "dense-bias": C("dense", "bias", CAUSAL),
    "dense-mask-segments": C("dense", "mask segment_ids", {}, (2, 2), D128),
    "dense-holes": C("dense", "holes", {}, (2, 1), D128),
    "dense-dropout": C("dense", "dropout_key", CAUSAL | {"dropout_rate": 0.3}),
    "dense-fp8": C("dense", "lengths descales", CAUSAL, (2, 1), D128, FP8),
    "packed-d64": C("packed", "lengths d_lse", {"out_dtype": torch.float32}, dtype=HALF),
    "packed-d128-causal": C("packed", "", CAUSAL, (4, 1), D128),
    "packed-d256-causal": C("packed", "", CAUSAL, (2, 1), D256),
    "packed-d192-v128-window": C("packed", "window sinks", {}, (2, 2), (192, 128)),
    "packed-d512-causal": C("packed", "lengths", CAUSAL, (2, 1), (512, 512)),
    "paged-d512": C("paged", "lengths", CAUSAL, (16, 2), (512, 512)),
    "paged-d128": C("paged", "", CAUSAL, (8, 2), D128),
    "paged-pages-of-1": C("paged", "lengths window sinks", {}, dtype=HALF, page_size=1),
    "paged-contiguous-d256": C(
        "paged", "lengths", CAUSAL | {"batch_invariant": True}, (4, 1), D256, page_size=None
    ),
    "paged-packed-alibi": C("paged, packed", "alibi_slopes", CAUSAL | {"softcap": 30.0}, page_size=48),
    "paged-fp8-cache": C("paged, packed", "descales", CAUSAL, (8, 1), D128, cache_dtype=FP8, page_size=64),
    "paged-fp8": C("paged", "descales", CAUSAL, (8, 2), D128, FP8, page_size=256),
}
# These also run on their general kernels.
GENERAL = "dense-d64", "dense-d256-causal", "dense-softcap-alibi-sinks", "dense-mask-segments", "dense-fp8"
