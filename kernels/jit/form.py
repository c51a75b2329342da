"""The compile-time description that every kernel which scores keys takes as one argument."""

from typing import Any, NamedTuple

import torch
import triton.language as tl

from ..spec.operands import Operands, Queries, padded_width
from ..spec.precision import FP8, QK_MAX
from .addressing import storage_type

TRITON_TYPES = {
    torch.float32: tl.float32,
    torch.float16: tl.float16,
    torch.bfloat16: tl.bfloat16,
    torch.int8: tl.int8,
    FP8: tl.float8e4nv,
}


class Form(NamedTuple):
    """Each field is a constexpr, or None."""

    HEAD_DIM: Any
    WIDTH: Any  # the padded head dim
    QK_TYPE: Any
    Q_MAX: Any  # the largest quantised query; None where the kernel does not quantise them
    ROTATE: Any
    FP8_SUMS: Any = None  # as in `ladder.Hardware`
    PV_SUMS: Any = None  # the type in which a 16-bit P.V is summed
    BLOCK_Q: Any = None  # queries that keep the same keys
    BLOCK_K: Any = None  # keys that are kept or skipped together: 1 for gathered keys
    K_SCALE_BLOCK: Any = None  # keys that share a scale
    V_BLOCK: Any = None  # 8-bit values that share a scale, and are stored transposed together
    TILE_Q: Any = None  # a tile is as much of a block as one program, or one turn of its loop, takes
    TILE_K: Any = None
    # The rest is for the main loop.
    PV: Any = None  # see `key_loops.pv_loop`
    SUM_ROUNDED: Any = None  # see `softmax.add_tile`
    CAUSAL: Any = None
    ZERO_SHIFT: Any = None
    Q_HELD_IN: Any = None  # "registers" or "shared memory", where Triton's own choice is worse
    SPLITS: Any = None  # several programs share the keys of each dense tile (split-K)
    OUT_MAX: Any = None
    EXTRA_STAGES: Any = None  # of the loop over a prefix or the tail


def query_form(q: Queries, k_dtype: torch.dtype, **others: Any) -> Form:
    head_dim, largest = q.values.shape[3], QK_MAX.get(k_dtype) if q.scale is None else None
    qk_type = TRITON_TYPES[storage_type(k_dtype, q.values)]
    form = Form(head_dim, padded_width(head_dim), qk_type, largest, q.rotate, **others)
    return Form._make(value if value is None else tl.constexpr(value) for value in form)


def form_of(operands: Operands, **others: Any) -> Form:
    (k, v, *_), (block_q, block_k) = operands.keys, operands.block_size
    return query_form(
        operands.q, k.dtype, FP8_SUMS=operands.fp8_sums, PV_SUMS=tl.float16 if operands.half_sums else tl.float32,
        BLOCK_Q=block_q, BLOCK_K=block_k, K_SCALE_BLOCK=k.block, V_BLOCK=v.block, **others,
    )  # fmt: skip
