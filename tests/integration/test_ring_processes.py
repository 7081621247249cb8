"""A ring over two processes of `jax.distributed`, with two CPU devices each."""

import functools
import pickle
import sys
from pathlib import Path

import jax
import numpy as np
from jax._src.lib import _jax

import jaxflash
from tests.support.accuracy import differentiate
from tests.support.problems import dense, judge
from tests.support.processes import LOOPBACK, free_port, run_ranks
from tests.support.rings import SEQUENCE, on_mesh, reordered

PROCESSES, DEVICES = 2, 4


def problem():
    return dense(32, heads=(2, 1), dims=(8, 8), causal=True)


def test_two_processes(tmp_path):
    run_ranks(__name__, PROCESSES, tmp_path, free_port(), JAX_NUM_CPU_DEVICES=str(DEVICES // PROCESSES))
    halves = [pickle.loads((tmp_path / f"{rank}.pickle").read_bytes()) for rank in range(PROCESSES)]
    results = jax.tree.map(lambda *parts: np.concatenate(parts, axis=1), *halves)
    judge(problem(), reordered(jaxflash.from_zigzag, DEVICES, results))


def work(rank, folder, port):
    """A process gives its own half of the inputs, and keeps its own half of the results."""
    # JAX has no setting for where Gloo listens, which by default is the address of the host's name.
    _jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname=LOOPBACK)
    address = f"{LOOPBACK}:{port}"
    jax.distributed.initialize(
        address, PROCESSES, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    mesh = jax.make_mesh((DEVICES,), ("seq",))
    sharding = jax.NamedSharding(mesh, SEQUENCE)
    arrays = [
        jax.make_array_from_process_local_data(sharding, np.split(x, PROCESSES, axis=1)[rank])
        for x in reordered(jaxflash.to_zigzag, DEVICES, problem().arrays[:4])
    ]
    assert not arrays[0].is_fully_addressable
    results = jax.jit(functools.partial(differentiate, on_mesh(mesh), causal=True, zigzag=True))(*arrays)

    def own_half(x):
        shards = sorted(x.addressable_shards, key=lambda shard: shard.index[1].start)
        return np.concatenate([np.asarray(shard.data) for shard in shards], axis=1)

    (folder / f"{rank}.pickle").write_bytes(pickle.dumps(jax.tree.map(own_half, results)))
    jax.distributed.shutdown()


if __name__ == "__main__":
    work(int(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]))
