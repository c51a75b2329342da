"""Passes made from calls whose times and errors a test chooses."""

from dataclasses import replace

from winnow_attention.report.closeness import GRADES
from winnow_attention.report.compare import Comparison
from winnow_attention.report.passes import PassReport
from winnow_attention.report.speed import SamplerFacts
from winnow_attention.report.summary import Report
from winnow_attention.sampling.causes import Cause, Reason
from winnow_attention.sampling.record import CallRecord, Route, RunRecord
from winnow_attention.sampling.settings import NodeInputs
from winnow_attention.sampling.tokens import TokenLayout

CALL = CallRecord(0, 0, tokens=32760, token_layout=TokenLayout((), (21, 30, 52)))
SPARSE = replace(CALL, path=Route.SPARSE, precision="int8", triton=True, heads=2, density=0.25)
VERY_CLOSE, CLOSE = GRADES[1].max_error, GRADES[2].max_error


def sparse(seconds=10, without=50, error=VERY_CLOSE, **fields):
    return replace(SPARSE, seconds=seconds, dense_seconds=without, error=error, worst_error=error, **fields)


def dense(why=Cause.IN_DENSE_LAYERS, **fields):
    return replace(CALL, why_dense=why, reason=Reason.NO_GAIN, **fields)


def too_short(tokens):
    return dense(Cause.UNDER_MIN_TOKENS, tokens=tokens)


def a_pass(*entries, name="KSampler", number=1, steps=4, inputs=None, sampler=None, **fields):
    record = RunRecord(steps, list(entries), inputs=NodeInputs(**inputs or {}), **fields)
    facts = SamplerFacts(**{"seconds": 40, "in_comfyui": True} | (sampler or {}))
    return replace(PassReport.of(record, name, facts), number=number)


def compared(one, psnr):
    return replace(one, comparison=Comparison(psnr, psnr, 0, 1, 0))


def timed(one, reference):
    return replace(one, speed=replace(one.speed, reference=reference))


def answers(*passes):
    return {answer.label: answer.text for answer in Report(passes).answers}
