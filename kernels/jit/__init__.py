"""The Triton kernels, each beside its launcher. `reference` says in PyTorch what each computes."""

from .attend import attend
from .audit import audit
from .bisect import bisect
from .block_mass import block_mass
from .pack import pack, pack_values
from .pca import pca_basis, project
from .select import block_products, select_and_mask_tail, tail_bias
from .stats import channel_amax, smoothing_stats

__all__ = [
    "attend",
    "audit",
    "bisect",
    "block_mass",
    "block_products",
    "channel_amax",
    "pack",
    "pack_values",
    "pca_basis",
    "project",
    "select_and_mask_tail",
    "smoothing_stats",
    "tail_bias",
]
