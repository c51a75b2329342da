"""Measures single attention calls: time, error and memory."""

import math
import statistics
from collections.abc import Sequence

import torch
from torch import Tensor

from ..progress import say
from .conditions import PLAIN, Conditions
from .contenders import Contender
from .failures import noting_failure, require_finite
from .reference import Reference, attention_reference
from .results import CallRow
from .stopwatch import Stopwatch

# A short call is repeated within one timing, so that its launches overlap the GPU's work as they do in a model.
TIMING_MILLISECONDS, MAX_REPEATS = 150, 100


def measure_calls(
    contenders: Sequence[Contender], qkv: Sequence[Tensor], rounds: int, conditions: Conditions = PLAIN
) -> list[CallRow]:
    """q, k and v are (batch, tokens, heads, head_dim), and are left as they are.

    The contenders must have been made for the same `conditions`.
    """
    q, k, v = qkv
    return measure_against(attention_reference(q, k, v, conditions), contenders, qkv, rounds)


def measure_against(
    reference: Reference, contenders: Sequence[Contender], qkv: Sequence[Tensor], rounds: int
) -> list[CallRow]:
    q, k, v = qkv
    trials = [_Trial(contender, q, k, v) for contender in contenders]
    for trial in trials:
        say(f"Warming up {trial.contender.title}")
        with noting_failure(trial.contender, trial.row, q.device):
            trial.prepare(reference)
    say("Timing")
    for turn in range(rounds):
        # A GPU's clock drifts with its heat and power, so contenders take turns, forwards and then backwards.
        for trial in trials[:: -1 if turn % 2 else 1]:
            if trial.row.failure is None:
                with noting_failure(trial.contender, trial.row, q.device):
                    trial.time_once()
    return [trial.result() for trial in trials]


class _Trial:
    """One contender on one input."""

    def __init__(self, contender: Contender, q: Tensor, k: Tensor, v: Tensor) -> None:
        self.contender, self.row = contender, CallRow(contender.name)
        self._q, self._k, self._v = q, k, v
        self._calls = contender.period  # in one timing
        self._timings: list[float] = []

    def prepare(self, reference: Reference) -> None:
        if self.contender.overwrites_k:
            self._k = self._k.clone()
        self._time_calls()  # compiles
        if self.contender.attends:
            out, self.row.extra_memory = self._call_watching_memory()
            require_finite(out)
            self.row.error = reference.error_of(out)
            del out
        self._calls *= min(MAX_REPEATS, math.ceil(TIMING_MILLISECONDS / self._time_calls()))

    def time_once(self) -> None:
        self._timings.append(self._time_calls() / self._calls)

    def result(self) -> CallRow:
        if self.row.failure is not None:
            return CallRow(self.row.name, failure=self.row.failure)
        self.row.milliseconds = statistics.median(self._timings)
        return self.row

    def _time_calls(self) -> float:
        attend, stopwatch = self.contender.start(), Stopwatch(self._q.device)
        with stopwatch.lap():
            for _ in range(self._calls):
                attend(self._q, self._k, self._v)
        return stopwatch.milliseconds()

    def _call_watching_memory(self) -> tuple[Tensor, float | None]:
        attend, q = self.contender.start(), self._q
        if not q.is_cuda:
            return attend(q, self._k, self._v), None
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        out = attend(q, self._k, self._v)
        return out, (torch.cuda.max_memory_allocated() - before - out.nbytes) / q.nbytes
