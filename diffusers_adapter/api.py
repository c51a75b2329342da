"""The adapter's entry point, which imports without diffusers."""

from typing import TYPE_CHECKING, Any

from ..sampling.settings import NodeInputs, Settings

if TYPE_CHECKING:
    from .patch import DiffusersPatch


def patch_diffusers(transformer: Any, **inputs: Any) -> "DiffusersPatch":
    """Give the main self-attention of a diffusers transformer, or of every transformer in a pipeline, to Winnow.

    `inputs` are those of the Winnow Attention node. An earlier patch of the same transformer is removed.
    """
    from .patch import DiffusersPatch

    inputs |= {name: str(inputs[name]) for name in ("dense_steps", "dense_layers") if name in inputs}  # [0, 1] too
    return DiffusersPatch(transformer, Settings.from_inputs(NodeInputs(**inputs)))
