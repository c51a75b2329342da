"""The clips benchmark: each study prints one table."""

import argparse
import itertools
from collections import defaultdict
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..cli.bench.candidates import CANDIDATES, QUALITIES, for_call, preset
from .clips.heads import KINDS, kind_of_order, true_error
from .clips.jobs import JOBS
from .clips.planning import RULES, Planning
from .clips.scoring import Scorer, SparseCall, sparsity_named
from .session import Session
from .speed.activations import SHORT_CLIPS
from .speed.calls import measure_calls

STAND_INS = "Both models are small stand-ins. PSNR is in dB against the dense clip, and no step is dense."
SCHEDULES: dict[str, dict[str, Any]] = {
    "4": {"steps": 4},
    "2+2": {"steps": 4, "second_pass": 2},
    "8": {"steps": 8},
    "20": {"steps": 20},
    "20 cached": {"steps": 20, "skipped": (3, 5, 6, 8, 9, 11, 12, 14, 16)},
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--study", nargs="+", choices=STUDIES, default=["quality"], help="(default: quality)")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, help="(default: those that suit the study)")
    parser.add_argument(
        "--only", nargs="+", type=_attention, metavar="NAME", help="for quality: as in winnow bench, or DENSITY:LIMIT"
    )
    parser.add_argument("--steps", nargs="+", choices=SCHEDULES, default=list(SCHEDULES), help="for planning")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2], help="(default: 0 1 2)")


def run(session: Session, args: argparse.Namespace) -> None:
    for name in args.study:
        STUDIES[name](session, args)


def quality(session: Session, args: argparse.Namespace) -> None:
    with session.table("clips", f"{STAND_INS} Audited is the mean error over heads and calls.") as table:
        for job in args.jobs or JOBS:
            scorer = Scorer(session, JOBS[job], args.seeds)
            for name in args.only or (*QUALITIES, "spark-20"):
                with table.row(job=job, name=name) as row:
                    row |= scorer.named(name)


def planning(session: Session, args: argparse.Namespace) -> None:
    note = "balanced. Of rules that plan at the same steps, the first is shown. A * marks a plan made from nothing."
    with session.table("planning", note) as table:
        for job, steps in itertools.product(args.jobs or ("turbo", "toy"), args.steps):
            scorer = Scorer(session, replace(JOBS[job], **SCHEDULES[steps]), args.seeds)
            choices = {rule: Planning.of(scorer.job, rule) for rule in RULES}
            choices["node, from nothing"] = choices["node"].from_nothing()
            if scorer.job.conditions > 1:
                choices["node, on the prompt"] = choices["node"]._replace(on_prompt=True)
            for chosen in dict.fromkeys(choices.values()):
                rule = next(rule for rule in choices if choices[rule] == chosen)
                at = [f"{step}{'*' * (step in chosen.first)}" for step in sorted(chosen.first + chosen.renewed)]
                with table.row(job=job, steps=steps, rule=rule, plans=" ".join(at[:6]) + " ..." * (len(at) > 6)) as row:
                    row |= scorer.sparse(for_call(preset("balanced"), scorer.job.options), chosen)


def orders(session: Session, args: argparse.Namespace) -> None:
    note = (
        "balanced, planning from nothing at every step. The shares of heads by kind, and with an earlier step's kind."
    )
    with session.table("orders", note) as table:
        for job in args.jobs or ("text", "toy"):
            with table.guard(job=job):
                kinds = _kinds_of_order(Scorer(session, JOBS[job], args.seeds))
                for step, now in enumerate(kinds):
                    shares = {kind: now == index for index, kind in enumerate(KINDS)}
                    shares |= {"as_step_0": now == kinds[0], "as_step_1": now == kinds[min(step, 1)]}
                    shares |= {"as_step_before": now == kinds[max(0, step - 1)]}
                    means = {name: float(share.float().mean()) for name, share in shares.items()}
                    table.add(job=job, step=step, **means, by_layer_seed_head=now.tolist())


def _kinds_of_order(scorer: Scorer) -> Tensor:
    """(steps, layers, seeds, heads)"""
    job, found = scorer.job, dict[tuple[int, int], Tensor]()

    def watch(call: SparseCall) -> None:
        assert call.plan.q_order is not None
        found[call.step, call.layer] = kind_of_order(call.plan.q_order, job)

    scorer.sparse(for_call(preset("balanced"), job.options), Planning.of(job, "every 1").from_nothing(), watch)
    return torch.stack(list(found.values())).unflatten(0, (job.steps, -1))


def start_frame(session: Session, args: argparse.Namespace) -> None:
    scorer = Scorer(session, JOBS["image"], args.seeds)
    job, (frames, rows, columns) = scorer.job, scorer.job.grid
    frame = job.prompt_tokens, job.prompt_tokens + rows * columns
    ways: dict[str, dict[str, Any]] = {
        "protected": {"protected": ((0, frame[1]),), "grid": (frames - 1, rows, columns)},
        "its keys protected": {"protected_keys": (frame,)},
    }
    with session.table(
        "start frame", "The image job, with no guard. Below each way to protect the frame, its blocks go to density."
    ) as table:
        for name in ("draft", "balanced"):
            usual = replace(for_call(preset(name), job.options), error_limit=0)
            with table.row(name=name, frame="not protected") as plain:
                plain |= scorer.sparse(usual)
            for way, fields in ways.items() if plain else ():
                with table.row(name=name, frame=way) as protected:
                    protected |= scorer.sparse(replace(usual, **fields))
                if protected:
                    density = min(1, usual.density + max(0, protected["density"] - plain["density"]))
                    with table.row(name=name, frame=f"not protected, density {density:.3f}") as row:
                        row |= scorer.sparse(replace(usual, density=density))


def lengths(session: Session, args: argparse.Namespace) -> None:
    with session.table("lengths", STAND_INS) as table:
        for job, (length, shape) in itertools.product(args.jobs or ("text", "turbo", "toy"), SHORT_CLIPS.items()):
            with table.row(job=job, input=length, name="balanced") as row:
                row |= Scorer(session, replace(JOBS[job], grid=shape.grid), args.seeds).named("balanced")
    measure_calls(session, list(SHORT_CLIPS), ["sdpa", "auto", "balanced"], rounds=3)


def audit(session: Session, args: argparse.Namespace) -> None:
    note = "Each head of each call. Within is the share whose audited error is within a quarter of the true one."
    with session.table(
        "audit", f"{note} Low, median and high are the 5th, 50th and 95th centile of their ratio."
    ) as table:
        for job, name in itertools.product(args.jobs or ("image", "turbo", "toy"), args.only or ["balanced"]):
            with table.row(job=job, name=name) as row:
                audited, true = _both_errors(Scorer(session, JOBS[job], args.seeds), name)
                ratio = audited / true
                centiles = ratio.nanquantile(ratio.new_tensor([0.05, 0.5, 0.95])).tolist()
                row |= {"heads": ratio.numel(), "audited": float(audited.mean()), "true": float(true.mean())}
                row |= {"worst_true": float(true.max()), "within": float(((ratio - 1).abs() <= 0.25).float().mean())}
                row |= dict(zip(("low", "median", "high"), centiles, strict=True))
                row |= {"audited_by_layer_head": audited.mean(1).tolist(), "true_by_layer_head": true.mean(1).tolist()}


def _both_errors(scorer: Scorer, name: str) -> Tensor:
    """Audited, then true: (2, layers, calls and seeds, heads)."""
    job, found = scorer.job, defaultdict[int, list[Tensor]](list)
    if (sparsity := sparsity_named(name)) is None:
        raise ValueError(f"{name} has no audit. Give a preset, sla or DENSITY:LIMIT.")

    def watch(call: SparseCall) -> None:
        assert call.stats.error is not None
        found[call.layer].append(torch.stack([call.stats.error, true_error(call, job.prompt_tokens)]))

    scorer.sparse(for_call(sparsity, job.options), watch=watch)
    return torch.stack([torch.cat(calls, 1) for calls in found.values()], 1)


def _attention(name: str) -> str:
    if sparsity_named(name) is None and name not in CANDIDATES:
        raise argparse.ArgumentTypeError(f"{name!r} is not DENSITY:LIMIT or one of {', '.join(CANDIDATES)}")
    return name


STUDIES = {
    study.__name__.replace("_", "-"): study for study in (quality, planning, orders, start_frame, lengths, audit)
}
