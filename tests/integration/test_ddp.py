"""torch_bridge under DDP, FSDP2, tensor parallelism and context parallelism, in one pair of CPU processes."""

import functools
import socket
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import distributed, nn

import torch_bridge
from tests.support.accuracy import assert_within_rule
from tests.support.processes import run_ranks
from torch_bridge._adapters import no_autograd
from torch_bridge._adapters.sdpa import provider

pytestmark = [
    pytest.mark.skipif(not distributed.is_available(), reason="needs torch.distributed"),
    pytest.mark.xdist_group("ranks"),
]
PROCESSES, TOKENS, HEADS, KV_HEADS, DIM = 2, 24, 4, 2, 8
WIDTH = HEADS * DIM


class Layer(nn.Module):
    """The gradient of `sinks` comes straight out of the bridge, and so must reach DDP's hook by itself."""

    def __init__(self, kv_heads=KV_HEADS, dropout_rate=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.q, self.k, self.v = (nn.Linear(WIDTH, n * DIM, bias=False) for n in (HEADS, kv_heads, kv_heads))
        self.out, self.sinks = nn.Linear(WIDTH, WIDTH, bias=False), nn.Parameter(torch.randn(HEADS))
        self.dropout_rate = dropout_rate

    def forward(self, x):
        q, k, v = (linear(x).view(*x.shape[:2], -1, DIM) for linear in (self.q, self.k, self.v))
        out = torch_bridge.flash_attn(q, k, v, causal=True, sinks=self.sinks, dropout_rate=self.dropout_rate)
        return self.out(out.flatten(2)).square().mean()


def batches():
    """Two of them, since DDP notices a gradient that never came only in the next step."""
    return torch.randn(2, 2 * PROCESSES, TOKENS, WIDTH, generator=torch.Generator().manual_seed(1))


def whole(x):
    return x.full_tensor() if hasattr(x, "full_tensor") else x.clone()


def gradients(model, batches):
    torch.manual_seed(2)
    for batch in batches:
        model.zero_grad()
        model(batch).backward()
        yield from (whole(parameter.grad) for parameter in model.parameters())


def own_batches():
    return batches().chunk(PROCESSES, 1)[distributed.get_rank()]


def ddp(mesh):
    return gradients(nn.parallel.DistributedDataParallel(Layer()), own_batches())


def fsdp(mesh):
    from torch.distributed.fsdp import fully_shard

    return gradients(fully_shard(Layer(), mesh=mesh), own_batches())


def tensor_parallel(mesh, kv_heads=KV_HEADS, wrap=lambda model: model):
    """Megatron's layout. One KV head is replicated, and the ranks' terms of its gradient are summed."""
    from torch.distributed.tensor import Replicate, Shard, distribute_module, distribute_tensor
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    model = Layer(kv_heads, dropout_rate=0.25)
    plan = {name: ColwiseParallel(use_local_output=False) for name in ("qkv" if kv_heads > 1 else "q")}
    parallelize_module(model, mesh, plan | {"out": RowwiseParallel()})
    model.sinks = nn.Parameter(distribute_tensor(model.sinks.detach(), mesh, [Shard(0)]))
    if kv_heads == 1:
        model.k, model.v = (distribute_module(x, mesh) for x in (model.k, model.v))
    return gradients(wrap(model), [distribute_tensor(x, mesh, [Replicate()]) for x in batches()])


def scaled_dot_product_attention(q, k, v, **options):
    """On CUDA, PyTorch's function calls this operator. On a CPU it would call one that has no provider."""
    return torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, **options)[0]


def ring_inputs():
    return torch.randn(4, 2, HEADS, TOKENS, DIM, generator=torch.Generator().manual_seed(3)).unbind()


def differentiate(attend, q, k, v, d_out):
    out = attend(*(x.requires_grad_() for x in (q, k, v)))
    return [out.detach(), *torch.autograd.grad(out, (q, k, v), d_out)]


def context_parallelism(mesh):
    from torch.distributed.tensor.experimental import context_parallel
    from torch.distributed.tensor.experimental._attention import context_parallel_unshard

    F.scaled_dot_product_attention, tensors = scaled_dot_product_attention, [x.clone() for x in ring_inputs()]
    with context_parallel(mesh, buffers=tensors, buffer_seq_dims=[2] * 4, no_restore_buffers=set(tensors)):
        causal = functools.partial(F.scaled_dot_product_attention, is_causal=True)
        with mock.patch.object(no_autograd, "backward", wraps=no_autograd.backward) as backward:
            results = differentiate(causal, *tensors)
        assert backward.call_count == PROCESSES
        with pytest.raises(NotImplementedError, match="dropout would give wrong gradients"):
            differentiate(functools.partial(causal, dropout_p=0.25), *tensors)
    return context_parallel_unshard(mesh, results, [2] * 4)


def gathered_sequence(mesh):
    from torch.distributed.tensor import Shard, distribute_tensor

    tensors = [distribute_tensor(x, mesh, [Shard(2)]) for x in ring_inputs()]
    with pytest.warns(UserWarning, match="SDPA gathers"):
        results = differentiate(functools.partial(scaled_dot_product_attention, is_causal=True), *tensors)
    return map(whole, results)


def in_one_process(**options):
    return lambda: gradients(Layer(**options), batches())


def stock_attention():
    return differentiate(functools.partial(F.scaled_dot_product_attention, is_causal=True), *ring_inputs())


compiled = functools.partial(torch.compile, backend="aot_eager", fullgraph=True)
CHECKS = {  # What the ranks run, in this order, and what it must equal.
    "DDP": (ddp, in_one_process()),
    "FSDP2": (fsdp, in_one_process()),
    "tensor parallel": (tensor_parallel, in_one_process(dropout_rate=0.25)),
    "compiled": (functools.partial(tensor_parallel, wrap=compiled), in_one_process(dropout_rate=0.25)),
    "MQA": (functools.partial(tensor_parallel, kv_heads=1), in_one_process(kv_heads=1, dropout_rate=0.25)),
    "context parallel": (context_parallelism, stock_attention),
    "SDPA on a sharded sequence": (gathered_sequence, stock_attention),
}


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    loopback = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))
    run_ranks(__name__, PROCESSES, folder, GLOO_SOCKET_IFNAME=loopback)
    return [torch.load(folder / f"{rank}.pt") for rank in range(PROCESSES)]


@pytest.mark.parametrize("name", CHECKS)
def test_two_ranks_give_what_one_process_does(ranks, name):
    first, second = (results[name] for results in ranks)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    for x, expected in zip(first, CHECKS[name][1](), strict=True):
        # The same terms are summed over the tokens, in another order.
        floor = torch.finfo(x.dtype).eps * batches()[0, ..., 0].numel() ** 0.5 * float(expected.abs().max())
        assert expected.abs().max() > 0
        assert_within_rule(x.numpy(), expected.numpy(), expected.numpy(), floor=floor)


def work(rank, folder):
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", (folder / "store").as_uri(), rank=rank, world_size=PROCESSES)
    mesh = distributed.init_device_mesh("cpu", (PROCESSES,))
    override = provider.override("CPU")
    results = {name: [x.detach().clone() for x in run(mesh)] for name, (run, _) in CHECKS.items()}
    override.remove()
    torch.save(results, folder / f"{rank}.pt")
    distributed.destroy_process_group()


if __name__ == "__main__":
    work(int(sys.argv[1]), Path(sys.argv[2]))
