"""Matrix products in each operand type, on the instruction that has the full rate on the GPU at hand."""

import torch
import triton
import triton.language as tl

from ..device.support import triton_is_before

# An integer below 2**22 added to this float lies in its low bits. That converts either way without an instruction.
MAGIC, MAGIC_BITS = tl.constexpr(1.5 * 2**23), tl.constexpr(0x4B400000)
ONES = tl.constexpr(16 if torch.version.hip or triton_is_before(3, 5) else 8)  # the narrowest product


@triton.jit
def product(a, b, FP8_SUMS: tl.constexpr):
    """a @ b, in float32. FP8_SUMS is "float32" unless a and b are FP8: see `ladder.Hardware`."""
    if a.dtype == tl.int8:
        result = tl.dot(a, b, out_dtype=tl.int32).to(tl.float32)
    elif FP8_SUMS == "float16":
        result = tl.dot(a, b, out_dtype=tl.float16).to(tl.float32)
    elif FP8_SUMS == "scaled":
        a_scale = tl.full([a.shape[0], a.shape[1] // 32], 127, tl.uint8)  # 2**0
        b_scale = tl.full([b.shape[1], b.shape[0] // 32], 127, tl.uint8)
        result = tl.dot_scaled(a, a_scale, "e4m3", b, b_scale, "e4m3")
    else:
        result = tl.dot(a, b)
    return result


@triton.jit
def product_plus_magic(a, b):
    """MAGIC + a @ b for INT8, in float32 with no conversion. 256 terms stay below 2**22."""
    start = tl.full([a.shape[0], b.shape[1]], MAGIC_BITS, tl.int32)
    return tl.dot(a, b, start, out_dtype=tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def row_sums(p, SUMS: tl.constexpr):
    """[rows, ONES], each column the sums of 16-bit p's rows.

    As the last product of a loop, this narrow one also makes Triton give each warp whole rows. Otherwise a tile with
    fewer rows than channels is split by columns, and p goes through shared memory.
    """
    return tl.dot(p, tl.full([p.shape[1], ONES], 1, tl.float32).to(p.dtype), out_dtype=SUMS)


@triton.jit
def held_in_registers(x):
    """Returns 8-bit x in a form that takes no shared memory as a product's first operand, and [rows] of zeros.

    Triton keeps an operand in registers only if it came out of a product, so x goes through one that adds nothing.
    The caller must use the zeros, or the product that sets the layout is compiled away. That product comes before
    the last permutation, as Triton 3.8 does not follow a chain of products through one.
    """
    ROWS: tl.constexpr = x.shape[0]
    COLUMNS: tl.constexpr = x.shape[1]
    bits = x.to(tl.int8, bitcast=True).to(tl.int32)
    bits = bits.reshape(ROWS, COLUMNS // 16, 4, 2, 2).permute(0, 1, 3, 2, 4).reshape(ROWS, COLUMNS)  # undone below
    bits = tl.dot(tl.zeros([ROWS, 32], tl.int8), tl.zeros([32, COLUMNS], tl.int8), bits, out_dtype=tl.int32).to(tl.int8)
    zeros = tl.dot(bits, tl.zeros([COLUMNS, ONES], tl.int8), out_dtype=tl.int32)  # for its layout, as in `row_sums`
    bits = bits.reshape(ROWS, COLUMNS // 16, 2, 4, 2).permute(0, 1, 3, 2, 4).reshape(ROWS, COLUMNS)
    return bits.to(x.dtype, bitcast=True), tl.max(zeros, 1).to(tl.float32)


@triton.jit
def rounded(x, DTYPE: tl.constexpr):
    if DTYPE == tl.int8:
        result = (x + MAGIC).to(tl.int32, bitcast=True).to(tl.int8)
    else:
        result = x.to(DTYPE)
    return result


@triton.jit
def as_8bit_operand(p, DTYPE: tl.constexpr):
    """Rounds p and permutes its columns as FlashAttention-3 does, which spares a shuffle between threads.

    A product leaves each thread 2 + 2 of every 16 columns, and an 8-bit operand needs 4 neighbours. `pack` stores v's
    rows in the same order, so P.V is unchanged.
    """
    ROWS: tl.constexpr = p.shape[0]
    COLUMNS: tl.constexpr = p.shape[1]
    return rounded(p, DTYPE).reshape(ROWS, COLUMNS // 16, 2, 4, 2).permute(0, 1, 3, 2, 4).reshape(ROWS, COLUMNS)
