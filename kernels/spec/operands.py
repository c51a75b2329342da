"""What the operations pass to one another. Logits and biases are in log2 units here, as the GPU's exp is exp2."""

from typing import NamedTuple

import torch
from torch import Tensor

from .kernel_config import KernelConfig


class ChannelStats(NamedTuple):
    """Of each k/v head. The first five are float32 (batch, kv_heads, head_dim), from sampled rows."""

    k_mean: Tensor | None  # the mean visible key; None where q and k are not quantised here
    smooth_scale: Tensor | None  # SmoothQuant's sqrt(max |k - k_mean| / max |q|), which evens out their ranges
    v_mean: Tensor
    v_scale: Tensor  # v's mean deviation
    # v_mean to the nearest multiple of a power of two near v_scale. Taking any other number off 16-bit values would
    # round them all the same way, and a flat head's output is smaller than that error.
    v_coarse_mean: Tensor
    # `pack` fills in these two, from all the rows.
    v_amax: Tensor | None  # (batch, kv_heads): the largest finite magnitude
    non_finite: Tensor | None  # int32 (batch, kv_heads, 3, head_dim): first token with such a v, +inf k and -inf k


class PackSpec(NamedTuple):
    """How to pack k and v. Values that are not finite become zeros, and `ChannelStats.non_finite` notes them."""

    block: int
    k_dtype: torch.dtype | None  # None makes no copy
    v_dtype: torch.dtype | None
    order: Tensor | None = None  # int32 (batch, kv_heads, any), contiguous
    bias: Tensor | None = None  # (batch, kv_heads, 1, padded tokens), in order: weights the moments; -inf zeroes a row
    rotate: bool = False  # k, by the orthonormal Hadamard matrix of the padded head dim
    centre_v: bool = False  # by `v_mean` for 8 bits, else by `v_coarse_mean`
    moments: frozenset[str] = frozenset()  # fields of `KeyMoments`


class KeyMoments(NamedTuple):
    """Of each key block, in the inputs' own units. The first three are float32 (batch, kv_heads, blocks, head_dim)."""

    k_mean: Tensor | None
    k_variance: Tensor | None
    v_mean: Tensor | None
    log_weight: Tensor | None  # (batch, kv_heads, blocks): log2 of the visible rows, weighted by their bias


class Packed(NamedTuple):
    """k or v as the main loop reads it. How `values` is laid out is the business of the backend that packed it."""

    values: Tensor
    length: int  # tokens, without padding
    dtype: torch.dtype
    scale: Tensor | None = None  # (batch, kv_heads, blocks or padded tokens): values * scale is what was packed
    scaled_by_row: bool = False  # this costs the main loop a multiplication for each logit


class Keys(NamedTuple):
    """One source of keys for a softmax."""

    k: Packed
    v: Packed
    bias: Tensor | None = None  # float32 (batch, heads or kv_heads, query blocks or 1, padded tokens)


class Queries(NamedTuple):
    """Each kernel gathers the queries that it needs, and quantises them row by row to the keys' type."""

    values: Tensor  # the caller's
    order: Tensor | None = None  # int32 (batch, heads, any), contiguous: the token in each slot, or -1
    smooth_scale: Tensor | None = None
    rotate: bool = False
    scale: Tensor | None = None  # float32 (batch, heads, tokens), contiguous, if `values` are quantised already

    @property
    def length(self) -> int:
        """In slots."""
        return (self.values if self.order is None else self.order).shape[2]


class BlockTables(NamedTuple):
    """What follows from a sparse call's lengths and protected spans, for all heads. The tensors are int32, padded."""

    audit_slots: Tensor  # (AUDIT_ROWS,), among the queries that are not protected
    launch_order: Tensor  # the query blocks, dense ones first: one that started last would run on alone
    dense_queries: Tensor  # (query blocks,): 1 for a block that keeps every key
    kept_keys: Tensor  # (key blocks,): 1 for a block that every query keeps
    dense_blocks: int  # the sum of `dense_queries`
    skippable: int  # key blocks up to the last that may be skipped
    kept: int  # key blocks that the other query blocks keep, unless the guard adds more


class Lookup(NamedTuple):
    """For each query block, the key blocks to attend, ascending."""

    blocks: Tensor  # int32 (batch, heads, query blocks, key blocks)
    counts: Tensor  # int32 (batch, heads, query blocks)


class Tail(NamedTuple):
    """What stands in for the skipped blocks: attention, expanded about the mean of each query block."""

    keys: Keys  # one for each key block. Their bias makes the mean query's logit the block's true mass for it
    q_mean: Tensor  # float32 (batch, heads, query blocks, head_dim)
    lift: Tensor  # (batch, heads, key blocks, query blocks): the part of that bias that comes from the queries' spread
    covariance: Tensor  # of k and v within blocks, as parts to be summed: (batch, kv_heads, parts, width, width)
    v_amax: Tensor | None  # as in `ChannelStats`


class TailTerms(NamedTuple):
    """Each query gains its tail's share of the softmax, times offset + gain * (q - q_mean) @ slope."""

    q_mean: Tensor
    offset: Tensor  # as q_mean: what the pooled values miss, for the mean query
    slope: Tensor  # (batch, heads, width, width)
    gain: Tensor  # (batch, heads)
    v_amax: Tensor | None  # no true output is larger, so the result is clamped to it


class Operands(NamedTuple):
    """Everything that the main loop reads."""

    q: Queries
    keys: Keys
    scale: float  # of the logits, times LOG2_E
    block_size: tuple[int, int]
    k_mean: Tensor | None = None  # what packing took off the keys, so that a row's logits lie around zero
    v_mean: Tensor | None = None  # and off the values
    v_scale: Tensor | None = None  # what it divided them by
    fp8_sums: str = "float32"  # as in `ladder.Hardware`
    causal: bool = False  # hides keys of the first source only
    normalize: bool = True  # False leaves the output undivided by `AttendAux.row_sum`
    lookup: Lookup | None = None  # None attends every block
    tables: BlockTables | None = None
    extra_kv: Keys | None = None  # the pooled tail or a prefix: in the same softmax, and attended whole
    tail_terms: TailTerms | None = None


class Audit(NamedTuple):
    """Exact attention for the audit's rows, and what an error on them is measured against."""

    out: Tensor  # float32 (batch, heads, parts, audit slots, width): each part is over some of the keys
    lse: Tensor  # (batch, heads, parts, audit slots)
    v_block_mean: Tensor | None  # as in `KeyMoments`. Their mean over the unprotected keys is taken off the output
    log_weight: Tensor | None
    v_mean: Tensor  # these two are as in `ChannelStats`
    v_scale: Tensor


class Guarded(NamedTuple):
    """What the guard settled on."""

    lookup: Lookup
    level: Tensor  # int32 (batch, heads): a place in `guard_counts`
    error: Tensor  # (batch, heads): what it expects of the main loop; NaN for a head that it made dense
    tail_terms: TailTerms | None


class AttendAux(NamedTuple):
    """What the main loop gives beside its output. Both tensors are float32 (batch, heads, q_len)."""

    lse: Tensor | None  # natural log
    row_sum: Tensor | None  # of exp(logit - the row's highest), and 1 for a row that saw no key
    config: KernelConfig | None = None


def cdiv(length: int, block: int) -> int:
    return -(-length // block)


def padded_width(head_dim: int) -> int:
    """Tiles are a power of two wide, and an 8-bit product needs 32 channels."""
    return max(32, 1 << (head_dim - 1).bit_length())


def is_aligned(x: Tensor) -> bool:
    """Whether the kernels can read x in place: TMA needs aligned rows, and a tile's offsets are 32-bit."""
    aligned = all(size == 1 or (step and step % 16 == 0) for size, step in zip(x.shape[:3], x.stride(), strict=False))
    whole_rows = x.shape[3] == padded_width(x.shape[3]) and x.stride(3) == 1 and x.stride(2) < 2**23
    return aligned and whole_rows and x.data_ptr() % 16 == 0


def guard_counts(count: int, key_blocks: int) -> list[int]:
    """The blocks kept at each of the guard's levels: half as many again, up to all."""
    counts = [count]
    while counts[-1] < key_blocks:
        counts.append(min(key_blocks, (3 * counts[-1] + 1) // 2))
    return counts


def index_mask(key_blocks: int) -> int:
    """A block's number takes the place of these bits of its score, so that there are no ties: the earlier one wins."""
    return (1 << (key_blocks - 1).bit_length()) - 1
