"""The tail, which stands in for the keys that the clustered method skips."""

import pytest
from numerics import error, gaussian, qkv

from winnow_attention import Sparsity, attention


@pytest.mark.parametrize("path", ["kernels", "full_speed"])
@pytest.mark.parametrize("precision", ["16-bit", "int8-full"])
def test_a_constant_in_v_passes_through_under_a_bias(request, path, precision):
    """A bias weights each pool's mean key, so the keys' differences from it no longer sum to zero."""
    request.getfixturevalue(path)
    q, k, v = qkv(128, 900, heads=1, dim=32)
    options = {"mask": gaussian(900), "precision": precision, "sparsity": Sparsity(error_limit=0)}
    plain, shifted = (attention(q, k, v + constant, **options).float() - constant for constant in (0, 4))
    assert error(shifted, plain) < 0.03
