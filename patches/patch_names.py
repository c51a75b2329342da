"""Names another node's patch as the user knows it: by the node's title in the running prompt, and by its pack."""

import functools
import inspect
from collections.abc import Iterator
from pathlib import Path
from types import CodeType
from typing import Any

from ..sampling.errors import log_and_ignore


def function_of(patch: Any) -> Any:
    """The plain function behind a method, a partial or a callable object."""
    while not inspect.isroutine(patch) or inspect.ismethod(patch):
        if isinstance(patch, functools.partial):
            patch = patch.func
        else:
            patch = patch.__func__ if inspect.ismethod(patch) else type(patch).__call__
    return patch


def module_of(function: Any, default: str = "") -> str:
    """The name of the module that defines it. Its globals tell, since `functools.wraps` overwrites `__module__`."""
    return getattr(function, "__globals__", {}).get("__name__", default)


def names_used(function: Any) -> set[str]:
    """The globals and attributes that a function and its inner functions mention."""

    def names(code: CodeType) -> Iterator[str]:
        yield from code.co_names
        for inner in code.co_consts:
            yield from names(inner) if isinstance(inner, CodeType) else ()

    return set(names(function.__code__)) if hasattr(function, "__code__") else set()


def name_of(patch: Any) -> str:
    """A name such as `"Patch Sage Attention KJ" (ComfyUI-KJNodes)`, or the function's own if no node is found."""
    function = function_of(patch)
    file = Path(function.__code__.co_filename if hasattr(function, "__code__") else "")
    name = str(function.__qualname__).split(".<locals>")[0].removesuffix(".__call__")
    with log_and_ignore("find the node behind a patch"):
        if title := _node_title(function, file):
            name = f'"{title}"'
    folders = file.parts
    if "custom_nodes" in folders[:-1]:
        return f"{name} ({folders[folders.index('custom_nodes') + 1].removesuffix('.py')})"
    return name


def _node_title(function: Any, file: Path) -> str | None:
    """The title of the node whose class defines or mentions the function, or else of the only node in its file."""
    from comfy_execution.progress import global_progress_registry  # type: ignore[import-not-found]

    if global_progress_registry is None:  # No prompt has run, and ComfyUI's nodes may not be loaded.
        return None
    import nodes as registry  # type: ignore[import-not-found]  # ComfyUI's

    graph = global_progress_registry.dynprompt
    # A top-level function or class, or the method of ComfyUI's ModelPatcher that made the patch for the node.
    maker = function.__qualname__.removeprefix("ModelPatcher.").partition(".")[0]
    mentioning, same_file = [], []
    for node in map(graph.get_node, sorted(graph.all_node_ids())):
        kind = node["class_type"]
        cls = registry.NODE_CLASS_MAPPINGS[kind]
        if "MODEL" not in cls.RETURN_TYPES:
            continue
        title = node.get("_meta", {}).get("title") or registry.NODE_DISPLAY_NAME_MAPPINGS.get(kind) or kind
        method = function_of(getattr(cls, "execute", None) or getattr(cls, cls.FUNCTION))
        if maker == cls.__name__ or maker in names_used(method):
            mentioning.append(title)
        elif Path(method.__code__.co_filename) == file:
            same_file.append(title)
    return mentioning[-1] if mentioning else same_file[0] if len(same_file) == 1 else None
