"""Long clips, scarce memory, a second GPU, cancelling and repeating."""

import contextlib
import gc

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numerics import GPU, MODES, TOLERANCE, error, exact, qkv

from winnow_attention import Sparsity, attention
from winnow_attention.kernels.device import ladder, support
from winnow_attention.kernels.pipeline import attend, backend, chunking, retry
from winnow_attention.kernels.spec.call import Call, Execution
from winnow_attention.kernels.spec.sparsity import METHODS

ENDS = [*range(64), *range(-64, 0)]


def fused_qkv(tokens):
    """As MiniMax-H3 has them: token 99,865 starts past 2**31 elements."""
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 7 * tokens * 56 * 128 * 2:
        pytest.skip("this GPU has too little memory")
    generator = torch.Generator("cuda").manual_seed(0)
    fused = torch.randn(1, tokens, 3, 56, 128, generator=generator, device="cuda", dtype=torch.bfloat16)
    return fused.permute(2, 0, 3, 1, 4)


def error_at_the_ends(out, q, k, v):
    heads = [0, 55]
    return error(out[:, :, ENDS][:, heads], exact(q[:, :, ENDS][:, heads], k[:, heads], v[:, heads]))


@pytest.mark.gpu
@pytest.mark.xdist_group("most of the GPU's memory")
@pytest.mark.parametrize(("precision", "tokens"), [*((p, 111_000) for p in MODES), ("fp8", 190_000)])
def test_a_long_clips_first_and_last_rows_match(kernels, precision, tokens):
    q, k, v = fused_qkv(tokens)
    assert error_at_the_ends(attention(q, k, v, precision=precision), q, k, v) < TOLERANCE[precision]


@pytest.mark.gpu
@pytest.mark.xdist_group("most of the GPU's memory")
@pytest.mark.parametrize("method", METHODS)
def test_a_long_sparse_clips_protected_rows_match(kernels, method):
    q, k, v = fused_qkv(111_000)
    sparsity = Sparsity(method, 0.02, error_limit=0, protected=[(0, 64), (111_000 - 64, 111_000)])
    out = attention(q, k, v, precision="int8", sparsity=sparsity)
    assert out.isfinite().all() and error_at_the_ends(out, q, k, v) < TOLERANCE["int8"]


def test_offsets_past_two_to_the_31_are_read_rightly(kernels):
    """Few rows, far apart: memory that is never touched costs nothing."""
    q, k, v = qkv(300, heads=1)
    room = torch.empty(300, 2**23 - 64, dtype=q.dtype, device=q.device)
    apart = [room[None, None, :, 64 * i : 64 * i + 64].copy_(x) for i, x in enumerate((q, k, v))]
    for precision in ("16-bit", "int8"):
        assert torch.equal(attention(*apart, precision=precision), attention(q, k, v, precision=precision))


@given(st.integers(1, 5), st.integers(1, 6), st.integers(1, 3), st.integers(0, 32), st.booleans())
def test_chunks_cover_each_head_once_and_stay_within_the_budget(batch, kv_heads, gqa_group, fitting, unshared):
    visits, k = torch.zeros(batch, kv_heads * gqa_group), torch.zeros(batch, kv_heads)
    for chunk in chunking.head_chunks(visits, k, fitting, unshared=unshared):
        chunk.of_q(visits).add_(1)
        assert chunk.of_kv(k).numel() <= max(1, fitting)
    assert visits.eq(1).all()


def test_out_of_memory_runs_fewer_heads_at_a_time_with_the_same_bits(full_speed, monkeypatch):
    inputs, options = qkv(700, heads=4, dim=128), {"precision": "int8", "sparsity": Sparsity(), "strict": True}
    expected, heads = attention(*inputs, **options), []

    def one_head_fits(q):
        heads.append(q.shape[1])
        if heads[-1] > 1:
            raise torch.OutOfMemoryError
        return q

    # Each chunk starts here, in planning and in attending, and whether or not its launches are replayed.
    monkeypatch.setattr("winnow_attention.kernels.pipeline.inputs.with_aligned_rows", one_head_fits)
    assert torch.equal(attention(*inputs, **options), expected)
    assert heads[0] == 4 and heads[-8:] == [1] * 8


@pytest.mark.parametrize("failures", [2, 3])
def test_a_shortage_of_memory_that_passes_does_not_slow_the_rest_of_the_run(failures):
    call, recovery, fractions = Call(*qkv(9)), retry.Recovery(), []

    def work(call, execution):
        fractions.append(execution.workspace_fraction)
        if len(fractions) <= failures:
            raise torch.OutOfMemoryError

    for _ in range(40):
        with contextlib.suppress(retry.KernelFailure):
            recovery.run_with_retry(work, call)
    assert fractions[:4] == [1, 0.25, 0, 0 if failures == 2 else 1] and fractions[-1] == 1


@contextlib.contextmanager
def memory_cap(spare_bytes):
    gc.collect()
    torch.cuda.empty_cache()
    total = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + spare_bytes) / total)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.gpu
def test_a_call_fits_a_real_cap_and_ten_calls_leave_nothing(kernels):
    gc.collect()
    torch.cuda.empty_cache()  # or the inputs may pin a large cached block, whose rest the cap would not count
    q, k, v = (torch.randn(1, 32, 32_768, 128, device="cuda", dtype=torch.float16) for _ in range(3))
    options = {"precision": "int8", "sparsity": Sparsity(error_limit=0), "strict": True}
    expected = attention(q, k, v, **options).cpu()
    launches = len(kernels)
    gc.collect()
    held = torch.cuda.memory_allocated()
    for _ in range(10):
        attention(q, k, v, **options)
    assert torch.cuda.memory_allocated() == held
    kernels.clear()
    with memory_cap(1.6 * q.nbytes):  # the output, and about half of the usual workspace
        out = attention(q, k, v, **options).cpu()
    assert torch.equal(out, expected) and len(kernels) > launches


def test_limits_and_launches_follow_the_tensors_device(monkeypatch):
    """Faked: the current GPU is an H100, and the tensors are on an RTX 3090."""
    cards, current, second = [((9, 0), 232_448), ((8, 6), 101_376)], [0], torch.device("cuda:1")

    def exchange(index):
        before, current[0] = current[0], index
        return before

    class Properties:
        def __init__(self, device):
            self.shared_memory_per_block_optin = cards[device.index][1]

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: cards[device.index][0])
    monkeypatch.setattr(torch.cuda, "get_device_properties", Properties)
    for name in ("_exchange_device", "_maybe_exchange_device"):
        monkeypatch.setattr(torch.cuda, name, exchange)
    monkeypatch.setattr(support, "capability", support.capability.__wrapped__)
    monkeypatch.setattr(ladder, "capability", support.capability)
    fp8_sums = "float32" if support.triton_is_before(3, 6) else "float16"
    assert ladder._detect.__wrapped__(second) == ladder.GEFORCE._replace(fp8_sums=fp8_sums)
    assert support.has_fp8(torch.device("cuda:0")) and not support.has_fp8(second)
    with pytest.raises(RuntimeError, match="failed"), backend.on_device(second):
        assert current == [1]
        raise RuntimeError("failed")
    assert current == [0]


def test_every_operation_runs_with_the_tensors_device_current(monkeypatch):
    from winnow_attention.kernels.pipeline import planner

    monkeypatch.setattr("winnow_attention.kernels.jit.replay.recordings", {})
    entered, asked_from = [], []

    @contextlib.contextmanager
    def noting(device):
        entered.append(device)
        yield
        entered.pop()

    for module in (attend, planner):
        monkeypatch.setattr(module, "on_device", noting)
    q, k, v = qkv(700, dim=128)
    attend.run(
        Call(q, k, v, precision="int8", sparsity=Sparsity()), Execution(cancelled=lambda: asked_from.append([*entered]))
    )
    assert len(asked_from) > 10 and all(devices == [q.device] for devices in asked_from)


@pytest.mark.parametrize("after", [0, 3, 20])
def test_a_cancelled_call_starts_no_further_operation(monkeypatch, after):
    monkeypatch.setattr("winnow_attention.kernels.jit.replay.recordings", {})
    asked = []
    call = Call(*qkv(700, dim=128), precision="int8", sparsity=Sparsity())
    with pytest.raises(backend.Cancelled):
        attend.run(call, Execution(cancelled=lambda: asked.append(1) or len(asked) > after))
    assert len(asked) == after + 1


@pytest.mark.parametrize("precision", MODES)
@pytest.mark.parametrize("method", [None, *METHODS])
def test_the_same_call_gives_the_same_bits(full_speed, precision, method):
    inputs = qkv(5000, heads=8, dim=128) if GPU else qkv(400, dim=128)
    options = {"precision": precision, "sparsity": method and Sparsity(method, 0.3), "strict": True}
    first = attention(*inputs, **options)
    assert all(torch.equal(attention(*inputs, **options), first) for _ in range(20 if GPU else 3))
