"""A run's attention time, and what the same calls take without Winnow. Nothing is read until the run ends."""

from collections import defaultdict
from collections.abc import Hashable
from statistics import median

from ..sampling.errors import log_and_ignore
from ..sampling.record import CallRecord, Route, RunRecord
from ..sampling.stopwatch import Stopwatch, can_time
from .call import AttentionFn, ComfyCall
from .compat import unrecorded
from .probe import Probe, can_probe, probe

TIMED_TOKENS = 4096  # a handed-on call with fewer queries or keys is not worth two events
STALL = 20  # a call that takes this many times its kind's median was compiling; the guard costs at most 1 / density
ENOUGH_CALLS = 2  # handed-on calls of a shape that make a probe needless: the first may compile
MOST_CALLS = 8  # handed-on calls of a shape that are timed, as events cost microseconds; the rest count as their median

Timed = list[tuple[CallRecord, Stopwatch]]


class Timing:
    def __init__(self, record: RunRecord, has_override: bool) -> None:
        self._record, self._has_override = record, has_override
        self._served: dict[Hashable, Timed] = defaultdict(list)  # by the call's signature, as are the next three
        self._handed_on: dict[Hashable, Timed] = defaultdict(list)
        self._untimed: dict[Hashable, list[CallRecord]] = defaultdict(list)
        self._probes: dict[Hashable, Probe | None] = {}

    def count_untimed(self, call: ComfyCall, entry: CallRecord) -> bool:
        """True if enough calls like this handed-on one have been timed."""
        signature = call.signature()
        if enough := len(self._handed_on[signature]) >= MOST_CALLS:
            self._untimed[signature].append(entry)
        return enough

    def start(self, call: ComfyCall) -> Stopwatch | None:
        with log_and_ignore("time a call"):
            return Stopwatch(call.q.device) if can_time(call.q.device) else None
        return None

    def stop(self, watch: Stopwatch | None, call: ComfyCall, entry: CallRecord, backend: AttentionFn) -> None:
        if watch is None:
            return
        with log_and_ignore("time a call"):
            watch.stop()
            signature = call.signature()
            if entry.path is Route.HANDED_ON:
                self._handed_on[signature].append((entry, watch))
                return
            self._served[signature].append((entry, watch))
            if signature not in self._probes and len(self._handed_on[signature]) < ENOUGH_CALLS and can_probe(backend):
                self._probes[signature] = None  # one that fails is not tried again
                with unrecorded():
                    self._probes[signature] = probe(backend, call)

    def close(self) -> None:
        """Write the times into the record's entries."""
        for timed in self._handed_on.values():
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
                self._settle(kind)

    def _dense_seconds(self, signature: Hashable) -> float | None:
        """Whole calls that were handed on are the best measure: they ran through any other pack's override too."""
        if len(handed_on := self._handed_on[signature]) >= ENOUGH_CALLS:
            return median(watch.seconds() for _, watch in handed_on[1:])
        if (probed := self._probes.get(signature)) is None:
            return None
        self._record.estimate_skips_override = self._has_override
        return probed.seconds()

    def _settle(self, kind: Timed) -> None:
        """Calls that compiled count as usual ones. A call with no other of its kind cannot be told from its compile."""
        times = [watch.seconds() for _, watch in kind]
        if len(times) == 1:
            return
        usual = median(times[1:])
        for index, ((entry, _), seconds) in enumerate(zip(kind, times, strict=True)):
            entry.seconds = min(seconds, usual) if index == 0 or seconds > STALL * usual else seconds
            self._record.warm_up_seconds += seconds - entry.seconds
