"""Each operation of `jit` in plain PyTorch: the tests' specification, and the path on the CPU."""

from .attend import attend, join_dense, restore_non_finite
from .audit import draw_rows, judge, start_heads
from .bisect import bisect, refine
from .mark import mark_keys
from .outliers import leverage
from .pack import pack
from .pca import pca_basis, project
from .quantize import quantize
from .queries import query_moments
from .replay import replayed
from .select import block_products, select
from .stats import channel_stats
from .tail import make_tail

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
