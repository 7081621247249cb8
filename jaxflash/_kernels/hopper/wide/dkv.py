"""The wide dK and dV kernels. A tile's two gradients would fill all registers, so each has a pass of its own.

    for each work tile (64 keys), for i in blocks of queries, of each head of the GQA group:
        dV:  S^T = K Q_i^T;  P = exp2(S - lse);  dV += P^T dO_i
        dK:  dP^T = V dO_i^T;  S^T = K Q_i^T;  dS = exp2(S - lse) * (dP - delta);  dK += dS^T Q_i

In both, the operand that is streamed second stays for the last matmul, of which the follower does half.
"""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxflash._base.indices import Index, Typed
from jaxflash._core.spec import Extras, Spec
from jaxflash._kernels.hopper import ptx, tuning
from jaxflash._kernels.hopper.kv_stationary import KeyKernel
from jaxflash._kernels.hopper.pipeline import WARPGROUP, Stage, Stages
from jaxflash._kernels.hopper.score_operands import operand_buffers
from jaxflash._kernels.hopper.wide.pieces import Matmuls, WideKernel, empty_sums, halves, piece_pipelines
from jaxflash._kernels.mosaic.pre_post import DELTA


def run_dkv(
    spec: Spec, q: jax.Array, k: jax.Array, v: jax.Array, extras: Extras, d_out: jax.Array, terms: jax.Array
) -> tuple[Any, ...]:
    """dK and dV. They may be in fp32 and in parts, which `rounded` sums."""
    call = spec, q, k, v, extras, d_out
    return tuple(x.run(call, terms, x.choose(tuning.WIDE_DKV, spec, k, v, extras))[0] for x in (_Dk, _Dv))


@dataclasses.dataclass(frozen=True, kw_only=True)
class _OneGradient(WideKernel, KeyKernel):
    sizes: Any

    @classmethod
    def pipelines(cls, sizes: Any, k: Typed, v: Typed) -> dict[str, Stages]:
        held = {"keys": k, "values": v} if cls.gradients == "k" else {"keys": k}
        return {
            **{name: Stages.of_matrices(1, 64, x.shape[-1], x.dtype, WARPGROUP) for name, x in held.items()},
            **piece_pipelines(sizes, sizes.queries, k),
            "terms": Stages(sizes.notes, (3, sizes.queries), jnp.float32, WARPGROUP),
        }

    @classmethod
    def operand_buffers(cls, sizes: Any, extras: Extras) -> dict[str, jax.ShapeDtypeStruct]:
        return operand_buffers(extras, sizes.notes, 1, (sizes.queries, 64))

    @property
    @abc.abstractmethod
    def sources(self) -> tuple[ptx.Ref, ptx.Ref]: ...

    @property
    def streamed(self) -> tuple[int, ...]:
        return tuple(x.shape[-1] for x in self.sources)

    def guard(self, step: Index) -> Stage:
        return self.terms[step]

    def fetch_queries(
        self,
        step: Index,
        rows: tuple[ptx.Place, ptx.Extent],
        note: Callable[[], None],
        held: Callable[[], None],
    ) -> None:
        self.fetch_pieces(step, 0, self.sources[0], *rows)
        held()
        note()
        self.guard(step).publish()
        self.fetch_pieces(step, 1, self.sources[1], *rows)

    @abc.abstractmethod
    def weights_of(self, number: Index, step: Index, score: Callable[..., Any]) -> jax.Array:
        """P or dS, transposed. By then the second operand's pieces have landed."""

    def lead(self) -> None:
        def differentiate(number: Index, first: Index, end: Index) -> None:
            score = self.score_steps(number, 0, self.scheduler.sub_range(self.tile(number), 0), end)
            held = [pipeline[number].wait() for pipeline in (self.keys, self.values) if pipeline]

            def block(step: Index, sums: list[jax.Array]) -> list[jax.Array]:
                weights = ptx.settle(self.weights_of(number, step, score).astype(self.q_gmem.dtype))
                self.guard(step).release()
                for stage in held:
                    stage.release(when=step == end - 1)
                shared, matmuls = self.weights[step].acquire(vote=False), Matmuls()
                shared.matrix(self.sizes.queries).write(weights)
                ptx.commit_writes()
                shared.publish()
                return matmuls.finish(matmuls.accumulate(weights, halves(self.pieces_of(step, 1))[0], sums))

            self.sum_steps(number, first, end, block, 0)

        self.each_tile(differentiate)

    def follow(self) -> None:
        def block(step: Index, sums: list[jax.Array]) -> list[jax.Array]:
            shared, matmuls = self.weights[step].wait(), Matmuls()
            own = halves(self.pieces_of(step, 1))[1]
            sums = matmuls.finish(matmuls.accumulate(shared.matrix(self.sizes.queries), own, sums))
            shared.release()
            return sums

        self.each_tile(lambda number, first, end: self.sum_steps(number, first, end, block, 1))

    def sum_steps(
        self, number: Index, first: Index, end: Index, block: Callable[..., Any], half: int
    ) -> None:
        """Runs a consumer's steps, and stores its half of the gradient."""
        own = halves(self.pieces_of(first, 1))[half]
        sums = lax.fori_loop(first, end, block, empty_sums(own))
        if own:
            write = self.write_dk if self.gradients == "k" else self.write_dv
            write(number, 0, jnp.concatenate(sums, axis=1), own[0].left)


class _Dk(_OneGradient):
    name = "jaxflash_wide_dk"
    gradients = "k"

    @property
    def sources(self) -> tuple[ptx.Ref, ptx.Ref]:
        return self.d_out_gmem, self.q_gmem

    def weights_of(self, number: Index, step: Index, score: Callable[..., Any]) -> jax.Array:
        matmuls, queries = Matmuls(), self.pieces_of(step, 1)
        dp = matmuls.contract(self.values[number], self.pieces_of(step, 0), 0)
        qk = matmuls.contract(self.keys[number], queries, len(queries))
        self.guard(step).wait()
        p_of = self.weights_in(step)
        here, scores = score(step, qk())
        return here.d_scores(scores.to_qk(p_of(scores)), dp(), self.term(step, DELTA)())


class _Dv(_OneGradient):
    name = "jaxflash_wide_dv"
    gradients = "v"

    @property
    def sources(self) -> tuple[ptx.Ref, ptx.Ref]:
        return self.q_gmem, self.d_out_gmem

    def weights_of(self, number: Index, step: Index, score: Callable[..., Any]) -> jax.Array:
        matmuls = Matmuls()
        qk = matmuls.contract(self.keys[number], self.pieces_of(step, 0), 0)
        self.guard(step).wait()
        p_of = self.weights_in(step)
        matmuls.release()
        here, scores = score(step, qk())
        kept = ptx.settle(here.dropped(p_of(scores)))
        for piece in self.pieces_of(step, 1):
            piece.stage.wait()
        return kept
