"""The clustered method keeps every key of a clip as short as the tiny models'. Tests on them need it to skip some."""

import contextlib
from unittest import mock

from winnow_attention.kernels.pipeline import tables
from winnow_attention.kernels.pipeline.methods import clustered

FEWEST_KEYS = 144  # up to 127 keys are kept as outliers, and this leaves some to choose


@contextlib.contextmanager
def skipping_in_tiny_clips():
    tables._on_host.cache_clear()
    try:
        with mock.patch.object(clustered, "FEWEST_KEYS", FEWEST_KEYS):
            yield
    finally:
        tables._on_host.cache_clear()
