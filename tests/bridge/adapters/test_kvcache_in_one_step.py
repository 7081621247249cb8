"""The step in which direct launch writes the cache and attends. Without a GPU its kernels are interpreted."""

import contextlib
import functools

import jax
import pytest
import torch

from jaxflash._base.dynamic_size import Shifted
from tests.bridge.adapters.test_fa2_kvcache import HELD, TABLE, problem, rotary
from tests.bridge.adapters.test_fa2_oracle import int32, randn
from tests.support.direct_interpreter import interpreted_gpu, pretended_gpu
from tests.support.tensors import DEVICE, one_worker
from torch_bridge import fa3, flash_attn_with_kvcache
from torch_bridge._adapters.flash_attn import scheduling
from torch_bridge._runtime import serving
from torch_bridge._runtime.arguments import FP8

pytestmark = one_worker
ON_GPU = torch.device(DEVICE).type == "cuda"
SHARED = "jaxflash_append_and_lengths_and_split_plan"
WRITE, NUMBERING = "jaxflash_append", "jaxflash_split_plan"
PRETENDS = "it pretends a GPU for tensors on the CPU"
two = functools.partial(flash_attn_with_kvcache, return_softmax_lse=True)
three = functools.partial(fa3.flash_attn_with_kvcache, return_softmax_lse=True)


def small(queries, new, cache, dtype=torch.bfloat16):
    """Two sequences with one KV head. q, k and v are slices of one projection."""
    q, k, v = randn(2, max(queries, new), 4, 16).split([2, 1, 1], 2)
    caches = [randn(*cache, 1, 16, seed=seed).to(dtype) for seed in (1, 2)]
    return q[:, :queries], *caches, k[:, :new], v[:, :new]


def latent():
    q, _, _, k, v = small(1, 1, (2, 32))
    return q, *reversed(randn(2, 32, 1, 32, seed=1).split(16, -1)), k, v


TURNS = {name: x[:, :4] for name, x in rotary().items()}
DESCALES = dict.fromkeys(("k_descale", "v_descale"), torch.tensor([[0.3], [2]], device=DEVICE))
PLACES = {"cache_leftpad": int32([4, 0]), "cache_batch_idx": int32([2, 0])}
CASES = {  # The chip to interpret, the call, its tensors and its options.
    "paged": ("9.0", two, lambda: small(1, 1, (12, 8)), {"block_table": TABLE[:2], "num_splits": 2, **TURNS}),
    "two tokens": ("8.6", two, lambda: small(2, 2, (3, 32)), {"causal": True, **PLACES, **TURNS}),
    "more keys than queries, fp8": ("8.6", two, lambda: small(1, 2, (2, 32), FP8), DESCALES),
    "latent": ("9.0", three, latent, {"qv": randn(2, 1, 2, 16, seed=5), **TURNS}),
}


@pytest.mark.slow
@pytest.mark.gpu_too
@pytest.mark.parametrize("case", CASES)
def test_it_gives_what_two_calls_do(case, monkeypatch):
    """On a GPU the bits are the same. Without one, the two calls run on the portable kernels."""
    capability, call, make, options = CASES[case]

    def outcome():
        tensors = make()
        return *call(*tensors, cache_seqlens=HELD[:2], **options), *tensors[1:3]

    with monkeypatch.context() as patch, contextlib.nullcontext() if ON_GPU else interpreted_gpu(capability):
        patch.setattr(serving, "append", None)
        together = outcome()
    monkeypatch.setattr(serving, "append_and_attend", lambda _: None)
    for x, y in zip(together, outcome(), strict=True):
        error = 0 if ON_GPU else 2**-7
        torch.testing.assert_close(x.float(), y.float(), rtol=error, atol=error)


@pytest.fixture
def names():
    """Those of the kernels that were launched. None runs."""
    if ON_GPU:
        pytest.skip(PRETENDS)
    names = []
    with pretended_gpu(lambda kernel, *_: names.append(kernel.launch.name)):
        yield names


@pytest.mark.parametrize("call", [two, three])
def test_the_write_and_the_sum_of_the_lengths_take_no_launch(call, names, monkeypatch):
    monkeypatch.setattr(scheduling, "with_new_tokens", None)
    q, k_cache, v_cache, k, v = problem()
    call(q, k_cache, v_cache, k, v, cache_seqlens=HELD, num_splits=2, **rotary())
    assert names == [SHARED, "jaxflash_split_forward", "jaxflash_combine"]
    assert (k_cache._version, v_cache._version, k._version, q._version) == (1, 1, 0, 0)


@pytest.mark.skipif(ON_GPU, reason=PRETENDS)
@pytest.mark.parametrize("capability", ["9.0", "8.6"])
def test_its_forward_and_combine_are_those_of_a_call_without_new_tokens(capability):
    kernels, call = [], functools.partial(two, cache_seqlens=HELD, num_splits=2)
    with pretended_gpu(lambda kernel, *_: kernels.append(kernel), capability=capability):
        call(*problem(), **rotary())
        call(*problem()[:3])
    assert len(kernels) == 6 and kernels[1:3] == kernels[4:]
    parts = jax.tree.leaves(kernels[0].launch, is_leaf=lambda x: isinstance(x, Shifted))
    assert sum(isinstance(x, Shifted) for x in parts) == 3, "no part of the first launch may read the sum"


class Subclass(torch.Tensor):
    pass


@pytest.mark.parametrize(
    ("tensors", "options"),
    [
        (problem, {"cache_seqlens": HELD.long()}),
        (problem, {"cache_seqlens": 3}),
        (functools.partial(problem, 3, 3), {"cache_seqlens": HELD, **rotary()}),
        (lambda: (problem()[0].requires_grad_(), *problem()[1:]), {"cache_seqlens": HELD}),
        (
            lambda: (*problem()[:3], *(x.as_subclass(Subclass) for x in problem()[3:])),
            {"cache_seqlens": HELD},
        ),
        (problem, {"cache_seqlens": HELD, "cache_leftpad": [0, 0, 1]}),
    ],
    ids=["int64", "an int", "queries at one position", "autograd", "a subclass", "a list"],
)
def test_any_other_call_writes_once_by_itself(tensors, options, names):
    two(*tensors(), **options)
    assert names[:2] == [WRITE, NUMBERING] and SHARED not in names


def test_a_bad_option_is_refused_before_the_write(names):
    with pytest.raises(ValueError, match="alibi_slopes"):
        two(*problem(), cache_seqlens=HELD, alibi_slopes=torch.ones(7))
    assert not names
