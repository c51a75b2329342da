"""Jobs on a GPU that lacks a mode, or with a broken Triton. Devices are faked; most errors are Triton's own."""

import errno
import importlib
import json
import os
import subprocess
import sys
import sysconfig
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from numerics import DEVICE, GPU

from winnow_attention import attention, unsupported_reason
from winnow_attention.cli.find_comfyui import PACK
from winnow_attention.kernels import reference
from winnow_attention.kernels.device import ladder, machine, support
from winnow_attention.kernels.pipeline import attend, first_use, precompile


@pytest.fixture
def pretend_gpu(monkeypatch):
    """Makes every device look like this one to `support`. The ladder keeps the real device's limits."""

    def pretend(kind="cuda", capability=(9, 0)):
        monkeypatch.setattr(support, "device_kind", lambda device: kind)
        monkeypatch.setattr(support, "capability", lambda device: capability)
        monkeypatch.setattr(support, "gfx_name", lambda device: capability)

    return pretend


@pytest.fixture
def before_kernels(monkeypatch):
    """Puts an action in place of every kernel and its reference. Gives the list that counts how often it is taken."""

    def replace(action):
        taken = []
        for backend in [reference, importlib.import_module("winnow_attention.kernels.jit")] if GPU else [reference]:
            for name in backend.__all__:
                monkeypatch.setattr(backend, name, lambda *args, **kwargs: taken.append(1) or action())
        return taken

    return replace


@pytest.fixture
def passed_through_job(toy, unpatched_clip, winnow_log):
    """Samples, and checks that the clip is ComfyUI's own and that one log line gives the cause and the fix, once."""

    def sample(cause, fix, **inputs):
        assert torch.equal(toy.sample(toy.patch(**inputs)), unpatched_clip)
        (line,) = winnow_log()
        assert line.count(cause) == line.count(fix) == 1, line

    return sample


@pytest.mark.parametrize("precision", ["16-bit", "auto", "fp8"])
@pytest.mark.parametrize(
    ("kind", "capability", "cause"),
    [("cuda", (7, 5), "this GPU has 7.5"), ("ROCm", "gfx1030", "this GPU is gfx1030"), ("mps", None, "not mps")],
)
def test_an_unsupported_gpu_is_passed_through_before_anything_compiles(
    passed_through_job, pretend_gpu, before_kernels, kind, capability, cause, precision
):
    pretend_gpu(kind, capability)
    taken = before_kernels(lambda: None)
    passed_through_job(cause, "use the usual attention", precision=precision)
    assert not taken


@pytest.mark.parametrize(
    ("name", "runs", "fp8"),
    [
        ("gfx1100", True, False),
        ("gfx1151", True, False),
        ("gfx1201", True, True),
        ("gfx942:sramecc+:xnack-", True, False),
        ("gfx1030", False, False),
        ("gfx90a:sramecc+:xnack-", False, False),
    ],
)
def test_an_amd_gpu_is_known_by_its_name_and_never_by_nvidias_numbers(monkeypatch, name, runs, fp8):
    pytest.importorskip("triton")
    monkeypatch.setattr(support, "capability", lambda device: pytest.fail("it was taken for an NVIDIA GPU"))
    monkeypatch.setattr(support, "gfx_name", support.gfx_name.__wrapped__)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(gcnArchName=name))
    monkeypatch.setattr(torch.version, "hip", "7.1")
    device = torch.device("cuda")
    assert (support.unsupported_device(device) is None, support.has_fp8(device)) == (runs, fp8)
    assert "not mps" in support.unsupported_device(torch.device("mps"))
    assert support.unsupported_device(torch.device("cpu")) is None


@pytest.mark.parametrize("capability", [(8, 0), (8, 6)])
def test_fp8_on_ampere_becomes_int8_in_the_node(toy, pretend_gpu, winnow_log, capability):
    pytest.importorskip("triton")
    int8 = toy.sample(toy.patch(precision="int8"))
    pretend_gpu(capability=capability)
    assert torch.equal(toy.sample(toy.patch(precision="fp8")), int8)
    assert winnow_log()[1].count(f"{support.NO_FP8}, so int8 ran") == 1


@pytest.mark.parametrize(
    ("capability", "precision", "dtype", "said"),
    [
        ((8, 0), "fp8", torch.float16, "use int8"),
        ((8, 6), "fp8", torch.bfloat16, "use int8"),
        ((7, 5), "16-bit", torch.bfloat16, "this GPU has 7.5"),
    ],
)
def test_the_library_runs_a_missing_mode_in_pytorch(pretend_gpu, before_kernels, capability, precision, dtype, said):
    pytest.importorskip("triton")
    pretend_gpu(capability=capability)
    taken = before_kernels(lambda: None)
    q, k, v = torch.randn(3, 1, 2, 70, 64, generator=torch.Generator().manual_seed(0)).to(dtype)
    assert said in unsupported_reason(q, k, v, precision=precision)
    exact = torch.nn.functional.scaled_dot_product_attention(q.double(), k.double(), v.double())
    torch.testing.assert_close(attention(q, k, v, precision=precision).double(), exact, atol=0.02, rtol=0)
    assert not taken


JOB_ON_THE_CPU_WITHOUT_TRITON = """
import importlib.util, sys
sys.modules["triton"] = None
spec = importlib.util.spec_from_file_location("winnow_attention", sys.argv[1])
pack = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(pack)
from winnow_attention.cli.host import start_comfyui
start_comfyui()
import asyncio, comfy.sample
nodes = {node.__name__: node for node in asyncio.run(pack.comfy_entrypoint().get_node_list())}
model, text, latent = nodes["WinnowDemoModel"].execute(width=44, height=32, frames=3).result
model = nodes["WinnowAttention"].execute(model, precision="fp8", min_tokens=0, start_percent=0.0)[0]
noise = comfy.sample.prepare_noise(latent["samples"], 0)
assert comfy.sample.sample(model, noise, 1, 1.0, "euler", "simple", text, text, latent["samples"]).isfinite().all()
from winnow_attention.patches.history import latest_report
print(latest_report().text)
"""


def test_on_a_cpu_without_triton_the_nodes_load_and_the_reference_finishes_a_job():
    command = [sys.executable, "-c", JOB_ON_THE_CPU_WITHOUT_TRITON, PACK / "__init__.py"]
    done = subprocess.run(command, env=os.environ | {"CUDA_VISIBLE_DEVICES": "-1"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "sparse calls (fp8 on the PyTorch reference" in done.stdout


@pytest.mark.parametrize(
    ("triton", "cause"),
    [
        (None, "Triton is not installed"),
        (SimpleNamespace(__version__="3.2.0+git35c6c7c6"), "Triton 3.2.0+git35c6c7c6 is older than 3.4"),
        (SimpleNamespace(), "Triton does not load"),  # what a folder named triton, left by an uninstall, imports as
    ],
)
def test_a_missing_or_old_triton_is_passed_through_with_the_install_command(
    passed_through_job, pretend_gpu, before_kernels, monkeypatch, triton, cause
):
    with monkeypatch.context() as briefly:  # PyTorch would remember that Triton is missing
        briefly.setitem(sys.modules, "triton", triton)
        problem = support.triton_problem.__wrapped__()
    monkeypatch.setattr(support, "triton_problem", lambda: problem)
    pretend_gpu()
    taken = before_kernels(lambda: None)
    passed_through_job(cause, "-m pip install")
    assert not taken


def test_a_gpu_newer_than_ptxas_is_passed_through_before_compiling_aborts(
    passed_through_job, pretend_gpu, before_kernels
):
    pytest.importorskip("triton")
    pretend_gpu(capability=(99, 0))
    taken = before_kernels(lambda: None)
    passed_through_job("too old for this GPU", "update PyTorch")
    assert not taken
    pretend_gpu(capability=(12, 0))
    assert support.unsupported_device(torch.device("cuda")) is None


def build(source="#include <Python.h>"):
    """What Triton does before its first launch."""
    importlib.import_module("triton.runtime.build").compile_module_from_src(source, "cuda_utils")


def no_compiler(patch, folder):
    patch.delenv("CC", raising=False)
    patch.setenv("PATH", str(folder))
    build()


def cc_names_nothing(patch, folder):
    patch.setenv("CC", str(folder / "gcc"))
    build()


def no_header(patch, folder):
    patch.setattr(sysconfig, "get_paths", lambda scheme=None: {"include": str(folder), "platlib": str(folder)})
    build()


def compiler_fails(patch, folder):
    build("#error")


def cache_of_another_python(patch, folder):
    build("extern int PyOnlyInAnotherVersion; int *used = &PyOnlyInAnotherVersion;")


def cache_cut_short(patch, folder):
    json.loads("")  # as Triton reads a kernel's metadata


def cache_unwritable(patch, folder):
    (folder / "cache").touch()  # permissions would not stop root
    build()


def disk_full(patch, folder):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def no_libcuda(patch, folder):
    for name in ("TRITON_LIBCUDA_PATH", "LD_LIBRARY_PATH"):
        patch.delenv(name, raising=False)
    driver = importlib.import_module("triton.backends.nvidia.driver")
    patch.setattr(driver, "subprocess", SimpleNamespace(check_output=lambda command: b""))
    driver.libcuda_dirs.__wrapped__()


def ptxas_too_old(patch, folder):
    ptxas = importlib.import_module("triton").knobs.nvidia.ptxas.path
    (folder / "ptxas").symlink_to(ptxas)
    patch.setenv("TRITON_PTXAS_PATH", str(folder / "ptxas"))
    done = subprocess.run([ptxas, "--gpu-name=sm_99a", "kernel.ptx"], cwd=folder, capture_output=True, text=True)
    raise importlib.import_module("triton.runtime.errors").PTXASError(done.stderr)


def no_config_fits(patch, folder):
    shape = ladder.Shape((128, 64), 256, 2, 2, lookup=True)
    ladder.launch_first_fit(torch.device("cpu"), shape, "too large", lambda config: 10**9, lambda config: False)


@pytest.fixture
def fresh_toolchain(monkeypatch, tmp_path):
    """Triton 3.8 remembers the compiler that it found; other tests need the real one."""
    module = pytest.importorskip("triton.runtime.build")
    if hasattr(module, "_find_compiler"):
        monkeypatch.setattr(module, "_find_compiler", module._find_compiler.__wrapped__)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))


@pytest.mark.skipif(sys.platform != "linux", reason="breaks Linux's toolchain")
@pytest.mark.parametrize(
    ("fault", "cause", "fix"),
    [
        (no_compiler, "needs a C compiler and finds none", "apt install gcc"),
        (cc_names_nothing, "CC names", "unset CC"),
        (no_header, "needs Python.h", f"apt install python{sysconfig.get_python_version()}-dev"),
        (compiler_fails, "failed for Triton", "see its errors in the console"),
        (cache_of_another_python, "made by another Python", "delete {}"),
        (cache_cut_short, "cache is damaged", "delete {}"),
        (cache_unwritable, "cannot write its cache, {}", "set TRITON_CACHE_DIR"),
        (disk_full, "the disk is full", "free some space"),
        (no_libcuda, "cannot find the NVIDIA driver's libcuda", "ldconfig as root"),
        (ptxas_too_old, "too old for this GPU", "unset TRITON_PTXAS_PATH"),
        (no_config_fits, "bytes of shared memory", "try precision int8"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_broken_toolchain_is_tried_once_and_passed_through_with_its_fix(
    passed_through_job, before_kernels, fresh_toolchain, monkeypatch, tmp_path, fault, cause, fix
):
    monkeypatch.setattr(precompile, "_precompiled", set())  # as in a user's first job, whichever tests ran before
    taken = before_kernels(lambda: fault(monkeypatch, tmp_path))
    passed_through_job(*(text.format(tmp_path / "cache") for text in (cause, fix)))
    precompiles = 1 if GPU else 0
    assert len(taken) == precompiles + 1


def test_after_a_full_disk_the_next_prompt_runs_the_kernels(toy, monkeypatch):
    expected = toy.sample(toy.patch())
    with monkeypatch.context() as patch:
        patch.setattr(attend, "run", lambda *_: disk_full(None, None))
        assert not torch.equal(toy.sample(toy.patch()), expected)
    assert torch.equal(toy.sample(toy.patch()), expected)


def test_a_wrong_precision_gives_the_safer_ones_clip_and_the_report_and_sidebar_say_so(toy, monkeypatch, replace_work):
    from winnow_attention.nodes.server import doctor

    expected, run = toy.sample(toy.patch(precision="int8"), steps=1), attend.run

    def wrong_in_fp8(call):
        result = run(call)
        result.out.mul_(2 if call.precision == "fp8" else 1)
        return result

    replace_work(attend, "run", wrong_in_fp8)
    monkeypatch.setattr(first_use, "DEVICE_TYPES", (DEVICE,))
    patched = toy.patch(precision="fp8")
    assert torch.equal(toy.sample(patched, steps=1), expected)
    assert sum("fp8 gives wrong results on this GPU, so int8 ran" in note for note in toy.record(patched).notes) == 1

    if not GPU:
        monkeypatch.setattr(machine, "_gpus", lambda: [machine.Gpu("cpu", "a stand-in")])
    monkeypatch.setattr("comfy.model_management.cpu_mode", lambda: False)
    answer = doctor.examine()
    results = {mode["name"].split()[0]: mode["result"] for mode in reversed(answer["modes"])}
    assert (results["fp8"], results["int8"], answer["status"]) == ("wrong", "works", "limited")
    assert results.keys() == {"auto", "fp8", "int8", "16-bit"} and "so int8 ran" in answer["text"]
    assert "fp8" in answer["verdict"] and "fp8: wrong" in answer["text"].replace(" on cuda:0", "")


@pytest.mark.parametrize(
    ("capabilities", "compiler", "status", "said"),
    [
        ([], "cc", "unavailable", "PyTorch sees no GPU"),
        ([(8, 6)], "cc", "ready", "Winnow can run on card 0."),
        ([(8, 6)], "no such compiler", "unavailable", "unset CC"),
        ([(7, 5)], "cc", "unavailable", "Winnow cannot run on card 0. The kernels need an RTX 30"),
        ([(7, 5), (8, 6)], "cc", "limited", "Winnow runs on card 1, but not on card 0."),
    ],
)
def test_the_sidebars_doctor_leads_with_a_verdict_and_compiles_nothing(
    comfyui, before_kernels, monkeypatch, capabilities, compiler, status, said
):
    pytest.importorskip("triton")
    from winnow_attention.nodes.server import doctor

    taken = before_kernels(lambda: None)
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setattr(support, "capability", lambda device: capabilities[device.index])
    gpus = [machine.Gpu(f"cuda:{index}", f"card {index}") for index in range(len(capabilities))]
    monkeypatch.setattr(machine, "_gpus", lambda: gpus)
    monkeypatch.setattr("comfy.model_management.cpu_mode", lambda: False)
    monkeypatch.setattr(doctor.ladder, "mode_for", lambda name, device: "int8-full" if name == "auto" else name)
    answer = json.loads(json.dumps(doctor.examine()))
    assert answer["status"] == status and said in answer["text"].splitlines()[0] and not taken
    assert answer["text"].startswith(answer["verdict"]) and answer["command"].endswith(" doctor")
    assert {"name": "PyTorch", "value": mock.ANY} in answer["facts"]
    results = {mode["name"]: mode["result"] for mode in answer["modes"]}
    assert (
        results.items() >= {("int8", "not used yet"), ("fp8", "unavailable")} if (8, 6) in capabilities else not results
    )


def test_under_the_cpu_flag_the_sidebars_doctor_offers_no_gpu_and_says_what_the_report_says(comfyui, monkeypatch):
    from winnow_attention.nodes.server import doctor
    from winnow_attention.report.speed import ON_CPU

    monkeypatch.setattr(machine, "_gpus", lambda: [machine.Gpu("cpu", "a stand-in")])
    monkeypatch.setattr("comfy.model_management.cpu_mode", lambda: True)
    answer = doctor.examine()
    assert (answer["status"], answer["modes"]) == ("unavailable", [])
    assert answer["verdict"] == f"ComfyUI was started with --cpu. {ON_CPU}"
