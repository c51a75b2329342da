"""Joins the audit's parts, and turns them into each head's error, level and correction."""

import triton
import triton.language as tl

from ..spec.constants import AUDIT_CEILING, AUDIT_PARTS, SHIFT_MARGIN, TAIL_SHIFT, TINY
from .addressing import store_channels
from .softmax import UNSET

PARTS, ROWS, CEILING = tl.constexpr(AUDIT_PARTS), tl.constexpr(16), tl.constexpr(AUDIT_CEILING)
SHIFT, MARGIN, SMALLEST = tl.constexpr(TAIL_SHIFT), tl.constexpr(SHIFT_MARGIN), tl.constexpr(TINY)


@triton.jit(do_not_specialize=["first", "passes", "all_passes", "rows"])
def measure(Outs, Lses, Norms, limit, first, passes, all_passes, rows, WIDTH: tl.constexpr, HAS_TAIL: tl.constexpr):
    """For a tile of rows, the squared norms of the residual at each shift of the tail, then that of the truth."""
    tiles = tl.cdiv(rows, ROWS)
    tile, job = tl.program_id(0) % tiles, tl.program_id(0) // tiles
    pair, this_pass = (job // passes).to(tl.int64), first + job % passes
    if needs_more(Norms, pair, this_pass, all_passes, rows, limit):
        serial = tile * ROWS + tl.arange(0, ROWS)
        sample = _load_sample(Outs, Lses, pair * all_passes, this_pass, rows, serial, serial < rows, WIDTH, HAS_TAIL)
        Place = Norms + ((pair * all_passes + this_pass) * tiles + tile) * 4
        for shifts in tl.static_range(3):
            tl.store(Place + shifts, _squared_norm(_residual(sample, shifts * SHIFT)))
        tl.store(Place + 3, _squared_norm(sample[0]))


@triton.jit(do_not_specialize=["all_passes", "rows", "group_rows"])
def conclude(
    Outs, Lses, Norms, Levels, Errors, Shifts, Correction, limit, all_passes, rows, group_rows,
    HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    groups = tl.cdiv(rows, group_rows)
    pair, group = (tl.program_id(0) // groups).to(tl.int64), tl.program_id(0) % groups
    this_pass = 1
    error, shift = _error(Norms, pair * all_passes + 1, rows)
    while ((error > limit) | (error != error)) & (this_pass + 1 < all_passes):
        this_pass += 1
        error, shift = _error(Norms, pair * all_passes + this_pass, rows)
    if group == 0:
        tl.store(Levels + pair, this_pass - 1)
        tl.store(Errors + pair, error)
        tl.store(Shifts + pair, shift)
    if Correction is not None:
        stop = tl.minimum(rows, (group + 1) * group_rows)
        total, power = tl.zeros([WIDTH], tl.float32), 0.0
        for start in range(group * group_rows, stop, ROWS):
            serial = start + tl.arange(0, ROWS)
            sample = _load_sample(Outs, Lses, pair * all_passes, this_pass, rows, serial, serial < stop, WIDTH, True)
            residual = _residual(sample, shift)
            total += tl.sum(residual, 0)
            power += _squared_norm(residual)
        members = (stop - group * group_rows).to(tl.float32)
        mean = total / members
        signal = tl.sum(mean * mean, 0)
        trust = 1 - (power / members - signal) / tl.maximum(members - 1, 1.0) / tl.maximum(signal, SMALLEST)
        correction = tl.where((trust > 0) & (members > 1), mean * tl.minimum(trust, 1.0), 0.0)
        store_channels(Correction, tl.program_id(0), correction, HEAD_DIM)


@triton.jit
def needs_more(Norms, pair, this_pass, all_passes, rows, limit):
    """Whether a pass must run for this head. It errs towards yes, as another kernel's rounding may differ."""
    needed = this_pass <= 1
    if this_pass > 1:
        error = _error(Norms, pair * all_passes + 1, rows)[0]
        needed = (error > 0.999 * limit) | (error != error)
    return needed


@triton.jit
def _error(Norms, sheet, rows):
    """A head's relative error in one pass, and the shift of the tail that gives it."""
    tiles, columns = tl.cdiv(rows, ROWS), tl.arange(0, 4)
    sums = tl.zeros([4], tl.float32)
    for first in range(0, tiles, 16):
        tile = first + tl.arange(0, 16)[:, None]
        sums += tl.sum(tl.load(Norms + (sheet * tiles + tile) * 4 + columns[None, :], tile < tiles, other=0.0), 0)
    best, shift = tl.sum(tl.where(columns == 0, sums, 0.0), 0), 0.0
    for shifts in tl.static_range(1, 3):
        lower = tl.sum(tl.where(columns == shifts, sums, 0.0), 0)
        better = lower < best * MARGIN * MARGIN
        best, shift = tl.where(better, lower, best), tl.where(better, shifts * SHIFT, shift)
    return tl.sqrt(best / tl.maximum(tl.sum(tl.where(columns == 3, sums, 0.0), 0), SMALLEST)), shift


@triton.jit
def _load_sample(Outs, Lses, truth_sheet, this_pass, rows, serial, real, WIDTH: tl.constexpr, HAS_TAIL: tl.constexpr):
    """The truth, the kept keys' output, the tail's, and log2 of the tail's weight over the kept keys'."""
    truth, _ = _join(Outs, Lses, truth_sheet * PARTS, PARTS - 1, rows, serial, real, WIDTH)
    kept, kept_lse = _join(Outs, Lses, (truth_sheet + this_pass) * PARTS, PARTS - 1, rows, serial, real, WIDTH)
    tail, odds = kept, tl.zeros([ROWS], tl.float32)
    if HAS_TAIL:
        tail, tail_lse = _join(Outs, Lses, (truth_sheet + this_pass + 1) * PARTS - 1, 1, rows, serial, real, WIDTH)
        odds = tl.where(tail_lse == float("-inf"), tail_lse, tail_lse - kept_lse)
    return truth, kept, tail, odds


@triton.jit
def _join(Outs, Lses, first, COUNT: tl.constexpr, rows, serial, real, WIDTH: tl.constexpr):
    reference = tl.full([ROWS], UNSET, tl.float32)
    for part in tl.static_range(COUNT):
        reference = tl.maximum(reference, tl.load(Lses + (first + part) * rows + serial, real, other=float("-inf")))
    acc, total = tl.zeros([ROWS, WIDTH], tl.float32), tl.zeros([ROWS], tl.float32)
    for part in tl.static_range(COUNT):
        places = (first + part) * rows + serial
        weight = tl.exp2(tl.load(Lses + places, real, other=float("-inf")) - reference)
        out = tl.load(Outs + places[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :], real[:, None], other=0.0)
        acc, total = acc + weight[:, None] * out.to(tl.float32), total + weight
    return acc / tl.where(total == 0, 1.0, total)[:, None], reference + tl.log2(total)


@triton.jit
def _residual(sample, shift):
    truth, kept, tail, odds = sample
    return truth - kept - (tail - kept) / (1 + tl.exp2(-odds - shift))[:, None]


@triton.jit
def _squared_norm(x):
    x = tl.minimum(tl.abs(x), CEILING, tl.PropagateNan.ALL)
    return tl.sum(tl.sum(x * x, 1), 0)
