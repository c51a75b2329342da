"""The Registry's archive keeps the rules at docs.comfy.org/registry, and its scanner finds only what is listed."""

import re
import subprocess
import sys

import pytest
from pathspec import GitIgnoreSpec

from winnow_attention.cli.find_comfyui import PACK

# The scanner matches text, in comments and docs too. These are the matches that its public findings show.
SCANNER = {
    "starts a process": r"\bsubprocess\b|\bos\.(system|popen|spawn|exec|startfile)|multiprocessing|child_process",
    "asks for root": r"\bsu(do)?\b",
    "deletes a tree": r"\brm -rf?\b",
    "runs pip": r"""["']pip3?["']|ensurepip|import pip\b""",
    "installs from a URL": r"git\+https?:|https?://\S+\.whl",
    "uses the network": r"urllib\.request|urlopen|\brequests\.\w+\(|ClientSession|import socket|\.(connect|bind)\(",
    "opens a database": r"sqlite3",
    "runs text as code": r"(?<![.\w`])(eval|exec|compile)\(|new Function|\brunpy\b|__import__|\bmarshal\b",
    "hides or unpickles data": r"\bpickle\b|b64decode|\batob\(|torch\.load\(",
    "imports by name": r"import_module|exec_module|sys\.modules",
    "imports by path": r"spec_from_file_location|meta_path",
    "reads the environment": r"\benviron\b|(get|put|unset)env\b",
}
ALLOWED = ("imports by path", "reads the environment")  # each file that does is under "Releasing", with its reason


@pytest.fixture(scope="module")
def archive():
    """The names that `comfy node pack` takes. tests/comfyui/test_installs.py runs the real one."""
    if not (PACK / ".git").exists():
        pytest.skip("needs a clone")
    tracked = subprocess.check_output(["git", "ls-files", "-z"], cwd=PACK, text=True).split("\0")
    ignored = GitIgnoreSpec.from_lines((PACK / ".comfyignore").read_text(encoding="utf-8").splitlines())
    return [name for name in tracked if (PACK / name).is_file() and not ignored.match_file(name)]


@pytest.fixture(scope="module")
def texts(archive):
    names = [name for name in archive if not name.endswith((".jpg", ".png", ".safetensors"))]
    return {name: (PACK / name).read_text(encoding="utf-8") for name in names}


@pytest.fixture(scope="module")
def code(texts):
    return {name: text for name, text in texts.items() if name.endswith((".py", ".js")) or name.startswith("scripts/")}


def test_the_archive_has_the_pack_and_no_installer_benchmark_or_test(archive):
    needed = {"__init__.py", "LICENSE", "README.md", "pyproject.toml", "web/winnow.js", "demo/toy_wan.safetensors"}
    assert needed <= set(archive)
    assert [name for name in archive if name.startswith("scripts/")] == ["scripts/winnow"]
    unwanted = (
        r"(tests|benchmarks|\.ci)/|(install|prestartup_script|setup)\.py|requirements|.*\.(so|dll|exe|pyd|pyc|sh)$"
    )
    assert [name for name in archive if re.match(unwanted, name)] == []


@pytest.mark.parametrize("finding", [finding for finding in SCANNER if finding not in ALLOWED])
def test_no_file_in_the_archive(texts, finding):
    assert [name for name, text in texts.items() if re.search(SCANNER[finding], text)] == []


def test_no_code_looks_minified(code):
    assert [name for name, text in code.items() if re.search(r"^.{1000}", text, re.MULTILINE)] == []


def test_releasing_lists_exactly_the_files_that_the_scanner_may_flag(texts):
    flagged = {name for name, text in texts.items() if any(re.search(SCANNER[finding], text) for finding in ALLOWED)}
    releasing = (PACK / "docs" / "contributing.md").read_text(encoding="utf-8").partition("## Releasing")[2]
    assert set(re.findall(r"`([^`]+)`", " ".join(re.findall(r"^\| `.*?\|", releasing, re.MULTILINE)))) == flagged


def test_only_the_command_line_reads_the_environment(code):
    assert [name for name, text in code.items() if re.search(SCANNER["reads the environment"], text)] == [
        "cli/find_comfyui.py"
    ]


def test_the_archive_passes_the_check_that_publishing_runs(code):
    command = [sys.executable, "-m", "ruff", "check", "--isolated", "--no-cache", "--select=S102,S307,E702"]
    files = [name for name in code if not name.endswith(".js")]
    done = subprocess.run([*command, *files], cwd=PACK, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_metadata_has_the_forms_that_the_registry_asks_for():
    pyproject = pytest.importorskip("tomllib").loads((PACK / "pyproject.toml").read_text(encoding="utf-8"))
    project, comfy = pyproject["project"], pyproject["tool"]["comfy"]
    assert re.fullmatch(r"[a-z][a-z0-9]*([._-][a-z0-9]+)*", project["name"]) and "comfyui" not in project["name"]
    assert re.fullmatch(r"\d+\.\d+\.\d+", project["version"])
    assert re.fullmatch(r">=\d+\.\d+\.\d+", comfy["requires-comfyui"])
    accelerators = {name for name in project["classifiers"] if name.startswith("Environment")}
    assert accelerators == {"Environment :: GPU :: NVIDIA CUDA", "Environment :: GPU :: AMD ROCm"}
