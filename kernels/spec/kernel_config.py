"""What `device.ladder` chooses, and a result reports."""

from typing import NamedTuple


class KernelConfig(NamedTuple):
    """One way to launch a kernel that loops over keys."""

    tile_q: int  # a tile is a block, or a fraction of one
    tile_k: int
    warps: int
    stages: int
    registers: int | None = None  # a cap, so that more programs share a multiprocessor
