"""Samples a job with Winnow or a rival, and scores its clips against the dense ones."""

import functools
import hashlib
from collections.abc import Callable, Sequence
from importlib import metadata
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ... import Plan, Sparsity
from ...cli.bench.candidates import CANDIDATES, QUALITIES, SLA, for_call, preset
from ...demo.model import Attention, sdpa
from ...kernels.pipeline import attend, planner
from ...kernels.spec.call import Call, SparseStats
from ..session import Row, Session
from .jobs import Job, Sampler
from .planning import Planning

EVERY_SDPA = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class SparseCall(NamedTuple):
    """One layer of one step, for one condition. Tensors are (seeds, heads, tokens, head_dim)."""

    step: int
    layer: int
    qkv: Sequence[Tensor]
    out: Tensor
    stats: SparseStats
    plan: Plan


class SparseRun:
    """Attention as the node runs it: a plan is kept over steps, and one condition's serves the others."""

    def __init__(
        self, job: Job, sparsity: Sparsity, planning: Planning, watch: Callable[[SparseCall], None] | None = None
    ) -> None:
        self._job, self._sparsity, self._planning, self._watch = job, sparsity, planning, watch
        self._plans: dict[int, Plan] = {}
        self.stats: list[SparseStats] = []

    def at(self, step: int) -> Attention:
        return functools.partial(self._attend, step)

    def _attend(self, step: int, q: Tensor, k: Tensor, v: Tensor, layer: int) -> Tensor:
        conditions = list(
            zip(*(x.bfloat16().transpose(1, 2).chunk(self._job.conditions) for x in (q, k, v)), strict=True)
        )
        if step in self._planning.first + self._planning.renewed:
            last = None if step in self._planning.first else self._plans[layer]
            self._plans[layer] = planner.make_plan(
                node_call(conditions[0 if self._planning.on_prompt else -1], self._sparsity, last)
            )
        outs = []
        for qkv in conditions:
            result = attend.run(node_call(qkv, self._sparsity, self._plans[layer]))
            assert result.stats is not None
            self.stats.append(result.stats)
            outs.append(result.out.transpose(1, 2))
            if self._watch is not None:
                self._watch(SparseCall(step, layer, qkv, result.out, result.stats, self._plans[layer]))
        return torch.cat(outs).to(v.dtype)


def node_call(qkv: Sequence[Tensor], sparsity: Sparsity, plan: Plan | None = None) -> Call:
    q, k, v = qkv
    return Call(q, k, v, precision="auto", sparsity=sparsity, plan=plan, audit=True)


def sparsity_named(name: str) -> Sparsity | None:
    """A preset, sla, or DENSITY:LIMIT. None for any other name."""
    if name in QUALITIES:
        return preset(name)
    density, colon, limit = name.partition(":")
    if colon:
        return Sparsity(density=float(density), error_limit=float(limit))
    return SLA if name == "sla" else None


class Scorer:
    """Dense clips and the rivals' scores come from the cache. Winnow's are always measured."""

    def __init__(self, session: Session, job: Job, seeds: Sequence[int]) -> None:
        self._session, self.job, self._seeds = session, job.fitted(session), seeds
        identity = repr((self.job, list(seeds), session.device.type, str(torch.__version__)))
        self._key = hashlib.sha256(identity.encode()).hexdigest()[:16]

    def named(self, name: str) -> Row:
        if sparsity := sparsity_named(name):
            return self.sparse(for_call(sparsity, self.job.options))
        function = CANDIDATES[name].start(self.job.options)

        def attention(q: Tensor, k: Tensor, v: Tensor, layer: int) -> Tensor:
            return function(q.bfloat16(), k.bfloat16(), v.bfloat16()).to(v.dtype)

        def score() -> Tensor:
            return self._psnr(lambda step: attention)

        if CANDIDATES[name].ours or name == "sdpa":
            return self._figures(score())
        version = metadata.version("sageattention" if name == "sage" else "comfy-kitchen")
        return self._figures(self._session.cached(f"scores/{name}-{version}-{self._key}", score))

    def sparse(
        self, sparsity: Sparsity, planning: Planning | None = None, watch: Callable[[SparseCall], None] | None = None
    ) -> Row:
        run = SparseRun(self.job, sparsity, planning or Planning.of(self.job), watch)
        figures = self._figures(self._psnr(run.at))
        errors = torch.stack([stats.error for stats in run.stats if stats.error is not None])
        density = torch.stack([stats.density for stats in run.stats]).mean()
        return figures | {"density": float(density), "audited": float(errors.mean()), "worst": float(errors.max())}

    @functools.cached_property
    def _sampler(self) -> Sampler:
        return Sampler(self._session, self.job, self._seeds)

    @functools.cached_property
    def _dense(self) -> Tensor:
        with sdpa_kernel(EVERY_SDPA):  # --geforce must not change the clips that all are scored against.
            return self._session.cached(f"clips/{self._key}", lambda: self._sampler.clips(lambda step: sdpa))

    def _psnr(self, attention_at: Callable[[int], Attention]) -> Tensor:
        psnr = -10 * (self._sampler.clips(attention_at) - self._dense).square().flatten(1).mean(1).log10()
        if psnr.isnan().any():
            raise FloatingPointError("a clip is not finite")
        return psnr

    def _figures(self, psnr: Tensor) -> Row:
        return {"tokens": self.job.tokens, "psnr": float(psnr.mean()), "seeds": self._seeds, "by_seed": psnr.tolist()}
