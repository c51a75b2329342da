"""A pass's peak VRAM and Winnow's part of it, from the allocator's own counts. Nothing here waits for the GPU."""

from collections import defaultdict
from collections.abc import Hashable

import torch

from ...sampling.record import Vram


class VramMeter:
    """Measures the first call of each kind. PyTorch keeps one peak for a device, so that is reset, and kept here."""

    def __init__(self) -> None:
        self._seen: set[Hashable] = set()
        self._peaks: dict[torch.device, int] = {}
        self._before: dict[torch.device, int] = {}  # allocated when the call that is being measured began
        self._scratch: dict[torch.device, int] = defaultdict(int)

    def before_call(self, kind: Hashable, device: torch.device) -> None:
        self._before.pop(device, None)  # left by a call that fell back
        if device.type != "cuda" or (kind, device) in self._seen:
            return
        self._seen.add((kind, device))
        self._peaks[device] = self._peak(device) if device in self._peaks else 0
        torch.cuda.reset_peak_memory_stats(device)
        self._before[device] = torch.cuda.memory_allocated(device)

    def after_call(self, device: torch.device, output_bytes: int) -> None:
        """Any attention needs room for its output, so that is not Winnow's."""
        if (before := self._before.pop(device, None)) is not None:
            scratch = torch.cuda.max_memory_allocated(device) - before - output_bytes
            self._scratch[device] = max(self._scratch[device], scratch)

    def read(self, plan_bytes: int) -> Vram | None:
        """Of the fullest GPU. ComfyUI may hold weights outside PyTorch's allocator, so that memory is added."""
        found = []
        for device in self._peaks:
            free, total = torch.cuda.mem_get_info(device)
            outside = max(0, total - free - torch.cuda.memory_reserved(device))
            found.append(Vram(min(total, outside + self._peak(device)), self._scratch[device] + plan_bytes, total))
        return max(found, default=None)

    def _peak(self, device: torch.device) -> int:
        return max(self._peaks[device], torch.cuda.max_memory_allocated(device))
