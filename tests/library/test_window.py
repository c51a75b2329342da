"""The window method: which blocks it keeps, on any grid."""

import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numerics import DEVICE, TOLERANCE, error, exact, qkv, token_mask

from winnow_attention import Sparsity, attention


def kept_blocks(length, sparsity, mask=None):
    """Read off the result: with equal logits, and v naming each key's block, a row is non-zero for those it saw."""
    block_q, block_k = sparsity.block_size
    q = torch.zeros(1, 1, length, 128, dtype=torch.float16, device=DEVICE)
    v = torch.nn.functional.one_hot(torch.arange(length, device=DEVICE) // block_k, 128).to(q)[None, None]
    return attention(q, q, v, mask=mask, sparsity=sparsity, strict=True)[0, 0, ::block_q, : -(-length // block_k)] > 0


def window(grid, density, **options):
    return Sparsity("window", density, error_limit=0, grid=grid, **options)


def test_a_block_keeps_its_rows_in_the_nearest_frames_and_the_first_frame(full_speed):
    kept = kept_blocks(8192, window((16, 8, 64), 0.15))  # a key block is a row, and a query block two
    rows = {divmod(int(block), 8) for block in kept[9 * 4 + 2].nonzero()}  # of rows 4 and 5 in frame 9
    assert len(rows) == 19
    assert {(0, row) for row in range(8)} <= rows
    assert {(9, 3), (9, 4), (9, 5), (9, 6), (8, 4), (8, 5), (10, 4), (10, 5)} <= rows
    assert all(frame == 0 or (abs(frame - 9) <= 1 and 3 <= row <= 6) for frame, row in rows)


def test_columns_count_where_a_row_is_wider_than_a_block(full_speed):
    kept = kept_blocks(8192, window((1, 16, 512), 6 / 128))
    assert {divmod(int(block), 8) for block in kept[5 * 4 + 1].nonzero()} >= {(5, 2), (5, 3), (4, 2), (4, 3)}
    assert not kept[5 * 4 + 1].view(16, 8)[:, 5:].any()


@settings(max_examples=25)
@given(st.tuples(st.integers(1, 9), st.integers(1, 25), st.integers(1, 30)), st.integers(0, 200), st.integers(0, 99))
def test_on_any_grid_a_block_keeps_its_own_keys_and_the_protected_ones(full_speed, grid, before, after):
    length = before + math.prod(grid) + after
    kept = kept_blocks(length, window(grid, 0.3, protected=[(0, before), (length - after, length)]))
    key_blocks, count = kept.shape[1], max(1, round(0.3 * kept.shape[1]))
    protected = {token // 64 for token in itertools.chain(range(before), range(length - after, length))}
    for block, row in enumerate(kept):
        if block * 128 < before or (after and (block + 1) * 128 > length - after):
            assert row.all()
        else:
            assert row.sum() == min(key_blocks, count + len(protected)) and row[list(protected)].all()
            assert count < 8 or row[2 * block : 2 * block + 2].all()


def test_a_hidden_block_takes_no_place(full_speed):
    visible = torch.arange(2048, device=DEVICE) >= 1024
    assert (kept_blocks(2048, window(None, 0.25), visible).sum(1) == 8).all()


def test_the_kernels_attend_exactly_the_windows_blocks(request):
    sparsity = window((3, 9, 15), 0.4)
    kept = kept_blocks(405, sparsity)
    request.getfixturevalue("kernels")
    q, k, v = qkv(405, dim=128)
    due = exact(q, k, v, mask=token_mask(kept[None, None], (128, 64), 405, 405))
    assert not kept.all() and error(attention(q, k, v, sparsity=sparsity), due) < TOLERANCE["16-bit"]


@pytest.mark.parametrize(
    ("grid", "kv_len", "said"),
    [((3, 4), 60, "frames, rows, columns"), ((3, 0, 4), 60, "grid"), ((3, 4, 6), 60, "72 tokens"), (None, 9, "9 keys")],
)
def test_a_grid_that_does_not_fit_is_refused(grid, kv_len, said):
    with pytest.raises(ValueError, match=said):
        attention(*qkv(60, kv_len), sparsity=window(grid, 0.1))
