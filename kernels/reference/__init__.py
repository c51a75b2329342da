"""Each operation of `jit` in plain PyTorch: the tests' specification, and the path on the CPU."""

from .attend import attend
from .audit import attend_audit_rows, finish
from .bisect import bisect
from .block_mass import block_mass
from .guard import guard
from .outliers import mass_and_leverage
from .pack import pack
from .pca import pca_basis, project
from .quantize import quantize
from .queries import query_moments
from .replay import replayed
from .select import block_products, select
from .stats import channel_stats
from .tail import covariance, tail_bias

__all__ = [
    "attend",
    "attend_audit_rows",
    "bisect",
    "block_mass",
    "block_products",
    "channel_stats",
    "covariance",
    "finish",
    "guard",
    "mass_and_leverage",
    "pack",
    "pca_basis",
    "project",
    "quantize",
    "query_moments",
    "replayed",
    "select",
    "tail_bias",
]
