"""Imports run one way, as the table in docs/contributing.md gives them, and no folder is crowded."""

import ast
import functools
import graphlib
import sys
from collections import Counter, defaultdict
from pathlib import Path

import pytest

from winnow_attention.cli.find_comfyui import PACK

COMFYUI = {"comfy", "comfy_api", "comfy_execution", "comfyui_version", "folder_paths", "nodes", "server"}
COMFYUIS_PACKAGES = {"aiohttp", "av", "numpy", "PIL", "safetensors", "torch"}
OTHER_KERNELS = {"comfy_kitchen", "flash_attn", "sageattention", "sageattn3", "spas_sage_attn", "triton", "xformers"}
# Our own folders are written with a dot: ComfyUI has a `nodes` too, and transformers installs a `kernels`.
MAY_IMPORT = {
    "kernels": {"torch", "triton"},
    "demo": {"safetensors", "torch"},
    "migration": set(),
    "sampling": {".kernels", "torch"},
    "report": {".sampling", ".kernels", "numpy", "PIL", "torch"},
    "serving": {".report", ".sampling", ".kernels", "torch"},
    "diffusers_adapter": {".serving", ".sampling", ".kernels", "diffusers", "torch"},
    "patches": {".report", ".sampling", ".kernels", *COMFYUI, *COMFYUIS_PACKAGES},
    "nodes": {".patches", ".report", ".sampling", ".kernels", ".demo", ".migration", *COMFYUI, *COMFYUIS_PACKAGES},
}
MAY_IMPORT["nodes"] |= OTHER_KERNELS  # to learn whether they work
MAY_IMPORT["cli"] = {".nodes", ".serving", *MAY_IMPORT["nodes"]}
KERNEL_FOLDERS = ["library", "pipeline", "jit", "reference", "device", "spec"]  # each imports only later ones
MOST_LOOSE_FILES = 18

TOPS = sorted(file.parent.name for file in PACK.glob("*/__init__.py"))
FILES = [file.relative_to(PACK) for top in TOPS for file in sorted((PACK / top).rglob("*.py"))]


@functools.cache
def imported_by(file):
    """A Path for each file of ours, and the top name of each other package. Imports inside functions count too."""
    found = set()
    for node in ast.walk(ast.parse((PACK / file).read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            found |= {alias.name.partition(".")[0] for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and not node.level:
            found.add(node.module.partition(".")[0])
        elif isinstance(node, ast.ImportFrom):
            module = file.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            for alias in node.names:
                places = (module / f"{alias.name}.py", module / alias.name / "__init__.py", module / "__init__.py")
                found.add(next((place for place in places if (PACK / place).is_file()), Path(f"{module}.py")))
    return found


def our_imports():
    return [(file, other) for file in FILES for other in imported_by(file) if isinstance(other, Path)]


def cycle_in(edges):
    graph = defaultdict(set)
    for start, end in edges:
        graph[start].add(end)
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return " <- ".join(map(str, error.args[1]))
    return None


def test_every_folder_of_source_has_a_rule():
    assert set(MAY_IMPORT) == set(TOPS) - {"benchmarks"}  # which may import anything, and which nothing may import
    assert set(KERNEL_FOLDERS) == {file.parent.name for file in PACK.glob("kernels/*/__init__.py")}


def test_every_relative_import_names_a_file():
    assert [f"{file}: {other}" for file, other in our_imports() if not (PACK / other).is_file()] == []


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_a_folder_imports_only_what_it_may(folder):
    allowed = {*MAY_IMPORT[folder], f".{folder}", *sys.stdlib_module_names}
    found = [(file, other) for file in FILES if file.parts[0] == folder for other in imported_by(file)]
    names = [(file, f".{other.parts[0]}" if isinstance(other, Path) else other) for file, other in found]
    assert names and [f"{file}: {name}" for file, name in names if name not in allowed] == []


def test_the_kernels_folders_import_only_those_below_them():
    inside = [(file, other) for file, other in our_imports() if file.parts[0] == "kernels"]
    rank = KERNEL_FOLDERS.index
    assert inside and [f"{a}: {b}" for a, b in inside if rank(a.parts[1]) > rank(b.parts[1])] == []


def test_only_the_triton_kernels_and_the_device_checks_import_triton():
    users = {file.parts[1] for file in FILES if file.parts[0] == "kernels" and "triton" in imported_by(file)}
    assert users == {"jit", "device"}


def test_no_files_import_each_other_in_a_cycle():
    assert cycle_in([("a", "b"), ("b", "c"), ("c", "a")])
    assert cycle_in(our_imports()) is None


def test_no_two_folders_side_by_side_import_each_other():
    edges = set()
    for file, other in our_imports():
        pairs = zip(reversed(file.parents), reversed(other.parents), strict=False)
        edges |= set([(here, there) for here, there in pairs if here != there][:1])
    assert edges and cycle_in(edges) is None


def test_no_source_folder_is_crowded():
    files = [*FILES, *(script.relative_to(PACK) for script in PACK.glob("web/**/*.js"))]
    counts = Counter(file.parent for file in files)
    assert {str(folder): count for folder, count in counts.items() if count > MOST_LOOSE_FILES} == {}
