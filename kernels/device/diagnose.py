"""Turns an exception from loading Triton, compiling or launching into one line: its cause, and the fix if known."""

import errno
import json
import re
import shutil
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

WINDOWS = sys.platform == "win32"
# Each PyTorch works with one series of Triton. Another can break torch.compile for every node pack.
TRITON_FOR_TORCH = {
    (2, 8): "3.4", (2, 9): "3.5", (2, 10): "3.6", (2, 11): "3.6", (2, 12): "3.7", (2, 13): "3.7", (2, 14): "3.8",
    (2, 15): "3.9", (2, 16): "3.9",
}  # fmt: skip
NEWEST_ON_WINDOWS = "3.8"  # triton-windows follows Triton some time later
OLDEST_TORCH = min(TRITON_FOR_TORCH)
OLDEST_TRITON = TRITON_FOR_TORCH[OLDEST_TORCH]
REINSTALL = "--force-reinstall --no-deps"
HEADERS_PAGE = "https://github.com/woct0rdho/triton-windows/releases/v3.0.0-windows.post1/"
TRITON_MODULES = re.compile(r"cuda_utils|__triton_launcher")  # the C modules that Triton builds into its cache


class KernelError(RuntimeError):
    """A failure whose message already gives its cause and its fix."""


def explain(error: BaseException) -> str:
    chain = list(_chain(error))
    # Without Triton the PyTorch reference failed, and Triton's settings cannot be read.
    toolchain = (_no_libcuda, _bad_cache, _bad_compiler, _bad_ptxas, _bad_driver) if _has_triton() else ()
    for link in chain:
        if isinstance(link, KernelError):
            return str(link)
        for recognise in (*toolchain, _bad_import):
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
    return f"Triton does not load ({_quote(error)}); {_install_triton(REINSTALL)}"


def explain_old_triton(version: str) -> str | None:
    if minor_version(version) >= minor_version(OLDEST_TRITON):
        return None
    return f"Triton {version} is older than {OLDEST_TRITON}; {_install_triton()}"


def explain_old_ptxas(arch: int) -> str:
    import triton

    ptxas, fix = ptxas_for(arch), "update PyTorch, and Triton with it"
    if not Path(ptxas.path).is_relative_to(Path(triton.__file__).parent):
        # Each of Triton's settings knows its variable, which on Windows is TRITON_PTXAS.EXE_PATH.
        settings = vars(type(triton.knobs.nvidia))
        names = [settings[name].key for name in ("ptxas", "ptxas_blackwell") if name in settings]
        names = [names[0], "CUDA_PATH", "CUDA_HOME"] if WINDOWS else [names[-1] if arch >= 100 else names[0]]
        fix = f"unset {' and '.join(names)}, so that Triton uses its own and not {ptxas.path}"
    return f"Triton's assembler, ptxas {ptxas.version}, is too old for this GPU; {fix}"


def explain_missing_build_tool() -> str | None:
    """Triton builds a small C module before its first launch."""
    return _no_python_files() if c_compiler() else _no_compiler()


def ptxas_for(arch: int) -> Any:
    """The `path` and `version` of the assembler that Triton uses for this compute capability, such as 89."""
    from triton.backends.nvidia.compiler import get_ptxas

    return get_ptxas(arch) if get_ptxas.__code__.co_argcount else get_ptxas()  # one for all GPUs before Triton 3.6


def minor_version(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def c_compiler() -> str | None:
    """The one that Triton would build its launchers with. triton-windows brings its own, TinyCC."""
    if (named := _named_compiler()) is not None:
        return shutil.which(named)
    bundled = str(Path(sysconfig.get_paths()["platlib"], "triton", "runtime", "tcc", "tcc.exe"))
    return next(filter(None, map(shutil.which, [bundled, "cl"] * WINDOWS + ["gcc", "clang"])), None)


def python_header() -> Path | None:
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")  # as Triton does, for Debian
    header = Path(sysconfig.get_paths(scheme=scheme)["include"], "Python.h")
    return header if header.is_file() else None


def cache_folder() -> Path:
    """Needs Triton."""
    from triton import knobs

    return Path(knobs.cache.dir)


def _has_triton() -> bool:
    try:
        from triton import knobs  # noqa: F401
    except Exception:  # a broken install can raise anything
        return False
    return True


def _named_compiler() -> str | None:
    from triton import knobs

    return knobs.build.cc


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
    if found < OLDEST_TORCH:
        then = "then install triton-windows" if WINDOWS else "which brings Triton"
        return f"update PyTorch from {torch.__version__} to {OLDEST_TORCH[0]}.{OLDEST_TORCH[1]} or newer, {then}"
    if torch.version.hip and not WINDOWS:  # its Triton is a build of its own, which PyPI does not have
        return "reinstall PyTorch for ROCm, which brings its own Triton, and restart"
    package = "triton-windows" if WINDOWS else "triton"
    python = f'"{sys.executable}"' if " " in sys.executable else sys.executable  # PowerShell runs no quoted path
    return f'run {python} -m pip install {options} "{package}{_series_for(found)}" and restart'


def _series_for(pytorch: tuple[int, ...]) -> str:
    """As pip reads it. Where Windows may lack the matching Triton, the newest that it has will do until then."""
    series = next((triton for known, triton in TRITON_FOR_TORCH.items() if known == pytorch), None)
    if series is None:
        return ""
    if WINDOWS and minor_version(series) > minor_version(NEWEST_ON_WINDOWS):
        major, minor = minor_version(series)
        return f">={NEWEST_ON_WINDOWS},<{major}.{minor + 1}"
    return f"=={series}.*"


def _get_headers() -> str:
    version = sysconfig.get_python_version()
    if WINDOWS:
        return f"put the folders include and libs of Python {version}, from {HEADERS_PAGE}, in {sys.base_prefix}"
    return f"install Python's headers (on Debian or Ubuntu, as root: apt install python{version}-dev)"


def _no_libcuda(error: BaseException) -> str | None:
    if re.search(r"libcuda\.so cannot found|libcuda\.so\.1: cannot open|/sbin/ldconfig", str(error)):
        return (
            "Triton cannot find the NVIDIA driver's libcuda.so.1; run ldconfig as root, or set TRITON_LIBCUDA_PATH to "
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
        path = Path(_without_long_prefix(error.filename))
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


def _without_long_prefix(path: str) -> str:
    r"""triton-windows starts paths with \\?\ to lift the limit of 260 characters."""
    return path.replace("\\\\?\\UNC\\", "\\\\").removeprefix("\\\\?\\")


def _bad_compiler(error: BaseException) -> str | None:
    if "Failed to find C compiler" in str(error):
        return _no_compiler()
    named = _named_compiler()
    # Windows does not say which program it could not start.
    if isinstance(error, OSError) and named is not None and error.filename in (named, None) and not c_compiler():
        return _no_compiler()
    command = getattr(error, "cmd", [])  # of a program that failed
    if not any(str(word).endswith(".c") for word in command):
        return None
    # The compiler's message went to the console and is not in the exception, so check the usual causes.
    unknown = f"the C compiler {command[0]} failed for Triton; see its errors in the console, or set CC to another"
    return _no_python_files() or unknown


def _no_compiler() -> str:
    if (named := _named_compiler()) is not None:
        return f'Triton needs a C compiler, and CC names "{named}", which is none; unset CC, or set it to one'
    fix = _install_triton(REINSTALL) if WINDOWS else "install gcc (as root: apt install gcc)"
    return f"Triton needs a C compiler and finds none; {fix}, or set CC to one"


def _no_python_files() -> str | None:
    if python_header() is None:
        return f"Triton needs Python.h, which this Python lacks; {_get_headers()}"
    library = f"python{sysconfig.get_python_version().replace('.', '')}"
    if WINDOWS and not any(Path(sys.base_prefix, "libs").glob(f"{library}*.lib")):
        return f"Triton needs {library}.lib, which this Python lacks; {_get_headers()}"
    return None


def _bad_ptxas(error: BaseException) -> str | None:
    if "Cannot find ptxas" in str(error):
        return f"Triton's assembler, ptxas, is missing; {_install_triton(REINSTALL)}"
    if re.search(r"not defined for option 'gpu-name'|Unsupported \.version", str(error)):
        named = re.search(r"sm_(\d+)", str(error))
        return explain_old_ptxas(int(named[1]) if named else 0)
    return None


def _bad_driver(error: BaseException) -> str | None:
    text = str(error)
    if re.search(r"device kernel image is invalid|unsupported toolchain|driver version is insufficient", text):
        return f"the NVIDIA driver cannot load Triton's code; update the driver, and delete {cache_folder()}"
    if "no kernel image is available" in text:
        return "this PyTorch was not built for this GPU; install one built for a newer CUDA"
    if "0 active drivers" in text:
        return "Triton finds no GPU; check that nvidia-smi or rocm-smi lists one, and that PyTorch is built for it"
    return None


def _bad_import(error: BaseException) -> str | None:
    """Part of Triton may load only when the kernels first need it."""
    if isinstance(error, ImportError) and (error.name or "").partition(".")[0] in ("triton", "libtriton"):
        return explain_import(error)
    return None
