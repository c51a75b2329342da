"""Imports run one way, as the table in docs/contributing.md gives them."""

import ast
import sys

import pytest

from winnow_attention.cli.find_comfyui import PACK

HOST = {"comfy", "comfy_api", "comfy_execution", "comfyui_version", "folder_paths", "nodes", "server"}
HOSTS_PACKAGES = {"aiohttp", "numpy", "PIL", "safetensors", "torch"}
RIVALS = {"comfy_kitchen", "sageattention"}
# Our own folders are written with a dot: ComfyUI has a `nodes` too, and transformers installs a `kernels`.
MAY_IMPORT = {
    "kernels": {"torch", "triton"},
    "demo": {"safetensors", "torch"},
    "migration": set(),
    "sampling": {".kernels", "torch"},
    "report": {".sampling", ".kernels", "numpy", "PIL", "torch"},
    "patches": {".report", ".sampling", ".kernels", *HOST, *HOSTS_PACKAGES},
    "nodes": {".patches", ".report", ".sampling", ".demo", ".migration", *HOST, *HOSTS_PACKAGES},
    "cli": {
        ".kernels",
        ".demo",
        ".migration",
        ".sampling",
        ".report",
        ".patches",
        ".nodes",
        "triton",
        *HOST,
        *HOSTS_PACKAGES,
        *RIVALS,
    },
}


def imported_by(file):
    """The top of each import, those inside functions included."""
    package = file.relative_to(PACK).parent.parts
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            start = package[: len(package) + 1 - node.level] if node.level else ()
            for alias in node.names:
                yield "." * bool(node.level) + next(filter(None, [*start, *(node.module or "").split("."), alias.name]))


def test_every_folder_of_source_has_a_rule():
    assert set(MAY_IMPORT) == {file.parent.name for file in PACK.glob("*/__init__.py")} - {"benchmarks"}


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_a_folder_imports_only_what_it_may(folder):
    allowed = {*MAY_IMPORT[folder], f".{folder}", *sys.stdlib_module_names}
    found = {(file.relative_to(PACK), name) for file in (PACK / folder).rglob("*.py") for name in imported_by(file)}
    assert found and [f"{file}: {name}" for file, name in sorted(found) if name not in allowed] == []
