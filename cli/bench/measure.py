"""Measures single attention calls: time, error and memory."""

import math
import statistics
import textwrap
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from ...kernels.library.exact import Exact, exact_rows
from ...kernels.spec.call import Call
from ...kernels.spec.constants import TINY
from ..progress import say
from .call_options import CallOptions, Unavailable
from .candidates import Candidate

# A short call is repeated within one timing, so that its launches overlap the GPU's work as they do in a model.
TIMING_MILLISECONDS, MAX_REPEATS = 150, 100
SAMPLED_QUERIES = 512  # of each head, on which errors are measured


@dataclass
class Row:
    """One candidate on one input. With a `failure`, it has no figures."""

    name: str
    milliseconds: float | None = None  # the median, for a whole call
    error: float | None = None  # the norm of the difference from float32 attention, over that attention's norm
    detail_error: float | None = None  # the same for each head's output about the mean of v, averaged over heads
    extra_memory: float | None = None  # the peak beyond inputs and output, in sizes of q; None on the CPU
    failure: str | None = None


def measure(candidates: Sequence[Candidate], qkv: Sequence[Tensor], options: CallOptions, rounds: int) -> list[Row]:
    """q, k and v are (batch, tokens, heads, head_dim), and are left unchanged."""
    (q, k, v), exact = qkv, exact_sample(qkv, options, SAMPLED_QUERIES)
    trials = [_Trial(candidate, q, k, v, options) for candidate in candidates]
    for trial in trials:
        say(f"Warming up {trial.candidate.title}")
        with trial.recording_failure():
            trial.prepare(exact)
    say("Timing")
    for index in range(rounds):
        # A GPU's clock drifts with its heat and power, so the order of the candidates alternates.
        for trial in trials[:: -1 if index % 2 else 1]:
            if trial.row.failure is None:
                with trial.recording_failure():
                    trial.time_once()
    return [trial.row for trial in trials]


def exact_sample(qkv: Sequence[Tensor], options: CallOptions, count: int) -> Exact:
    """Float32 attention for `count` random queries. As in the library, its heads come before its tokens."""
    q, k, v = (x.transpose(1, 2) for x in qkv)
    rows = torch.randperm(q.shape[2], generator=torch.Generator().manual_seed(0))[:count].to(q.device)
    return exact_rows(Call(q, k, v, options.mask, scale=options.scale), rows, options.protected)


def now(device: torch.device) -> float:
    """The clock in seconds, once the device has finished its work."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def require_finite(out: Tensor) -> None:
    if not all(extreme.isfinite() for extreme in (out.amin(), out.amax())):  # This needs no copy of the output.
        raise FloatingPointError("its output is not finite")


def reason_for(error: Exception, ours: bool) -> str:
    if isinstance(error, Unavailable | FloatingPointError):
        return str(error)
    if isinstance(error, torch.OutOfMemoryError):
        return "out of memory"
    if ours and not isinstance(error, ValueError):  # This is a bug in Winnow, and a report of it needs the traceback.
        traceback.print_exception(error)
    return textwrap.shorten(f"{type(error).__name__}: {error}", 240, placeholder="...")


class _Trial:
    """Fills in one row."""

    def __init__(self, candidate: Candidate, q: Tensor, k: Tensor, v: Tensor, options: CallOptions) -> None:
        self.candidate, self.row = candidate, Row(candidate.name)
        self._q, self._k, self._v, self._options = q, k, v, options
        self._runs = 1  # in one timing
        self._timings: list[float] = []

    def prepare(self, exact: Exact) -> None:
        if self.candidate.overwrites_k:
            self._k = self._k.clone()
        self._time_runs()  # The first run compiles.
        out, self.row.extra_memory = self._call_once()
        require_finite(out)
        out = out.transpose(1, 2)
        self.row.error = float((out[:, :, exact.rows] - exact.out).norm() / exact.out.norm().clamp_min(TINY))
        self.row.detail_error = float(exact.error_of(out).mean())
        del out
        self._runs = min(MAX_REPEATS, math.ceil(TIMING_MILLISECONDS / self._time_runs()))

    def time_once(self) -> None:
        self._timings.append(self._time_runs() / (self._runs * self.candidate.period))
        self.row.milliseconds = statistics.median(self._timings)

    @contextmanager
    def recording_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.row = Row(self.row.name, failure=reason_for(error, self.candidate.ours))
            try:
                now(self._q.device)
            except RuntimeError as crash:  # After an illegal access every CUDA call fails, whoever makes it.
                message = f"{self.row.name} crashed the GPU ({self.row.failure}). Leave it out, with --only."
                raise ValueError(message) from crash

    def _time_runs(self) -> float:
        runs, start = [self.candidate.start(self._options) for _ in range(self._runs)], now(self._q.device)
        while runs:
            attend = runs.pop()  # This also frees the previous run's plan.
            for _ in range(self.candidate.period):
                attend(self._q, self._k, self._v)
        return 1000 * (now(self._q.device) - start)

    def _call_once(self) -> tuple[Tensor, float | None]:
        """The output, and the extra memory that it took."""
        attend, q = self.candidate.start(self._options), self._q
        if not q.is_cuda:
            return attend(q, self._k, self._v), None
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        out = attend(q, self._k, self._v)
        return out, (torch.cuda.max_memory_allocated() - before - out.nbytes) / q.nbytes
