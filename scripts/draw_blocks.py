"""Draws the blocks that one head keeps, before and after ordering. After `pip install .`: draw_blocks.py OUT.png"""

import statistics
import sys

import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from winnow_attention import Plan, Sparsity
from winnow_attention.demo.model import LAYERS, load_toy, sample, sdpa
from winnow_attention.kernels import reference
from winnow_attention.kernels.pipeline import chunking
from winnow_attention.kernels.pipeline.prepare import inputs_by_group
from winnow_attention.kernels.pipeline.ranking import rank
from winnow_attention.kernels.reference.select import kept_blocks
from winnow_attention.kernels.spec.call import Call

GRID, STEPS, STEP = (8, 24, 32), 4, 3
SPARSITY = Sparsity()
SIDE, GAP, CAPTION = 384, 16, 52  # pixels
PAPER, SKIPPED, KEPT = torch.tensor([[24.0, 24, 28], [150, 160, 190], [255, 196, 64]])


def toy_heads() -> list[list[Tensor]]:
    """q, k and v, each (1, 1, tokens, head_dim), of every head at one step."""
    calls = []

    def attention(q: Tensor, k: Tensor, v: Tensor, layer: int) -> Tensor:
        calls.append([[x[:, None, :, head].half() for x in (q, k, v)] for head in range(q.shape[2])])
        return sdpa(q, k, v, layer)

    sample(load_toy("cpu"), GRID, 0, STEPS, attention)
    return [head for call in calls[STEP * LAYERS : (STEP + 1) * LAYERS] for head in call]


def blocks(head: list[Tensor], plan: Plan) -> tuple[Tensor, Tensor]:
    """Each block's true share of its queries' softmax, and whether `clustered` keeps it."""
    assert plan.q_order is not None and plan.k_order is not None
    q, k, v = head
    call, (block_q, block_k) = Call(q, k, v, sparsity=plan), SPARSITY.block_size
    ((_, inputs),) = inputs_by_group(call, chunking.for_attending(call), plan)
    ranking = rank(reference, inputs, call.mode, SPARSITY)[1]
    logits = q[0, 0, plan.q_order[0, 0]].float() @ k[0, 0, plan.k_order[0, 0]].float().T * inputs.scale
    mass = logits.softmax(1).unflatten(1, (-1, block_k)).sum(2).unflatten(0, (-1, block_q)).mean(1)
    return mass, kept_blocks(ranking.scores[0, 0], ranking.kept)


def held(mass: Tensor, kept: Tensor) -> float:
    return float((mass * kept).sum(1).mean())


def panel(mass: Tensor, kept: Tensor) -> Image.Image:
    brightness = (mass / 0.08).clamp_max(1).sqrt()[..., None]
    pixels = PAPER.lerp(torch.where(kept[..., None], KEPT, SKIPPED), brightness)
    return Image.fromarray(pixels.byte().numpy()).resize((SIDE, SIDE), Image.Resampling.NEAREST)


heads = toy_heads()
in_place = torch.arange(heads[0][0].shape[2], dtype=torch.int32)[None, None]
pairs = [(blocks(head, Plan(SPARSITY, in_place, in_place)), blocks(head, SPARSITY.plan(*head))) for head in heads]
print("Held on average:", *(f"{statistics.fmean(held(*one) for one in side):.0%}" for side in zip(*pairs, strict=True)))

drawn = max(pairs, key=lambda pair: held(*pair[1]) - held(*pair[0]))
sheet = Image.new("RGB", (2 * SIDE + 3 * GAP, CAPTION + SIDE + GAP), tuple(PAPER.int().tolist()))
for column, (title, one) in enumerate(zip(("In the clip's order", "After ordering"), drawn, strict=True)):
    left, caption = GAP + column * (SIDE + GAP), f"{title}\nKept blocks hold {held(*one):.0%} of the softmax"
    ImageDraw.Draw(sheet).text((left, 6), caption, "white", ImageFont.load_default(16))
    sheet.paste(panel(*one), (left, CAPTION))
sheet.save(sys.argv[1])
