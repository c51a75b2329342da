"""The ladder finds a config within the device's shared memory."""

import itertools
import sys
from dataclasses import replace

import pytest
import torch
from numerics import DEVICE, DTYPES, MODES, TOLERANCE, error, exact, qkv
from processes import compile_offline

from winnow_attention import Sparsity, attention, unsupported_reason
from winnow_attention.kernels.device import ladder
from winnow_attention.kernels.device.support import triton_is_before
from winnow_attention.kernels.pipeline import attend
from winnow_attention.kernels.pipeline.orders import natural_plan
from winnow_attention.kernels.spec.call import Call
from winnow_attention.kernels.spec.kernel_config import KernelConfig
from winnow_attention.kernels.spec.sparsity import BLOCK_SIZES

triton = pytest.importorskip("triton")


@pytest.fixture
def main_loop(monkeypatch):
    monkeypatch.setattr(ladder, "_config_cache", {})
    return sys.modules["winnow_attention.kernels.jit.attend"]._attend


def refuse_launches(monkeypatch, kernel, count):
    """Returns the warps and stages of each launch that is tried."""
    tried, run = [], kernel.run

    def refusing(*args, warmup, **options):
        if not warmup:
            tried.append((options["num_warps"], options["num_stages"]))
            if len(tried) <= count:
                raise triton.OutOfResources(200_000, 101_376, "shared memory")
        return run(*args, warmup=warmup, **options)

    monkeypatch.setattr(kernel, "run", refusing)
    return tried


def test_a_refused_launch_steps_down_and_the_config_is_remembered(kernels, main_loop, monkeypatch):
    tried = refuse_launches(monkeypatch, main_loop, 2)
    for q, k, v in (qkv(150), qkv(99)):
        assert error(attention(q, k, v), exact(q, k, v)) < TOLERANCE["16-bit"]
    assert len(tried) == 4 and kernels[0] == kernels[1]


def test_when_no_config_fits_pytorch_runs_the_call_and_says_why_once(jit, main_loop, monkeypatch):
    tried, (q, k, v) = refuse_launches(monkeypatch, main_loop, 99), qkv(150)
    with ladder.override_hardware(ladder.Hardware(False, False, 1)):
        with pytest.warns(RuntimeWarning, match="shared memory"):
            assert error(attention(q, k, v), exact(q, k, v)) < TOLERANCE["16-bit"]
        tried.clear()
        assert "shared memory" in unsupported_reason(*qkv(99))
        with pytest.raises(ValueError, match="shared memory"):
            attention(q, k, v, strict=True)
        attention(*qkv(99))  # a second warning would fail the test
    assert not tried


@pytest.mark.parametrize("config", ladder.LAST_RESORTS, ids=str)
@pytest.mark.parametrize("precision", MODES)
def test_a_tile_may_be_a_fraction_of_a_block(kernels, main_loop, monkeypatch, config, precision):
    q, k, v = qkv(50, 200, heads=1)
    options = {"precision": precision, "sparsity": Sparsity("sla", 0.8)}
    whole = attention(q, k, v, **options)
    monkeypatch.setattr(ladder, "_config_cache", {})
    monkeypatch.setattr("winnow_attention.kernels.jit.replay.recordings", {})
    monkeypatch.setattr(ladder, "configs", lambda *args: [config])
    assert error(attention(q, k, v, **options), whole) < TOLERANCE[precision] / 2
    assert kernels[-1] == config


@pytest.mark.parametrize(("precision", "config"), [("int8", (32, 32, 4, 1)), ("int8-full", (16, 32, 2, 1))], ids=str)
def test_a_tile_may_be_a_fraction_of_a_block_that_keeps_single_keys(kernels, main_loop, monkeypatch, precision, config):
    sparsity, (q, k, v) = Sparsity(density=0.3, error_limit=0), qkv(192, 900, heads=1)
    call = Call(q, k, v, precision=precision, sparsity=sparsity)
    call = replace(call, plan=natural_plan(call.sparsity, q, k))
    whole = attend.run(call)
    monkeypatch.setattr(ladder, "_config_cache", {})
    monkeypatch.setattr("winnow_attention.kernels.jit.replay.recordings", {})
    monkeypatch.setattr(ladder, "configs", lambda *args: [KernelConfig(*config)])
    parts = attend.run(call)
    assert parts.config == KernelConfig(*config) and parts.stats.density == whole.stats.density < 0.5
    assert error(parts.out, whole.out) < TOLERANCE[precision] / 2


@pytest.mark.gpu
@pytest.mark.parametrize("precision", MODES)
@pytest.mark.parametrize(("dim", "limit"), [(128, ladder.GEFORCE_SHARED), (256, ladder.GEFORCE_SHARED), (128, 49_152)])
def test_tiles_follow_the_devices_shared_memory(kernels, main_loop, monkeypatch, precision, dim, limit):
    used, run = [], main_loop.run

    def noting(*args, warmup, **options):
        compiled = run(*args, warmup=warmup, **options)
        used.extend([] if warmup else [compiled.metadata.shared])
        return compiled

    monkeypatch.setattr(main_loop, "run", noting)
    q, k, v = qkv(1001, dim=dim, dtype=DTYPES[-1])
    with ladder.override_hardware(ladder.hardware_of(torch.device(DEVICE))._replace(shared=limit)):
        out = attention(q, k, v, precision=precision, sparsity=Sparsity("sla", 1))
    assert error(out, exact(q, k, v)) < TOLERANCE[precision]
    assert 0 < max(used) <= limit


FULL_RATE = {  # the instruction that has it
    **dict.fromkeys(
        [(86, "int8-full"), (89, "int8-full"), (120, "int8-full")], "m16n8k32.row.col.satfinite.s32.s8.s8.s32"
    ),
    (89, "fp8"): "m16n8k32.row.col.f16.e4m3.e4m3.f16",
    (120, "fp8"): "kind::mxf8f6f4.block_scale",
}
HALF_SUMS = "m16n8k16.row.col.f16.f16.f16.f16"  # the full rate for gathered values


def main_loop_of(compiled):
    """A call that checks its rounding has another before it."""
    return [kernel for kernel in compiled if kernel["name"] == "_attend"][-1]


def programs_that_fit(kernel):
    """Of four warps each. A GeForce multiprocessor has 100 KB, given out in 128 bytes, and 65,536 registers."""
    return min(800 // -(-(kernel["shared"] + 1024) // 128), 65_536 // (128 * kernel["registers"]))


def check_that_cases_compile_and_fit(arch, cases):
    cases = [case for case in cases if arch >= 89 or "fp8" not in case["precision"]]
    for case, compiled in zip(cases, compile_offline(arch, cases), strict=True):
        assert "_attend" in [kernel["name"] for kernel in compiled], case
        assert max(kernel["shared"] for kernel in compiled) <= ladder.GEFORCE_SHARED, case
        if not triton_is_before(3, 6):  # there the kernels run, but their configs are not tuned
            check_the_tuning(arch, case, compiled)


def check_the_tuning(arch, case, compiled):
    precision, sparsity, loop = case["precision"], case.get("sparsity"), main_loop_of(compiled)
    is_clustered = sparsity is not None and sparsity.get("method", "clustered") == "clustered"
    loops = [loop, *(kernel for kernel in compiled if kernel["name"] == "_mark")]
    if (arch, precision) in FULL_RATE:
        for due in (FULL_RATE[arch, precision], HALF_SUMS)[: 1 + is_clustered]:
            assert all(any(due in name for name in kernel["products"]) for kernel in loops), case
    if arch == 90 or case["dim"] != 128 or (sparsity or {}).get("block_size", (128, 64)) != (128, 64):
        return
    # As many programs fit a multiprocessor as on the proxy, where the configs were timed.
    is_dense_int8 = sparsity is None and precision == "int8-full"
    has_three = is_clustered and (arch, precision) in FULL_RATE and not (arch == 120 and case.get("masked"))
    has_three |= is_dense_int8 and triton_is_before(3, 7)
    assert programs_that_fit(loop) >= (3 if has_three else 2) and min(map(programs_that_fit, loops)) >= 2, case
    if is_clustered or is_dense_int8:
        assert all(kernel["loops"] for kernel in loops), case
        for hot in (hot for kernel in loops for hot in kernel["loops"]):  # it may read back an address or two
            assert hot["spills"] <= hot["instructions"] / 200, case
    if is_dense_int8:  # nor does it spill much elsewhere, which would show on short keys
        assert loop["spilled"] <= 128, case


each_architecture = pytest.mark.parametrize("arch", [86, 89, 90, 120])


SLA, CLUSTERED = {"dim": 128, "sparsity": {"method": "sla"}}, {"dim": 128, "sparsity": {"protected": [[0, 77]]}}
USUAL_CASES = {
    86: [{"precision": "int8-full", **CLUSTERED}],
    89: [{"precision": "int8-full", "dim": 128}, {"precision": "fp8", **CLUSTERED, "only": ["_attend"]}],
    90: [{"precision": "int8", **SLA}],
    120: [{"precision": "fp8", "dim": 128}, {"precision": "int8-full", **CLUSTERED, "only": ["_attend"]}],
}


@each_architecture
def test_each_cards_usual_kernels_compile_to_fit_it_at_the_full_rate(arch):
    check_that_cases_compile_and_fit(arch, USUAL_CASES[arch])


@pytest.mark.exhaustive
@each_architecture
def test_the_default_block_and_the_largest_case_compile_to_fit_geforce(arch):
    default, largest = ({"method": "sla", "block_size": size} for size in ((128, 64), (128, 128)))
    sizes = [{"dim": 128}, {"dim": 128, "sparsity": default}, {"dim": 256, "sparsity": largest}]
    cases = [{"precision": p, **size} for p in MODES for size in sizes]
    check_that_cases_compile_and_fit(arch, [*cases, {"precision": "auto", "dim": 256, "sparsity": {}}])


@pytest.mark.exhaustive
@pytest.mark.parametrize("arch", [86, 89, 120])
def test_the_loops_over_single_keys_fill_a_geforce_card_without_spilling(arch):
    cases = [*({"precision": precision} for precision in MODES), {"precision": "int8-full", "masked": True}]
    check_that_cases_compile_and_fit(arch, [{**case, **CLUSTERED, "only": ["_mark", "_attend"]} for case in cases])


@pytest.mark.exhaustive
@each_architecture
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_every_block_size_and_head_dim_compiles_to_fit_geforce(arch, dim):
    patterns = [None, {}, *({"method": m, "block_size": size} for m in ("sla", "window") for size in BLOCK_SIZES)]
    cases = [{"precision": p, "dim": dim, "sparsity": sparsity} for p in MODES for sparsity in patterns]
    cases += [{"precision": "16-bit", "dim": dim, "dtype": "float16", "sparsity": s} for s in (None, {})]
    check_that_cases_compile_and_fit(arch, [*cases, {"precision": "auto", "dim": dim, "sparsity": {}, "masked": True}])


@pytest.mark.parametrize("arch", [89, *(pytest.param(arch, marks=pytest.mark.exhaustive) for arch in (86, 90, 120))])
def test_given_scales_compile_and_a_new_window_length_compiles_to_no_new_kernel(arch):
    windows = [{"precision": "16-bit", "dim": 40, "causal": True, "window": n} for n in (96, 0, 1, 16, 17, 128, 4000)]
    given = [{"precision": "fp8-qk", "dim": 64, "quantized": "token"}] if arch >= 89 else []
    compiled = compile_offline(arch, windows + given)
    assert all(map(main_loop_of, compiled))
    first, *later = ({kernel["hash"] for kernel in kernels} for kernels in compiled[: len(windows)])
    assert set().union(*later) == first


@pytest.mark.parametrize("masked", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_a_new_prompt_resolution_or_number_of_heads_compiles_to_no_new_kernel(masked):
    sizes = [(text, text + image) for image in (14_400, 32_760, 75_600) for text in (*range(1, 260, 15), 256, 512)]
    cases = [
        {"precision": "auto", "dim": 128, "masked": masked, "sparsity": {"protected": [[0, text]]}}
        | {"tokens": tokens, "heads": heads}
        for (text, tokens), heads in zip(sizes, itertools.cycle((4, 1, 3, 16, 17, 40, 56)))
    ]
    first, *later = ({kernel["hash"] for kernel in compiled} for compiled in compile_offline(86, cases))
    assert len(later) == 59 and 0 < len(first) < 30
    assert set().union(*later) == first
