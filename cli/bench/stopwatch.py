"""Times stretches of work: by CUDA events on a GPU, by the clock on the CPU."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


class Stopwatch:
    """Sums its laps. Only reading it waits for the GPU."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._laps: list[tuple[Any, Any]] = []

    @contextmanager
    def lap(self) -> Iterator[None]:
        start = self._now()
        yield
        self._laps.append((start, self._now()))

    def milliseconds(self) -> float:
        if not self._on_gpu:
            return sum(1000 * (end - start) for start, end in self._laps)
        torch.cuda.synchronize()
        return sum(start.elapsed_time(end) for start, end in self._laps)

    def _now(self) -> Any:
        if not self._on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event
