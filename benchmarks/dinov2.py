"""The q, k and v of DINOv2, a model that Winnow was not tuned on. Making them needs transformers and its weights."""

from importlib.resources import files

import numpy as np
import torch
from PIL import Image
from torch import Tensor

MODEL, PHOTOGRAPH, PATCH = "facebook/dinov2-small", "astronaut.png", 14
MEAN, SPREAD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # of ImageNet's colours
SIDE = 90  # in patches, which makes 8,101 tokens


def dinov2_activations(every: int, device: torch.device) -> Tensor:
    """One in `every` of its 72 heads, as bf16 (3, 1, tokens, heads, head_dim)."""
    from transformers import AttentionInterface, AutoModel

    layers = []

    def capture(
        module: torch.nn.Module, q: Tensor, k: Tensor, v: Tensor, *_: object, **__: object
    ) -> tuple[Tensor, None]:
        layers.append(torch.stack([q, k, v]).transpose(2, 3).bfloat16())
        return torch.nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).contiguous(), None

    AttentionInterface.register("capture", capture)
    picture = Image.open(str(files("skimage") / "data" / PHOTOGRAPH)).convert("RGB").resize((SIDE * PATCH,) * 2)
    pixels = (torch.tensor(np.array(picture)) / 255 - torch.tensor(MEAN)) / torch.tensor(SPREAD)
    AutoModel.from_pretrained(MODEL, attn_implementation="capture").to(device)(pixels.movedim(2, 0)[None].to(device))
    return torch.cat(layers, 3)[:, :, :, ::every]
