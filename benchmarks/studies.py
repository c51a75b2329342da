"""The clips benchmark: each study prints one table."""

import argparse
import itertools
from dataclasses import replace

import torch
from torch import Tensor

from ..cli.bench.candidates import SparseRun
from ..cli.bench.measure import exact_sample
from ..demo.model import LAYERS, Attention
from ..kernels.spec.sparsity import PRESETS
from .clips.jobs import JOBS, Sampler, dense
from .clips.scoring import Scorer, psnr, sample_with
from .names import add_only, candidate_named
from .session import Row, Session
from .speed.activations import SHARP, SHORT_CLIPS

STAND_INS = "Both models are small stand-ins. PSNR is in dB against the dense clip, and only core has dense steps."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--study", nargs="+", choices=STUDIES, default=["quality"], help="(default: quality)")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, help="(default: those that suit the study)")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2], help="(default: 0 1 2)")
    add_only(parser, ["balanced"])


def run(session: Session, args: argparse.Namespace) -> None:
    for name in args.study:
        STUDIES[name](session, args)


def quality(session: Session, args: argparse.Namespace) -> None:
    with session.table("clips", f"{STAND_INS} Audited is the mean error over heads and calls.") as table:
        for job in args.jobs or JOBS:
            with table.guard(job=job):
                scorer = Scorer(session, JOBS[job], args.seeds)
                for candidate in args.only:
                    with table.row(job=job, name=candidate.name) as row:
                        row |= scorer.score(candidate)


def lengths(session: Session, args: argparse.Namespace) -> None:
    with session.table("lengths", STAND_INS) as table:
        for job, length, candidate in itertools.product(args.jobs or ("text", "turbo", "toy"), SHORT_CLIPS, args.only):
            with table.row(job=job, input=length, name=candidate.name) as row:
                row |= Scorer(session, replace(JOBS[job], grid=SHORT_CLIPS[length].grid), args.seeds).score(candidate)


def start_frame(session: Session, args: argparse.Namespace) -> None:
    scorer, density = Scorer(session, JOBS["image"], args.seeds), PRESETS["balanced"][0]
    job, (frames, rows, columns) = scorer.job, scorer.job.grid
    prompt_and_frame = 0, job.prompt_tokens + rows * columns
    with_frame = replace(job.options, protected=(prompt_and_frame,), grid=(frames - 1, rows, columns))
    with session.table("start frame", "The image job at balanced's density, with no guard.") as table, table.guard():
        plain, protected = (scorer.score(candidate_named(f"{density}:0"), x) for x in (job.options, with_frame))
        table.add(frame="not protected", **plain)
        table.add(frame="protected", **protected)
        density = min(1, density + protected["density"] - plain["density"])
        table.add(frame="not protected, for the same work", **scorer.score(candidate_named(f"{density}:0")))


def batching(session: Session, args: argparse.Namespace) -> None:
    job = JOBS["text"].fitted(session)
    note = "dB between two clips of one seed, at guidance 3; inf is the same bits. Rounding: noise rounded to bfloat16."
    with session.table("batching", note) as table:
        for candidate, seed in itertools.product([candidate_named("sdpa"), *args.only], args.seeds):
            with table.row(name=candidate.name, seed=seed) as row:
                samplers = [Sampler(session, replace(job, forwards=count), [seed]) for count in (1, 2, 1)]
                samplers[2].noise = samplers[2].noise.bfloat16().float()
                batched, apart, rounded = (sample_with(candidate, one, job.options)[0] for one in samplers)
                row |= {"one after the other": float(psnr(apart, batched)), "rounding": float(psnr(rounded, batched))}


def audit(session: Session, args: argparse.Namespace) -> None:
    note = (
        "Each head of each call, for the first seed. Within is the share whose audited error is within a third of the "
        "true one. Low, median and high are the 5th, 50th and 95th centile of their ratio."
    )
    with session.table("audit", note) as table:
        jobs = args.jobs or ("turbo", "toy")
        cases = [(job, 1.0) for job in jobs] + [(job, SHARP) for job in jobs if JOBS[job].model == "photo"]
        for (job, q_scale), candidate in itertools.product(cases, args.only):
            with table.row(job=job, q=f"x {q_scale:g}", name=candidate.name) as row:
                if candidate.inputs is None:
                    raise ValueError(f"{candidate.name} has no audit. Give a preset, sla or DENSITY:LIMIT.")
                sampler = Sampler(session, JOBS[job].fitted(session), args.seeds[:1])
                row |= _agreement(*_both_errors(sampler, candidate.inputs, q_scale))


def _both_errors(sampler: Sampler, inputs: Row, q_scale: float) -> tuple[Tensor, Tensor]:
    """The audited error of each head of each call of a dense clip, and its true error on every row."""
    job, true = sampler.job, []
    winnow = SparseRun(inputs, job.options, job.steps, LAYERS)

    def attention_for(step: int, x: Tensor) -> Attention:
        def attention(q: Tensor, k: Tensor, v: Tensor, layer: int) -> Tensor:
            for head in range(q.shape[2]):  # The record has one error for a call, so each head gets a call.
                q_head, k_head, v_head = qkv = [part[:, :, head, None].bfloat16() for part in (q * q_scale, k, v)]
                out = winnow.attend(q_head, k_head, v_head, layer).transpose(1, 2)
                true.append(exact_sample(qkv, job.options, job.tokens).error_of(out).mean())
            return dense(step, x)(q, k, v, layer)

        winnow.run.begin_forward(step, x)
        return attention

    with winnow.run:
        sampler.latent(attention_for)
    return torch.tensor([call.error for call in winnow.run.record.entries]), torch.stack(true).cpu()


def _agreement(audited: Tensor, true: Tensor) -> Row:
    ratio = audited / true
    low, median, high = ratio.nanquantile(ratio.new_tensor([0.05, 0.5, 0.95])).tolist()
    row = {"heads": len(ratio), "audited": float(audited.mean()), "true": float(true.mean())}
    row |= {"worst_true": float(true.max()), "within": float(((ratio - 1).abs() <= 1 / 3).float().mean())}
    return row | {"low": low, "median": median, "high": high}


STUDIES = {study.__name__.replace("_", "-"): study for study in (quality, lengths, start_frame, batching, audit)}
