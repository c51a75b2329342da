"""Whether the packages that other packs' attention nodes need work here."""

# ruff: noqa: F401
import functools
import importlib.util


@functools.cache
def can_import(package: str) -> bool:
    """Finding it is not enough: the commonest fault is a wheel built for another PyTorch."""
    try:
        match package:  # The Registry holds back a pack that imports by a computed name.
            case "comfy_kitchen":
                import comfy_kitchen
            case "flash_attn":
                import flash_attn
            case "sageattention":
                import sageattention
            case "sageattn3":
                import sageattn3  # type: ignore[import-not-found]
            case "spas_sage_attn":
                import spas_sage_attn  # type: ignore[import-not-found]
            case "triton":
                import triton
            case "xformers":
                import xformers  # type: ignore[import-not-found]
            case _:
                return importlib.util.find_spec(package) is not None
    except Exception:
        return False
    return True
