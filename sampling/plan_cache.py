"""Keeps a run's token orders from step to step. Another input's order is worse than none, so keys are strict."""

import threading
from collections import Counter
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import torch

from ..kernels.spec.sparsity import Plan

PLAN_LIFETIME = 4  # sparse steps that a plan serves, its first included
DEVICE_BUDGET = 256 * 2**20  # bytes of plans that stay in VRAM; the others wait in host memory
# Context windows multiply the plans. Past this many bytes in all, calls plan afresh: a constant, so a seed repeats.
TOTAL_BUDGET = 4 * 2**30


class Kept(NamedTuple):
    plan: Plan
    born: int  # sparse steps before the one that made it
    on_device: bool


class PlanCache:
    """Lives for one run. Several GPUs may evaluate the model at once, each in a thread."""

    def __init__(self) -> None:
        self.device_bytes = self.total_bytes = 0
        self._kept: dict[Hashable, Kept] = {}
        self._lock = threading.Lock()
        self._sparse_steps, self._step = -1, -1  # how many sparse steps came before this one, and its number
        self._sigma: float | None = None
        self._seen: Counter[Hashable] = Counter()
        self._device_is_full = False

    def identify(self, options: Mapping[str, Any], sigma: float, step: int) -> Hashable | None:
        """Begin a forward that may be sparse. Returns what its like at other steps shares with it, if that is known."""
        with self._lock:
            if step != self._step:
                self._sparse_steps, self._step = self._sparse_steps + 1, step
                for key in [key for key, kept in self._kept.items() if self._sparse_steps - kept.born >= PLAN_LIFETIME]:
                    self._drop(key)
            if sigma != self._sigma:
                self._sigma, self._seen = sigma, Counter()
            subject = _subject(options)
            if subject is None:
                return None
            # Tiles and perturbed guidance evaluate one condition several times at a sigma, in a fixed order.
            self._seen[subject] += 1
            return subject, self._seen[subject]

    def get(self, key: Hashable) -> Plan | None:
        kept = self._kept.get(key)
        return None if kept is None else kept.plan

    def keep(self, key: Hashable, plan: Plan) -> None:
        with self._lock:
            if self.total_bytes + plan.nbytes > TOTAL_BUDGET:
                return
            on_device = not self._device_is_full and self.device_bytes + plan.nbytes <= DEVICE_BUDGET
            self._kept[key] = Kept(plan if on_device else plan.to(torch.device("cpu")), self._sparse_steps, on_device)
            self._count(self._kept[key], +1)

    def leave_device(self) -> None:
        """Memory has run out: from now on, every plan waits in host memory."""
        with self._lock:
            self._device_is_full, self.device_bytes = True, 0
            for key, kept in self._kept.items():
                self._kept[key] = Kept(kept.plan.to(torch.device("cpu")), kept.born, on_device=False)

    def clear(self) -> None:
        with self._lock:
            for key in list(self._kept):
                self._drop(key)

    def _drop(self, key: Hashable) -> None:
        self._count(self._kept.pop(key), -1)

    def _count(self, kept: Kept, sign: int) -> None:
        self.total_bytes += sign * kept.plan.nbytes
        self.device_bytes += sign * kept.plan.nbytes * kept.on_device


def _subject(options: Mapping[str, Any]) -> Hashable | None:
    """The forward's conditions and context window. Other packs write to these options too, so they may be anything."""
    try:
        window = options.get("context_window")
        frames = None if window is None else tuple(map(int, window.index_list))
        conditions = tuple(map(str, options["uuids"]))
        return (conditions, tuple(map(int, options["cond_or_uncond"])), frames) if conditions else None
    except (AttributeError, KeyError, TypeError, ValueError):
        return None
