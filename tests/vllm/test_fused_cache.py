"""A fused cache whose first three axes lie in any order, as vLLM's do. These tests need no vLLM."""

import pytest
import torch

from tests.support.tensors import DEVICE, DIM, KV_HEADS, inputs, normal
from torch_bridge import append_kv, paged_attention

TABLE, LENGTHS = [[3, 0], [1, 4]], [20, 32]


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
        lambda x: x.permute(1, 2, 0, 3, 4).repeat(1, 2, 1, 1, 1)[:, 16:].permute(2, 0, 1, 3, 4),
    ],
    ids=["page by page", "key by key with gaps"],
)
def test_it_is_written_and_read_as_a_contiguous_one(view, transport):
    q, k, v, _ = inputs((2, 1))
    plain = normal(2, 5, 16, KV_HEADS, DIM, dtype=torch.bfloat16)
    caches = plain, view(plain)
    for cache in caches:
        append_kv(k, v, cache, None, TABLE, LENGTHS)
    assert torch.equal(*caches) and torch.equal(plain[1, 0, 3], v[0, 0])
    assert torch.equal(*(paged_attention(q, cache, None, TABLE, LENGTHS) for cache in caches))


@pytest.mark.parametrize(
    "strides", [(4096, 8192, 64, 1024, 1), (4096, 8200, 128, 64, 1), (0, 2048, 128, 64, 1), (128, 0, 0, 1, 2)]
)
@pytest.mark.skipif(DEVICE != "cpu", reason="direct launch takes more layouts")
def test_one_without_whole_rows_is_refused(strides):
    cache = torch.zeros(1 << 16, dtype=torch.bfloat16).as_strided((2, 5, 16, KV_HEADS, DIM), strides)
    with pytest.raises(ValueError, match=r"k_pages is not contiguous.* copy the cache"):
        paged_attention(inputs((2, 1))[0], cache, None, TABLE, LENGTHS)
