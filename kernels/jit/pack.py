"""Gathers, centres and quantises k and v, and takes their moments, in one read. A program takes one block."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..spec.constants import NO_TOKEN, SKETCHES, TINY, V_LIMIT
from ..spec.operands import ChannelStats, KeyMoments, Keys, Packed, PackSpec, cdiv, padded_width
from ..spec.precision import QK_MAX, V_MAX
from .addressing import finite, head_start, is_finite, load_channels, load_rows, scratch, store_channels, strides_of
from .kv import index_bits
from .launch import launch
from .products import rounded
from .quantize import magnitude_bits, rotated
from .stats import usual_v_step

FEW, LIMIT, SAMPLE = tl.constexpr(8), tl.constexpr(V_LIMIT), tl.constexpr(SKETCHES)
SMALLEST, NONE, INFINITY_BITS = tl.constexpr(TINY), tl.constexpr(NO_TOKEN), tl.constexpr(0x7F800000)


def pack(
    k: Tensor | None,
    v: Tensor | None,
    bias: Tensor | None,
    stats: ChannelStats,
    spec: PackSpec,
    order: Tensor | None = None,
    sketches: Tensor | None = None,
) -> tuple[Keys, KeyMoments]:
    """Values are (batch, kv_heads, padded tokens, width). For 8-bit v: (batch, kv_heads, blocks * width, block)."""
    x = v if k is None else k
    batch, heads, length, head_dim = x.shape
    length = length if order is None else order.shape[2]
    blocks, width = cdiv(length + spec.gathered, spec.block), padded_width(head_dim)

    def packed(dtype: torch.dtype | None, transposed: bool) -> Packed | None:
        if dtype is None:
            return None
        shape = (blocks * width, spec.block) if transposed else (blocks * spec.block, width)
        block = 1 if spec.gathered else spec.block
        scale = scratch(x, batch, heads, blocks * spec.block // block) if dtype in QK_MAX else None
        return Packed(scratch(x, batch, heads, *shape, dtype=dtype), length + spec.gathered, dtype, scale, block)

    def moment(name: str, *shape: int) -> Tensor | None:
        return scratch(x, batch, heads, blocks, *shape) if name in spec.moments else None

    has_bias = bias is not None or spec.k_dtype not in QK_MAX  # otherwise its scale hides the last key: see `kv`
    by_key = [
        scratch(x, batch, heads, blocks * spec.block) if spec.gathered and wanted else None
        for wanted in (has_bias, True)
    ]
    keys = Keys(packed(spec.k_dtype, False), packed(spec.v_dtype, spec.v_dtype in V_MAX), *by_key)
    log_weight = scratch(x, batch, heads, blocks) if spec.moments else None
    moments = KeyMoments(moment("k_mean", head_dim), moment("v_mean", head_dim), log_weight, moment("variance"))
    rows = order, bias, None if bias is None else bias.shape[2], stats
    sizes = {"HEAD_DIM": head_dim, "WIDTH": width, "BLOCK": spec.block}
    # Few warps, as sums across them cost more than the reading. Scaling v for float16 sums would spill with so few.
    sizes["num_warps"] = max(1, spec.block * width // (2048 if spec.half_sums else 4096))
    launch(
        _pack, batch * heads * blocks,
        k, None if k is None else strides_of(k), v, None if v is None else strides_of(v), *rows,
        *(part and getattr(part, name) for part in keys[:2] for name in ("values", "scale")), *by_key, sketches,
        moments, heads, 0 if sketches is None else sketches.shape[1:3].numel() // heads, length, blocks,
        **sizes, K_MAX=QK_MAX.get(spec.k_dtype), V_MAX=V_MAX.get(spec.v_dtype), ROTATE=spec.rotate,
        CENTRE_V=spec.centre_v, HALF_SUMS=spec.half_sums,
    )  # fmt: skip
    if spec.half_sums:
        launch(
            _repack_values, batch * heads * 16, v, strides_of(v), *rows, keys.v.values, heads, length, blocks, **sizes
        )
    return keys if spec.gathered else keys._replace(bias=bias), moments


@triton.jit(do_not_specialize=["heads", "q_blocks", "length", "blocks"], do_not_specialize_on_alignment=["Order"])
def _pack(
    K, k_strides, V, v_strides, Order, Bias, bias_stride, stats, KOut, KScale, VOut, VScale, BiasOut, Spread, Sketches,
    moments, heads, q_blocks, length, blocks,
    HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, K_MAX: tl.constexpr, V_MAX: tl.constexpr,
    ROTATE: tl.constexpr, CENTRE_V: tl.constexpr, HALF_SUMS: tl.constexpr,
):  # fmt: skip
    # Neighbouring programs take the same tokens of neighbouring heads, which lie together in token-major memory.
    head, block = tl.program_id(0) % heads, tl.program_id(0) // heads % blocks
    batch = tl.program_id(0) // heads // blocks
    batch_head = (batch * heads + head).to(tl.int64)
    index, slots, channels = batch_head * blocks + block, tl.arange(0, BLOCK), tl.arange(0, WIDTH)
    if Order is not None:
        Order += batch_head * length
    if Bias is not None:
        Bias += batch_head * bias_stride

    if K is not None:
        K = head_start(K, k_strides, batch, head)
        tokens, bias = _block_rows(Order, Bias, block * BLOCK + slots, length)
        weights, log_weight = _weights(bias, Bias is None, length - block * BLOCK)
        k = load_rows(K, k_strides, tokens, tokens >= 0, HEAD_DIM, WIDTH).to(tl.float32)  # [BLOCK, WIDTH]
        k_is_finite = tl.max(magnitude_bits(k)) < INFINITY_BITS
        k = finite(k)
        if moments.k_mean is not None:
            mean = tl.sum(k * weights[:, None], 0)
            store_channels(moments.k_mean, index, mean, HEAD_DIM)
        if KOut is not None:
            if Spread is not None:
                apart = _centred(k, mean, tokens).to(Sketches.dtype.element_ty)  # after `store_keys`, it would spill
                own, bits = block * BLOCK + slots, index_bits(length + 1)
                store_keys(k, tokens, stats, batch_head, KOut, KScale, index, HEAD_DIM, K_MAX, ROTATE, own, bits)
                if BiasOut is not None:
                    tl.store(BiasOut + index * BLOCK + slots, bias)
                squares = mean_squared_products(apart, Sketches, batch_head, q_blocks, HEAD_DIM)
                tl.store(Spread + index * BLOCK + slots, tl.sqrt(squares))
                tl.store(moments.variance + index, tl.sum(squares * weights, 0))
            else:
                store_keys(k, tokens, stats, batch_head, KOut, KScale, index, HEAD_DIM, K_MAX, ROTATE)

    if V is not None:
        V, held = head_start(V, v_strides, batch, head), slots
        if V_MAX is not None:  # the order in which `as_8bit_operand` leaves the probabilities
            held = slots // 16 * 16 + slots // 2 % 2 * 8 + slots // 4 % 4 * 2 + slots % 2
        tokens, bias = _block_rows(Order, Bias, block * BLOCK + held, length)
        weights, log_weight = _weights(bias, Bias is None, length - block * BLOCK)
        v = load_rows(V, v_strides, tokens, tokens >= 0, HEAD_DIM, WIDTH).to(tl.float32)  # [BLOCK, WIDTH]
        v_amax_bits, fits = tl.max(magnitude_bits(v)), True
        v = finite(v)
        if moments.v_mean is not None:
            store_channels(moments.v_mean, index, tl.sum(v * weights[:, None], 0), HEAD_DIM)
        if VOut is not None:
            if CENTRE_V:
                Centre = stats.v_mean if V_MAX is not None or HALF_SUMS else stats.v_coarse_mean
                v = _centred(v, load_channels(Centre, batch_head, HEAD_DIM, WIDTH), tokens)
            if V_MAX is not None or HALF_SUMS:
                step = load_channels(stats.v_scale, batch_head, HEAD_DIM, WIDTH, other=1.0)
                v *= (1 / (usual_v_step(step) if HALF_SUMS else step))[None, :]
            if HALF_SUMS:
                fits = tl.max(tl.abs(v)) <= LIMIT
            if V_MAX is None:
                tl.store(VOut + (index * BLOCK + slots[:, None]) * WIDTH + channels[None, :], v)
            else:
                # Odd blocks are negated. Each INT8 product comes with MAGIC added, which then cancels along a row.
                scale = tl.maximum(tl.max(tl.abs(v)), SMALLEST) / V_MAX * (1.0 - 2.0 * (block % 2))
                tl.store(VScale + index, scale)
                places = (index * WIDTH + channels[None, :]) * BLOCK + slots[:, None]
                tl.store(VOut + places, rounded(v * (1.0 / scale), VOut.dtype.element_ty))

    if moments.log_weight is not None:
        tl.store(moments.log_weight + index, log_weight)

    # A block with unusual values is read again, a few rows at a time, which leaves the registers to the code above.
    if K is not None:
        if not k_is_finite:
            for first in range(0, BLOCK, FEW):
                few, _ = _block_rows(Order, Bias, block * BLOCK + first + tl.arange(0, FEW), length)
                x = load_rows(K, k_strides, few, few >= 0, HEAD_DIM, WIDTH).to(tl.float32)
                _note_first(stats.non_finite, 3 * batch_head + 1, few, ~is_finite(x) & ~(x < 0), HEAD_DIM)
                _note_first(stats.non_finite, 3 * batch_head + 2, few, ~is_finite(x) & ~(x > 0), HEAD_DIM)
    if V is not None:
        if (v_amax_bits >= INFINITY_BITS) | (not fits):
            v_amax_bits = 0
            for first in range(0, BLOCK, FEW):
                few, _ = _block_rows(Order, Bias, block * BLOCK + first + tl.arange(0, FEW), length)
                x = load_rows(V, v_strides, few, few >= 0, HEAD_DIM, WIDTH).to(tl.float32)
                _note_first(stats.non_finite, 3 * batch_head, few, ~is_finite(x), HEAD_DIM)
                v_amax_bits = tl.maximum(v_amax_bits, tl.max(magnitude_bits(finite(x))))
                if HALF_SUMS:
                    x = _centred(
                        finite(x) / LIMIT, load_channels(stats.v_mean, batch_head, HEAD_DIM, WIDTH) / LIMIT, few
                    )
                    Steps = stats.v_step.to(tl.pointer_type(tl.int32)) + batch_head * HEAD_DIM + channels
                    tl.atomic_max(Steps, tl.max(magnitude_bits(x), 0), channels < HEAD_DIM, sem="relaxed")
        tl.atomic_max(stats.v_amax.to(tl.pointer_type(tl.int32)) + batch_head, v_amax_bits, sem="relaxed")


@triton.jit(do_not_specialize=["heads", "length", "blocks"], do_not_specialize_on_alignment=["Order"])
def _repack_values(
    V, strides, Order, Bias, bias_stride, stats, VOut, heads, length, blocks,
    HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Packs a head's values again if `_pack` met one beyond V_LIMIT, and raised its channel's step. That is rare."""
    batch_head = (tl.program_id(0) // 16).to(tl.int64)
    step = load_channels(stats.v_step, batch_head, HEAD_DIM, WIDTH, other=1.0)
    if tl.max((step > usual_v_step(load_channels(stats.v_scale, batch_head, HEAD_DIM, WIDTH, other=1.0))).to(tl.int32)):
        V, Order = head_start(V, strides, batch_head // heads, batch_head % heads), Order + batch_head * length
        if Bias is not None:
            Bias += batch_head * bias_stride
        for block in range(tl.program_id(0) % 16, blocks, 16):
            slots = block * BLOCK + tl.arange(0, BLOCK)
            tokens, _ = _block_rows(Order, Bias, slots, length)
            v = finite(load_rows(V, strides, tokens, tokens >= 0, HEAD_DIM, WIDTH)) / step[None, :]
            v = _centred(v, load_channels(stats.v_mean, batch_head, HEAD_DIM, WIDTH) / step, tokens)
            tl.store(VOut + (batch_head * blocks * BLOCK + slots[:, None]) * WIDTH + tl.arange(0, WIDTH)[None, :], v)


@triton.jit
def store_keys(
    k, tokens, stats, batch_head, Out, Scale, index,
    HEAD_DIM: tl.constexpr, K_MAX: tl.constexpr, ROTATE: tl.constexpr, keys=None, bits=None,
):  # fmt: skip
    """Stores k [rows, WIDTH] as the `index`-th such block. Rows whose token is -1 must be zeros.

    With `keys`, each row has a scale of its own, whose lowest `bits` are those of its key.
    """
    WIDTH: tl.constexpr = k.shape[1]
    rows = index * k.shape[0] + tl.arange(0, k.shape[0])
    if stats.smooth_scale is not None:
        k = _centred(k, load_channels(stats.k_mean, batch_head, HEAD_DIM, WIDTH), tokens)
        k *= (1 / load_channels(stats.smooth_scale, batch_head, HEAD_DIM, WIDTH, other=1.0))[None, :]
    if ROTATE:
        k = rotated(k)
    if K_MAX is not None:
        if keys is None:
            scale = tl.maximum(tl.max(tl.abs(k)), SMALLEST) / K_MAX
            tl.store(Scale + index, scale)
            k *= 1.0 / scale
        else:
            scale = tl.where(tokens >= 0, tl.maximum(tl.max(tl.abs(k), 1), SMALLEST) / K_MAX, -1e38)
            scale = ((scale.to(tl.int32, bitcast=True) | bits) + 1 | keys & bits).to(tl.float32, bitcast=True)
            tl.store(Scale + rows, scale)
            k *= (1.0 / scale)[:, None]
    tl.store(Out + rows[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :], rounded(k, Out.dtype.element_ty))


@triton.jit
def mean_squared_products(x, Sketches, kv_index, count, HEAD_DIM: tl.constexpr):
    """Of each row of x with an even sample of the `count` sketches of the heads that share these keys."""
    Rows, squares = Sketches + kv_index * count * HEAD_DIM, tl.zeros([x.shape[0], 32], tl.float32)
    for first in tl.range(0, SAMPLE, 32, num_stages=1):
        some = (first + tl.arange(0, 32)) * count // SAMPLE
        products = tl.dot(x, load_rows(Rows, (0, 0, HEAD_DIM, 1), some, some >= 0, HEAD_DIM, x.shape[1]).T)
        squares += products * products
    return finite(tl.sum(squares, 1) / SAMPLE)


@triton.jit
def _block_rows(Order, Bias, slots, length):
    """The token in each of a head's slots, and its bias. A hidden one is -1, with a bias of -inf."""
    tokens, visible = slots, slots < length
    if Order is not None:
        tokens = tl.load(Order + slots, visible, other=0)
    if Bias is None:
        bias = tl.where(visible, 0.0, float("-inf"))
    else:
        bias = tl.load(Bias + tokens, visible, other=float("-inf"))
        visible = bias > float("-inf")
    return tl.where(visible, tokens, -1), bias


@triton.jit
def _weights(bias, EVEN: tl.constexpr, remaining):
    """Each row's weight in its block's moments, and log2 of the block's own weight."""
    if EVEN:
        highest, weights = 0.0, (bias == 0).to(tl.float32)
        total = tl.minimum(bias.shape[0], remaining).to(tl.float32)
    else:
        highest = tl.maximum(tl.max(bias, 0), -1e30)
        weights = tl.exp2(bias - highest)
        total = tl.sum(weights, 0)
    return weights / tl.maximum(total, 1.0), highest + tl.log2(total)


@triton.jit
def _centred(x, centre, tokens):
    """Hidden rows stay zeros. One FMA does that, where a select would be a second instruction at half the rate."""
    return tl.fma(tl.where(tokens >= 0, -1.0, 0.0)[:, None], centre[None, :], x)


@triton.jit
def _note_first(Table, row, tokens, found, HEAD_DIM: tl.constexpr):
    """Keeps the lowest token for which each channel is `found`. A NaN key is noted as both infinities."""
    channels, first = tl.arange(0, found.shape[1]), tl.min(tl.where(found, tokens[:, None], NONE), 0)
    tl.atomic_min(Table + row * HEAD_DIM + channels, first, channels < HEAD_DIM, sem="relaxed")
