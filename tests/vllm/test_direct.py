"""What can be known without a GPU of the backend's calls by direct launch."""

import jax
import pytest
import torch

from tests.support.direct_interpreter import interpreted_gpu, pretended_gpu
from tests.support.direct_offline import compile_for_h100
from tests.vllm.serving import BLOCK, COLUMNS, DECODE, REQUESTS, Server, assert_close, attention
from tests.vllm.test_layers import IMAGES, PROMPTS, LatentServer, in_one_image
from torch_bridge._runtime.direct import host_code

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(jax.default_backend() != "cpu", reason="a GPU runs these kernels instead"),
]


@pytest.fixture(autouse=True)
def uploads(monkeypatch):
    """vLLM's own checks that it uploads from the host, where the pretended GPU says that no tensor lies."""
    upload = "torch_bridge._adapters.vllm.metadata.async_tensor_h2d"
    monkeypatch.setattr(upload, lambda x, out: out.copy_(torch.from_numpy(x)))


def with_images():
    server = Server(attention(per_layer_sliding_window=6), is_mm_prefix_lm=True)
    gains = torch.tensor([0.5, 1, 1.5, 2])
    server.layer.score_mod = lambda score, b, h, q, kv, physical_q: score * gains[h]
    return server, gains


def launches(server, spans, **members):
    """The kernel and the arguments of each launch of a step."""
    found = []
    with pretended_gpu(lambda kernel, ctas, words: found.append((kernel, words))):
        server.step(spans, **members)
    return found


@pytest.mark.parametrize(
    "make",
    [Server, lambda: Server(cache_dtype="fp8"), LatentServer, lambda: with_images()[0]],
    ids=["plain", "fp8", "latent", "function"],
)
def test_the_kernels_get_the_cache_itself(make, monkeypatch):
    monkeypatch.setattr("torch_bridge._runtime.xla.dlpack.run", lambda *_: pytest.fail("It took DLPack."))
    server = make()
    readers = [
        x.launch.name for x, words in launches(server, DECODE) if server.layer.kv_cache.data_ptr() in words
    ]
    assert "append" in readers[0] and "split_forward" in readers[-1]


@pytest.mark.parametrize("spans", [DECODE, PROMPTS], ids=["decode", "prompts"])
@pytest.mark.parametrize("make", [Server, lambda: with_images()[0]], ids=["plain", "function"])
def test_the_kernels_write_the_layers_output_itself(make, spans):
    server, found = make(), []
    with pretended_gpu(lambda kernel, ctas, words: found.append((kernel.launch.name, words))):
        out = server.step(spans)
    assert next(name for name, words in found if out.data_ptr() in words) == "jaxflash_split_forward"


def test_a_score_function_compiles_for_an_h100(clean_kernels):
    for kernel, _ in launches(with_images()[0], PROMPTS, mm_req_doc_ranges=IMAGES):
        if "split_forward" in kernel.launch.name:
            compile_for_h100(kernel)
    assert any("HGMMA" in x.sass for x in clean_kernels())


@pytest.mark.exhaustive  # It takes minutes.
@pytest.mark.timeout(1200)
def test_a_score_function_in_the_interpreter(monkeypatch):
    """The interpreter copies each array, so kernels are told how many rows the cache really has."""
    server, gains = with_images()
    rows = (2 * REQUESTS * COLUMNS + 1) * BLOCK
    monkeypatch.setattr(host_code, "FAR", rows)
    with interpreted_gpu():
        out = server.step(PROMPTS[:2], mm_req_doc_ranges={n: IMAGES[n] for n in range(2)})
    expected = server.expected(
        PROMPTS[:2],
        lambda n, q, kv: ((kv <= q) & (q - kv < 6)) | in_one_image(n, q, kv),
        modify=lambda x, q, kv: x * gains[:, None, None],
    )
    assert_close(out, expected)
