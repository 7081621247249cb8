"""`python -m jaxflash`."""

import runpy
import sys

import jax
import jax.numpy as jnp
import pytest

import jaxflash
from jaxflash import __main__ as command
from jaxflash._kernels.devices import Target, current_target


@pytest.mark.gpu_too
@pytest.mark.filterwarnings("ignore:'jaxflash.__main__' found in sys.modules")
def test_it_reports_and_passes(capsys):
    with pytest.raises(SystemExit, match=r"^0$"):
        runpy.run_module("jaxflash", run_name="__main__")
    printed = capsys.readouterr().out
    assert f"jax {jax.__version__}" in printed and f"Device: {jax.devices()[0].device_kind}" in printed
    on_gpu = current_target().platform == "cuda"
    kernels = "hopper" if current_target().is_hopper else "ampere" if on_gpu else "portable"
    assert f"on the {kernels} kernels" in printed and ("compute capability" in printed) == on_gpu
    assert command.kernel_cache().split(" (")[0] in printed
    assert all(name in printed for name in command.typical_calls())
    assert f", by {'direct launch' if on_gpu else 'DLPack'}\n" in printed
    assert printed.count(" ok\n") == 10 and printed.endswith("The self-check passed.\n")


def test_it_shows_the_kernel_cache(monkeypatch, tmp_path):
    (tmp_path / f"{'0' * 64}.kernel").write_bytes(bytes(3 << 20))
    monkeypatch.setenv("JAXFLASH_CACHE_DIR", str(tmp_path))
    assert command.kernel_cache() == f"{tmp_path} (entries: 1, 3 of 512 MiB)"
    monkeypatch.setenv("JAXFLASH_CACHE_DIR", "")
    assert command.kernel_cache() == "off"


def test_it_fails_on_a_wrong_result_from_pytorch(monkeypatch, capsys):
    monkeypatch.setattr("torch_bridge.flash_attn", lambda q, k, v, causal: q + k.mean() + v.mean())
    assert command.main() == 1
    of_jax, of_torch = capsys.readouterr().out.split("from PyTorch")
    assert "WRONG" not in of_jax and "WRONG" in of_torch


def test_it_needs_no_pytorch(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.delitem(sys.modules, "torch_bridge", raising=False)
    monkeypatch.delitem(sys.modules, "torch_bridge.ops", raising=False)
    assert command.main() == 0
    assert "torch_bridge is not checked" in capsys.readouterr().out


def test_it_fails_on_a_wrong_gradient(monkeypatch, capsys):
    def without_dv(q, k, v, causal):
        return jaxflash.reference(q, k, jax.lax.stop_gradient(v), causal=causal)

    monkeypatch.setattr(jaxflash, "attention", without_dv)
    assert command.main() == 1
    printed = capsys.readouterr().out
    assert [line.split()[0] for line in printed.splitlines() if "WRONG" in line] == ["dv"]
    assert printed.endswith("The self-check FAILED.\n")


@pytest.mark.slow
def test_it_fails_on_nan_from_a_decode_step(monkeypatch, capsys):
    monkeypatch.setattr(jaxflash, "paged_attention", lambda q, *cache: q * jnp.nan)
    assert command.main() == 1
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines() if "WRONG" in line] == ["decode"]


@pytest.mark.parametrize(
    ("target", "dim_128", "float32"),
    [
        (Target("cuda", "NVIDIA H100 80GB HBM3", "9.0"), "hopper", "ampere: the inputs are float32"),
        (Target("cuda", "NVIDIA GeForce RTX 4090", "8.9"), "ampere", "ampere"),
        (Target("cuda", "Tesla T4", "7.5"), *["none. jaxflash needs a GPU of compute capability 8.0"] * 2),
        (Target("cpu"), "portable", "portable"),
        (Target("tpu"), *["none. jaxflash runs on NVIDIA GPUs and on CPUs"] * 2),
    ],
)
def test_it_says_why_a_call_gets_other_kernels(monkeypatch, target, dim_128, float32):
    monkeypatch.setattr("jaxflash._kernels.devices.current_target", lambda: target)
    kernels = {name: command.kernels_for(*call) for name, call in command.typical_calls().items()}
    for name in ("attention, bfloat16, dim 128, causal", "paged_attention, bfloat16, dim 128"):
        assert kernels[name].startswith(dim_128)
    assert kernels["attention, float32, dim 64"].startswith(float32)
