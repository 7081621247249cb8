"""`python -m tests.memcheck [workers] [name ...]`: runs the kernels under `compute-sanitizer`.

Each family of kernels gets a short process of its own, since the tool does not survive a long one. It runs
ragged lengths, and then wild ones, whose results are undefined but whose accesses must stay in bounds. The
Ampere kernels also run under racecheck, which looks for a missing barrier or wait.
"""

import functools
import os
import random
import re
import subprocess
import sys
import time
from multiprocessing.pool import ThreadPool

from tests.fuzz.configurations import CONFIGURATIONS, GENERAL
from tests.support.processes import ROOT

SEEDS = 6
ON_AMPERE = (
    "dense-d128-lengths-window",
    "dense-bias",
    "dense-mask-segments",
    "dense-fp8",
    "packed-d512-causal",
)
LATENT = {"dims": (576, 512), "layout": "latent", "causal": True}
TOKENS = {"block_size": 1, "choices": 70, "assume_unique": True, "causal": True}
WILD = -(2**31), -(2**30), -129, -1, 0, 1, 63, 129, 1000, 2**16, 2**30, 2**31 - 1
INDICES = (
    *("q_lengths", "kv_lengths", "kv_starts", "q_offset", "cu_seqlens_q", "cu_seqlens_k", "page_table"),
    *("cu_seqlens", "block_indices", "block_counts"),
)
# A pool of memory would hide an overrun. Only jaxflash's kernels are instrumented.
ENVIRONMENT = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "XLA_PYTHON_CLIENT_ALLOCATOR": "platform"}
ENVIRONMENT |= {"JAXFLASH_COMPILE_AHEAD": "0", "XLA_FLAGS": "--xla_gpu_enable_command_buffer="}
SANITIZER = "compute-sanitizer", "--error-exitcode=99", "--report-api-errors=no"
SANITIZER += (
    "--target-processes=application-only",
    "--kernel-name=kns=jaxflash_",
    "--kernel-name=kns=portable_",
)


def wild(values, draw):
    """Nested lists of integers, with about half of them replaced."""
    if isinstance(values, list):
        return [wild(x, draw) for x in values]
    return draw.choice([values, draw.choice(WILD)])


def by_direct_launch(configuration):
    import torch

    import torch_bridge
    from tests.fuzz import cases

    for seed in range(SEEDS):
        case, draw = cases.draw(configuration, seed, "cuda"), random.Random(seed)
        ragged = case.options
        for _ in range(3):
            case.run()
            if configuration.is_paged:
                new = case.q.new_ones((*case.q.shape[:-2], *case.k.shape[-2:]), dtype=torch.float32)
                new = new.to(torch.bfloat16 if case.q.itemsize == 1 else case.q.dtype)
                places = {name: x for name, x in case.options.items() if name in INDICES}
                torch_bridge.append_kv(new, new, case.k, case.v, k_descale=1.0, v_descale=1.0, **places)
            case.options = {
                name: x.new_tensor(wild(x.tolist(), draw)) if name in INDICES else x
                for name, x in ragged.items()
            }
    torch.cuda.synchronize()


def decode_step():
    """The write shares a launch with the numbering of the tiles."""
    import torch

    from torch_bridge import flash_attn_with_kvcache

    ones, draw = functools.partial(torch.ones, dtype=torch.bfloat16, device="cuda"), random.Random(0)
    tensors = ones(3, 2, 8, 64), *(ones(*rows, 2, 64) for rows in [(120, 16)] * 2 + [(3, 2)] * 2)
    options = dict.fromkeys(("rotary_cos", "rotary_sin"), ones(640, 32)) | {"causal": True}
    ragged = {"cache_seqlens": [0, 301, 638], "block_table": torch.arange(120).view(3, 40).tolist()}
    for places in (ragged, *({name: wild(x, draw) for name, x in ragged.items()} for _ in range(SEEDS))):
        given = {name: torch.tensor(x, dtype=torch.int32, device="cuda") for name, x in places.items()}
        flash_attn_with_kvcache(*tensors, **given, **options)
    torch.cuda.synchronize()


def on_general_kernels(configuration):
    import pytest

    from tests.support.direct_interpreter import keep_to_general_kernels

    keep_to_general_kernels(pytest.MonkeyPatch())
    by_direct_launch(configuration)


def reading_far(table):
    return {
        "mask": lambda b, h, q, kv: table[q - kv] < 1,
        "score_mod": lambda s, b, h, q, kv: s + table[3 * kv],
    }


def through_xla(name, backend):
    import jax
    import numpy as np

    from tests.support import caches, problems, selections

    problem = {
        "dense": lambda: problems.dense(150, 333, batch=(2,), q_lengths=[150, 7], kv_lengths=[333, 70]),
        "functions": lambda: problems.dense(
            150,
            333,
            kv_lengths=[300],
            q_offset=[9],
            functions=reading_far,
            table=problems.normal(50),
            learn=("table",),
        ),
        "float32": lambda: problems.packed([0, 1, 130, 333], dims=(128, 128), dtype=np.float32, causal=True),
        "packed": lambda: problems.packed([0, 1, 130, 333], [0, 77, 77, 301], heads=(4, 2), causal=True),
        "paged": lambda: caches.paged([1, 0, 1500], [1, 3, 70], causal=True),
        "selection": lambda: selections.packed([0, 1, 130, 333], heads=(16, 1), block_size=64, causal=True),
        "latent": lambda: caches.paged([1, 0, 1500], 2, heads=(12, 1), **LATENT),
        "sparse-decode": lambda: selections.choosing(
            caches.paged([1, 0, 1500], [1, 3, 2], heads=(40, 1), fp8=True, assume_unique=True, **LATENT),
            1500,
            300,
            1,
        ),
        "tokens": lambda: problems.latent(
            selections.packed([0, 1, 13, 33], [0, 90, 90, 301], heads=(20, 1), dims=(576, 512), **TOKENS)
        ),
    }[name]()
    program, (arrays, ragged) = problems.compile_problem(problem, backend)
    options, draw = ragged, random.Random(0)
    for _ in range(SEEDS):
        jax.block_until_ready(program(arrays, options))
        options = {
            name: np.array(wild(x.tolist(), draw), x.dtype) if name in INDICES else x
            for name, x in ragged.items()
        }


def planted_fault():
    """The tool must report this, or its silence on the others would mean nothing."""
    import torch

    from torch_bridge._adapters import no_autograd

    q = torch.zeros(1, 512, 4, 64, dtype=torch.bfloat16, device="cuda")
    lse = torch.zeros(q.shape[:-1], device="cuda")
    no_autograd.forward(q, q, q, into=(None, lse))
    lse.untyped_storage().resize_(lse.nbytes - 128)
    no_autograd.forward(q, q, q, into=(None, lse))
    torch.cuda.synchronize()


JOBS = {"planted-fault": planted_fault, "decode-step": decode_step}
JOBS |= {name: functools.partial(by_direct_launch, x) for name, x in CONFIGURATIONS.items()}
JOBS |= {f"general-{name}": functools.partial(on_general_kernels, CONFIGURATIONS[name]) for name in GENERAL}
JOBS |= {
    f"ampere-direct-{name}": functools.partial(by_direct_launch, CONFIGURATIONS[name].on("ampere"))
    for name in ON_AMPERE
}
JOBS |= {
    f"{backend}-{name}": functools.partial(through_xla, name, backend)
    for backend in ("hopper", "ampere", "portable")
    for name in ("dense", "functions", "packed", "paged", "selection", "latent", "sparse-decode", "tokens")
}
JOBS["ampere-float32"] = functools.partial(through_xla, "float32", "ampere")

# racecheck does not follow the Hopper kernels' mbarriers, and takes minutes on the fuzzer's sizes.
RACES = [f"racecheck-{name}" for name in JOBS if name.startswith("ampere") and "direct" not in name]


def passes(name):
    job = name.removeprefix("racecheck-")
    tool = "--padding=256" if job == name else "--tool=racecheck"
    start, command = (
        time.monotonic(),
        [*SANITIZER, tool, sys.executable, "-m", "tests.memcheck", "--within", job],
    )
    done = subprocess.run(
        command,
        cwd=ROOT,
        env=os.environ | ENVIRONMENT,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    if name == "planted-fault":
        passed, verdict = "Invalid __global__ write" in done.stdout, "found"
    else:
        passed, verdict = (
            done.returncode == 0 and bool(re.search(r"SUMMARY: 0 (errors|hazards)", done.stdout)),
            "no error",
        )
    verdict = verdict if passed else f"FAILED with status {done.returncode}\n{done.stdout[:6000]}"
    print(f"{name:52}{time.monotonic() - start:4.0f} s  {verdict}", flush=True)
    return passed


def main(workers="4", *names):
    if workers == "--within":
        return JOBS[names[0]]()
    with ThreadPool(int(workers)) as pool:
        return int(not all(pool.map(passes, names or [*JOBS, *RACES], chunksize=1)))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
