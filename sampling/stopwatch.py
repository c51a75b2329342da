"""Times work on a device without waiting for it: events on a GPU, the clock on the CPU."""

import time

import torch


def can_time(device: torch.device) -> bool:
    return device.type in ("cuda", "cpu")


class Stopwatch:
    """Starts when it is made."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self._start = self._end = self._now()

    def stop(self) -> None:
        self._end = self._now()

    def seconds(self) -> float:
        """This waits for the GPU, so call it only when the run has ended."""
        if isinstance(self._start, float) and isinstance(self._end, float):
            return self._end - self._start
        assert isinstance(self._start, torch.cuda.Event) and isinstance(self._end, torch.cuda.Event)
        self._end.synchronize()
        return self._start.elapsed_time(self._end) / 1000

    def _now(self) -> "float | torch.cuda.Event":
        if self._stream is None:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record(self._stream)
        return event
