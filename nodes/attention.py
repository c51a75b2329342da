"""WinnowAttention. Saved workflows hold widget values by position: only ever append an input, and make it optional."""

from typing import Any

from comfy.model_patcher import ModelPatcher
from comfy_api.latest import io

from ..kernels.spec.sparsity import PRESETS, preset
from ..sampling.settings import (
    BLOCK_SIZE_NAMES,
    IGNORED_WHEN,
    METHODS,
    PRECISIONS,
    PROTECTED_KINDS,
    QUALITIES,
    NodeInputs,
    Settings,
)

SEARCH_ALIASES = (
    "sparse, sparse attention, sage, sage attention, sageattention, fp8, int8, 8-bit attention, sla, "
    "radial attention, speed up, faster, accelerate"
)


def _basic(kind: Any, name: str, tooltip: str, **options: Any) -> io.Input:
    extra = {"ignored_when": IGNORED_WHEN.get(name)}  # the browser greys the widget out
    return kind.Input(name, tooltip=tooltip, extra_dict=extra, **{"default": getattr(NodeInputs, name)} | options)


def _advanced(kind: Any, name: str, tooltip: str, **options: Any) -> io.Input:
    return _basic(kind, name, tooltip, optional=True, advanced=True, **options)


def _widgets() -> list[io.Input]:
    fraction = {"min": 0.0, "max": 1.0, "step": 0.001}  # the frontend rounds to as many decimals as the step has
    density, error_limit = PRESETS["balanced"]  # so that custom starts from the clip that a new node gives
    return [
        _basic(
            io.Boolean,
            "sparsity",
            "Skip the parts of attention that matter least. Most of the speed is here.",
        ),
        _basic(
            io.Combo,
            "precision",
            "auto picks an 8-bit mode that suits your GPU, where that gains. int8 can be a little more exact. "
            "fp8 needs an RTX 40 or newer. 16-bit is the most exact, and the slowest.",
            options=list(PRECISIONS),
        ),
        _basic(
            io.Combo,
            "quality",
            "draft is the fastest, and high the closest to the clip without Winnow. Except with sla, each computes "
            "more of attention where it measures too much error. custom reads density and error_limit.",
            options=list(QUALITIES),
        ),
        _advanced(
            io.Combo,
            "method",
            "How keys are chosen. clustered keeps single keys and estimates what it skips: it is much closer to "
            "dense. sla is for LoRAs that were distilled with it, and keeps a fixed density: with quality "
            "custom, give the LoRA's. window keeps what is near in the clip.",
            options=list(METHODS),
        ),
        _advanced(
            io.Float,
            "density",
            f"With quality custom: the share of keys that each query keeps. balanced is {density}, or "
            f"{preset('balanced', 'sla')[0]} with sla and window. 1 keeps them all.",
            default=density,
            min=0.001,
            max=1.0,
            step=0.001,
        ),
        _advanced(
            io.Float,
            "error_limit",
            "With quality custom: a head whose measured relative error is above this gets more keys until it is "
            f"under. balanced is {error_limit}, and 0 keeps the density fixed. sla ignores it.",
            default=error_limit,
            **fraction,
        ),
        _advanced(
            io.Float,
            "start_percent",
            "Attention is dense before this point of the denoising, from 0 to 1. Try 0.2 if the composition changes.",
            **fraction,
        ),
        _advanced(
            io.Float,
            "end_percent",
            "Attention is dense after this point of the denoising. 1 is sparse to the end; 0.9 leaves the last tenth.",
            **fraction,
        ),
        _advanced(
            io.String, "dense_steps", "Steps of this sampler that stay dense, such as 0-2, 7, -1. -1 is the last."
        ),
        _advanced(io.String, "dense_layers", "Layers that stay dense, such as 0-2, 7, -1. -1 is the last."),
        _advanced(
            io.Int,
            "min_tokens",
            "Nothing is skipped in a clip or picture with fewer tokens. The default is where skipping starts to pay. "
            "Unless you lower it, a small model needs still more: about 14,900 for Wan 1.3B. "
            "81 frames of Wan at 480p are 32,760 tokens; a 1 MP Flux image is 4,608.",
            min=0,
            max=2**24,
        ),
        _advanced(
            io.Combo,
            "block_size",
            "For sla and window: queries x keys in a block. Smaller blocks choose more finely, and run slower.",
            options=list(BLOCK_SIZE_NAMES),
        ),
        _advanced(
            io.Combo,
            "protect",
            "Tokens that every other token attends to in full, on top of the density. all is text, audio and "
            "references. With a long reference clip, text and audio is faster.",
            options=list(PROTECTED_KINDS),
        ),
        _advanced(
            io.Boolean,
            "save_vram",
            "Runs MiniMax-H3, Wan and LTX a few tokens or heads at a time, so that a clip about twice as long fits. "
            "The clip is the same, within rounding, but a step takes a little longer. It does nothing below 12,288 "
            "tokens, or with sparsity off and precision 16-bit.",
        ),
    ]


class WinnowAttention(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="WinnowAttention",
            display_name="Winnow Attention",
            category="Winnow",
            description="Speeds up video models with sparse, 8-bit attention. Place it between the loader and the "
            "sampler.",
            search_aliases=SEARCH_ALIASES.split(", "),
            inputs=[io.Model.Input("model", tooltip="The model to speed up. It is left unchanged."), *_widgets()],
            outputs=[io.Model.Output(tooltip="A clone of the model that uses Winnow's attention.")],
        )

    @classmethod
    def validate_inputs(
        cls, start_percent: Any = None, end_percent: Any = None, dense_steps: Any = None, dense_layers: Any = None
    ) -> bool | str:
        """Refuse a mistake when the prompt is queued. A linked input is None here, and `execute` checks it."""
        percents = {"start_percent": start_percent, "end_percent": end_percent}
        numbers: dict[str, Any] = {name: value for name, value in percents.items() if isinstance(value, int | float)}
        try:
            Settings.from_inputs(NodeInputs(**numbers, dense_steps=dense_steps or "", dense_layers=dense_layers or ""))
        except ValueError as error:
            return str(error)
        return True

    @classmethod
    def execute(cls, model: ModelPatcher, **inputs: Any) -> io.NodeOutput:
        from ..patches.install import patch_model

        return io.NodeOutput(patch_model(model, Settings.from_inputs(NodeInputs(**inputs))))
