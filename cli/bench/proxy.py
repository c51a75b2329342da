"""The GeForce proxy: a Hopper GPU held to the instructions and the shared memory of a GeForce card.

Triton reads its switch for the instructions as it compiles, and remembers kernels in memory and on disk. So the proxy
runs in a process of its own, with its own cache.
"""

import os
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch.nn.attention import SDPBackend, sdpa_kernel

from ...kernels.device.diagnose import cache_folder
from ...kernels.device.ladder import geforce_proxy
from .children import bench_command

CHILD_MARK = "WINNOW_PROXY_CHILD"


def is_active() -> bool:
    return CHILD_MARK in os.environ


def child_environment() -> dict[str, str]:
    cache = cache_folder() / "geforce-proxy"
    return {**os.environ, CHILD_MARK: "1", "DISABLE_MMA_V3": "1", "TRITON_CACHE_DIR": str(cache)}


def run_child(arguments: Sequence[str]) -> int:
    """Run the bench again with these arguments, and give its exit status. It writes to our own streams."""
    return subprocess.call(bench_command(arguments), env=child_environment())


@contextmanager
def as_geforce() -> Iterator[None]:
    """cuDNN's attention would use Hopper's own instructions, so SDPA goes without it, and picks FlashAttention."""
    with geforce_proxy(), sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        yield
