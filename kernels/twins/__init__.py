"""Each operation of `jit` in plain PyTorch: the tests' specification, and the path on the CPU."""

from .attend import attend
from .blocks import block_products, select
from .pack import pack, pack_values
from .survey import channel_peaks, survey

__all__ = ["attend", "block_products", "channel_peaks", "pack", "pack_values", "select", "survey"]
