"""Joins the audit's parts, and turns them into each head's error, level and correction."""

import triton
import triton.language as tl

from ..spec.constants import AUDIT_CEILING, AUDIT_PARTS, SHIFT_MARGIN, TAIL_SHIFT, TINY
from .addressing import store_channels
from .softmax import UNSET

PARTS, ROWS, CEILING = tl.constexpr(AUDIT_PARTS), tl.constexpr(16), tl.constexpr(AUDIT_CEILING)
SHIFT, MARGIN, SMALLEST = tl.constexpr(TAIL_SHIFT), tl.constexpr(SHIFT_MARGIN), tl.constexpr(TINY)


@triton.jit(do_not_specialize=["first", "passes", "all_passes", "rows"])
def reduce_errors(
    Outs, Lses, Norms, limit, first, passes, all_passes, rows, WIDTH: tl.constexpr, HAS_TAIL: tl.constexpr
):
    """For a tile of rows, the squared norms of the residual at each shift of the tail, then of the exact output."""
    tiles = tl.cdiv(rows, ROWS)
    tile, job = tl.program_id(0) % tiles, tl.program_id(0) // tiles
    batch_head, this_pass = (job // passes).to(tl.int64), first + job % passes
    if needs_more(Norms, batch_head, this_pass, all_passes, rows, limit):
        index = tile * ROWS + tl.arange(0, ROWS)
        sample = _load_sample(
            Outs, Lses, batch_head * all_passes, this_pass, rows, index, index < rows, WIDTH, HAS_TAIL
        )
        Place = Norms + ((batch_head * all_passes + this_pass) * tiles + tile) * 4
        for shifts in tl.static_range(3):
            tl.store(Place + shifts, _squared_norm(_residual(sample, shifts * SHIFT)))
        tl.store(Place + 3, _squared_norm(sample[0]))


@triton.jit(do_not_specialize=["all_passes", "rows", "group_rows"])
def finalize(
    Outs, Lses, Norms, Levels, Errors, Shifts, Correction, limit, all_passes, rows, group_rows,
    HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    groups = tl.cdiv(rows, group_rows)
    batch_head, group = (tl.program_id(0) // groups).to(tl.int64), tl.program_id(0) % groups
    this_pass = 1
    error, shift = _error(Norms, batch_head * all_passes + 1, rows)
    while ((error > limit) | (error != error)) & (this_pass + 1 < all_passes):
        this_pass += 1
        error, shift = _error(Norms, batch_head * all_passes + this_pass, rows)
    if group == 0:
        tl.store(Levels + batch_head, this_pass - 1)
        tl.store(Errors + batch_head, error)
        tl.store(Shifts + batch_head, shift)
    if Correction is not None:
        stop = tl.minimum(rows, (group + 1) * group_rows)
        total, sum_sq = tl.zeros([WIDTH], tl.float32), 0.0
        for start in range(group * group_rows, stop, ROWS):
            index = start + tl.arange(0, ROWS)
            sample = _load_sample(
                Outs, Lses, batch_head * all_passes, this_pass, rows, index, index < stop, WIDTH, True
            )
            residual = _residual(sample, shift)
            total += tl.sum(residual, 0)
            sum_sq += _squared_norm(residual)
        members = (stop - group * group_rows).to(tl.float32)
        mean = total / members
        signal = tl.sum(mean * mean, 0)
        shrinkage = 1 - (sum_sq / members - signal) / tl.maximum(members - 1, 1.0) / tl.maximum(signal, SMALLEST)
        correction = tl.where((shrinkage > 0) & (members > 1), mean * tl.minimum(shrinkage, 1.0), 0.0)
        store_channels(Correction, tl.program_id(0), correction, HEAD_DIM)


@triton.jit
def needs_more(Norms, batch_head, this_pass, all_passes, rows, limit):
    """Whether a pass must run for this head. It errs towards yes, as another kernel's rounding may differ."""
    needed = this_pass <= 1
    if this_pass > 1:
        error = _error(Norms, batch_head * all_passes + 1, rows)[0]
        needed = (error > 0.999 * limit) | (error != error)
    return needed


@triton.jit
def _error(Norms, pass_index, rows):
    """A head's relative error in one pass, and the shift of the tail that gives it."""
    tiles, columns = tl.cdiv(rows, ROWS), tl.arange(0, 4)
    sums = tl.zeros([4], tl.float32)
    for first in range(0, tiles, 16):
        tile = first + tl.arange(0, 16)[:, None]
        sums += tl.sum(tl.load(Norms + (pass_index * tiles + tile) * 4 + columns[None, :], tile < tiles, other=0.0), 0)
    best, shift = tl.sum(tl.where(columns == 0, sums, 0.0), 0), 0.0
    for shifts in tl.static_range(1, 3):
        lower = tl.sum(tl.where(columns == shifts, sums, 0.0), 0)
        better = lower < best * MARGIN * MARGIN
        best, shift = tl.where(better, lower, best), tl.where(better, shifts * SHIFT, shift)
    return tl.sqrt(best / tl.maximum(tl.sum(tl.where(columns == 3, sums, 0.0), 0), SMALLEST)), shift


@triton.jit
def _load_sample(
    Outs, Lses, exact_pass, this_pass, rows, index, in_bounds, WIDTH: tl.constexpr, HAS_TAIL: tl.constexpr
):
    """The exact output, the kept keys' output, the tail's, and log2 of the tail's weight over the kept keys'."""
    exact_out, _ = _join(Outs, Lses, exact_pass * PARTS, PARTS - 1, rows, index, in_bounds, WIDTH)
    kept, kept_lse = _join(Outs, Lses, (exact_pass + this_pass) * PARTS, PARTS - 1, rows, index, in_bounds, WIDTH)
    tail, odds = kept, tl.zeros([ROWS], tl.float32)
    if HAS_TAIL:
        tail, tail_lse = _join(Outs, Lses, (exact_pass + this_pass + 1) * PARTS - 1, 1, rows, index, in_bounds, WIDTH)
        odds = tl.where(tail_lse == float("-inf"), tail_lse, tail_lse - kept_lse)
    return exact_out, kept, tail, odds


@triton.jit
def _join(Outs, Lses, first, COUNT: tl.constexpr, rows, index, in_bounds, WIDTH: tl.constexpr):
    row_max = tl.full([ROWS], UNSET, tl.float32)
    for part in tl.static_range(COUNT):
        row_max = tl.maximum(row_max, tl.load(Lses + (first + part) * rows + index, in_bounds, other=float("-inf")))
    acc, total = tl.zeros([ROWS, WIDTH], tl.float32), tl.zeros([ROWS], tl.float32)
    for part in tl.static_range(COUNT):
        places = (first + part) * rows + index
        weight = tl.exp2(tl.load(Lses + places, in_bounds, other=float("-inf")) - row_max)
        out = tl.load(Outs + places[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :], in_bounds[:, None], other=0.0)
        acc, total = acc + weight[:, None] * out.to(tl.float32), total + weight
    return acc / tl.where(total == 0, 1.0, total)[:, None], row_max + tl.log2(total)


@triton.jit
def _residual(sample, shift):
    exact_out, kept, tail, odds = sample
    return exact_out - kept - (tail - kept) / (1 + tl.exp2(-odds - shift))[:, None]


@triton.jit
def _squared_norm(x):
    x = tl.minimum(tl.abs(x), CEILING, tl.PropagateNan.ALL)
    return tl.sum(tl.sum(x * x, 1), 0)
