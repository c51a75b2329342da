"""Which of a model's attention calls may be sparse, and where their text, audio and references lie."""

import functools
from collections.abc import Callable

from torch import nn

from ...sampling.causes import Cause
from ...sampling.errors import log_and_ignore
from ...sampling.layers import Layers, find_layers, uncompiled
from ...sampling.tokens import TokenLayout
from . import (
    cosmos,
    flux,
    flux3,
    hunyuan,
    kandinsky,
    krea2,
    ltx,
    lumina,
    minimax,
    qwen_image21,
    sd3,
    unet,
    unknown,
    wan,
)
from .layout import Family, ForwardInputs, stack_of

# A `LayoutResolver` that is also told whether the call's mask has a row for each query.
CallResolver = Callable[[int, int, bool], TokenLayout | Cause]

UNKNOWN = Family(None, unknown.read)

_DOUBLE_THEN_SINGLE = stack_of("double_blocks", "single_blocks")
_BLOCKS, _TRANSFORMER_BLOCKS = stack_of("blocks"), stack_of("transformer_blocks")
_LUMINA = Family("Lumina or Z-Image", lumina.read, stack_of("layers"))
_WAN = Family("Wan", wan.read, wan.layers)
_SCAIL = Family("Wan SCAIL", wan.read_scail, _BLOCKS)

# The keys are names under comfy.ldm, because no one version of ComfyUI has every class to import.
FAMILIES = {
    "modules.diffusionmodules.openaimodel.UNetModel": Family("UNet", unet.read, unet.layers),
    "modules.diffusionmodules.mmdit.OpenAISignatureMMDITWrapper": Family("SD3", sd3.read, stack_of("joint_blocks")),
    "flux.model.Flux": Family("Flux", flux.read, _DOUBLE_THEN_SINGLE),
    "flux3.model.Flux3": Family("Flux3", flux3.read, flux3.layers),
    "krea2.model.SingleStreamDiT": Family("Krea 2", krea2.read, _BLOCKS),
    "chroma.model.Chroma": Family("Chroma", flux.read_chroma, _DOUBLE_THEN_SINGLE),
    "qwen_image.model.QwenImageTransformer2DModel": Family("Qwen-Image", flux.read, _TRANSFORMER_BLOCKS),
    "qwen_image21.model.QwenImage21Transformer2DModel": Family(
        "Qwen-Image 2.1", qwen_image21.read, _TRANSFORMER_BLOCKS
    ),
    "lumina.model.NextDiT": _LUMINA,
    "lumina.model.NextDiTPixelSpace": _LUMINA,
    "wan.model.WanModel": _WAN,
    "wan.model.VaceWanModel": _WAN,
    "wan.model.CameraWanModel": _WAN,
    "wan.ar_model.CausalWanModel": _WAN,
    "wan.model.WanModel_S2V": Family("Wan S2V", wan.read_s2v, _BLOCKS),
    "wan.model.HumoWanModel": Family("Wan HuMo", wan.read_humo, _BLOCKS),
    "wan.model.SCAILWanModel": _SCAIL,
    "wan.model.SCAIL2WanModel": _SCAIL,
    "wan.model_animate.AnimateWanModel": Family("Wan Animate", wan.read_animate, _BLOCKS),
    "wan.model_animate2.WanAnimate2Model": Family("Wan Animate 2", wan.read_animate2, _BLOCKS),
    "wan.model_wandancer.WanDancerModel": Family("WanDancer", wan.read_dancer, _BLOCKS),
    "kandinsky5.model.Kandinsky5": Family("Kandinsky 5", kandinsky.read, stack_of("visual_transformer_blocks")),
    "kandinsky6.model.Kandinsky6NativeAVDiT": Family("Kandinsky 6", kandinsky.read, stack_of("visual_blocks")),
    "hunyuan_video.model.HunyuanVideo": Family("HunyuanVideo", hunyuan.read, _DOUBLE_THEN_SINGLE),
    "lightricks.model.LTXVModel": Family("LTX-Video", ltx.read, _TRANSFORMER_BLOCKS, Cause.GUIDES),
    "lightricks.av_model.LTXAVModel": Family("LTX-2", ltx.read, _TRANSFORMER_BLOCKS, Cause.GUIDES),
    "cosmos.predict2.MiniTrainDIT": Family("Cosmos Predict2", cosmos.read, _BLOCKS),
    "anima.model.Anima": Family("Anima", cosmos.read, _BLOCKS),
    "minimax.model.MiniMaxH3Model": Family("MiniMax-H3", minimax.read, _BLOCKS),
}


def family_of(model: nn.Module) -> Family:
    """The family of the first of ComfyUI's own classes among the model's bases.

    ComfyUI subclasses a model to lay its tokens out anew, so such a class inherits no family. Node packs subclass one
    to patch it, and theirs do.
    """
    for cls in type(uncompiled(model)).__mro__:
        if cls.__module__.startswith("comfy.ldm."):
            return FAMILIES.get(f"{cls.__module__.removeprefix('comfy.ldm.')}.{cls.__name__}", UNKNOWN)
    return UNKNOWN


def layers_of(model: nn.Module) -> Layers:
    """A model whose parts have been renamed is searched as an unknown one is."""
    with log_and_ignore("find the model's blocks"):
        if layers := family_of(model).layers(uncompiled(model)):
            return layers
    return find_layers(model)


def resolver_for(family: Family, inputs: ForwardInputs) -> CallResolver:
    """A cached resolver. Other packs change a model's inputs, so a family that fails on them counts as unknown."""
    known = fallback = UNKNOWN.read(inputs)
    with log_and_ignore("read the model's inputs"):
        known = family.read(inputs)

    @functools.cache
    def resolve(q_len: int, kv_len: int, masks_each_query: bool) -> TokenLayout | Cause:
        if masks_each_query and q_len < kv_len and family.masked_queries is not None:
            return family.masked_queries
        with log_and_ignore("find a call's tokens"):
            return known(q_len, kv_len)
        return fallback(q_len, kv_len)

    return resolve
