"""The kernels compile for AMD GPUs, and for NVIDIA's on the oldest Tritons. Nothing here runs on one."""

from types import SimpleNamespace

import pytest
import torch
from processes import compile_offline

from winnow_attention.kernels.device import amd, ladder, support
from winnow_attention.kernels.spec.precision import MODES

pytest.importorskip("triton")

PRECISIONS = [name for name in MODES if name != "auto"]
PRODUCTS = {  # the matrix instruction for each operand type
    "gfx1100": {torch.bfloat16: "wmma_f32_16x16x16_bf16", torch.int8: "wmma_i32_16x16x16_iu8"},
    "gfx1201": {
        torch.bfloat16: "wmma_f32_16x16x16_bf16",
        torch.int8: "wmma_i32_16x16x16_iu8",
        torch.float8_e4m3fn: "wmma_f32_16x16x16_fp8_fp8",
    },
    "gfx942": {torch.bfloat16: "mfma_f32_32x32x8_bf16", torch.int8: "mfma_i32_32x32x16_i8"},
}
links_for_amd = pytest.mark.skipif(support.triton_is_before(3, 5), reason="Triton 3.4 needs ROCm's own linker")


def check_on_amd(gfx, cases):
    for case, kernels in zip(cases, compile_offline(gfx, cases), strict=True):
        mode = MODES[case["precision"]]
        main_loop = [kernel for kernel in kernels if kernel["name"] == "_attend"][-1]
        due = {f"v_{PRODUCTS[gfx][dtype or torch.bfloat16]}" for dtype in (mode.qk, mode.pv)}
        assert due <= set(main_loop["products"]), case
        assert main_loop["spilled"] <= (256 if case["dim"] <= 128 else 512), case  # bytes, four to a register
        assert max(kernel["shared"] for kernel in kernels) <= amd.AMD_SHARED, case


@links_for_amd
def test_int8_compiles_onto_a_radeons_matrix_instructions():
    check_on_amd("gfx1100", [{"precision": "int8", "dim": 64}])


@links_for_amd
@pytest.mark.exhaustive
@pytest.mark.parametrize("gfx", PRODUCTS)
def test_every_mode_compiles_onto_amds_matrix_instructions_with_few_spills(gfx):
    precisions = [name for name in PRECISIONS if gfx == "gfx1201" or not MODES[name].needs_fp8]
    cases = [{"precision": precision, "dim": 128} for precision in precisions]
    cases += [{"precision": "int8", "dim": dim, "sparsity": {"protected": [[0, 77]]}} for dim in (128, 256)]
    cases += [{"precision": "int8", "dim": 256}, {"precision": "16-bit", "dim": 40, "causal": True, "window": 96}]
    check_on_amd(gfx, cases)


@links_for_amd
@pytest.mark.exhaustive
@pytest.mark.parametrize("gfx", PRODUCTS)
def test_a_masked_clustered_call_fits_an_amd_gpu_in_every_mode_and_at_the_largest_head_dim(gfx):
    precisions = [name for name in PRECISIONS if gfx == "gfx1201" or not MODES[name].needs_fp8]
    sizes = [*((precision, 64) for precision in precisions), ("16-bit", 256)]
    cases = [{"precision": precision, "dim": dim, "sparsity": {}, "masked": True} for precision, dim in sizes]
    for case, kernels in zip(cases, compile_offline(gfx, cases), strict=True):
        assert {"_basis", "_mark", "_attend"} <= {kernel["name"] for kernel in kernels}, case
        assert max(kernel["shared"] for kernel in kernels) <= amd.AMD_SHARED, case


@pytest.mark.parametrize(("gfx", "numbers"), [("gfx1100", (11, 0)), ("gfx1201", (12, 0)), ("gfx942", (9, 4))])
def test_an_amd_gpu_gets_nothing_of_the_nvidia_gpu_with_its_numbers(monkeypatch, gfx, numbers):
    monkeypatch.setattr(torch.version, "hip", "7.1")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(gcnArchName=gfx))
    monkeypatch.setattr(ladder, "gfx_name", support.gfx_name.__wrapped__)
    monkeypatch.setattr(ladder, "capability", lambda device: numbers)
    hardware = ladder._detect.__wrapped__(torch.device("cuda"))
    assert hardware.amd and not (hardware.tma or hardware.warpgroups)
    assert (hardware.shared, hardware.auto, hardware.fp8_sums) == (65_536, "int8", "float32")


@pytest.mark.skipif(not support.triton_is_before(3, 6), reason="scripts/test --all runs this on Triton 3.4")
@pytest.mark.parametrize("arch", [89, 120])
def test_every_mode_compiles_for_geforce_on_an_old_triton(arch):
    cases = [{"precision": precision, "dim": 128} for precision in PRECISIONS]
    cases += [{"precision": precision, "dim": 128, "sparsity": {}} for precision in ("auto", "fp8", "16-bit")]
    cases += [{"precision": "16-bit", "dim": 64, "window": 128}]
    for kernels in compile_offline(arch, cases):
        assert "_attend" in [kernel["name"] for kernel in kernels]
        assert max(kernel["shared"] for kernel in kernels) <= ladder.GEFORCE_SHARED
