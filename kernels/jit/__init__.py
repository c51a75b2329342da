"""The Triton kernels, each beside its launcher. `reference` says in PyTorch what each computes."""

from .attend import attend
from .finish import join_dense, restore_non_finite
from .pack import pack
from .planning.bisect import bisect
from .planning.outliers import leverage
from .planning.pca import pca_basis, project
from .planning.refine import refine
from .quantize import quantize
from .replay import replayed
from .sparse.audit import judge
from .sparse.mark import mark_keys
from .sparse.query_moments import query_moments
from .sparse.sample import draw_rows, start_heads
from .sparse.select import block_products, select
from .sparse.tail import make_tail
from .stats import channel_stats

__all__ = [
    "attend",
    "bisect",
    "block_products",
    "channel_stats",
    "draw_rows",
    "join_dense",
    "judge",
    "leverage",
    "make_tail",
    "mark_keys",
    "pack",
    "pca_basis",
    "project",
    "quantize",
    "query_moments",
    "refine",
    "replayed",
    "restore_non_finite",
    "select",
    "start_heads",
]
