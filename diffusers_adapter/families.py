"""The transformers that the adapter knows: where their main attention is, and what their inputs say of its tokens."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..sampling.layers import uncompiled
from ..sampling.tokens import Grid, Kind
from .layout import Part, Tokens, grid_of, longest_ascent, parts_of

Inputs = Mapping[str, Any]  # the forward's arguments by name; under torch.compile, only its tensors and ints
MOST_VACE_REFERENCES = 8


class Family(NamedTuple):
    """Describes a transformer whose forward takes `hidden_states` and `timestep`."""

    name: str
    stacks: Sequence[str]  # the attributes that hold its lists of blocks, which are numbered as one
    attention: str  # the attribute of each block that holds its main attention
    tokens: Callable[[Any, Inputs], Tokens]  # takes the model's config and inputs
    # The timestep, in the scheduler's units. The largest counts, as a start frame has less noise than the rest.
    timestep: Callable[[Inputs], float] = lambda inputs: float(inputs["timestep"].max())
    noise: Callable[[float], float] = lambda timestep: timestep / 1000  # falls from 1 to 0

    def attention_modules(self, model: Any) -> list[list[Any]]:
        """The attention modules of each layer. A VACE block shares the number of the block that it follows."""
        try:
            layers = [[block] for stack in self.stacks for block in getattr(model, stack)]
            vace_layers = model.config.get("vace_layers", ())
            for layer, block in zip(vace_layers, getattr(model, "vace_blocks", ()), strict=True):
                layers[layer].append(block)
            modules = [[getattr(block, self.attention) for block in blocks] for blocks in layers]
            if modules and all(module.processor for layer in modules for module in layer):
                return modules
        except AttributeError as error:
            raise ValueError(f"The family {self.name} does not fit this model: {error}.") from error
        raise ValueError(f"The family {self.name} does not fit this model: its stacks hold no attention processor.")


def _wan(config: Any, inputs: Inputs) -> Tokens:
    """The prompt comes by cross-attention. VACE's references are the first frames, with only 16 channels of control."""
    frames, rows, columns = _patch_grid(inputs["hidden_states"], config.patch_size)
    references = 0
    if (control := inputs.get("control_hidden_states")) is not None:
        blank = control[:, 16:, : min(MOST_VACE_REFERENCES, frames - 1)].abs().amax((0, 1, 3, 4)) == 0
        references = int(blank.cumprod(0).sum())
    grid = frames - references, rows, columns
    return Tokens([[("reference", references * rows * columns), (None, math.prod(grid))]], grid)


def _hunyuan_video(config: Any, inputs: Inputs) -> Tokens:
    grid = _patch_grid(inputs["hidden_states"], (config.patch_size_t, config.patch_size, config.patch_size))
    return Tokens([[(None, math.prod(grid))], [_text(inputs)]], grid)


def _ltx(config: Any, inputs: Inputs) -> Tokens:
    """Guides lie before or after the video, and their positions start afresh. Audio has attention of its own."""
    count = inputs["hidden_states"].shape[1]
    if (coordinates := inputs.get("video_coords")) is None:
        return Tokens([[(None, count)]], (int(inputs["num_frames"]), int(inputs["height"]), int(inputs["width"])))
    positions = coordinates[0].reshape(3, count, -1)[..., 0].T.cpu()  # LTX-2 gives each patch's start and end
    video = longest_ascent(positions)
    parts: list[Part] = [
        ("reference", video.start),
        (None, video.stop - video.start),
        ("reference", count - video.stop),
    ]
    return Tokens([parts], grid_of(positions[video]))


def _flux(config: Any, inputs: Inputs) -> Tokens:
    """The first coordinate numbers the pictures: all but the first are references, which klein can cache."""
    ids = inputs["img_ids"]
    positions = (ids if ids.ndim == 2 else ids[0])[:, :3].float().cpu()
    is_reference = positions[:, 0] != positions[:, 0].min()
    parts = parts_of(["reference" if flag else None for flag in is_reference.tolist()])
    return Tokens([[_text(inputs)], parts], grid_of(positions[~is_reference]), caches_references=True)


def _minimax_h3(config: Any, inputs: Inputs) -> Tokens:
    """One sequence, which ends with the video that is being made. Video before the audio is a reference."""
    positions = inputs["position_ids"].cpu()
    text, audio = inputs["text_indices"].tolist(), inputs["audio_indices"].tolist()
    start = 1 + max(text + audio, default=-1)
    before: dict[int, Kind | None] = dict.fromkeys(range(start), "reference")
    before |= dict.fromkeys(text, "text") | dict.fromkeys(audio, "audio")
    return Tokens([[*parts_of(list(before.values())), (None, len(positions) - start)]], grid_of(positions[start:]))


def _text(inputs: Inputs) -> Part:
    return "text", inputs["encoder_hidden_states"].shape[1]


def _patch_grid(latent: Tensor, patch: Grid) -> Grid:
    return latent.shape[2] // patch[0], latent.shape[3] // patch[1], latent.shape[4] // patch[2]


_JOINT_STACKS = ("transformer_blocks", "single_transformer_blocks")
_WAN = Family("Wan", ("blocks",), "attn1", _wan)
_LTX = Family("LTX", ("transformer_blocks",), "attn1", _ltx)
_FLUX = Family("Flux", _JOINT_STACKS, "attn", _flux, timestep=lambda inputs: 1000 * float(inputs["timestep"].max()))
FAMILIES = {
    "WanTransformer3DModel": _WAN,
    "WanVACETransformer3DModel": _WAN,
    "HunyuanVideoTransformer3DModel": Family("HunyuanVideo", _JOINT_STACKS, "attn", _hunyuan_video),
    "LTXVideoTransformer3DModel": _LTX,
    "LTX2VideoTransformer3DModel": _LTX,
    "FluxTransformer2DModel": _FLUX,
    "Flux2Transformer2DModel": _FLUX,
    "MiniMaxH3Transformer3DModel": Family(
        "MiniMax-H3",
        ("transformer_blocks",),
        "attn",
        _minimax_h3,
        timestep=lambda inputs: float(inputs["timestep"][inputs["timestep_indices"][-1]]),
        noise=lambda timestep: 1 - timestep,
    ),
}


def transformers_in(target: Any, given: Family | None) -> dict[nn.Module, Family]:
    """A transformer itself, or those of a pipeline, each with the family that was given or else with its own."""
    parts = {"transformer": target} if isinstance(target, nn.Module) else getattr(target, "components", {})
    found = {}
    for name, part in parts.items():
        model = uncompiled(part)
        known = next((FAMILIES[base.__name__] for base in type(model).__mro__ if base.__name__ in FAMILIES), None)
        if family := given if given and model is not None and name.startswith("transformer") else known:
            found[model] = family
    if not found:
        raise TypeError(
            f"Winnow cannot patch a {type(target).__name__}. Describe its transformer with family=Family(...), or give "
            f"one of these, or a pipeline that has loaded one: {', '.join(FAMILIES)}."
        )
    return found
