"""The Triton kernels, each beside its launcher. `twins` says in PyTorch what each computes."""

from .attend import attend
from .blocks import block_products, select
from .pack import pack, pack_values
from .survey import channel_peaks, survey

__all__ = ["attend", "block_products", "channel_peaks", "pack", "pack_values", "select", "survey"]
