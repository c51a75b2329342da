"""Samples a tiny model in real ComfyUI, and finds out by experiment what each of its attention's keys was made from."""

import functools
import itertools
from typing import NamedTuple

import tiny_models
import torch
from tiny_workflows import WORKFLOWS, sampler_inputs
from workflow_parts import SLOT

from winnow_attention.sampling.tokens import Span

ALWAYS_SPARSE = {"precision": "16-bit", "min_tokens": 0, "start_percent": 0.0, "quality": "custom", "error_limit": 0.0}
KINDS = ("picture", "text", "audio", "reference")
# Relative errors that float16 stays well under: of a finished latent, and of one row of a call.
SAME, SAME_ROW = 0.01, 0.004


class Seen(NamedTuple):
    """The output of one attention call, (batch, queries, channels), and ComfyUI's own for the same q, k and v."""

    out: torch.Tensor
    dense: torch.Tensor

    def row_errors(self):
        return ((self.out - self.dense).norm(dim=-1) / self.dense.norm(dim=-1)).amax(0)


class Tiny:
    def __init__(self, workflow, dtype):
        self.workflow = workflow
        with torch.no_grad():
            self.model = tiny_models.build(*workflow.model, dtype)

    def sample(self, model, negate=None, where=..., steps=1, sampler="euler", negative=None):
        """The finished latent, flat. The inputs of the kind `negate` change their sign, at `where`.

        `negative` is the length of another prompt, for a guidance of 2.
        """
        import comfy.nested_tensor
        import comfy.sample
        import comfy.samplers

        generator = torch.Generator().manual_seed(0)

        def draw(kind, *shape):
            values = torch.randn(shape, generator=generator)
            if kind == negate:
                values[where] *= -1
            return values

        noise, latent, mask, conds = sampler_inputs(**self.workflow.inputs(draw))
        if isinstance(noise, list):
            latent = latent or [torch.zeros_like(stream) for stream in noise]
            noise, latent, mask = (x and comfy.nested_tensor.NestedTensor(x) for x in (noise, latent, mask))
        elif latent is None:
            latent = torch.zeros_like(noise)
        sigmas = comfy.samplers.calculate_sigmas(model.get_model_object("model_sampling"), "simple", steps)
        other = [[draw("negative", 1, negative, conds[0][0].shape[2]), conds[0][1]]] if negative else conds
        guidance = (2.0 if negative else 1.0, comfy.samplers.ksampler(sampler), sigmas, conds, other)
        with torch.inference_mode():
            out = comfy.sample.sample_custom(model, noise, *guidance, latent, mask, disable_pbar=True, seed=0)
        return torch.cat([stream.flatten() for stream in out.unbind()]).float()

    def patch(self, model=None, **inputs):
        from winnow_attention.nodes import WinnowAttention

        return WinnowAttention.execute(model or self.model, **ALWAYS_SPARSE | inputs)[0]

    def run(self, model=None, **inputs):
        """One step through the node: its record, and what each of the record's calls gave."""
        from winnow_attention.patches.install import last_record

        seen = []

        def watch(winnow, backend, *args, **kwargs):
            seen.append(Seen(winnow(backend, *args, **kwargs).float().cpu(), backend(*args, **kwargs).float().cpu()))
            return seen[-1].out.to(args[0], copy=True)

        patched = on_top(self.patch(model, **inputs), watch)
        self.sample(patched)
        return last_record(patched), seen

    def changed_keys(self, negate, where=...):
        """For each call, which of its keys depend on that input."""
        before, after = self._unchanged_keys, self._keys(negate=negate, where=where)
        return [(new - old).norm(dim=-1) > 0.02 * old.norm(dim=-1) for old, new in zip(before, after, strict=True)]

    @functools.cached_property
    def kinds_of_keys(self):
        """For each call, the kind of input that each key is made from. Padding is made from none."""
        changed = [self.changed_keys(kind) for kind in KINDS]
        return [[_kind(flags) for flags in torch.stack(masks, dim=1).tolist()] for masks in zip(*changed, strict=True)]

    @functools.cached_property
    def _unchanged_keys(self):
        return self._keys()

    def _keys(self, **change):
        """Each call's keys as (keys, channels), with attention giving zeros so that no token mixes with another."""
        keys = []

        def silence(_, backend, q, k, *args, **kwargs):
            heads_first = kwargs.get("skip_reshape")
            keys.append((k.transpose(1, 2) if heads_first else k)[0].flatten(1).float().cpu().clone())
            return torch.zeros_like((q.transpose(1, 2) if heads_first else q).flatten(2))

        self.sample(on_top(self.model, silence), **change)
        return keys


@functools.cache
def tiny_of(name, dtype):
    return Tiny(WORKFLOWS[name], dtype)


def relative_error(result, expected):
    return float((result - expected).norm() / expected.norm())


def on_top(model, override):
    """A clone whose calls go to `override(the_one_below, backend, ...)` first. Winnow itself outranks a plain one."""
    from comfy.patcher_extension import WrappersMP

    def apply_model(executor, x, t, c_concat, c_crossattn, control, options, **conds):
        options = options | {SLOT: functools.partial(override, options.get(SLOT))}
        return executor(x, t, c_concat, c_crossattn, control, options, **conds)

    clone = model.clone()
    clone.add_wrapper(WrappersMP.APPLY_MODEL, apply_model)
    return clone


def spans_of(kinds):
    spans, start = [], 0
    for kind, keys in itertools.groupby(kinds):
        stop = start + len(list(keys))
        spans += [] if kind == "picture" else [Span(start, stop, kind)]
        start = stop
    return tuple(spans)


def _kind(flags):
    return " and ".join(itertools.compress(KINDS, flags)) or "padding"
