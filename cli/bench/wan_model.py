"""A Wan 2.1 model with random weights, made on the device by ComfyUI's own loader."""

import comfy.ops
import comfy.sd
import torch
from comfy.ldm.wan.model import WanModel
from comfy.model_patcher import ModelPatcher
from torch import Tensor

from ...demo.model import HEAD_DIM
from .wan_sizes import WanSize


def load_random_wan(size: WanSize, device: torch.device, dtype: torch.dtype) -> ModelPatcher:
    """It stays on the device, as under --highvram. The loader is given zeros that take no memory, for their shapes."""
    widths = {"dim": size.dim, "ffn_dim": size.ffn_dim, "num_heads": size.dim // HEAD_DIM, "num_layers": size.layers}
    outline = WanModel(**widths, device="meta", operations=comfy.ops.disable_weight_init)
    zero = torch.zeros((), device=device, dtype=dtype)
    state = {name: zero.expand(weight.shape) for name, weight in outline.state_dict().items()}
    with device:
        model = comfy.sd.load_diffusion_model_state_dict(state, {"dtype": dtype, "offload_device": device})
    generator = torch.Generator(device).manual_seed(0)
    for name, weight in model.model.diffusion_model.named_parameters():
        _initialise(name, weight.data, generator)
    return model


def _initialise(name: str, weight: Tensor, generator: torch.Generator) -> None:
    """Each layer keeps its input's variance, so the activations stay finite at any depth."""
    if weight.ndim == 1:
        weight.fill_(0 if name.endswith("bias") else 1)
    else:
        weight.normal_(0, weight[0].numel() ** -0.5, generator=generator)
