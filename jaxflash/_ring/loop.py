"""The forward and the backward of a ring: loops over its steps, and the transfers beside them.

No transfer needs what its own step computes, so XLA may run the two at once.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxflash._base.indices import Index
from jaxflash._base.promotion import standard_promotion
from jaxflash._core.spec import Gradients, Saved, Spec
from jaxflash._ring import order, steps
from jaxflash._ring.route import Leg, Route, legs
from jaxflash._ring.steps import Keys, Pair, Results
from jaxflash._transforms.primitive import Operands, Step

type Forward = tuple[Keys, Results]  # Between two steps, with the keys for the next.
type Backward = tuple[Keys, Gradients, Pair]  # The next keys, the sums at home, and the last keys' dK and dV.


@dataclasses.dataclass(frozen=True)
class Ring:
    """Stands in for `run_step`: takes one device's operands, and gives its share of the results."""

    axis_name: Hashable
    route: Route

    @standard_promotion()
    def __call__(self, step: Step, spec: Spec, operands: Operands) -> tuple[jax.Array, ...]:
        return self.forward(spec, operands) if step == "forward" else self.backward(spec, operands)

    def forward(self, spec: Spec, operands: Operands) -> Results:
        state = Keys.of(operands), steps.no_results(spec, operands)
        for leg in legs(self.route, backward=False):
            state = _walk(leg, functools.partial(self.forward_step, spec, operands), state)
        out, *rows = state[1]
        return out.astype(spec.out_dtype), *rows

    def forward_step(self, spec: Spec, operands: Operands, leg: Leg, step: Index, state: Forward) -> Forward:
        keys, results = state
        upcoming, _ = self.pass_on(keys, leg.onward)
        work = steps.turns(leg.slots, step, self.device())
        return upcoming, steps.attend(spec, operands, work, keys, results)

    def backward(self, spec: Spec, operands: Operands) -> Gradients:
        """The fp32 sums of dK and dV follow their keys a step behind, and go home at the end."""
        # The first transfer needs nothing but the inputs. Left free, that of every layer could run early.
        operands = order.barrier(operands)
        q, k, v, extras, *saved = operands
        step = functools.partial(self.backward_step, spec, operands)
        nothing = steps.no_gradient(k), steps.no_gradient(v)

        first, *others = legs(self.route, backward=True)
        home = steps.nothing_at_home(spec, operands)
        keys, home, (dk, dv) = _walk(first, step, (Keys.of(operands), home, nothing))
        if others:
            sums = nothing
            for leg in others:
                keys, home, sums = _walk(leg, step, (keys, home, sums))
            sums = self.send(sums, -others[-1].shift)
            dk, dv = dk + sums[0], dv + sums[1]
        if not spec.raw_dq:
            scale: Any = spec.scale if extras.scale is None else extras.scale[..., None, None, None]
            home = home._replace(dq=(home.dq * scale).astype(q.dtype))
        if "sinks" in spec.learned:
            out, _, d_out, d_lse, _ = Saved(*saved)
            delta = (out.astype(jnp.float32) * d_out).sum(-1)
            home = home._replace(delta=delta if d_lse is None else delta - d_lse)
        arrays = (extras.score_arrays[number] for number in spec.learned_arrays)
        d_arrays = tuple(dx.astype(x.dtype) for dx, x in zip(home.d_arrays or (), arrays, strict=True))
        return home._replace(dk=dk.astype(k.dtype), dv=dv.astype(v.dtype), d_arrays=d_arrays or None)

    def backward_step(
        self, spec: Spec, operands: Operands, leg: Leg, step: Index, state: Backward
    ) -> Backward:
        keys, home, sums = state
        if leg.onward == leg.behind:
            upcoming, sums = self.pass_on(keys, leg.onward, sums)
        else:
            upcoming, sums = self.pass_on(keys, leg.onward)[0], self.send(sums, leg.behind)
        work = steps.turns(leg.slots, step, self.device())
        return upcoming, *steps.differentiate(spec, operands, work, keys, home, sums)

    def pass_on(self, keys: Keys, hop: int, sums: Any = None) -> tuple[Keys, Any]:
        """Sends keys on, and sums with them. Segment ids are small, and get out of the way first."""
        k, v, ids = keys
        if ids is not None and hop:
            k, v, ids = lax.optimization_barrier((k, v, self.transfer(ids, hop)))
        k, v, sums = self.send((k, v, sums), hop)
        return Keys(k, v, ids), sums

    def send[T](self, arrays: T, hop: int) -> T:
        """Gives arrays to the device `hop` places on, and returns those from as many places back."""
        return unpack(self.transfer(pack(arrays), hop), arrays) if hop else arrays

    def transfer(self, parcel: jax.Array, hop: int) -> jax.Array:
        devices = self.route.devices
        return lax.ppermute(parcel, self.axis_name, [(d, (d + hop) % devices) for d in range(devices)])

    def device(self) -> Index:
        return lax.axis_index(self.axis_name)


def _walk[T](leg: Leg, step: Callable[[Leg, Index, T], T], state: T) -> T:
    # Else the transfer of a step that is no loop may start beside that of the step before, and block.
    state = order.barrier(state) if leg.shift and (leg.onward or leg.behind) else state
    return order.repeat(leg.steps, functools.partial(step, leg), state)


def pack(arrays: Any) -> jax.Array:
    """Joins a pytree's arrays along their last axis, as unsigned words as wide as the narrowest of them.

    They have 16 or 32 bits, and their other axes are equal. XLA keeps one transfer in flight at a time, so
    of several it would run all but one while the kernels wait.
    """
    leaves = jax.tree.leaves(arrays)
    word, columns = jnp.dtype(f"uint{min(_bits(x.dtype) for x in leaves)}"), []
    for x in leaves:
        whole = lax.bitcast_convert_type(x, f"uint{_bits(x.dtype)}")
        columns += [(whole >> low).astype(word) for low in range(0, _bits(x.dtype), _bits(word))]
    return jnp.concatenate(columns, axis=-1)


def unpack[T](parcel: jax.Array, like: T) -> T:
    """Undoes `pack(like)`."""
    leaves, tree = jax.tree.flatten(like)
    arrays, start = [], 0
    for x in leaves:
        whole: Any = 0
        for low in range(0, _bits(x.dtype), _bits(parcel.dtype)):
            whole |= parcel[..., start : start + x.shape[-1]].astype(f"uint{_bits(x.dtype)}") << low
            start += x.shape[-1]
        arrays.append(lax.bitcast_convert_type(whole, x.dtype))
    return jax.tree.unflatten(tree, arrays)


def _bits(dtype: Any) -> int:
    return 8 * dtype.itemsize
