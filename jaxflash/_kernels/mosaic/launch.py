"""A kernel launch as a record, which XLA runs, or a launcher that another framework sets.

Between launches, host code only reads shapes and reshapes. So it serves any kind of array.
"""

import contextvars
import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

import jax
import numpy as np
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxflash._base.indices import PyTree
from jaxflash._core.spec import Spec
from jaxflash._kernels import devices
from jaxflash._kernels.mosaic import ptx

_compiler_params = functools.partial(
    plgpu.CompilerParams,
    unsafe_no_auto_barriers=True,
    reduction_scratch_bytes=0,
    lowering_semantics=plgpu.LoweringSemantics.Lane,
)


class Launch(NamedTuple):
    """A kernel in which each CTA runs `body(operands, updates, writes, *scratch)`, with refs for arrays.

    `body` closes over nothing, so the leaves of this record are all that tells one kernel from another.

    Attributes:
        operands: a pytree of arrays to read, sizes, and anything else that is hashable.
        writes: a pytree of the types of new arrays.
        updates: a pytree of arrays to change in place.
        grid: how many CTAs there are, along the axis "cta". None means one, and no such axis.
        warpgroups: likewise for each CTA, along the axis "warpgroup".
        after: arrays that it does not read. They keep XLA from sharing its results among several calls.
        exact: whether `tanh`, `exp` and their like must be good to fp32's last bits.
        overlaps: whether on Hopper it may start while the kernel before it ends, and the next one likewise
            (programmatic dependent launch). Its body still waits for all that came before.
    """

    name: str
    body: Callable[..., None]
    operands: PyTree
    writes: PyTree = ()
    updates: PyTree = ()
    grid: int | None = None
    warpgroups: int | None = None
    scratch: Sequence[Any] = ()
    after: PyTree = ()
    exact: bool = False
    overlaps: bool = False

    def run(self) -> tuple[PyTree, PyTree]:
        """Returns the updated arrays, and the written ones."""
        return launcher.get().run(self)

    def beside(self, other: "Launch") -> "Launch":
        """One launch for both, in which a last CTA runs `other`. Neither may write what the other uses."""
        assert self.grid is not None and other.grid is None and self.exact == other.exact
        assert not (self.warpgroups or other.warpgroups or self.scratch or other.scratch)
        return self._replace(
            name=f"{self.name}_and_{other.name.removeprefix('jaxflash_')}",
            body=_either,
            operands=(self.grid, (self.body, other.body), (self.operands, other.operands)),
            writes=(self.writes, other.writes),
            updates=(self.updates, other.updates),
            grid=self.grid + 1,
        )


def _either(operands: PyTree, updates: PyTree, writes: PyTree) -> None:
    last, bodies, operands = operands
    lax.cond(lax.axis_index("cta") < last, *map(functools.partial, bodies, operands, updates, writes))


class Launcher(Protocol):
    has_xla: ClassVar[bool]  # Whether plain JAX can run between the kernels.

    @property
    def tunes(self) -> bool:
        """Whether lengths choose among the kernels. If not, a call gets those that serve any lengths."""

    @property
    def num_sms(self) -> int: ...

    @property
    def target(self) -> devices.Target: ...

    def run(self, launch: Launch) -> tuple[PyTree, PyTree]: ...


class ThroughXla:
    has_xla: ClassVar[bool] = True
    tunes = True

    @property
    def num_sms(self) -> int:
        """The interpreter runs CTAs one after another, and has no atomics."""
        return 1 if ptx.is_interpreted() else devices.num_sms("cuda")

    @property
    def target(self) -> devices.Target:
        return devices.current_target("cuda")

    def run(self, launch: Launch) -> tuple[PyTree, PyTree]:
        operands, tree = jax.tree.flatten(launch.operands)
        writes, results = jax.tree.flatten(launch.writes)
        arrays = {i: x for i, x in enumerate(operands) if isinstance(x, jax.Array | np.ndarray)}
        overlaps = launch.overlaps and self.target.is_hopper and not ptx.is_interpreted()

        def body(arrays: dict[int, Any], updates: Any, _: Any, *refs: Any) -> None:
            on_refs = jax.tree.unflatten(tree, [arrays.get(i, x) for i, x in enumerate(operands)])
            if overlaps:
                plgpu.griddepcontrol_wait()
            if overlaps and launch.warpgroups is None:
                plgpu.griddepcontrol_launch_dependents()
            launch.body(
                on_refs, updates, jax.tree.unflatten(results, refs[: len(writes)]), *refs[len(writes) :]
            )
            if overlaps and launch.warpgroups is not None:  # Sooner, waiting CTAs would crowd the idle SMs.
                plgpu.griddepcontrol_launch_dependents()

        updates = jax.tree.map(jax.new_ref, launch.updates)
        written = plgpu.kernel(
            body,
            out_type=writes,
            scratch_types=launch.scratch,
            grid=() if launch.grid is None else (launch.grid,),
            grid_names=() if launch.grid is None else ("cta",),
            num_threads=launch.warpgroups,
            thread_name=None if launch.warpgroups is None else "warpgroup",
            kernel_name=launch.name,
            compiler_params=_compiler_params(approx_math=not launch.exact),
        )(arrays, updates, launch.after)
        return jax.tree.map(jax.freeze, updates), jax.tree.unflatten(results, written)


launcher: contextvars.ContextVar[Launcher] = contextvars.ContextVar("launcher", default=ThroughXla())  # noqa: B039


def usable_sms(spec: Spec) -> int:
    """How many SMs a call may use."""
    return spec.usable(launcher.get().num_sms)


def tunes() -> bool:
    return launcher.get().tunes
