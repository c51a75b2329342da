"""Decides how q, k and v are packed for a precision mode.

Centring the keys and smoothing the channels are from SageAttention (Zhang et al., 2024) and SmoothQuant, and
the rotation from FlashAttention-3.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..device.ladder import hardware_of
from ..spec.call import Sink
from ..spec.constants import LOG2_E
from ..spec.layout import take_rows
from ..spec.operands import (
    ChannelStats,
    KeyMoments,
    Keys,
    Operands,
    Packed,
    PackSpec,
    Queries,
    cdiv,
    is_aligned,
    padded_width,
)
from ..spec.precision import FP8, V_MAX, Mode, Quantized
from .backend import KernelSet
from .chunking import HeadChunk
from .inputs import HeadChunkInputs, in_key_order


class Prepared(NamedTuple):
    operands: Operands
    stats: ChannelStats | None = None  # None where k and v are read as they are, and never scanned
    spec: PackSpec | None = None
    moments: KeyMoments = KeyMoments(None, None, None, None)


def prepare(
    backend: KernelSet,
    inputs: HeadChunkInputs,
    mode: Mode,
    block_size: tuple[int, int],
    moments: frozenset[str] | None = None,
    stats: ChannelStats | None = None,
) -> Prepared:
    """`moments` is None unless a method will skip blocks. Then all of k and v is scanned, as an infinity must show."""
    q, k, v, order, block = inputs.q, inputs.k, inputs.v, inputs.k_order, block_size[1]
    bias = None if inputs.bias is None else in_key_order(inputs.bias, k.shape[1], order, block)
    given = inputs.quantized if mode.qk == FP8 else None
    # q.(k - k_mean) shifts a row's logits equally, which softmax ignores: all 8 bits go to what tells keys apart.
    smooth = mode.qk is not None and given is None
    # FP8's error is relative, so a few outlier channels would set it. Rotating spreads them over all channels.
    rotate = smooth and mode.qk == FP8
    k_dtype = None if given or not (smooth or order is not None) else mode.qk or k.dtype
    v_dtype = None if mode.pv in (None, v.dtype) and order is None else mode.pv or v.dtype
    # A constant in v would use up 8 bits, and magnify the rounding of p. In float16 the difference could overflow.
    # Dense FP8 needs no centring, and does better without: a sink's value is often zero, which it then holds exactly.
    centre_v = v_dtype == torch.int8 or (moments is not None if v_dtype == FP8 else order is not None)
    centre_v &= v_dtype != torch.float16
    spec = PackSpec(block, k_dtype, v_dtype, order, bias, rotate, centre_v, moments or frozenset())

    packed_k = packed_v = None
    found = KeyMoments(None, None, None, None)
    read_k, read_v = (x if dtype or moments is not None else None for x, dtype in ((k, k_dtype), (v, v_dtype)))
    if read_k is not None or read_v is not None:
        stats = stats or backend.channel_stats(q, k, v, inputs.bias, smooth)
        packed_k, packed_v, found = backend.pack(read_k, read_v, stats, spec)
    keys = Keys(_as_given(given[1], spec) if given else packed_k or in_place(k), packed_v or in_place(v), bias)

    # The caller's own bytes use FP8's whole range, so their sums need float32.
    fp8_sums = hardware_of(q.device).fp8_sums if rotate else "float32"
    v_mean = stats and (stats.v_mean if v_dtype in V_MAX else stats.v_coarse_mean)
    queries = Queries(q, inputs.q_order, stats and stats.smooth_scale, rotate)
    operands = Operands(
        queries, keys, inputs.scale * LOG2_E, block_size, k_mean=stats and stats.k_mean,
        v_mean=v_mean if centre_v else None,
        v_scale=stats.v_scale if stats and v_dtype in V_MAX else None, fp8_sums=fp8_sums,
    )  # fmt: skip
    return Prepared(operands, stats, spec, found)


def in_place(x: Tensor) -> Packed:
    """x itself, or a copy where the kernels cannot read that."""
    values = x if is_aligned(x) else F.pad(x, (0, padded_width(x.shape[3]) - x.shape[3])).contiguous()
    return Packed(values, x.shape[2], x.dtype)


def given_queries(queries: Queries, given: Quantized) -> Queries:
    """The caller's own bytes and scales, as rounding them again would add as much error."""
    scale = given.scale if given.scale.ndim == 3 else given.scale[..., None].expand(given.values.shape[:3])
    return queries._replace(values=given.values, scale=scale.contiguous())


def _as_given(k: Quantized, spec: PackSpec) -> Packed:
    data = k.values.view(torch.uint8)
    data = data if spec.order is None else take_rows(data, spec.order)
    length, by_row = data.shape[2], k.scale.ndim == 3
    if by_row:
        scale = k.scale if spec.order is None else k.scale.gather(2, spec.order.long())
        scale = F.pad(scale, (0, -length % spec.block)).contiguous()
    else:
        scale = k.scale[..., None].repeat(1, 1, cdiv(length, spec.block))
    if spec.bias is not None:  # a cache's unwritten bytes often read as NaN
        visible = spec.bias[:, :, 0] > -math.inf
        data, scale = data * visible[..., :length, None], scale.where(visible, 0) if by_row else scale
    return Packed(in_place(data).values.view(FP8), length, FP8, scale, by_row)


def prepare_sink(inputs: HeadChunkInputs, sink: Sink, chunk: HeadChunk, block_size: tuple[int, int]) -> Prepared:
    """The window is the main loop's first source of keys, which `causal` masks, and the prefix is its second."""
    window, prefix = (inputs.k, inputs.v), (chunk.of_kv(sink.k), chunk.of_kv(sink.v))
    keys, extra_kv = _source(window, prefix), _source(prefix, window)
    if sink.bias is not None:
        padded = max(1, cdiv(keys.k.length, block_size[1])) * block_size[1]
        keys = keys._replace(bias=(chunk.of_q(sink.bias) * LOG2_E)[:, :, None, None].repeat(1, 1, 1, padded))
    return Prepared(Operands(Queries(inputs.q), keys, inputs.scale * LOG2_E, block_size, extra_kv=extra_kv))


def _source(own: tuple[Tensor, Tensor], other: tuple[Tensor, Tensor]) -> Keys:
    """An empty source points at the other's first key and reads none of it, so that it needs no kernel of its own."""
    length = own[0].shape[2]
    k, v = (in_place(x)._replace(length=length) for x in (own if length else (x[:, :, :1] for x in other)))
    return Keys(k, v)
