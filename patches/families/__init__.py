"""Which of a model's attention calls may be sparse, and where their text, audio and references lie."""

from torch import nn

from ...sampling.tokens import Family
from . import cosmos, flux, hunyuan, ltx, lumina, minimax, sd3, unet, unknown, wan
from .layout import stack_of

UNKNOWN = Family(None, unknown.read)

_DOUBLE_THEN_SINGLE = stack_of("double_blocks", "single_blocks")
_LUMINA = Family("Lumina or Z-Image", lumina.read, stack_of("layers"))
_WAN = Family("Wan", wan.read, wan.stack)

# By name under comfy.ldm, as no one version of the host has every class to import.
FAMILIES = {
    "modules.diffusionmodules.openaimodel.UNetModel": Family("UNet", unet.read, unet.stack),
    "modules.diffusionmodules.mmdit.OpenAISignatureMMDITWrapper": Family("SD3", sd3.read, sd3.stack),
    "flux.model.Flux": Family("Flux", flux.read, _DOUBLE_THEN_SINGLE),
    "chroma.model.Chroma": Family("Chroma", flux.read_chroma, _DOUBLE_THEN_SINGLE),
    "qwen_image.model.QwenImageTransformer2DModel": Family("Qwen-Image", flux.read, stack_of("transformer_blocks")),
    "lumina.model.NextDiT": _LUMINA,
    "lumina.model.NextDiTPixelSpace": _LUMINA,
    "wan.model.WanModel": _WAN,
    "wan.model.VaceWanModel": _WAN,
    "wan.model.CameraWanModel": _WAN,
    "wan.ar_model.CausalWanModel": _WAN,
    "hunyuan_video.model.HunyuanVideo": Family("HunyuanVideo", hunyuan.read, _DOUBLE_THEN_SINGLE),
    "lightricks.model.LTXVModel": Family("LTX-Video", ltx.read, stack_of("transformer_blocks")),
    "lightricks.av_model.LTXAVModel": Family("LTX-2", ltx.read, stack_of("transformer_blocks")),
    "cosmos.predict2.MiniTrainDIT": Family("Cosmos Predict2", cosmos.read, stack_of("blocks")),
    "anima.model.Anima": Family("Anima", cosmos.read, stack_of("blocks")),
    "minimax.model.MiniMaxH3Model": Family("MiniMax-H3", minimax.read, stack_of("blocks")),
}


def class_of(model: nn.Module) -> type:
    """The model's own, also inside torch.compile's wrapper."""
    return type(getattr(model, "_orig_mod", model))


def family_of(model: nn.Module) -> Family:
    """The nearest of the host's own classes decides.

    The host subclasses a model to lay its tokens out anew (Wan's S2V, HuMo, SCAIL), so such a class inherits no
    family. Node packs subclass one to patch it, and theirs do.
    """
    for cls in class_of(model).__mro__:
        if cls.__module__.startswith("comfy.ldm."):
            return FAMILIES.get(f"{cls.__module__.removeprefix('comfy.ldm.')}.{cls.__name__}", UNKNOWN)
    return UNKNOWN
