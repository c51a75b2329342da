"""One process under torchrun. It runs each model split and alone, and saves both in the folder that it is given."""

import sys
import warnings
from pathlib import Path

import package  # noqa: F401
import torch
import torch.distributed as dist
from diffusers import ContextParallelConfig
from diffusers.models import attention_dispatch
from manual_examples import FOR_A_TINY_CLIP, SEVERAL_GPUS, run_example
from tiny_clips import skipping_in_tiny_clips
from tiny_diffusers import EVERY_BLOCK, SPARSE, flux_kontext, ltx_with_a_guide, minimax_h3, sample, wan, wan_pipeline

from winnow_attention import patch_diffusers


def calls_of(patch):
    return [(call.heads, call.density, call.planned, call.protected) for call in patch.record.entries]


def the_manuals_example():
    names, pipe = run_example(SEVERAL_GPUS), wan_pipeline()
    dense = sample(pipe)[0]
    with patch_diffusers(pipe, **FOR_A_TINY_CLIP):
        alone = sample(pipe)[0]
    return {"split": names["video"].clone(), "alone": alone, "dense": dense, "calls": calls_of(names["patch"])}


def split_and_alone(case, inputs, **degrees):
    dense = case()
    with patch_diffusers(case.model, **inputs):
        alone = case()
    with warnings.catch_warnings(record=True) as caught, patch_diffusers(case.model, **inputs) as patch:
        case.model.enable_parallelism(config=ContextParallelConfig(**degrees))
        split = case().clone()  # a plain tensor, where the collective returns a subclass
    said = [str(warning.message) for warning in caught]
    return {"split": split, "alone": alone, "dense": dense, "calls": calls_of(patch), "warnings": said}


def sdpa_with_lse(context, q, k, v, *others, **options):
    """Ring attention needs the log-sum-exp, which diffusers has only on a GPU."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    lse = (q @ k.mT / q.shape[3] ** 0.5).logsumexp(3)
    return torch.nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2), lse.transpose(1, 2)


torch.set_grad_enabled(False)
torch.accelerator.device_count = lambda: 1  # diffusers divides by it
with skipping_in_tiny_clips():
    results = {"wan": the_manuals_example()}
    results["ltx"] = split_and_alone(ltx_with_a_guide(), SPARSE, ulysses_degree=2)
    results["minimax_h3"] = split_and_alone(minimax_h3(), SPARSE, ulysses_degree=2)
    results["flux"] = split_and_alone(flux_kontext(), EVERY_BLOCK, ulysses_degree=2)
    attention_dispatch._native_attention_forward_op = sdpa_with_lse
    results["ring"] = split_and_alone(wan(), SPARSE, ring_degree=2)
torch.save(results, Path(sys.argv[1], f"{dist.get_rank()}.pt"))
dist.destroy_process_group()
