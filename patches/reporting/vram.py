"""A pass's peak VRAM, as the driver counts it, and a bound on Winnow's part. Nothing here waits for the GPU.

PyTorch's own peak is of no use here: it is one counter for the whole process, which other nodes read, and it misses
what ComfyUI allocates outside PyTorch. Allocators keep what they have taken, so one reading a step finds the peak.
"""

import torch

from ...kernels.pipeline.chunking import scratch_bytes
from ...sampling.record import Vram


class VramMeter:
    def __init__(self) -> None:
        self._read_at: set[tuple[torch.device, int | None]] = set()  # the steps that have had a reading
        self._found: dict[torch.device, Vram] = {}

    def after_call(self, device: torch.device, step: int | None, q_bytes: int, workspace: int | None) -> None:
        """For a call that ran on the kernels. Unless it was given a workspace, its budget goes by the size of q."""
        if device.type != "cuda":
            return
        found = self._found.get(device, Vram(0, 0, 0))
        self._found[device] = found._replace(winnow=max(found.winnow, workspace or scratch_bytes(q_bytes)))
        if (device, step) not in self._read_at:
            self._read_at.add((device, step))
            self._take_reading(device)

    def read(self, plan_bytes: int) -> Vram | None:
        """The figures of the fullest GPU."""
        for device in self._found:
            self._take_reading(device)
        return max((found._replace(winnow=found.winnow + plan_bytes) for found in self._found.values()), default=None)

    def _take_reading(self, device: torch.device) -> None:
        (free, total), found = torch.cuda.mem_get_info(device), self._found[device]
        self._found[device] = Vram(max(found.peak, total - free), found.winnow, total)
