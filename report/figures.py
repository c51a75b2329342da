"""A report's numbers, for scripts. docs/interface.md lists the fields, which later releases keep."""

import math
from typing import Any

from ..sampling.record import Route
from .passes import PassReport
from .speed import Speed
from .summary import Report


def figures(report: Report) -> dict[str, Any]:
    found = {"finished": report.finished, "fell_back": any(one.usage.fallbacks for one in report.passes)}
    totals = _speed(report.speed) | _closeness(report.furthest) if report.passes else {}
    return found | totals | {"passes": list(map(_pass, report.passes))}


def _pass(one: PassReport) -> dict[str, Any]:
    usage = one.usage
    return {
        "number": one.number,
        "name": one.name,
        "cached": one.cached,
        "finished": one.ending is None,
        "inputs": usage.inputs and vars(usage.inputs),
        "precisions": usage.precisions,
        "steps": usage.steps,
        **_speed(one.speed),
        **_closeness(one),
        "skipped": _finite(usage.skipped),
        "audited_error": _finite(usage.error),
        "calls": {route.name.lower(): usage.calls[route] for route in Route},
        "peak_vram_bytes": one.vram and one.vram.peak,
        "fallbacks": usage.fallbacks,
        "mistakes": usage.mistakes,
    }


def _speed(speed: Speed) -> dict[str, Any]:
    return {
        "seconds": speed.sampling,
        "seconds_without_winnow": speed.without_winnow,
        "speed_up": speed.speed_up,
        "speed_measured": speed.reference is not None,
        "loading_seconds": speed.loading,
        "compiling_seconds": speed.compiling,
    }


def _closeness(one: PassReport) -> dict[str, Any]:
    return {
        "closeness": None if one.ending or one.awaits_comparison else one.closeness.headline,
        "closeness_measured": one.comparison is not None,
        "psnr": one.comparison and _finite(one.comparison.psnr),
    }


def _finite(number: float | None) -> float | None:
    """JSON has no infinity and no NaN."""
    return number if number is not None and math.isfinite(number) else None
