"""Draws a call from a seed: a list of sequences, laid out in memory with NaN everywhere between them."""

import dataclasses
import functools
import itertools
import math
import random

import torch

import torch_bridge
from tests.fuzz.configurations import FP8

MOST_SCORES = 2**25  # Of a call. The oracle holds several arrays of that many floats.
MOST_SEQUENCES, DROPOUT_LENGTH = 8, 640
_EDGES = [n + step for n in (64, 128, 192, 256, 512, 1024, 2048, 4096) for step in (-1, 0, 1)]

# Each takes the keys' places from 0 to 1, and gives what is added to their scores.
PATTERNS = {
    "rising": lambda x: 40 * x,  # The running maximum never settles.
    "falling": lambda x: -40 * x,
    "steps": lambda x: 12 * (5 * x).floor(),
    "late spike": lambda x: 30 * (x == x[len(x) * 7 // 8]),
    "first key": lambda x: 12 * (x == 0),  # As in trained models.
    "all low": lambda x: x * 0 - 60,
}
# Each gives a view of `[..., rows, heads, dim]` with the same values.
STRIDES = {
    "row-major": lambda x: x,
    "heads first": lambda x: x.transpose(-3, -2).contiguous().transpose(-3, -2),
    "rows first": lambda x: x.transpose(0, -3).contiguous().transpose(0, -3),
    "fused": lambda x: _among_nan(x, -2, x.shape[-2]),
    "wider rows": lambda x: _among_nan(x, -1, 16),
    "misaligned": lambda x: _among_nan(x, -1, 1),
}


@dataclasses.dataclass
class Sequence:
    """`queries` indexes q and `keys` indexes k and v. Each key has its index in the sequence in `columns`."""

    queries: tuple
    keys: tuple
    positions: torch.Tensor
    columns: torch.Tensor


@dataclasses.dataclass
class Case:
    function: object
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    d_out: torch.Tensor | None
    d_lse: torch.Tensor | None
    options: dict
    sequences: list[Sequence]
    description: str

    @property
    def learned(self):
        trained = () if self.d_out is None else ("bias", "sinks", "alibi_slopes")
        return [name for name in trained if name in self.options]

    def run(self):
        """The results by name, as in `tests.support.accuracy`."""
        if self.d_out is None:
            out, lse = self.function(self.q, self.k, self.v, **self.options, return_lse=True)
            return {"out": out, "lse": lse}
        q, k, v = (x.detach().requires_grad_() for x in (self.q, self.k, self.v))
        learned = {name: self.options[name].detach().requires_grad_() for name in self.learned}
        out, lse = self.function(q, k, v, **self.options | learned, return_lse=True)
        ends = (out, self.d_out.to(out.dtype)), (lse, self.d_lse)
        outputs, cotangents = zip(*(end for end in ends if end[1] is not None), strict=True)
        gradients = torch.autograd.grad(outputs, (q, k, v, *learned.values()), cotangents)
        names = "dq", "dk", "dv", *(f"d_{name}" for name in learned)
        return {"out": out.detach(), "lse": lse.detach(), **dict(zip(names, gradients, strict=True))}


def draw(configuration, seed, device, one_bucket=False):
    """With `one_bucket`, all cases of a configuration are small, and share one compilation over DLPack."""
    return _Drawing(configuration, seed, device, one_bucket).case()


class _Drawing:
    def __init__(self, configuration, seed, device, one_bucket):
        self.how, self.device, self.one_bucket = configuration, device, one_bucket
        self.random = random.Random(f"{configuration} {seed}")
        self.generator = torch.Generator(device).manual_seed(seed)
        self.options = dict(configuration.fixed)

    def case(self):
        how, (heads, kv_heads), (dim, v_dim) = self.how, self.how.heads, self.how.dims
        q_counts, kv_counts = self.counts()
        place = self.paged if how.is_paged else self.dense if how.layout == "dense" else self.packed
        function, q_rows, kv_rows, sequences = place(q_counts, kv_counts)
        self.draw_options(len(sequences), max(q_counts), max(kv_counts))

        # Weights in fp8 have too few bits for a wide range of scores, and a softcap would flatten it.
        is_patterned = how.dtype != FP8 and "softcap" not in how.fixed and self.random.random() < 0.6
        pattern = self.random.choice(list(PATTERNS)) if is_patterned else "normal"
        q, d_out = (self.filled(q_rows, (heads, n), [x.queries for x in sequences]) for n in (dim, v_dim))
        k, v = (self.filled(kv_rows, (kv_heads, n), [x.keys for x in sequences]) for n in (dim, v_dim))
        if is_patterned:  # The first columns carry it.
            q[..., 0] = q[..., 0] * 0 + dim**0.5 / 2
            for x in sequences:
                places = torch.linspace(0, 1, max(len(x.columns), 1), device=self.device)
                k[*x.keys, :, 0] = 2 * PATTERNS[pattern](places)[: len(x.columns), None].float()
        d_lse = self.filled(q_rows, (heads,), [x.queries for x in sequences]) if how.has("d_lse") else None

        # A cache is never copied, and over DLPack it must be row-major.
        of_cache = "row-major" if self.one_bucket else self.random.choice(list(STRIDES)[:-1])
        strides = [self.random.choice(list(STRIDES)) for _ in range(4)]
        strides[1:3] = [of_cache] * 2 if how.is_paged else strides[1:3]
        dtypes = how.dtype, *[how.cache_dtype or how.dtype] * 2, how.dtype
        q, k, v, d_out = (
            STRIDES[s](x.to(t)) for s, x, t in zip(strides, (q, k, v, d_out), dtypes, strict=True)
        )
        description = f"{q_counts} queries, {kv_counts} keys, {pattern} scores, strides {strides}"
        return Case(
            function, q, k, v, d_out if how.is_trained else None, d_lse, self.options, sequences, description
        )

    def counts(self):
        """How many queries and how many keys each sequence has room for."""
        how, random = self.how, self.random
        if self.one_bucket:
            most = 120 if how.layout in ("dense", "paged") else 40
            pairs = [sorted(random.randint(17, most) for _ in "qk") for _ in range(3)]
        else:
            pairs = [self.pair() for _ in range(self.length(MOST_SEQUENCES))]
        if how.layout == "dense":
            pairs = [[max(n, 2) for n in pairs[0]]] * len(pairs)  # A table with an axis of 1 compiles anew.
        elif how.layout == "paged":
            pairs = [(min(pairs[0][0], 16 if self.one_bucket else 200), keys) for _, keys in pairs]
        elif not self.one_bucket:
            pairs[1:] = [[n * (random.random() > 0.1) for n in pair] for pair in pairs[1:]]
        while len(pairs) > 1 and sum(map(math.prod, pairs)) * how.heads[0] > MOST_SCORES:
            pairs.pop()
        return [list(x) for x in zip(*pairs, strict=True)]

    def pair(self):
        keys = self.length(DROPOUT_LENGTH if self.how.has("dropout_key") else 9000)
        queries = self.random.choice([keys, keys, self.length(keys), self.length(600)])
        queries = min(queries, MOST_SCORES // self.how.heads[0] // keys)
        return min(queries, keys) if self.how.has("dropout_key") else queries, keys

    def length(self, most):
        """From 1 on: next to the edge of a tile, or of any magnitude."""
        edges = [n for n in _EDGES if n <= most]
        if edges and self.random.random() < 0.3:
            return self.random.choice(edges)
        return round(most ** math.sqrt(self.random.random()))

    def spans(self, counts):
        """The keys `start <= j < stop` of each sequence that exist."""
        if not self.how.has("lengths"):
            return [0] * len(counts), counts
        stops = [self.random.choice([n, self.random.randint(0, n)]) for n in counts]
        starts = [self.random.choice([0, self.random.randint(0, n)]) for n in stops]
        self.options |= {"kv_starts": self.integers(starts), "kv_lengths": self.integers(stops)}
        return starts, stops

    def dense(self, q_counts, kv_counts):
        batch, queries, keys = len(q_counts), q_counts[0], kv_counts[0]
        offsets = [keys - queries] * batch
        if self.how.has("lengths"):
            q_counts = [self.random.choice([queries, self.random.randint(0, queries)]) for _ in q_counts]
            offsets = [self.random.choice([0, n, self.random.randint(-queries, keys)]) for n in offsets]
            self.options |= {"q_lengths": self.integers(q_counts), "q_offset": self.integers(offsets)}
        rows = zip(q_counts, offsets, *self.spans(kv_counts), strict=True)
        sequences = [
            Sequence((b, slice(n)), (b, slice(start, stop)), self.range(at, at + n), self.range(start, stop))
            for b, (n, at, start, stop) in enumerate(rows)
        ]
        if self.how.has("holes"):
            sequences = self.with_holes(sequences, queries, keys)
        return torch_bridge.flash_attn, (batch, queries), (batch, keys), sequences

    def with_holes(self, sequences, queries, keys):
        """Leaves out rows anywhere, singly and in runs, by giving them a negative segment id."""
        present = [self.patchy(len(sequences), 1, n)[:, 0] for n in (queries, keys)]
        self.options["segment_ids"] = tuple(x.int() - 1 for x in present)
        rows = ([x.nonzero()[:, 0] for x in sides] for sides in zip(*present, strict=True))
        return [Sequence((b, i), (b, j), i + keys - queries, j) for b, (i, j) in enumerate(rows)]

    def packed(self, q_counts, kv_counts):
        q_rows, queries = self.packing("cu_seqlens_q", q_counts)
        kv_rows, keys = self.packing("cu_seqlens_k", kv_counts)
        sequences = [
            Sequence(
                q,
                (slice(k.start + start, k.start + stop),),
                self.range(stop - n, stop),
                self.range(start, stop),
            )
            for q, (k,), n, start, stop in zip(queries, keys, q_counts, *self.spans(kv_counts), strict=True)
        ]
        return torch_bridge.varlen_attention, q_rows, kv_rows, sequences

    def packing(self, name, counts):
        """The rows of a packed tensor, with spare ones at both ends, and each sequence's."""
        before, behind = (self.random.choice([0, 0, 3]) for _ in range(2))
        offsets = list(itertools.accumulate(counts, initial=before))
        self.options[name] = self.integers(offsets)
        return (offsets[-1] + behind,), [(slice(*x),) for x in itertools.pairwise(offsets)]

    def paged(self, q_counts, kv_counts):
        batch, room = len(q_counts), 128 if self.one_bucket else max(kv_counts) + self.random.randint(1, 300)
        if self.how.layout == "paged":
            q_rows, queries = (batch, q_counts[0]), [(b, slice(None)) for b in range(batch)]
        else:
            q_rows, queries = self.packing("cu_seqlens_q", q_counts)
        size = self.how.page_size or room
        width = -(-room // size)
        ids = torch.randperm(batch * width + 1, generator=self.generator, device=self.device)
        table, (starts, stops) = ids[1:].view(batch, width), self.spans(kv_counts)
        sequences = []
        for pages, q, n, start, stop in zip(table, queries, q_counts, starts, stops, strict=True):
            columns = self.range(start, stop)
            sequences.append(
                Sequence(q, (pages[columns // size], columns % size), self.range(stop - n, stop), columns)
            )
        lengths = self.integers(stops)
        if self.how.page_size:
            table = table.masked_fill(self.range(0, width) * size >= lengths[:, None], -(2**31))
        self.options |= {"page_table": table if self.how.page_size else table[:, 0], "kv_lengths": lengths}
        return torch_bridge.paged_attention, q_rows, (len(ids), size), sequences

    def draw_options(self, batch, queries, keys):
        heads, kv_heads = self.how.heads
        makers = {
            "window": lambda: tuple(self.integers(self.length(keys + 1) - 1) for _ in "lr"),
            "alibi_slopes": lambda: 2 ** (-1 - 7 * self.uniform(batch, heads)),
            "sinks": lambda: self.normal(heads),
            "bias": lambda: self.normal(batch, heads, queries, keys).to(self.how.dtype),
            "mask": lambda: self.patchy(batch, queries, keys)[:, None],
            "segment_ids": lambda: tuple(
                (self.uniform(batch, n) * 4).int().sort()[0] for n in (queries, keys)
            ),
            "dropout_key": lambda: dropout_key(self.device),
        }
        self.options |= {name: make() for name, make in makers.items() if self.how.has(name)}
        if self.how.has("descales"):
            names = "qkv" if self.how.dtype == FP8 else "kv"
            self.options |= {f"{x}_descale": 0.5 + self.uniform(batch, kv_heads) for x in names}

    def patchy(self, batch, rows, columns):
        """A mask in which some blocks are empty, some full and some mixed."""
        share = self.uniform(batch, -(-rows // 150), -(-columns // 150)) * 3 - 1
        share = share[:, self.range(0, rows) // 150][:, :, self.range(0, columns) // 150]
        return self.uniform(batch, rows, columns) < share

    def filled(self, rows, tail, places):
        x = torch.full((*rows, *tail), torch.nan, device=self.device)
        values = self.normal(*x.shape)
        for place in places:
            x[place] = values[place]
        return x

    def normal(self, *shape):
        return torch.randn(shape, generator=self.generator, device=self.device)

    def uniform(self, *shape):
        return torch.rand(shape, generator=self.generator, device=self.device)

    def range(self, start, stop):
        return torch.arange(start, stop, device=self.device)

    def integers(self, values):
        return torch.tensor(values, dtype=self.random.choice([torch.int32, torch.int64]), device=self.device)


@functools.cache
def dropout_key(device):
    """One for all cases, so that the oracle needs a single mask."""
    return torch.tensor([7, 11], dtype=torch.int32, device=device)


def _among_nan(x, axis, margin):
    shape = list(x.shape)
    shape[axis] += 2 * margin
    view = torch.full(shape, torch.nan, device=x.device).to(x.dtype).narrow(axis, margin, x.shape[axis])
    return view.copy_(x)
