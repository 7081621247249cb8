"""The training run of `benchmarks.start`, on a pretended GPU whose kernels write nothing."""

import torch

from benchmarks import start
from tests.support.direct_interpreter import pretended_gpu
from torch_bridge._runtime.direct import launch_plan


def test_a_llama_waits_for_kernels_in_its_first_step_alone(monkeypatch, caplog):
    monkeypatch.delenv("JAXFLASH_COMPILE_AHEAD")
    waits_so_far = []  # At each launch.
    with pretended_gpu(lambda *_: waits_so_far.append(len(caplog.records))), monkeypatch.context() as patch:
        patch.setattr(
            launch_plan, "empty_strided_cuda", lambda shape, _, dtype: torch.zeros(shape, dtype=dtype)
        )
        seconds = start.training("pallas", steps=15, device="cpu", most_tokens=24, width=64)
    assert len(seconds) == 15 and waits_so_far[len(waits_so_far) // 15] == waits_so_far[-1] == 2


def test_the_summary_leaves_the_first_step_out_of_the_slowest():
    assert start.summary([8.0, 0.1, 0.3, 0.1, 0.1]) == "8.00 | 0.300, step 3 | 0.100"
