"""The error of single calls on DINOv2's attention, which Winnow was not tuned on. It needs transformers."""

import argparse
from collections.abc import Iterator
from importlib.resources import files

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ..cli.bench.call_options import CallOptions
from ..cli.bench.reference import attention_reference
from ..kernels.pipeline import attend
from .clips.scoring import node_call, sparsity_named
from .session import Session

MODEL, PHOTOGRAPH, PATCH = "facebook/dinov2-small", "astronaut.png", 14
MEAN, SPREAD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # of ImageNet's colours
EVERY = 3  # One head in so many is taken: 24 of 72.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--side", type=int, default=90, help="of the picture, in patches (default: 90, 8,101 tokens)")
    parser.add_argument("--only", nargs="+", default=["0.1:0", "balanced", "sla"], help="presets, sla or DENSITY:LIMIT")


def run(session: Session, args: argparse.Namespace) -> None:
    qkv = session.cached(f"dinov2-{args.side}", lambda: _activations(args.side, session.device))
    note = f"{MODEL} on one photograph. Errors are means over heads, on 512 queries of each."
    with session.table("dinov2", note) as table:
        for name in args.only:
            with table.row(name=name, tokens=qkv.shape[2], heads=qkv.shape[3]) as row:
                figures = torch.tensor(list(_measure_heads(qkv, name)))
                row |= dict(zip(("density", "error", "detail_error", "audited"), figures.mean(0).tolist(), strict=True))
                row["worst_detail_error"] = float(figures[:, 2].max())


def _measure_heads(qkv: Tensor, name: str) -> Iterator[tuple[float, ...]]:
    if (sparsity := sparsity_named(name)) is None:
        raise ValueError(f"{name} is not a preset, sla or DENSITY:LIMIT.")
    for q, k, v in qkv.split(1, dim=3):
        result = attend.run(node_call([x.transpose(1, 2) for x in (q, k, v)], sparsity))
        assert result.stats is not None and result.stats.error is not None
        reference, out = attention_reference(q, k, v, CallOptions()), result.out.transpose(1, 2)
        errors = reference.error_of(out), reference.detail_error_of(out)
        yield float(result.stats.density), *errors, float(result.stats.error)


def _activations(side: int, device: torch.device) -> Tensor:
    """bf16 (3, 1, tokens, heads, head_dim)"""
    from transformers import AttentionInterface, AutoModel

    layers = []

    def capture(
        module: torch.nn.Module, q: Tensor, k: Tensor, v: Tensor, *_: object, **__: object
    ) -> tuple[Tensor, None]:
        layers.append(torch.stack([q, k, v]).transpose(2, 3).bfloat16())
        return torch.nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).contiguous(), None

    AttentionInterface.register("capture", capture)
    picture = Image.open(str(files("skimage") / "data" / PHOTOGRAPH)).convert("RGB").resize((side * PATCH,) * 2)
    pixels = (torch.tensor(np.array(picture)) / 255 - torch.tensor(MEAN)) / torch.tensor(SPREAD)
    AutoModel.from_pretrained(MODEL, attn_implementation="capture").to(device)(pixels.movedim(2, 0)[None].to(device))
    return torch.cat(layers, 3)[:, :, :, ::EVERY]
