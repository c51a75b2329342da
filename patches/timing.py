"""A pass's attention time and VRAM, and the same calls' time without Winnow. Times are read when the pass ends."""

import functools
from collections import defaultdict
from collections.abc import Hashable
from statistics import median

from ..sampling.errors import log_and_ignore
from ..sampling.record import CallRecord, RunRecord
from ..sampling.stopwatch import Stopwatch, can_time
from .call import AttentionFn, ComfyCall, Override
from .compat import pause_malloc_graph
from .probe import Probe, can_probe, is_plain_backend, probe
from .reporting.vram import VramMeter

TIMED_TOKENS = 4096  # a passed-through call with fewer queries or keys is not worth two events
STALL = 20  # a call that takes this many times its kind's median was compiling; the guard costs at most 1 / density
ENOUGH_CALLS = 2  # passed-through calls of a shape that make a probe needless: the first may compile
MOST_CALLS = 8  # passed-through calls of a shape that are timed; the rest count as their median

Timed = list[tuple[CallRecord, Stopwatch]]


class Timing:
    def __init__(self, record: RunRecord, previous: Override | None) -> None:
        self._record = record
        self._probed_override = previous if is_plain_backend(previous) else None
        self._skips_override = previous is not self._probed_override
        self._served: dict[Hashable, Timed] = defaultdict(list)  # by the call's signature, as are the next three
        self._passed_through: dict[Hashable, Timed] = defaultdict(list)
        self._untimed: dict[Hashable, list[CallRecord]] = defaultdict(list)
        self._probes: dict[Hashable, Probe | None] = {}
        self._warm_up: dict[Hashable, float] = defaultdict(float)  # by device: GPUs warm up side by side
        self._vram = VramMeter()

    def start_passed_through(self, call: ComfyCall, entry: CallRecord) -> Stopwatch | None:
        """A stopwatch for the caller to stop, or None if the call is short or enough like it have been timed."""
        if min(call.q_len, call.kv_len) < TIMED_TOKENS:
            return None
        signature = call.signature()
        if len(self._passed_through[signature]) >= MOST_CALLS:
            self._untimed[signature].append(entry)
            return None
        if (watch := start_stopwatch(call)) is not None:
            self._passed_through[signature].append((entry, watch))
        return watch

    def stop(self, watch: Stopwatch | None, call: ComfyCall, entry: CallRecord, backend: AttentionFn) -> None:
        if watch is None:
            return
        with log_and_ignore("time a call"):
            watch.stop()
            self._vram.after_call(call.q.device, entry.step, call.q.nbytes, call.workspace)
            signature = call.signature()
            self._served[signature].append((entry, watch))
            if (
                signature not in self._probes
                and len(self._passed_through[signature]) < ENOUGH_CALLS
                and can_probe(backend)
            ):
                self._probes[signature] = None  # a probe that fails is not tried again
                if self._probed_override is not None:
                    backend = functools.partial(self._probed_override, backend)
                with pause_malloc_graph():
                    self._probes[signature] = probe(backend, call)

    def close(self) -> None:
        """Write the times into the record's entries, and the VRAM into the record."""
        for timed in self._passed_through.values():
            for entry, watch in timed:
                entry.seconds = entry.dense_seconds = watch.seconds()
        for signature, entries in self._untimed.items():
            usual = self._dense_seconds(signature)
            for entry in entries:
                entry.seconds = entry.dense_seconds = usual
        for signature, timed in self._served.items():
            dense_seconds = self._dense_seconds(signature)
            kinds: dict[Hashable, Timed] = defaultdict(list)
            for entry, watch in timed:
                entry.dense_seconds = dense_seconds
                kinds[entry.path, entry.precision, entry.planned].append((entry, watch))
            for kind in kinds.values():
                self._discount_warm_up(kind)
        self._record.warm_up_seconds = max(self._warm_up.values(), default=0.0)
        self._record.vram = self._vram.read(self._record.plan_bytes)

    def _dense_seconds(self, signature: Hashable) -> float | None:
        """Whole calls that were passed through are the best measure: they ran through any other pack's override too."""
        if len(passed_through := self._passed_through[signature]) >= ENOUGH_CALLS:
            return median(watch.seconds() for _, watch in passed_through[1:])
        if (probed := self._probes.get(signature)) is None:
            return None
        self._record.estimate_skips_override = self._skips_override
        return probed.seconds()

    def _discount_warm_up(self, kind: Timed) -> None:
        """Give calls that compiled the median time of their kind. The only call of a kind is left without a time."""
        times = [watch.seconds() for _, watch in kind]
        if len(times) == 1:
            return
        usual = median(times[1:])
        for index, ((entry, _), seconds) in enumerate(zip(kind, times, strict=True)):
            entry.seconds = min(seconds, usual) if index == 0 or seconds > STALL * usual else seconds
            self._warm_up[entry.device] += seconds - entry.seconds


def start_stopwatch(call: ComfyCall) -> Stopwatch | None:
    with log_and_ignore("time a call"):
        return Stopwatch(call.q.device) if can_time(call.q.device) else None
    return None
