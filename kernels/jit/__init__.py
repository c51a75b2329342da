"""The Triton kernels, each beside its launcher. `reference` says in PyTorch what each computes."""

from .attend import attend
from .pack import pack
from .planning.bisect import bisect
from .planning.outliers import mass_and_leverage
from .planning.pca import pca_basis, project
from .quantize import quantize
from .queries import query_moments
from .replay import replayed
from .sparse.audit import finish
from .sparse.audit_rows import attend_audit_rows
from .sparse.block_mass import block_mass
from .sparse.covariance import covariance
from .sparse.guard import guard
from .sparse.select import block_products, select
from .sparse.tail import tail_bias
from .stats import channel_stats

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
