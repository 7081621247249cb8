"""Asynchronous copies of whole stages, byte for byte, between shared and global memory."""

from typing import Any

from jaxflash._kernels.hopper.ptx.mbarrier import Barrier
from jaxflash._kernels.mosaic.ptx.inline import asm, twin
from jaxflash._kernels.mosaic.ptx.warp import ELECT


def _bytes(stage: Any) -> int:
    return stage.shape[0] * stage.shape[1] * stage.dtype.itemsize


def _save_stage(stage: Any, target: Any) -> None:
    target[...] = stage[...]


@twin(_save_stage)
def save_stage(stage: Any, target: Any) -> None:
    """A warp copies a stage to global memory, after `commit_writes`, and waits until it has been read."""
    text = f"""{ELECT} @leader cp.async.bulk.global.shared::cta.bulk_group [{{1}}], [{{0}}], {_bytes(stage)};
        cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;"""
    asm(text.format, stage, target)


def _restore_stage(source: Any, stage: Any, barrier: Barrier) -> None:
    stage[...] = source[...]
    barrier.arrive()


@twin(_restore_stage)
def restore_stage(source: Any, stage: Any, barrier: Barrier) -> None:
    """A warp starts to fill a stage with what `save_stage` left, and arrives when that has landed."""
    barrier.expect(_bytes(stage))
    copy = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
    text = f"""{ELECT} .reg .b32 barrier; mad.lo.s32 barrier, {{2}}, 8, {{3}};
        @leader {copy} [{{1}}], [{{0}}], {_bytes(stage)}, [barrier];"""
    asm(text.format, source, stage, barrier.index, barrier.storage, read_only=True)
