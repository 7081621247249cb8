"""Runs the Mosaic kernels on a CPU, in JAX's Mosaic interpreter, and fails on any data race."""

import contextlib
import functools
import threading
from unittest import mock

import jax
import numpy as np
from jax._src.pallas.mosaic.interpret import thread_map
from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks, race_detection_state, shared_memory

from jaxflash._kernels.mosaic import ptx
from jaxflash._kernels.mosaic.ptx.inline import ATOMIC

_races = []


def _remembering(check):
    """The interpreter only prints a race, and forgets it when the next kernel starts."""

    def checked(self, *args, **kwargs):
        if ATOMIC in str(getattr(kwargs.get("source_info"), "name_stack", "")):
            return
        check(self, *args, **kwargs)
        if self.races_found:
            _races.append(kwargs.get("source_info"))

    return checked


def _lenient(deallocate):
    """A producer ends without waiting for its last slots to be released, which JAX 0.11 rejects."""

    def deallocated(self):
        try:
            deallocate(self)
        except ValueError as error:
            if "had only observed" not in str(error):
                raise

    return deallocated


_compiling = threading.Lock()


@functools.lru_cache(maxsize=16)
def _programs(jaxpr):
    return []


def _run_compiled_once(jaxpr, consts, *arguments):
    """The interpreter would compile a kernel anew for each CTA and each call."""
    with _compiling:
        if not (found := _programs(jaxpr)):
            found.append(
                jax.jit(functools.partial(thread_map._run, jaxpr)).lower(consts, *arguments).compile()
            )
    found[0](consts, *arguments)


def _on_numpy(*arguments, callback, **_):
    """Each access to memory is a callback. JAX would make a device array of each of its arguments."""
    return jax.tree.map(np.asarray, callback(*map(np.array, arguments)))


thread_map._run_jaxpr = _run_compiled_once
shared_memory._to_int = lambda x: x if isinstance(x, jax.core.Tracer) else int(x)
_state = race_detection_state.GPURaceDetectionState
_state.check_read, _state.check_write = _remembering(_state.check_read), _remembering(_state.check_write)
shared_memory.Barrier.deallocate = _lenient(shared_memory.Barrier.deallocate)


@contextlib.contextmanager
def checked_interpreter():
    """Memory starts out as NaN, an access out of bounds raises, and a race fails on the way out."""
    _races.clear()
    try:
        with mock.patch("jax._src.callback.io_callback_impl", _on_numpy):
            with ptx.interpreted(), jax.check_tracer_leaks(False):
                yield
            jax.effects_barrier()
    finally:
        gpu_callbacks.reset_gpu_interpret_mode_state()
    assert not _races, "the interpreter found a data race, and printed where"
