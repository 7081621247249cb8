"""torch_bridge under `DistributedDataParallel`, in two CPU processes."""

import socket
import sys
from pathlib import Path

import pytest
import torch
from torch import distributed, nn

import torch_bridge
from tests.support.accuracy import assert_within_rule
from tests.support.processes import run_ranks

PROCESSES, TOKENS, HEADS, DIM = 2, 24, 2, 8


class Layer(nn.Module):
    """The gradient of `sinks` comes straight out of the bridge, and so must reach DDP's hook by itself."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.qkv = nn.Linear(HEADS * DIM, 3 * HEADS * DIM, bias=False)
        self.sinks = nn.Parameter(torch.randn(HEADS))

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, DIM)).unbind(-3)
        return torch_bridge.flash_attn(q, k, v, causal=True, sinks=self.sinks).square().mean()


def batches():
    """Two of them, since DDP notices a gradient that never came only in the next step."""
    return torch.randn(2, 2 * PROCESSES, TOKENS, HEADS * DIM, generator=torch.Generator().manual_seed(1))


def gradients(model, batch):
    model.zero_grad()
    model(batch).backward()
    return [parameter.grad.clone() for parameter in model.parameters()]


@pytest.mark.skipif(not distributed.is_available(), reason="needs torch.distributed")
def test_gradients_are_those_of_one_process_on_the_whole_batch(tmp_path):
    loopback = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))
    run_ranks(__name__, PROCESSES, tmp_path, GLOO_SOCKET_IFNAME=loopback)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(PROCESSES))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    for batch, shared in zip(batches(), first, strict=True):
        for x, whole in zip(shared, gradients(Layer(), batch), strict=True):
            # The same terms are summed over the tokens, in another order.
            floor = torch.finfo(x.dtype).eps * batch[..., 0].numel() ** 0.5 * float(whole.abs().max())
            assert whole.abs().min() > 0
            assert_within_rule(x.numpy(), whole.numpy(), whole.numpy(), floor=floor)


def work(rank, folder):
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", (folder / "store").as_uri(), rank=rank, world_size=PROCESSES)
    model = nn.parallel.DistributedDataParallel(Layer())
    torch.save([gradients(model, batch.chunk(PROCESSES)[rank]) for batch in batches()], folder / f"{rank}.pt")
    distributed.destroy_process_group()


if __name__ == "__main__":
    work(int(sys.argv[1]), Path(sys.argv[2]))
