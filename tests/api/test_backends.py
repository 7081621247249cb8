"""Which kernel set a call gets, and what XLA puts around it. Programs are lowered here, not run."""

import functools
import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh

import jaxflash
from jaxflash._base.private_jax import cuda_plugin
from jaxflash._core.spec import Gradients
from jaxflash._kernels import backends, devices, portable
from tests.support import offline
from tests.support.accuracy import differentiate, on_cpu
from tests.support.problems import dense, dropout, normal, packed, slopes

pytestmark = pytest.mark.newest
needs_triton = pytest.mark.skipif(bool(portable.missing_lowering()), reason="this JAX has no Triton lowering")
H100, A100 = "NVIDIA H100 80GB HBM3", "NVIDIA A100-SXM4-80GB"
HALF, FLOAT = dense(128).arrays[:3], dense(128, dtype=np.float32).arrays[:3]
WIDE = dense(128, dims=(512, 512)).arrays[:3]
UNSCALED = {f"{name}_descale": 1.0 for name in "qkv"}
WIDE_FP8 = [x.astype(jnp.float8_e4m3fn) for x in WIDE]


def aimed_at(kind, platform="gpu"):
    device = AbstractDevice(device_kind=kind, num_cores=132, platform=platform)
    return jax.sharding.use_abstract_mesh(AbstractMesh((), (), abstract_device=device))


def lower(kind, function, *arguments, **options):
    with aimed_at(kind):
        traced = jax.jit(functools.partial(function, **options)).trace(*arguments)
        return traced.lower(lowering_platforms=("cuda",)).as_text()


def kernel_sets_in(text):
    calls = re.findall(r"custom_call @mosaic_gpu.*", text)
    return ["ampere" if "jaxflash_mma_" in call else "hopper" for call in calls]


@pytest.mark.parametrize(
    "kind", [H100, "NVIDIA H200", "NVIDIA H800 PCIe", "NVIDIA H20", "NVIDIA GH200 480GB"]
)
def test_hopper_gpus_get_the_hopper_kernels(kind):
    with aimed_at(kind):
        assert jaxflash.backend_for(*HALF, causal=True, return_lse=True) == "hopper"
        assert jaxflash.backend_for(*(x[0] for x in HALF), [0, 5, 128]) == "hopper"


def test_no_option_costs_the_hopper_kernels():
    tables = {"mask": np.ones(128, bool), "bias": normal(128, 128), "segment_ids": np.zeros(128, np.int32)}
    scores = {"softcap": 30.0, "alibi_slopes": slopes(1), "sinks": normal(1), **dropout(0.1)}
    with aimed_at(H100):
        assert jaxflash.backend_for(*HALF, deterministic=True, **tables, **scores) == "hopper"


def test_wide_heads_latents_and_single_tokens_get_the_hopper_kernels():
    q, k = (jax.ShapeDtypeStruct((2, 64, heads, 576), jnp.bfloat16) for heads in (16, 1))
    latent = functools.partial(jaxflash.backend_for, q, k, None, v_dim=512)
    tokens = {"block_indices": jax.ShapeDtypeStruct((2, 64, 1, 32), jnp.int32), "block_size": 1}
    with aimed_at(H100):
        assert jaxflash.backend_for(*WIDE) == latent() == latent(**tokens) == "hopper"
        assert latent(None, 3) == latent(None, 3, **tokens) == "hopper"


def test_hopper_is_also_known_by_its_compute_capability():
    assert devices.Target("cuda", "NVIDIA Graphics Device", "9.0").is_hopper
    assert not devices.Target("cuda", "NVIDIA B200", "10.0").is_hopper


def test_other_calls_get_the_ampere_kernels_and_need_no_triton(monkeypatch):
    monkeypatch.setattr(portable, "missing_lowering", lambda: "no Triton lowering")
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in HALF]
    with aimed_at(A100):
        assert jaxflash.backend_for(*shapes) == jaxflash.backend_for(*WIDE) == "ampere"
    with aimed_at(H100):
        assert jaxflash.backend_for(*FLOAT) == jaxflash.backend_for(*WIDE_FP8, **UNSCALED) == "ampere"
        assert jaxflash.backend_for(*shapes, backend="ampere") == "ampere"
        with pytest.raises(ValueError, match=r"backend='portable' cannot serve.*no Triton lowering"):
            jaxflash.backend_for(*shapes, backend="portable")


@needs_triton
def test_the_portable_kernels_run_on_a_gpu_by_name():
    assert "triton" in lower(H100, jaxflash.attention, *HALF, backend="portable")


def test_a_gpu_before_ampere_is_an_error(monkeypatch):
    monkeypatch.setattr(devices, "current_target", lambda: devices.Target("cuda", "Tesla T4", "7.5"))
    with pytest.raises(ValueError, match=r"compute capability 8\.0 or above, but the Tesla T4 has 7\.5"):
        jaxflash.backend_for(*HALF)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the program would be for this GPU")
def test_a_program_for_an_unknown_gpu_holds_the_ampere_kernels_of_the_smallest(monkeypatch):
    checks, sizes, choose = [jax.export.DisabledSafetyCheck.custom_call("mosaic_gpu_v2")], [], backends.choose
    monkeypatch.setattr(
        backends, "choose", lambda *x: sizes.append(devices.current_target().shared_kilobytes) or choose(*x)
    )
    with on_cpu():
        exported = jax.export.export(jax.jit(jaxflash.attention), platforms=["cuda"], disabled_checks=checks)
        assert kernel_sets_in(exported(*HALF).mlir_module()) == ["ampere"] and sizes == [99]


@needs_triton
@pytest.mark.skipif(cuda_plugin() is None, reason="needs JAX's CUDA plugin")
def test_a_second_kind_of_gpu_gets_the_portable_kernels(monkeypatch):
    first, second = offline.a100(), offline.h100()
    monkeypatch.setattr(jax, "local_devices", lambda: [first, second])
    monkeypatch.setattr(devices, "_claimed", [])
    backends.warn_once.cache_clear()

    def lowered_for(device, **options):
        sharding = jax.sharding.SingleDeviceSharding(device)
        shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding) for x in HALF]
        return jax.jit(functools.partial(jaxflash.attention, **options)).lower(*shapes).as_text()

    assert kernel_sets_in(lowered_for(first)) == ["ampere"]
    with pytest.warns(jaxflash.FallbackWarning, match="portable kernels.*one kind of GPU"):
        assert "triton" in lowered_for(second)
    with pytest.raises(ValueError, match="CUDA_VISIBLE_DEVICES"):
        lowered_for(second, backend="hopper")
    assert kernel_sets_in(lowered_for(first, causal=True)) == ["ampere"]


def test_arrays_on_the_cpu_run_there_whatever_the_default_device():
    with on_cpu():
        arrays = [jnp.asarray(x) for x in HALF]
    arrays = [jax.device_put(x, x.device) for x in arrays]
    if arrays[0].device.platform != "cpu":
        pytest.skip("JAX_PLATFORMS leaves the CPU out")
    assert jaxflash.backend_for(*arrays) == "portable"
    assert jaxflash.attention(*arrays).device.platform == "cpu"
    with pytest.raises(ValueError, match=r"needs a Hopper GPU.*CPU"):
        jaxflash.attention(*arrays, backend="hopper")


@pytest.mark.skipif(cuda_plugin() is None, reason="needs JAX's CUDA plugin")
@pytest.mark.parametrize("placed", ["alone", "on a mesh", "within shard_map"])
@pytest.mark.parametrize(
    ("own", "default", "kernels"), [("a100", "h100", "ampere"), ("h100", "a100", "hopper")]
)
def test_hard_case_35_the_arrays_device_decides(own, default, kernels, placed, monkeypatch):
    monkeypatch.setattr(devices, "_claimed", [])
    own, default = getattr(offline, own)(), getattr(offline, default)()
    function, mesh, spec = jaxflash.attention, jax.sharding.Mesh([own], "x"), jax.P("x")
    sharding = jax.sharding.SingleDeviceSharding(own) if placed == "alone" else jax.NamedSharding(mesh, spec)
    if placed == "within shard_map":
        function = jax.shard_map(function, mesh=mesh, in_specs=spec, out_specs=spec)
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding) for x in HALF]
    with jax.default_device(default):
        text = jax.jit(function).lower(*shapes).as_text()
    assert kernel_sets_in(text) == [kernels]


@pytest.mark.parametrize(
    ("kind", "arrays", "options", "reason"),
    [
        (A100, HALF, {}, "A100"),
        (H100, FLOAT, {}, "float32"),
        (H100, WIDE_FP8, UNSCALED, "256"),
    ],
    ids=["device", "dtype", "dim"],
)
def test_a_named_backend_never_falls_back(kind, arrays, options, reason):
    with pytest.raises(ValueError, match=f"backend='hopper' cannot serve this call.*{reason}"):
        lower(kind, jaxflash.attention, *arrays, **options, backend="hopper")


def test_other_platforms_are_an_error():
    with pytest.raises(ValueError, match=r"NVIDIA GPUs and on CPUs.*tpu"):
        jax.export.export(jax.jit(jaxflash.attention), platforms=["tpu"])(*HALF)


def test_dropping_to_ampere_on_hopper_warns_once():
    backends.warn_once.cache_clear()
    wide = functools.partial(lower, H100, jaxflash.attention, *WIDE_FP8, **UNSCALED)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        wide(backend="ampere")
        assert kernel_sets_in(lower(H100, jaxflash.attention, *FLOAT)) == ["ampere"]  # None is faster.
        assert not any(w.category is jaxflash.FallbackWarning for w in caught)
        for causal in (False, True):
            assert kernel_sets_in(wide(causal=causal)) == ["ampere"]
    (warning,) = (w for w in caught if w.category is jaxflash.FallbackWarning)
    assert "the head dim is 512" in str(warning.message)


@pytest.mark.promotes
def test_functions_keep_the_hopper_kernels():
    slope, shapes = jnp.asarray(slopes(1)), [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in HALF]
    functions = {"mask": jaxflash.masks.chunks(9), "score_mod": lambda s, b, h, q, kv: s + slope[h] * kv}
    q, k, v = HALF
    with aimed_at(H100):
        assert jaxflash.backend_for(*shapes, **functions) == "hopper"
        assert jaxflash.backend_for(q[0], k[0], v[0], [0, 5, 128], **functions) == "hopper"
        assert jaxflash.backend_for(q[:, :1], k, v, None, [99], **functions) == "hopper"


@pytest.mark.parametrize("kind", [H100, A100])
def test_a_gpu_has_no_deterministic_gradient_for_an_array_that_a_function_reads(kind):
    def loss(table):
        out = jaxflash.attention(*HALF, score_mod=lambda s, b, h, q, kv: s + table[kv], deterministic=True)
        return out.sum()

    with pytest.raises(ValueError, match="deterministic=True cannot serve the gradient of an array"):
        lower(kind, jax.grad(loss), normal(128))


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["dense", "packed"])
def test_nothing_moves_data_around_the_hopper_kernels(layout):
    if layout == "dense":
        function, problem = jaxflash.attention, dense(200, batch=(2, 3), heads=(4, 2), dims=(72, 72))
        traced = {"kv_lengths": np.zeros((2, 3), np.int32), "q_offset": np.int32(0), "scale": np.float32(1)}
    else:
        function, problem = jaxflash.varlen_attention, packed([0, 200], heads=(4, 2), lse_gradient=True)
        traced = {"cu_seqlens_q": np.zeros(4, np.int32), "kv_starts": np.zeros(3, np.int32)}

    text = lower(
        H100, lambda arrays, traced: differentiate(function, *arrays, **traced), problem.arrays, traced
    )
    assert all(target.startswith("mosaic_gpu") for target in re.findall(r"custom_call @(\S+)", text))
    assert "mosaic_gpu" in text
    operations = set(re.findall(r"= \"?stablehlo\.(\w+)", text))
    assert operations <= {"custom_call", "reshape", "bitcast_convert", "constant"}


@pytest.mark.parametrize(("use_lse", "learn_scale"), [(False, False), (True, True)])
def test_the_backward_is_asked_for_no_more_than_is_needed(monkeypatch, use_lse, learn_scale):
    asked = []

    def backward(spec, q, k, v, extras, out, lse, d_out, d_lse, lse_error, interpret):
        asked.append((d_lse is not None, spec.raw_dq))
        return Gradients(q, k, v)

    def loss(q, scale):
        out, lse = jaxflash.attention(q, *FLOAT[1:], scale=scale, return_lse=True, backend="portable")
        return out.sum() + (lse.sum() if use_lse else 0)

    monkeypatch.setattr(portable, "backward", backward)
    with on_cpu():
        jax.jit(jax.grad(loss, (0, 1) if learn_scale else 0)).lower(FLOAT[0], 0.5)
    assert asked == [(use_lse, learn_scale)]


@pytest.mark.parametrize(("kind", "splits"), [(H100, 16), (A100, 32)])
def test_a_plan_has_a_split_for_each_cta_that_runs_at_once(kind, splits, monkeypatch):
    monkeypatch.setattr(devices, "current_target", lambda: devices.Target("cuda", kind))
    monkeypatch.setattr(devices, "num_sms", lambda: 128)
    assert jaxflash.plan_paged([2**17], heads=32, kv_heads=8).splits.tolist() == [splits]
