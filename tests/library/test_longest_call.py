"""The longest call that the clustered method takes."""

import pytest
import torch

from winnow_attention import Sparsity, unsupported_reason
from winnow_attention.kernels.device.support import MAX_CLUSTERED_TOKENS


@pytest.mark.parametrize(("more_queries", "more_keys"), [(0, 0), (1, 0), (0, 1)])
def test_a_longer_call_is_refused_with_the_limit(more_queries, more_keys):
    row = torch.zeros(1, 1, 1, 32, dtype=torch.bfloat16)
    q, k = (row.expand(-1, -1, MAX_CLUSTERED_TOKENS + more, -1) for more in (more_queries, more_keys))
    due = f"clustered takes at most {MAX_CLUSTERED_TOKENS:,} tokens" if more_queries or more_keys else None
    assert unsupported_reason(q, k, k, sparsity=Sparsity()) == due
    assert unsupported_reason(q, k, k, sparsity=Sparsity("sla")) is None
