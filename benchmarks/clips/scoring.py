"""Samples a job with Winnow or a rival, and scores its clips against the dense ones."""

import functools
import hashlib
import statistics
from collections.abc import Sequence
from importlib import metadata

import torch
from torch import Tensor

from ...cli.bench.call_options import CallOptions
from ...cli.bench.candidates import Candidate, SparseRun
from ...demo.model import LAYERS, Attention
from ...sampling.record import RunRecord
from ..session import Row, Session
from .jobs import Job, Sampler, dense


class Scorer:
    """Dense clips and the rivals' scores come from the cache. Winnow's are always measured."""

    def __init__(self, session: Session, job: Job, seeds: Sequence[int]) -> None:
        self._session, self.job, self._seeds = session, job.fitted(session), seeds
        self._sampler = Sampler(session, self.job, seeds)
        identity = repr((self.job, list(seeds), session.device.type, str(torch.__version__)))
        self._key = hashlib.sha256(identity.encode()).hexdigest()[:16]

    def score(self, candidate: Candidate, options: CallOptions | None = None) -> Row:
        def measure() -> Tensor:
            clips, audit = sample_with(candidate, self._sampler, options or self.job.options)
            figures.update(audit)
            return psnr(clips, self._dense)

        figures: Row = {}
        if candidate.ours or candidate.name == "sdpa":
            by_seed = measure()
        else:
            version = metadata.version("sageattention" if candidate.name == "sage" else "comfy-kitchen")
            by_seed = self._session.cached(f"scores/{candidate.name}-{version}-{self._key}", measure)
        return {"tokens": self.job.tokens, "psnr": float(by_seed.mean()), "by_seed": by_seed.tolist()} | figures

    @functools.cached_property
    def _dense(self) -> Tensor:
        return self._session.cached(f"clips/{self._key}", lambda: self._sampler.clips(dense))


def sample_with(candidate: Candidate, sampler: Sampler, options: CallOptions) -> tuple[Tensor, Row]:
    """The clips, and what the audit found if the candidate has one."""
    if candidate.inputs is None:
        attend = candidate.start(options)
        rival = _in_bfloat16(lambda q, k, v, layer: attend(q, k, v))
        steps, dense_start = sampler.job.steps, candidate.dense_start
        return sampler.clips(lambda step, x: dense(step, x) if step / steps < dense_start else rival), {}
    winnow = SparseRun(candidate.inputs, options, sampler.job.steps, LAYERS)

    def attention_for(step: int, x: Tensor) -> Attention:
        winnow.run.begin_forward(step, x)
        return _in_bfloat16(winnow.attend)

    with winnow.run:
        clips = sampler.clips(attention_for)
    return clips, audit_of(winnow.run.record)


def audit_of(record: RunRecord) -> Row:
    """The mean density and audited error of a finished run, and its worst head's error."""
    density, error, worst = zip(*((c.density, c.error, c.worst_error) for c in record.entries), strict=True)
    return {"density": statistics.fmean(density), "audited": statistics.fmean(error), "worst": max(worst)}


def psnr(clips: Tensor, others: Tensor) -> Tensor:
    """In dB, for each clip."""
    decibels = -10 * (clips - others).square().flatten(1).mean(1).log10()
    if decibels.isnan().any():
        raise FloatingPointError("a clip is not finite")
    return decibels


def _in_bfloat16(attention: Attention) -> Attention:
    return lambda q, k, v, layer: attention(q.bfloat16(), k.bfloat16(), v.bfloat16(), layer).to(v.dtype)
