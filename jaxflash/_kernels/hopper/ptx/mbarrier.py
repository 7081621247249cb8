"""How the warps of a CTA wait for each other: mbarriers, and the named barriers of ping-pong.

Pallas's own barriers cannot be handed to inline code, which the ragged loads need, so on the GPU a
barrier is eight bytes of ordinary shared memory.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxflash._base.indices import Index
from jaxflash._kernels.mosaic.ptx.inline import asm, is_interpreted, twin
from jaxflash._kernels.mosaic.ptx.warp import ELECT, FIRST_TURN


@dataclasses.dataclass(frozen=True)
class Barrier:
    """Entry `index` of an array of barriers. It ends a phase each time all its warps have arrived."""

    storage: Any
    index: Index

    def __getitem__(self, offset: Index) -> "Barrier":
        return Barrier(self.storage, self.index + offset)

    @property
    def ref(self) -> Any:
        """For the twins."""
        return self.storage.at[self.index]

    def run(self, text: str, *operands: Any) -> None:
        """Emits PTX in which `barrier` is the address, and `{0}`, `{1}`, ... are the operands."""
        locate = ".reg .b32 barrier; mad.lo.s32 barrier, {}, 8, {};"
        asm(
            lambda index, base, *rest: locate.format(index, base) + text.format(*rest),
            self.index,
            self.storage,
            *operands,
        )

    @twin(lambda self, when=True: pl.when(when)(lambda: plgpu.barrier_arrive(self.ref)))
    def arrive(self, when: Any = True) -> None:
        guard, operands = ("", ()) if when is True else ("and.pred leader, leader, {0};", (when,))
        self.run(ELECT + guard + "@leader mbarrier.arrive.shared.b64 _, [barrier];", *operands)

    def expect(self, size: Index, arrive: bool = True) -> None:
        """Has the phase last until TMA has brought `size` more bytes."""
        action = "arrive.expect_tx.shared.b64 _," if arrive else "expect_tx.shared.b64"
        self.run(ELECT + f"@leader mbarrier.{action} [barrier], {{0}};", size)

    @twin(lambda self: None)
    def await_copies(self) -> None:
        """Has the phase last until this warp's `cp.async` copies have landed. It is no arrival."""
        self.run("cp.async.mbarrier.arrive.shared.b64 [barrier];")

    @twin(lambda self, phase, vote=False: pl.when(phase >= 0)(lambda: plgpu.barrier_wait(self.ref)))
    def wait(self, phase: Index, vote: bool = False) -> None:
        """Waits for the end of `phase`, counted from 0. Phase -1 has always ended.

        A `vote` shows ptxas that the warp leaves the loop as one. Without it ptxas may keep a producer's
        scalars out of the uniform registers, and spill them.
        """
        agree = "vote.sync.all.pred ended, ended, 0xffffffff;" if vote else ""
        wait = f"""
            .reg .pred ended;
            again: mbarrier.try_wait.parity.shared.b64 ended, [barrier], {{0}}, 10000000; {agree}
            @!ended bra.uni again;"""
        self.run(wait, phase & 1)


def _pallas_barriers(arrays: Sequence[tuple[int, int]]) -> Any:
    return [plgpu.Barrier(num_barriers=count, num_arrivals=pl.cdiv(warps, 4)) for count, warps in arrays]


@twin(_pallas_barriers)
def barrier_scratch(arrays: Sequence[tuple[int, int]]) -> Any:
    """What the twins need for several arrays of barriers, each given as (length, arriving warps)."""
    return []


@twin(lambda storage, scratch, arrays: [Barrier(barriers, 0) for barriers in scratch])
def init_barriers(storage: Any, scratch: Any, arrays: Sequence[tuple[int, int]]) -> list[Barrier]:
    """Lays the barriers into `storage`, and returns the first of each array. All threads call it."""

    def init(at: Any) -> Iterator[str]:
        yield ".reg .pred first; .reg .b32 thread; mov.b32 thread, %tid.x; setp.eq.s32 first, thread, 0;"
        yield "@!first bra done;"
        for i, warps in enumerate(warps for count, warps in arrays for _ in range(count)):
            yield f"mbarrier.init.shared.b64 [{at} + {8 * i}], {warps};"
        yield "fence.mbarrier_init.release.cluster; done: bar.sync 0;"

    asm(init, storage)
    starts = itertools.accumulate((count for count, _ in arrays[:-1]), initial=0)
    return [Barrier(storage, start) for start in starts]


@dataclasses.dataclass(frozen=True)
class PingPong:
    """Has warpgroups issue their matmuls in rotation, so that each one's softmax hides behind another's.

    PingPong only set the pace and guard no memory, so the interpreter does without them.
    """

    warpgroup: Index
    warpgroups: int

    def start(self) -> None:
        pl.when(self.warpgroup == self.warpgroups - 1)(self.pass_on)

    def take(self) -> None:
        self._named("sync", self.warpgroup)

    def pass_on(self) -> None:
        self._named("arrive", jnp.where(self.warpgroup == self.warpgroups - 1, 0, self.warpgroup + 1))

    def _named(self, action: str, warpgroup: Index) -> None:
        if self.warpgroups > 1 and not is_interpreted():
            asm(lambda name: f"bar.{action} {name}, 256;", FIRST_TURN + warpgroup)
