"""Importing this readies vLLM's Python files to run on a CPU without its binaries.

vLLM's CPU platform would ignore `--attention-backend`, so here it chooses as the CUDA platform does. The
bookkeeping kernels of its CPU model runner, which the CUDA wheel lacks, have stand-ins that decode greedily.
"""

import os

import torch

os.environ.update(VLLM_TARGET_DEVICE="cpu", VLLM_CPU_CI_ENV="1")

from vllm import _cpu_ops
from vllm.config import CompilationMode
from vllm.model_executor.layers import utils
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import DeviceCapability


def chosen_backend(selected_backend, attn_selector_config, num_heads=None):
    backend, layer = selected_backend.get_class(), attn_selector_config._asdict()
    if reasons := backend.validate_configuration(device_capability=DeviceCapability(9, 0), **layer):
        raise ValueError(reasons)
    return ".".join(backend.full_cls_name())


def configure(config):
    if config.model_config is not None:
        config.model_config.dtype = torch.float32  # So that no near tie decides a token.
    config.parallel_config.worker_cls = "vllm.v1.worker.cpu_worker.CPUWorker"
    config.scheduler_config.async_scheduling = False
    config.cache_config.kv_cache_memory_bytes = 1 << 20
    config.kernel_config.enable_jit_warmup = False
    config.compilation_config.custom_ops, config.compilation_config.mode = ["none"], CompilationMode.NONE


def requests(idx_mapping, query_start_loc):
    """Each one's place in the runner's state, and its tokens among the step's."""
    offsets = query_start_loc.tolist()
    return zip(idx_mapping.tolist(), map(slice, offsets, offsets[1:]), strict=False)


def gather_block_table(table, output, idx_mapping, num_blocks, padded):
    for row, state in enumerate(idx_mapping.tolist()):
        output[row, : num_blocks[state]] = table[state, : num_blocks[state]]


def compute_slot_mapping(table, slots, idx_mapping, query_start_loc, positions, size, enabled, nowhere):
    slots.fill_(nowhere)
    for state, tokens in requests(idx_mapping, query_start_loc):
        slots[tokens] = table[state, positions[tokens] // size] * size + positions[tokens] % size


def prepare_prefill_inputs(input_ids, _, idx_mapping, query_start_loc, all_ids, prefill_len, computed):
    for state, tokens in requests(idx_mapping, query_start_loc):
        if computed[state] < prefill_len[state]:
            input_ids[tokens] = all_ids[state, computed[state] :][: tokens.stop - tokens.start]


def prepare_pos_seq_lens(idx_mapping, query_start_loc, computed, positions, seq_lens):
    seq_lens.zero_()
    for row, (state, tokens) in enumerate(requests(idx_mapping, query_start_loc)):
        seq_lens[row] = computed[state] + tokens.stop - tokens.start
        positions[tokens] = torch.arange(computed[state], seq_lens[row])


def combine_sampled_and_draft_tokens(
    input_ids, idx_mapping, last, query_start_loc, seq_lens, prefill_len, *_
):
    for row, (state, tokens) in enumerate(requests(idx_mapping, query_start_loc)):
        if seq_lens[row] > prefill_len[state]:
            input_ids[tokens.stop - 1] = last[state]
    return query_start_loc[1 : len(idx_mapping) + 1].long() - 1


def post_update(
    idx_mapping, computed, last, _, sampled, num_sampled, __, query_start_loc, all_ids, total_len
):
    for row, (state, tokens) in enumerate(requests(idx_mapping, query_start_loc)):
        computed[state] += tokens.stop - tokens.start
        if num_sampled[row]:
            last[state] = all_ids[state, total_len[state]] = sampled[row, 0]
            total_len[state] += 1


def gumbel_sample(logits, *_):
    return logits.argmax(-1)


for kernel in (
    *(gather_block_table, compute_slot_mapping, prepare_prefill_inputs, prepare_pos_seq_lens),
    *(combine_sampled_and_draft_tokens, post_update, gumbel_sample),
):
    setattr(_cpu_ops, f"{kernel.__name__}_cpu", kernel)
torch.ops._C.init_cpu_memory_env = lambda nodes: None
utils.check_cpu_sgl_kernel = lambda *_: False
CpuPlatform.get_attn_backend_cls = staticmethod(chosen_backend)
CpuPlatform.check_and_update_config = staticmethod(configure)
CpuPlatform.uses_standalone_cpu_model_runner = staticmethod(lambda: True)
