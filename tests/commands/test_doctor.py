"""`winnow doctor`, and the fixes that it gives."""

import importlib
import json
import os
import re
import subprocess
import sys
import sysconfig
from pathlib import PureWindowsPath
from types import SimpleNamespace

import pytest
import torch
from numerics import GPU

from winnow_attention.cli.doctor import checks
from winnow_attention.cli.main import main
from winnow_attention.kernels import reference
from winnow_attention.kernels.device import diagnose, ladder, machine, support
from winnow_attention.kernels.pipeline import attend

PRECISIONS = ("16-bit", "int8", "int8-full", "fp8")
MODES = [(precision, method) for precision in PRECISIONS for method in ("dense", "clustered")]
PORTABLE = r"C:\ComfyUI_windows_portable\python_embeded\python.exe"


@pytest.fixture
def doctor(monkeypatch, capsys):
    """Runs the command, and gives its JSON and its text."""
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)

    def run():
        assert main(["doctor", "--json"]) == 0
        out, err = capsys.readouterr()
        return json.loads(out), err

    return run


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(machine, "_gpus", list)


@pytest.mark.gpu
def test_on_a_gpu_every_mode_works_on_a_config(doctor):
    found, text = doctor()
    print(text)  # for pytest -rP, and for a failure
    gpu, checks = found["machine"]["gpus"][0], found["checks"][: len(MODES)]
    assert gpu["name"] == torch.cuda.get_device_name(0)
    assert gpu["memory"] > gpu["shared_memory"] >= ladder.GEFORCE_SHARED
    assert [(check["precision"], check["method"]) for check in checks] == MODES
    for check in checks:
        if check["precision"] == "fp8" and torch.cuda.get_device_capability(0) < (8, 9):
            assert check["status"] == "unavailable"
            continue
        assert (check["status"], check["engine"], check["device"]) == ("works", "Triton", "cuda:0"), check
        assert "tile {tile_q}x{tile_k}, {warps} warps".format_map(check["config"]) in text
        assert check["method"] == "dense" or check["density"] < 1


def test_without_a_gpu_it_says_so_and_checks_the_reference(no_gpu, monkeypatch, capsys):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    assert main(["doctor"]) == 0
    out, err = capsys.readouterr()
    facts = dict(re.findall(r"^(\S+(?: \w+)?)  +(.+)$", out, re.MULTILINE))
    assert facts.keys() >= {"System", "Triton", "C compiler", "Python.h", "Triton cache"}
    assert all(re.match(r"\d+\.\d+", facts[name]) for name in ("Winnow", "Python", "PyTorch", "ComfyUI"))
    assert facts["GPU"] == "none" and out.startswith("PyTorch sees no GPU") and "No kernel ran" in out
    assert re.findall(r"^  (\S+) +(\w+) +works +error 0\.0", out, re.MULTILINE) == MODES
    assert out.count("density 0.") == len(PRECISIONS) and "tile" not in out
    assert err.count("Checking") == len(MODES) and "Checking" not in out


@pytest.mark.skipif(GPU, reason="this process has compiled kernels")
def test_the_interpreter_runs_the_kernels_and_shows_the_main_loops_own_config(doctor, monkeypatch):
    pytest.importorskip("triton")
    main_loop, other = ladder.KernelConfig(64, 32, 2, 7), ladder.KernelConfig(64, 64, 4, 1)
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(checks, "DENSE_LIMITS", {"int8": 0.03})  # each mode takes seconds
    monkeypatch.setattr(ladder, "_config_cache", {})
    monkeypatch.setattr(ladder, "configs", lambda hardware, shape: [main_loop if shape.work == "attend" else other])
    found, text = doctor()
    assert [(check["status"], check["config"]) for check in found["checks"]] == [("works", main_loop._asdict())] * 2
    assert "nothing was compiled" in text and text.count("tile 64x32, 2 warps, 7 stages") == 2


def test_a_mode_that_raises_or_is_wrong_fails_alone(doctor, no_gpu, monkeypatch):
    run, mark_keys = attend.run, reference.mark_keys

    def sabotaged(call):
        if call.precision == "16-bit" and call.sparsity is None:
            print("a kernel's source, as Triton prints it")
            raise ladder.NoConfigFits("no tile fits")
        result = run(call)
        if call.sparsity is None:
            result.out.mul_(1.1 if call.precision == "int8" else torch.nan)
        return result

    monkeypatch.setattr(attend, "run", sabotaged)
    found, text = doctor()
    assert [check["status"] for check in found["checks"]] == ["failed", "works"] * len(PRECISIONS)
    assert "16-bit dense: no tile fits" in text
    assert "int8 dense: its result is wrong" in text and "fp8 dense: its result is not finite" in text

    def keep_the_wrong_keys(*args):
        marks = mark_keys(*args)
        marks.kept.copy_(marks.kept.flip(2))
        return marks

    monkeypatch.setattr(reference, "mark_keys", keep_the_wrong_keys)
    assert [check["status"] for check in doctor()[0]["checks"]] == ["failed"] * len(MODES)


def test_each_gpu_is_listed_and_an_old_one_is_refused_once_before_anything_runs(doctor, monkeypatch):
    card = SimpleNamespace(name="RTX 2080", major=7, minor=5, total_memory=2**33, shared_memory_per_block_optin=65536)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: card)
    monkeypatch.setattr(support, "capability", lambda device: (7, 5))
    found, text = doctor()
    assert [(check["device"], check["status"]) for check in found["checks"]] == [
        (device, "unavailable") for device in ("cuda:0", "cuda:1") for _ in MODES
    ]
    assert "GPU cuda:1    RTX 2080, compute capability 7.5, 8.0 GiB, 65,536 bytes of shared memory" in text
    assert found["text"].startswith("Winnow cannot run on RTX 2080. The kernels need an RTX 30")
    assert text.count("Every mode: the kernels need an RTX 30") == 2


def test_the_doctor_works_with_a_broken_triton_and_a_wrong_comfyui(doctor, no_gpu, monkeypatch, tmp_path):
    (tmp_path / "triton.py").write_text("raise OSError('half of it is missing')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "triton", raising=False)
    monkeypatch.setattr(support, "triton_problem", support.triton_problem.__wrapped__)
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setenv("COMFYUI_ROOT", str(tmp_path))
    found, text = doctor()
    assert {(check["engine"], check["status"]) for check in found["checks"]} == {("the PyTorch reference", "works")}
    assert re.search("Triton does not load .*half of it is missing.*pip install --force-reinstall", text)
    assert "COMFYUI_ROOT" in found["machine"]["comfyui"]


@pytest.mark.parametrize(
    ("windows", "python", "version", "said"),
    [
        (False, "/venv/bin/python", "2.14.1+cu130", 'run /venv/bin/python -m pip install -U "triton==3.8.*"'),
        (False, "/venv/bin/python", "2.15.0", 'install -U "triton==3.9.*"'),
        (False, "/venv/bin/python", "2.16.0+cu130", 'install -U "triton==3.9.*"'),
        (True, PORTABLE, "2.14.1+cu130", 'install -U "triton-windows==3.8.*"'),
        (True, PORTABLE, "2.16.0+cu130", 'install -U "triton-windows>=3.8,<3.10"'),
        (False, "/my venv/python", "2.11.0", 'run "/my venv/python" -m pip install -U "triton==3.6.*"'),
        (True, PORTABLE, "2.12.0+cu130", f'run {PORTABLE} -m pip install -U "triton-windows==3.7.*"'),
        (True, "python.exe", "9.0.0a0+git1234", 'install -U "triton-windows" and restart'),
        (True, PORTABLE, "2.8.0+cu129", 'install -U "triton-windows==3.4.*"'),
        (True, PORTABLE, "2.7.1", "update PyTorch from 2.7.1 to 2.8 or newer, then install triton-windows"),
    ],
)
def test_the_install_command_fits_this_python_system_and_pytorch(monkeypatch, windows, python, version, said):
    monkeypatch.setattr(diagnose, "WINDOWS", windows)
    monkeypatch.setattr(diagnose, "python_header", lambda: None)
    monkeypatch.setattr(sys, "executable", python)
    monkeypatch.setattr(torch, "__version__", version)
    monkeypatch.setitem(sys.modules, "triton", None)
    problem = support.triton_problem.__wrapped__()
    assert problem.startswith("Triton is not installed") and said in problem
    assert ("include and libs" in problem) == (python == PORTABLE)


def test_on_windows_a_failed_build_names_the_missing_header_then_the_missing_library(monkeypatch, tmp_path):
    failed = subprocess.CalledProcessError(1, ["tcc.exe", "cuda_utils.c"])
    library = f"python{sys.version_info.major}{sys.version_info.minor}.lib"
    monkeypatch.setattr(diagnose, "WINDOWS", True)
    monkeypatch.setattr(sys, "base_prefix", str(tmp_path))
    monkeypatch.setattr(sysconfig, "get_paths", lambda scheme: {"include": tmp_path / "include"})
    for file in (tmp_path / "include" / "Python.h", tmp_path / "libs" / library):
        assert re.match(
            f"Triton needs {file.name}.*include and libs.*{re.escape(str(tmp_path))}", diagnose.explain(failed)
        )
        file.parent.mkdir()
        file.touch()
    assert "tcc.exe failed" in diagnose.explain(failed)


@pytest.mark.parametrize(
    ("error", "said"),
    [
        (ImportError("DLL load failed while importing libtriton: not found", name="libtriton"), "vc_redist"),
        (ImportError("DLL load failed while importing cuda_utils: not found"), "another Python; delete"),
        (SystemError("PY_SSIZE_T_CLEAN macro must be defined for '#' formats"), "another Python; delete"),
        (ImportError("cuda_utils.so: failed to map segment from shared object"), "runs no programs; set TRITON_CACHE"),
        (ModuleNotFoundError("No module named 'triton.tools'", name="triton.tools"), "--force-reinstall"),
        (RuntimeError("Cannot find ptxas"), "ptxas, is missing"),
        (RuntimeError("Triton Error [CUDA]: device kernel image is invalid"), "update the driver"),
        (RuntimeError("CUDA error: no kernel image is available for execution"), "not built for this GPU"),
        (RuntimeError("0 active drivers ([]). There should only be one."), "nvidia-smi"),
    ],
)
def test_a_cause_is_found_behind_other_exceptions(error, said):
    pytest.importorskip("triton")
    middle, outer = KeyError("middle"), RuntimeError("outer")
    outer.__cause__, middle.__context__, error.__context__ = middle, error, outer
    assert said in diagnose.explain(outer)


def test_an_unknown_error_is_quoted_on_one_line_and_given_no_fix():
    assert (
        diagnose.explain(PermissionError(13, "two\nlines", "/a/b")) == "PermissionError: [Errno 13] two lines: '/a/b'"
    )
    assert len(diagnose.explain(RuntimeError("x" * 9999))) < 400


def test_a_compile_error_gives_its_cause_and_not_the_kernels_source():
    pytest.importorskip("triton")
    error = importlib.import_module("triton.compiler.errors").CompilationError
    outer = error("def kernel():\n" + "    pass\n" * 99, SimpleNamespace(lineno=90, col_offset=0))
    outer.__cause__ = error("def helper(): ...", SimpleNamespace(lineno=1, col_offset=0), "type not supported")
    assert diagnose.explain(outer) == "CompilationError: type not supported"


def test_what_a_c_compiler_prints_stays_out_of_the_json(no_gpu, monkeypatch, capfd):
    """MSVC prints each file's name, from a process of its own."""
    monkeypatch.setattr(checks, "_perform", lambda check: os.write(1, b"cuda_utils.c\n"))
    assert main(["doctor", "--json"]) == 0
    out, err = capfd.readouterr()
    assert json.loads(out)["checks"] and "cuda_utils.c" in err


@pytest.mark.parametrize(
    ("folder", "file"),
    [
        (r"C:\Users\a\.triton\cache", r"\\?\C:\Users\a\.triton\cache\KEY\kernel.ptx"),
        (r"\\server\share\cache", r"\\?\UNC\server\share\cache\KEY"),
    ],
)
def test_on_windows_an_unwritable_cache_is_known_by_its_long_path(monkeypatch, folder, file):
    pytest.importorskip("triton")
    monkeypatch.setattr(diagnose, "Path", PureWindowsPath)
    monkeypatch.setenv("TRITON_CACHE_DIR", folder)
    assert f"cannot write its cache, {folder}" in diagnose.explain(PermissionError(13, "Access is denied", file))


@pytest.fixture
def assembler_problem(monkeypatch):
    """What `support` says of a GPU when Triton's compiler chooses this ptxas."""
    compiler = pytest.importorskip("triton.backends.nvidia.compiler")

    def problem(arch, version, path=compiler.__file__):
        monkeypatch.setattr(compiler, "get_ptxas", lambda arch: SimpleNamespace(path=path, version=version))
        return support._assembler_problem.__wrapped__(arch)

    return problem


@pytest.mark.parametrize("arch", support.FIRST_PTXAS)
def test_a_gpu_is_accepted_only_if_tritons_real_assembler_knows_it(arch):
    pytest.importorskip("triton")
    ptxas = diagnose.ptxas_for(arch)
    known = f"'sm_{arch}'" in subprocess.check_output([ptxas.path, "--help"], text=True)
    dropped = arch == 101 and ptxas.version.startswith("13")  # CUDA 13 calls it 110
    assert (support._assembler_problem.__wrapped__(arch) is None) == (known or dropped)


def test_a_future_gpu_needs_an_assembler_as_new_as_a_pytorch_that_is_built_for_it(assembler_problem, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "14.2")
    assert "update PyTorch" in assembler_problem(150, "14.2")
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_150"])
    assert assembler_problem(150, "14.2") is None and "update PyTorch" in assembler_problem(150, "14.1")


def test_an_old_assembler_from_elsewhere_is_named_with_the_variable_that_chose_it(assembler_problem, monkeypatch):
    assert "unset TRITON_PTXAS_PATH, so" in assembler_problem(89, "11.7", "/usr/bin/ptxas")
    settings = vars(type(importlib.import_module("triton").knobs.nvidia))
    monkeypatch.setattr(settings["ptxas"], "key", "TRITON_PTXAS.EXE_PATH")  # as triton-windows has it
    monkeypatch.setattr(diagnose, "WINDOWS", True)
    said = assembler_problem(120, "12.4", "/CUDA/v12.4/bin/ptxas.exe")
    assert "unset TRITON_PTXAS.EXE_PATH and CUDA_PATH and CUDA_HOME" in said and "v12.4" in said
