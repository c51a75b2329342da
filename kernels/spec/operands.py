"""What the operations pass to one another. Logits and biases are in log2 units here, as the GPU's exp is exp2."""

from typing import NamedTuple

import torch
from torch import Tensor

from .constants import AUDIT_ROWS

BIAS_PADDING = 128  # a bias is padded with -inf to a multiple of the widest tile


class ChannelStats(NamedTuple):
    """Of each k/v head. All but the last two are float32 (batch, kv_heads, head_dim), from sampled rows."""

    k_mean: Tensor | None  # the mean visible key. These three are None where k was not read
    k_range: Tensor | None  # the largest |k - k_mean|, as a share of the largest channel's
    smooth_scale: Tensor | None  # as in SmoothQuant, it multiplies q and divides k. None also where k is not quantised
    v_mean: Tensor
    v_scale: Tensor  # v's mean deviation
    # v_mean to the nearest multiple of a power of two near v_scale. Taking any other number off 16-bit values would
    # round them all the same way, and a flat head's output is smaller than that error.
    v_coarse_mean: Tensor
    v_step: Tensor  # what v is divided by for float16 sums. `pack` raises it where a value would pass V_LIMIT
    # `pack` fills in these two, from all the rows.
    v_amax: Tensor  # (batch, kv_heads): the largest finite magnitude
    non_finite: Tensor  # int32 (batch, kv_heads, 3, head_dim): the first token with such a v, a +inf k and a -inf k


class PackSpec(NamedTuple):
    """How to pack k and v. Values that are not finite become zeros, and `ChannelStats.non_finite` notes them."""

    block: int  # keys that share their moments and, unless they are gathered, their scales
    k_dtype: torch.dtype | None  # None makes no copy
    v_dtype: torch.dtype | None
    rotate: bool = False  # k, by the orthonormal Hadamard matrix of the padded head dim
    centre_v: bool = False  # by `v_mean` where v is scaled, else by `v_coarse_mean`
    half_sums: bool = False  # v is divided by `v_step`, so that P.V can be summed in float16
    gathered: bool = False  # for a loop over single keys: each key has its own scale and bias, and a hidden one follows
    moments: frozenset[str] = frozenset()  # fields of `KeyMoments`


class KeyMoments(NamedTuple):
    """Of each key block, in the inputs' own units. The means are float32 (batch, kv_heads, blocks, head_dim)."""

    k_mean: Tensor | None = None
    v_mean: Tensor | None = None
    log_weight: Tensor | None = None  # (batch, kv_heads, blocks): log2 of the visible rows, weighted by their bias
    variance: Tensor | None = None  # (batch, kv_heads, blocks): the mean square of `Keys.spread`


class Packed(NamedTuple):
    """Rows as the main loop reads them. How `values` is laid out is the business of the backend that packed it."""

    values: Tensor
    length: int  # rows, without padding
    dtype: torch.dtype
    scale: Tensor | None = None  # (batch, heads, padded rows / block): values * scale is what was packed
    block: int = 1  # rows that share a scale


class Keys(NamedTuple):
    """One source of keys for a softmax."""

    k: Packed
    v: Packed
    bias: Tensor | None = None  # float32 (batch, heads or kv_heads, padded keys), contiguous
    # Shaped as `bias`, for gathered keys. Times a query block's `deviation`, it is the standard deviation, over those
    # queries, of the key's logit less that of its own block's mean key.
    spread: Tensor | None = None


class Queries(NamedTuple):
    """Each kernel gathers the queries that it needs, and quantises them row by row to the keys' type."""

    values: Tensor  # the caller's
    logit_scale: float  # the softmax's scale, times LOG2_E
    order: Tensor | None = None  # int32 (batch, heads, slots), contiguous: the token in each slot, or -1
    smooth_scale: Tensor | None = None
    rotate: bool = False
    scale: Tensor | None = None  # float32 (batch, heads, tokens), contiguous, if `values` are quantised already

    @property
    def slots(self) -> int:
        return (self.values if self.order is None else self.order).shape[2]


class QueryMoments(NamedTuple):
    """Of each sparse query block. Each tensor starts (batch, heads, sparse blocks)."""

    mean: Tensor | None = None  # float32 (..., head_dim), for sla
    risk: Tensor | None = None  # (..., block): how far each query's logits lie from those of the block's mean
    # The rest is for the clustered method, and leaves out the block's odd queries.
    probes: Tensor | None = None  # (..., 2, width) in the keys' type: the mean, and its first half's weighted offset
    probe_scale: Tensor | None = None  # (..., 2): turns their products into logits
    deviation: Tensor | None = None  # the root of the channels' mean variance, times the logits' scale
    # (..., head_dim): a signed sum of the queries' offsets, in units of their deviation. Sketches have the queries'
    # covariance, where each channel's own variance would mislead if loud channels cancel. The signs cancel most of the
    # difference between a block's halves: WIDEN and SKIPPED_VARIANCE are set for that.
    sketch: Tensor | None = None


class Tables(NamedTuple):
    """What follows from a sparse call's lengths and protected spans, for all heads. The tensors are int32, padded.

    A head's slots are its queries in whole blocks, and then a block for its exact rows.
    """

    launch_order: Tensor  # the query blocks, dense ones first: a dense one that started last would run on alone
    kept_keys: Tensor  # (key blocks,): 1 for a block that every query keeps
    all_keys: Tensor  # (key blocks,): 0, 1, 2 ..., the lookup of a dense block
    slots: int
    dense_blocks: int  # of protected queries and exact rows
    protected_blocks: int
    sparse_blocks: int
    exact_rows: int
    # The clustered method counts these two in keys, and the others in key blocks.
    candidates: int  # those that the choice is made from. Gathered keys after them are always kept
    keeps: int  # how many of them a sparse block keeps, unless the guard adds more
    pool: int  # keys that one pooled key of the tail stands for; 0 without a tail

    @property
    def audit_rows(self) -> int:
        return AUDIT_ROWS if self.pool else AUDIT_ROWS // 2

    @property
    def sparse_order(self) -> Tensor:
        """The sparse query blocks, ascending."""
        return self.launch_order[self.dense_blocks : self.dense_blocks + self.sparse_blocks].long()

    @property
    def pools(self) -> int:
        """Padded to whole tiles."""
        return max(1, cdiv(self.candidates // self.pool, 64)) * 64


class Guard(NamedTuple):
    """What one round of choosing, attending and auditing leaves for the next. Each is int32 (batch, heads)."""

    keeps: Tensor  # as `Tables.keeps`. A head that keeps all the candidates is dense
    next_round: Tensor  # the round that runs this head again, if any


class Start(NamedTuple):
    """What a head starts from, once its queries' moments are known."""

    order: Tensor  # as `Queries.order`, for all of `Tables.slots`. An exact row has left its own block
    guard: Guard


class Lookup(NamedTuple):
    """For each sparse query block, the key blocks to attend, ascending."""

    blocks: Tensor  # int32 (batch, heads, sparse blocks, key blocks)
    counts: Tensor  # int32 (batch, heads, sparse blocks)


class Tail(NamedTuple):
    """What stands in for the skipped keys, whichever they are. It is in the units of the packed k and v."""

    pooled: Keys  # each pool's mean key and value
    variance: Tensor  # (batch, kv_heads, pools): as in `KeyMoments`, about the pool's mean
    slope: Packed  # the covariance of v and k within pools, a row for each channel of v: a query scores it like keys
    intercept: Tensor  # (batch, heads, sparse blocks, width): each block's mean query, scored against `slope`
    # `QueryMoments.risk`. The main loop multiplies it by the cube root of each row's share in the tail: a row that its
    # kept keys cover has no error, however far it lies from its block's mean.
    risk: Tensor


class Marks(NamedTuple):
    """The keys that each sparse query block keeps, and the tail's terms that depend on them."""

    kept: Tensor  # a flag for each block and key, in the layout that the backend's `mark_keys` gives
    counts: Tensor  # as in `Lookup`, with the keys that are always kept
    # (batch, heads, sparse blocks, pools): gives the mean query's logit for each pool the weight of its skipped keys
    tail_bias: Tensor
    # (batch, heads, sparse blocks, parts, width): what the pooled values miss for the mean query, in parts by pools
    offset: Tensor
    offset_lse: Tensor  # (batch, heads, sparse blocks, parts): log2 of each part's weight
    cut: Tensor  # (batch, heads, sparse blocks): the threshold, a score that a kept key exceeds
    workspace: Tensor | None = None  # where the main loop lists the kept keys


class Operands(NamedTuple):
    """Everything that the main loop reads."""

    q: Queries
    keys: Keys
    block_size: tuple[int, int]  # queries that keep the same keys, and keys that are kept together
    k_mean: Tensor | None = None  # what packing took off the keys, so that a row's logits lie around zero
    v_mean: Tensor | None = None  # and off the values
    v_scale: Tensor | None = None  # what it divided them by
    v_amax: Tensor | None = None  # no true output is larger, so a result with a tail is clamped to it
    fp8_sums: str = "float32"  # as in `ladder.Hardware`
    half_sums: bool = False  # as in `PackSpec`
    causal: bool = False  # it does not hide a prefix
    prefix: Keys | None = None  # more keys in the same softmax, attended whole
    tables: Tables | None = None
    guard: Guard | None = None
    lookup: Lookup | None = None  # with neither this nor `marks`, every key is attended
    marks: Marks | None = None
    tail: Tail | None = None


class Outputs(NamedTuple):
    """Where the main loop writes. All but `out` are float32 and contiguous."""

    out: Tensor | None  # (batch, heads, q_len, head_dim)
    lse: Tensor | None = None  # (batch, heads, q_len), natural log
    # The sum of exp(logit - the row's highest), and 1 for a row that saw no key. With it, `out` is not divided by it.
    row_sum: Tensor | None = None
    # (batch, heads, parts, slots, width): the dense blocks in their launch order, each part over some of the keys.
    dense: Tensor | None = None
    dense_lse: Tensor | None = None  # (batch, heads, parts, slots), in log2 units


class Audit(NamedTuple):
    """What the output is measured on, and against."""

    tokens: Tensor  # int32 (batch, heads, `Tables.audit_rows`)
    weights: Tensor  # as `tokens`: 1 over each row's chance of being drawn, relative to an even chance
    dense: Tensor  # as `Outputs.dense`: those rows over all keys, in the call's own precision
    dense_lse: Tensor
    exact: Tensor | None  # the same from the 16-bit inputs. Without it the rounding comes from `history`
    exact_lse: Tensor | None
    history: Tensor | None  # as in `Call`
    v_block_mean: Tensor | None  # as in `KeyMoments`. Their mean over the unprotected keys is taken off the output
    log_weight: Tensor | None
    v_scale: Tensor  # as in `ChannelStats`


def cdiv(length: int, block: int) -> int:
    return -(-length // block)


def pool_size(keys: int) -> int:
    """Keys to one pooled key of the tail, in a call with so many that are not protected."""
    return 64 if keys < 24_000 else 128


def padded_width(head_dim: int) -> int:
    """Tiles are a power of two wide, and an 8-bit product needs 32 channels."""
    return max(32, 1 << (head_dim - 1).bit_length())


def is_aligned(x: Tensor) -> bool:
    """Whether the kernels can read x in place: TMA needs aligned rows, and a tile's offsets are 32-bit."""
    aligned = all(size == 1 or (step and step % 16 == 0) for size, step in zip(x.shape[:3], x.stride(), strict=False))
    whole_rows = x.shape[3] == padded_width(x.shape[3]) and x.stride(3) == 1 and x.stride(2) < 2**23
    return aligned and whole_rows and x.data_ptr() % 16 == 0


def index_mask(key_blocks: int) -> int:
    """A block's number takes the place of these bits of its score, so that there are no ties: the earlier one wins."""
    return (1 << (key_blocks - 1).bit_length()) - 1
