"""Each operation of `jit` in plain PyTorch: the tests' specification, and the path on the CPU."""

from .attend import attend
from .audit import audit
from .bisect import bisect
from .block_mass import shares
from .pack import pack, pack_values
from .pca import main_directions, project
from .select import block_products, select, tail_bias
from .stats import channel_peaks, survey

__all__ = [
    "attend",
    "audit",
    "bisect",
    "block_products",
    "channel_peaks",
    "main_directions",
    "pack",
    "pack_values",
    "project",
    "select",
    "shares",
    "survey",
    "tail_bias",
]
