"""How a paged KV cache is addressed (PagedAttention, Kwon et al. 2023, arXiv:2309.06180).

Kernels see it as `[rows, kv_heads, dim]`, page after page, and key `j` of a sequence lies at

    row = page_table[sequence, j // page_size] * page_size + j % page_size
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxflash._base.indices import Index, divide


class Paging(NamedTuple):
    """What is static about a paged call. Its queries are packed, and it has no `cu_seqlens_k`.

    Attributes:
        pages: how many the cache has.
        fused: whether k and v are one array, whose second half holds the values.
        v_dim: how many leading columns of v are the values. In MLA v is k.
        q_len: how many queries each sequence has, if that is static.
        strides: how many rows apart pages and their keys lie, unless they follow each other.
        half_stride: the same for the two halves of a fused cache.
    """

    page_size: int
    pages: int
    fused: bool
    v_dim: int
    q_len: int | None
    strides: tuple[int, int] | None = None
    half_stride: int | None = None

    @property
    def first_value(self) -> int:
        """How many rows a value lies behind its key."""
        return (self.half_stride or self.pages * self.page_size) if self.fused else 0

    def column(self, key: Index) -> jax.Array:
        """The column of the page table that names a key's page."""
        return divide(key, self.page_size)[0]

    def row(self, page: Index, key: Index) -> jax.Array:
        """A key's row of the cache, or -1 if there is no such page. The key is then hidden."""
        page_stride, key_stride = self.strides or (self.page_size, 1)
        row = page * page_stride + divide(key, self.page_size)[1] * key_stride
        return jnp.where((page >= 0) & (page < self.pages), row, -1)
