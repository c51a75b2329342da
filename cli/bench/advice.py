"""Turns the measurements of a user's captures into settings for the node."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...report.closeness import GRADES, grade_of_error
from ...sampling.int8_speed import CPU
from ...sampling.routing import SPARSE_GAINS_FROM
from ...sampling.settings import NodeInputs
from .candidates import PYTORCH, QUALITIES
from .captures import CaptureTable

NEARLY_IDENTICAL, VERY_CLOSE, CLOSE = (grade.max_error for grade in GRADES[:3])  # mean detail errors
WORTHWHILE = 1.1  # A smaller speed-up than this is not worth any loss.
MOST_EXACT = "16-bit"


@dataclass(frozen=True)
class Advice:
    inputs: dict[str, bool | str]  # the values to give Winnow Attention
    text: str


class Summary(NamedTuple):
    """One candidate on all the captures."""

    milliseconds: float
    error: float


def recommend(tables: Sequence[CaptureTable], gpu: str) -> Advice:
    """`gpu` is as in `route`. Without one the times say nothing about the kernels, so only the errors count."""
    timed_on_gpu = gpu != CPU
    if len(models := sorted({table.model for table in tables if table.model})) > 1:
        return Advice(
            {}, f"No recommendation: these captures are of {' and '.join(models)}. Bench one model at a time."
        )
    found = _summarise(tables)
    if missing := [name for name in (PYTORCH, "auto", *QUALITIES) if name not in found]:
        measured = {row.name for row in tables[0].rows}
        if measured.issuperset(missing):
            return Advice({}, f"No recommendation: there is no result for {', '.join(missing)}. The reason is above.")
        return Advice({}, f"No recommendation: it needs {', '.join(missing)}. Run this again without --only.")

    precision, why_precision = _choose_precision(found, timed_on_gpu, all(table.may_quantize for table in tables))
    dense = min(found[name].milliseconds for name in (PYTORCH, precision) if name in found)
    faster = [name for name in QUALITIES if not timed_on_gpu or dense / found[name].milliseconds >= WORTHWHILE]
    quality = _choose_quality(found, faster)
    tokens = min(min(table.shape.tokens, table.kv_len) for table in tables)
    work = min(table.shape.heads * table.shape.tokens * table.kv_len * table.shape.head_dim for table in tables)

    inputs: dict[str, bool | str] = {"quality": quality} if quality else {"sparsity": False}
    inputs["precision"] = precision
    if quality is None:
        lines = ["Skipping attention saves too little time at this size on this GPU, so leave nothing out."]
    else:
        lines = [_describe(name, found, timed_on_gpu) for name in (quality, *(n for n in faster if n != quality))]
        if found[quality].error > CLOSE:
            lines += ["This model is sensitive to skipping. If the difference shows, turn sparsity off."]
        if tokens < NodeInputs.min_tokens:
            lines += [f"The node skips nothing under {NodeInputs.min_tokens:,} tokens, and this clip has {tokens:,}."]
        elif work < SPARSE_GAINS_FROM[gpu]:
            lines += ["The node skips nothing in so small a call, as launching can cost more than skipping saves."]
    lines += [why_precision]
    if not timed_on_gpu:
        lines += ["There is no GPU here, so this goes by closeness alone."]
    lines += ["This is a guide from a few calls. To be sure, render one seed with and without Winnow, and compare."]
    settings = ", ".join(f"{name} {'off' if value is False else value}" for name, value in inputs.items())
    return Advice(inputs, "\n- ".join([f"Recommendation: in Winnow Attention, choose {settings}.", *lines]))


def _summarise(tables: Sequence[CaptureTable]) -> dict[str, Summary]:
    """Only the candidates that have a result on every capture."""
    found = {}
    for rows in zip(*(table.rows for table in tables), strict=True):
        if not any(row.failure for row in rows):
            milliseconds = sum(row.milliseconds or 0 for row in rows)
            found[rows[0].name] = Summary(milliseconds, statistics.fmean(row.detail_error or 0 for row in rows))
    return found


def _choose_quality(found: dict[str, Summary], faster: list[str]) -> str | None:
    """draft only where it is nearly identical. Otherwise the fastest that is very close, or else the closest."""
    for name in faster:
        if found[name].error <= (NEARLY_IDENTICAL if name == "draft" else VERY_CLOSE):
            return name
    return faster[-1] if faster else None


def _choose_precision(found: dict[str, Summary], timed_on_gpu: bool, may_quantize: bool) -> tuple[str, str]:
    if not may_quantize:
        return "auto", "This model asks for full precision, and auto respects that."
    if found["auto"].error > NEARLY_IDENTICAL:
        exact = "int8" if "int8" in found and found["int8"].error <= NEARLY_IDENTICAL else MOST_EXACT
        return exact, f"The rounding of precision auto could show on this model, so {exact} is the safer choice."
    if timed_on_gpu and "fp8" in found and found["fp8"].error <= NEARLY_IDENTICAL:
        speed = found["auto"].milliseconds / found["fp8"].milliseconds
        if speed >= WORTHWHILE:
            return "fp8", f"Precision fp8 is {speed:.1f}x as fast as auto on this GPU, and its rounding is slight."
    return "auto", "The rounding of precision auto is slight on this model."


def _describe(quality: str, found: dict[str, Summary], timed_on_gpu: bool) -> str:
    milliseconds, error = found[quality]
    grade = grade_of_error(error)
    speed = f"attention is {found[PYTORCH].milliseconds / milliseconds:.1f}x as fast as PyTorch's, and "
    return f"With {quality}, {speed * timed_on_gpu}the clip should be {grade.words.lower()}. {grade.meaning}"
