"""Keys, and compiling in other processes. The kernel is the trial's, which takes a fraction of a second."""

import gc
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest

from jaxflash._aot import disk_cache, keys, trial, workers
from jaxflash._aot.kernel import bind
from jaxflash._aot.recording import Buffer, Recording
from jaxflash._aot.workers import Job, Urgency
from jaxflash._base.dynamic_size import Size
from jaxflash._base.private_jax import cuda_plugin
from jaxflash._kernels.devices import Target
from tests.support.processes import ROOT

pytestmark = [
    pytest.mark.skipif(cuda_plugin() is None, reason="needs JAX's CUDA plugin"),
    pytest.mark.xdist_group("workers"),
]


def trial_kernel(rows=3, dtype="float32", capability="9.0"):
    strides = Size(1024), Size(trial.WIDTH), Size(trial.WIDTH), 1
    recording = Recording(Target("cuda", None, capability), 132, 1)
    recording.of(trial.run, Buffer(0, (1, Size(rows), 1, trial.WIDTH), strides, np.dtype(dtype)))
    return bind(*recording.launches, capability).kernel


def compiled(job):
    job.request(Urgency.NOW)
    return job.wait()


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXFLASH_CACHE_DIR", str(tmp_path))
    return tmp_path


def test_a_binary_is_described_and_stored(cache):
    binary = compiled(job := Job(trial_kernel()))
    (descriptor,) = binary.descriptors
    # The words are two addresses, the source's sizes and strides, the addend, and then the result's.
    assert descriptor == (6, 0, [4, 3, 5], [8, 7, 9], 16, [1, 8, trial.WIDTH])
    assert sorted(binary.parameters) == [1, 3, 10] and binary.threads == 128
    assert binary.cubin.startswith(b"\x7fELF") and binary.symbol.encode() + b"\0" in binary.cubin
    assert disk_cache.read(cache, job.key) == binary == Job(trial_kernel(rows=70)).binary


@pytest.mark.slow
def test_a_failure_names_its_cause_and_the_next_kernel_compiles():
    with pytest.raises(RuntimeError, match=r"(?s)jaxflash_trial did not compile.*Traceback.*int32"):
        compiled(failed := Job(trial_kernel(dtype="int32")))
    failed.request(Urgency.SOON)
    assert failed.urgency is None and compiled(Job(trial_kernel()))


@pytest.mark.slow
def test_a_worker_that_was_killed_while_idle_costs_only_time(monkeypatch):
    monkeypatch.setenv("JAXFLASH_CACHE_DIR", "")
    compiled(Job(trial_kernel()))
    processes = [x._process for x in gc.get_objects() if type(x) is workers._Worker and x._process]
    for process in processes:
        process.kill()
    assert processes and compiled(Job(trial_kernel()))


@pytest.mark.slow
def test_sources_that_change_under_a_program_are_not_mixed_with_its_own(monkeypatch, cache):
    monkeypatch.setattr(keys, "installation", lambda: b"an earlier one")
    with pytest.raises(RuntimeError, match="has changed since this program started"):
        compiled(Job(trial_kernel()))
    assert not disk_cache.entries(cache)


def test_the_most_urgent_job_comes_first_and_once(monkeypatch):
    for name, empty in {
        "_queue": type(workers._queue)(),
        "_pending": set(),
        "start": lambda count: None,
    }.items():
        monkeypatch.setattr(workers, name, empty)
    ahead, soon, raised = (Job(trial_kernel()) for _ in range(3))
    for job, urgency in (
        (ahead, Urgency.AHEAD),
        (raised, Urgency.SOON),
        (soon, Urgency.SOON),
        (raised, Urgency.NOW),
    ):
        job.request(urgency)
    assert [workers._next_job() for _ in range(3)] == [raised, soon, ahead]


def test_keys_tell_apart_what_merely_compares_equal():
    different = (
        1,
        1.0,
        True,
        "1",
        b"1",
        (1,),
        [1],
        {1},
        0.0,
        -0.0,
        np.dtype("int32"),
        np.dtype("float32"),
        None,
    )
    assert len(set(map(keys.key_of, different))) == len(different)


KEYS = """
import pickle, sys
from jaxflash._aot import keys
print(*map(keys.key_of, pickle.load(sys.stdin.buffer)))
assert "torch" not in sys.modules
"""


@pytest.mark.slow
@pytest.mark.newest
def test_each_kernel_has_its_own_key_and_the_same_in_every_process():
    from tests.bridge.test_direct_offline import CALLS
    from tests.support.direct_offline import kernels_of

    kernels = [*{x for call in CALLS.values() for step in call(2, 300, 5000) for x in kernels_of(step)}]
    environment = os.environ | {"PYTHONHASHSEED": "1"}
    printed = subprocess.check_output(
        [sys.executable, "-c", KEYS], input=pickle.dumps(kernels), env=environment, cwd=ROOT
    )
    assert printed.decode().split() == [*map(keys.key_of, kernels)] and len(set(printed.split())) == len(
        kernels
    )


def test_each_chip_gets_its_own_machine_code():
    """From one worker, whose process would assemble all later kernels for the first one's chip."""
    worker, jobs = workers._Worker(), [Job(trial_kernel(capability=x)) for x in ("8.6", "12.0")]
    try:
        cubins = [worker.compile(job).cubin for job in jobs]
    finally:
        worker.stop()
    assert jobs[0].key != jobs[1].key and b"sm_86" in cubins[0] and b"sm_120" in cubins[1]
