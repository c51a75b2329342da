"""Turns an exception from loading Triton, compiling or launching into one line: its cause, and the fix if known."""

import errno
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

import torch

WINDOWS = sys.platform == "win32"
# Each PyTorch works with one series of Triton. Another can break torch.compile for every node pack.
TRITON_FOR_TORCH = {(2, 10): "3.6", (2, 11): "3.6", (2, 12): "3.7", (2, 13): "3.7", (2, 14): "3.8"}
HEADERS_PAGE = "https://github.com/woct0rdho/triton-windows/releases/v3.0.0-windows.post1/"
TRITON_MODULES = re.compile(r"cuda_utils|__triton_launcher")  # the C modules that Triton builds into its cache


class KernelError(RuntimeError):
    """A failure whose message already gives its cause and its fix."""


def explain(error: BaseException) -> str:
    chain = list(_chain(error))
    for link in chain:
        if isinstance(link, KernelError):
            return str(link)
        for recognise in (_no_libcuda, _bad_cache, _bad_compiler, _bad_ptxas, _bad_driver, _bad_import):
            if message := recognise(link):
                return " ".join(message.split())
    # Triton wraps an error once for each kernel function that it passes through, in a quote of that function.
    return _quote(chain[-1] if type(error).__name__ == "CompilationError" else error)


def explain_import(error: BaseException) -> str:
    """For whatever `import triton` raised."""
    if isinstance(error, ModuleNotFoundError) and error.name == "triton":
        portable = f"; then {_get_headers()}" if "python_embeded" in sys.executable and not python_header() else ""
        return f"Triton is not installed; {_install_triton()}{portable}"
    if "DLL load failed while importing libtriton" in str(error):
        return (
            "Triton does not load, usually because the Visual C++ runtime is old; install "
            "https://aka.ms/vs/17/release/vc_redist.x64.exe and copy msvcp140.dll, vcruntime140.dll and "
            "vcruntime140_1.dll from C:\\Windows\\System32 to Python's folder"
        )
    return f"Triton does not load ({_quote(error)}); {_install_triton('--force-reinstall --no-deps')}"


def explain_old_triton(version: str, oldest: tuple[int, int]) -> str:
    return f"Triton {version} is older than {oldest[0]}.{oldest[1]}; {_install_triton()}"


def explain_ptxas(said: str) -> str | None:
    """None unless these words, of ptxas or of Triton, show that ptxas is missing or too old."""
    if re.search(r"not defined for option 'gpu-name'|Unsupported \.version|Cannot find ptxas", said):
        overrides = ["TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH", *["CUDA_PATH", "CUDA_HOME"] * WINDOWS]
        if named := [name for name in overrides if name in os.environ]:
            fix = f"unset {' and '.join(named)}, so that Triton uses its own"
        elif "Cannot find" in said:
            fix = _install_triton("--force-reinstall --no-deps")
        else:
            fix = "update PyTorch and Triton with it"
        return f"Triton's assembler, ptxas, is missing or too old for this GPU; {fix}"
    return None


def minor_version(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def c_compiler() -> str | None:
    """The one that Triton would build its launchers with. triton-windows brings its own, TinyCC."""
    if (named := os.environ.get("CC")) is not None:
        return shutil.which(named)
    bundled = str(Path(sysconfig.get_paths()["platlib"], "triton", "runtime", "tcc", "tcc.exe"))
    return next(filter(None, map(shutil.which, [bundled, "cl"] * WINDOWS + ["gcc", "clang"])), None)


def python_header() -> Path | None:
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")  # as Triton does, for Debian
    header = Path(sysconfig.get_paths(scheme=scheme)["include"], "Python.h")
    return header if header.is_file() else None


def cache_folder() -> Path:
    home = os.environ.get("TRITON_HOME") or os.path.expanduser("~")
    return Path(os.environ.get("TRITON_CACHE_DIR") or Path(home, ".triton", "cache"))


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _quote(error: BaseException) -> str:
    text = getattr(error, "error_message", None) or error  # Triton's own errors hold it apart from the source
    return f"{type(error).__name__}: {' '.join(str(text).split())[:300]}"


def _install_triton(options: str = "-U") -> str:
    found = minor_version(torch.__version__)
    if found < min(TRITON_FOR_TORCH):
        then = "then install triton-windows" if WINDOWS else "which brings Triton"
        return f"update PyTorch from {torch.__version__} to 2.10 or newer, {then}"
    package = "triton-windows" if WINDOWS else "triton"
    series = next((f"=={triton}.*" for known, triton in TRITON_FOR_TORCH.items() if known == found), "")
    python = f'"{sys.executable}"' if " " in sys.executable else sys.executable  # PowerShell runs no quoted path
    return f'run {python} -m pip install {options} "{package}{series}" and restart'


def _get_headers() -> str:
    version = sysconfig.get_python_version()
    if WINDOWS:
        return f"put the folders include and libs of Python {version}, from {HEADERS_PAGE}, in {sys.base_prefix}"
    return f"install Python's headers (on Debian or Ubuntu: sudo apt install python{version}-dev)"


def _no_libcuda(error: BaseException) -> str | None:
    if re.search(r"libcuda\.so cannot found|libcuda\.so\.1: cannot open|/sbin/ldconfig", str(error)):
        return (
            "Triton cannot find the NVIDIA driver's libcuda.so.1; run sudo ldconfig, or set TRITON_LIBCUDA_PATH to "
            "the folder that holds it"
        )
    return None


def _bad_cache(error: BaseException) -> str | None:
    folder, text = cache_folder(), str(error)
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return (
            f"the disk is full under Triton's cache, {folder}, or under the temporary folder; free some space, or set "
            "TRITON_CACHE_DIR to a folder on another disk"
        )
    if isinstance(error, OSError) and isinstance(error.filename, str):
        path = Path(error.filename)
        if path.is_relative_to(folder) or path in folder.parents:
            return (
                f"Triton cannot write its cache, {folder} ({error.strerror}); set TRITON_CACHE_DIR to a short path "
                "that you may write to"
            )
    will_not_load = isinstance(error, ImportError) and TRITON_MODULES.search(text)
    if will_not_load and "failed to map segment" in text:
        return f"Triton's cache, {folder}, is on a disk that runs no programs; set TRITON_CACHE_DIR to another disk"
    if will_not_load or "PY_SSIZE_T_CLEAN" in text or isinstance(error, json.JSONDecodeError):
        also = ", and check that the folders include and libs are of this Python's version" * WINDOWS
        return f"Triton's cache is damaged or was made by another Python; delete {folder} and restart{also}"
    return None


def _bad_compiler(error: BaseException) -> str | None:
    fix = _install_triton("--force-reinstall --no-deps") if WINDOWS else "install gcc (sudo apt install gcc)"
    if "Failed to find C compiler" in str(error):
        return f"Triton needs a C compiler and finds none; {fix}, or set CC to one"
    named = os.environ.get("CC")
    # Windows does not say which program it could not start.
    if isinstance(error, OSError) and named is not None and error.filename in (named, None) and not c_compiler():
        return f'Triton needs a C compiler, and CC names "{named}", which is none; unset CC, or set it to one'
    if not (isinstance(error, subprocess.CalledProcessError) and any(str(word).endswith(".c") for word in error.cmd)):
        return None
    # The compiler's own words went to the console, so the cause is looked for afresh.
    if python_header() is None:
        return f"Triton needs Python.h, which this Python lacks; {_get_headers()}"
    library = f"python{sysconfig.get_python_version().replace('.', '')}"
    if WINDOWS and not any(Path(sys.base_prefix, "libs").glob(f"{library}*.lib")):
        return f"Triton needs {library}.lib, which this Python lacks; {_get_headers()}"
    return f"the C compiler {error.cmd[0]} failed for Triton; see its errors in the console, or set CC to another"


def _bad_ptxas(error: BaseException) -> str | None:
    return explain_ptxas(str(error))


def _bad_driver(error: BaseException) -> str | None:
    text = str(error)
    if re.search(r"device kernel image is invalid|unsupported toolchain|driver version is insufficient", text):
        return f"the NVIDIA driver cannot load Triton's code; update the driver, and delete {cache_folder()}"
    if "no kernel image is available" in text:
        return "this PyTorch was not built for this GPU; install one built for a newer CUDA"
    if "0 active drivers" in text:
        return "Triton finds no NVIDIA GPU; check that nvidia-smi lists one, and that PyTorch is a CUDA build"
    return None


def _bad_import(error: BaseException) -> str | None:
    """Part of Triton may load only when the kernels first need it."""
    if isinstance(error, ImportError) and (error.name or "").partition(".")[0] in ("triton", "libtriton"):
        return explain_import(error)
    return None
