"""What the operations pass to one another. Logits and biases are in log2 units here, as the GPU's exp is exp2."""

import math
from typing import Literal, NamedTuple

import torch
from torch import Tensor

LOG2_E = math.log2(math.e)
SURVEY_ROWS = 512
MAX_BALANCE = 16.0  # a channel may be quiet in the sample and loud in the rest
TINY = 1e-30


class Survey(NamedTuple):
    """What a sample of rows says of each k/v head's channels. Both are float32 (batch, kv_heads, head_dim)."""

    centre: Tensor  # the mean visible key
    balance: Tensor  # sqrt(max |k - centre| / max |q|), up to a factor: q times it and k over it range alike


class Recipe(NamedTuple):
    """How to pack a tensor x of (batch, heads, tokens, head_dim): as (x[order] - centre) * gain, block by block.

    `centre` and `gain` are (batch, kv_heads, head_dim), and apply to every head of that k/v head's group.
    """

    block: int
    dtype: torch.dtype
    order: Tensor | None = None  # int32 (batch, heads, tokens)
    centre: Tensor | None = None
    gain: Tensor | None = None
    bias: Tensor | None = None  # (batch, heads, 1, padded tokens), in order: weights the moments; -inf zeroes a row
    scale_by: Literal["row", "block"] | None = None  # what shares a quantiser's scale
    moments: int = 0  # of each block: 1 takes the mean, 2 the variance too
    probe: Tensor | None = None  # (batch, kv_heads, head_dim): also take each row's dot product with this


class Packed(NamedTuple):
    """A tensor as the main loop reads it. How `values` is laid out is the business of the backend that packed it."""

    values: Tensor
    length: int  # tokens, without padding
    scale: Tensor | None = None  # (batch, heads, padded tokens or blocks): values * scale is what was packed
    mean: Tensor | None = None  # (batch, heads, blocks, head_dim)
    variance: Tensor | None = None
    log_weight: Tensor | None = None  # (batch, heads, blocks): log2 of the block's visible rows, weighted by bias
    products: Tensor | None = None  # (batch, heads, padded tokens), with the recipe's probe


class Keys(NamedTuple):
    """One source of keys for a softmax."""

    k: Packed
    v: Packed
    bias: Tensor | None = None  # float32 (batch, heads or kv_heads, query blocks or 1, padded tokens)


class Lookup(NamedTuple):
    """For each query block, the key blocks to walk, ascending."""

    blocks: Tensor  # int32 (batch, heads, query blocks, width)
    counts: Tensor  # int32 (batch, heads, query blocks)


class Operands(NamedTuple):
    """Everything that the main loop reads."""

    q: Packed
    keys: Keys
    scale: float  # of the logits, times LOG2_E
    block_size: tuple[int, int]
    causal: bool = False  # hides keys of the first source only
    v_scale: Tensor | None = None  # (batch, kv_heads, head_dim): undoes the gain that both sources' v were packed with
    lookup: Lookup | None = None  # None walks every block
    extra: Keys | None = None  # a second source in the same softmax, always walked whole
    q_order: Tensor | None = None  # row i is written to row q_order[i]
    correction: Tensor | None = None  # (batch, heads, query blocks, head_dim), added to the output


def blocks_in(length: int, block: int) -> int:
    return -(-length // block)


def padded_width(head_dim: int) -> int:
    """Tiles are a power of two wide, and an 8-bit product needs 32 channels."""
    return max(32, 1 << (head_dim - 1).bit_length())
