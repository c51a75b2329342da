"""Keeps a run's token orders from step to step, and says which forwards may share them.

An order that was made for another latent does more harm than no order. The conditions of one latent gain from sharing
one: under guidance their errors then cancel, instead of being multiplied by the scale.
"""

import math
import threading
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels.spec.sparsity import Plan

LONGEST_LIFETIME = 4
DEVICE_BUDGET = 256 * 2**20  # bytes of plans that stay in VRAM; the others wait in pinned RAM
# Context windows multiply the plans. Past this many bytes, calls plan afresh. It is fixed so that a seed repeats.
TOTAL_BUDGET = 4 * 2**30
SAMPLED_VALUES = 251  # values of each latent that are read, to tell it from the others


def plan_lifetime(steps: int) -> int:
    """How many sparse steps a plan serves, its first included. The picture changes faster in a pass of few steps."""
    return min(LONGEST_LIFETIME, max(2, (steps + 1) // 2))


class Latents(NamedTuple):
    """The batch of one forward."""

    key: Hashable  # the same at every step, and for every condition
    distinct: int  # how many of its first items differ; the rest repeat them, once for each further condition
    items: tuple[Hashable, ...]  # a key for each, the same at every step, which tells the conditions apart too


class Kept(NamedTuple):
    plan: Plan
    age: int  # sparse steps since it was made
    on_device: bool
    expired: bool = False


class PlanCache:
    """Lives for one run. Several GPUs may evaluate the model at once, each in a thread."""

    def __init__(self) -> None:
        self.device_bytes = self.total_bytes = 0
        self._kept: dict[Hashable, Kept] = {}
        self._lock = threading.Lock()
        self._step = -1
        self._sigma: float | None = None
        self._seen: dict[Hashable, list[Sequence[float]]] = defaultdict(list)  # the latents at this sigma, in turn
        self._conditions: Counter[Hashable] = Counter()  # how often each of those has come
        self._device_is_full = self._has_pinned = False

    def begin_forward(self, step: int, steps: int, sigma: float, latent: Tensor, window: Hashable) -> Latents:
        """Identify a forward's latents. Reading the latent waits for the GPU, as reading sigma just did.

        Latents are told apart by their values, since tiling and area conditions leave no other trace. Tiles come in
        the same order at every step.
        """
        values = latent.flatten(1)
        items = values[:, :: max(1, values.shape[1] // SAMPLED_VALUES) | 1].tolist()
        batch = len(items)
        distinct = next(count for count in range(1, batch + 1) if items == items[:count] * (batch // count))
        with self._lock:
            if step != self._step:
                self._age(steps)
            if (step, sigma) != (self._step, self._sigma):
                self._step, self._sigma = step, sigma
                self._seen.clear()
                self._conditions.clear()
            seen = self._seen[window, latent.device]
            numbers = tuple(_number_among(seen, item, sigma) for item in items[:distinct])
            keys = []
            for number in numbers * (batch // distinct):
                self._conditions[key := (window, latent.device, number)] += 1
                keys.append((key, self._conditions[key]))
        return Latents((window, latent.device, numbers), distinct, tuple(keys))

    def get(self, key: Hashable) -> Kept | None:
        return self._kept.get(key)

    def keep(self, key: Hashable, plan: Plan) -> None:
        with self._lock:
            if key in self._kept:
                self._drop(key)
            if self.total_bytes + plan.nbytes > TOTAL_BUDGET:
                return
            on_device = not self._device_is_full and self.device_bytes + plan.nbytes <= DEVICE_BUDGET
            self._kept[key] = Kept(plan if on_device else self._to_host(plan), 0, on_device)
            self._count(self._kept[key], +1)

    def leave_device(self) -> None:
        """Memory has run out: from now on, every plan waits in host memory."""
        with self._lock:
            self._device_is_full, self.device_bytes = True, 0
            for key, kept in self._kept.items():
                self._kept[key] = kept._replace(plan=self._to_host(kept.plan), on_device=False)

    def clear(self) -> None:
        with self._lock:
            for key in list(self._kept):
                self._drop(key)
        if self._has_pinned:  # PyTorch would keep the pinned memory for the life of the process
            torch.cuda.synchronize()
            torch._C._host_emptyCache()

    def _age(self, steps: int) -> None:
        """An expired plan stays for one more step, as the start of its successor."""
        for key, kept in list(self._kept.items()):
            if kept.expired:
                self._drop(key)
            else:
                age = kept.age + 1
                self._kept[key] = kept._replace(age=age, expired=age >= plan_lifetime(steps))

    def _to_host(self, plan: Plan) -> Plan:
        self._has_pinned |= plan.q_order is not None and plan.q_order.is_cuda
        return plan.to("cpu", non_blocking=True)

    def _drop(self, key: Hashable) -> None:
        self._count(self._kept.pop(key), -1)

    def _count(self, kept: Kept, sign: int) -> None:
        self.total_bytes += sign * kept.plan.nbytes
        self.device_bytes += sign * kept.plan.nbytes * kept.on_device


def _number_among(seen: list[Sequence[float]], values: Sequence[float], sigma: float) -> int:
    """The index of this latent in `seen`, to which it is added if it is new.

    Two tiles hold different noise, so their values differ by 1.4 sigma or more. A sampler such as Heun evaluates one
    latent twice at a sigma, before and after a correction that is far smaller.
    """
    for number, earlier in enumerate(seen):
        if len(earlier) == len(values) and math.dist(earlier, values) <= sigma / 2 * math.sqrt(len(values)):
            return number
    seen.append(values)
    return len(seen) - 1
