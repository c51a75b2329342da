"""The tail's first-order term, which the main loop adds and the guard fits."""

import triton
import triton.language as tl

from .products import ONES, row_sums
from .queries import load_queries

CHANNELS = tl.constexpr(32)  # of q at a time


@triton.jit
def add_first_order(out, weight, queries, batch_head, heads, tokens, q_scale, QMean, Slope, HEAD_DIM: tl.constexpr):
    """out + weight * (q * q_scale - its block's mean) @ slope. `QMean` points at one mean, or at [rows, 1] of them.

    Also gives [rows] of zeros, with NaN for a query that is not finite.
    """
    sums = tl.zeros([out.shape[0], ONES], tl.float32)
    WIDTH: tl.constexpr = out.shape[1]
    Slope += batch_head.to(tl.int64) * WIDTH * WIDTH
    for first in tl.static_range(0, HEAD_DIM, CHANNELS):
        channels = first + tl.arange(0, CHANNELS)
        q = load_queries(queries, batch_head, heads, tokens, HEAD_DIM, CHANNELS, first).to(tl.float32)
        if queries.Scale is not None:
            q *= q_scale[:, None]
        apart = q - tl.load(QMean + channels[None, :], (channels < HEAD_DIM)[None, :], other=0.0)  # [rows, CHANNELS]
        slope = tl.load(Slope + channels[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :])  # [CHANNELS, WIDTH]
        apart = (apart * weight[:, None]).to(slope.dtype)
        out = tl.dot(apart, slope, out)
        sums += row_sums(apart)
    return out, 0 * tl.sum(sums, 1)
