"""The ways in which one of a template's calls can run, and the tensors that it runs on."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from ...cli.bench import baselines
from ...cli.bench.call_options import Attend, CallOptions, Unavailable, heads_first
from ...cli.bench.candidates import USUAL_STEPS
from ...kernels.device.ladder import mode_for
from ...kernels.spec.spans import total
from ...sampling.call import AttentionCall, CallSite, Forward
from ...sampling.record import Route
from ...sampling.routing import Decision
from ...sampling.run import Run
from ...sampling.schedule import Schedule
from ...sampling.settings import NodeInputs, Settings
from ...sampling.tokens import TokenLayout
from .template_sizes import BLOCKS, H3_REFERENCE, Shape

PYTORCH, DENSE, SPARSE, TOP_20 = "sdpa", "dense", "sparse", "kitchen-top20"
RIVALS = ("sage", "kitchen-int8")
SPARSE_FROM, DENSE_UP_TO = 4000, 30000  # tokens; no threshold could lie outside these


def ways(shape: Shape) -> list[str]:
    can_be_sparse = isinstance(shape.tokens, TokenLayout) and shape.keys >= SPARSE_FROM
    in_a_template = any(shape in block for block in BLOCKS.values())
    dense = [PYTORCH, DENSE] * (min(shape.queries, shape.keys) <= DENSE_UP_TO)
    return [*dense, *RIVALS * in_a_template, *[SPARSE] * can_be_sparse, *[TOP_20] * (shape == H3_REFERENCE)]


def start(way: str, shape: Shape) -> Attend:
    """A function for one layer's calls in one run."""
    starts: dict[str, Callable[[CallOptions], Attend]] = {
        PYTORCH: baselines.sdpa,
        DENSE: lambda _: _through_the_node(shape, sparse=False),
        SPARSE: lambda _: _through_the_node(shape, sparse=True),
        TOP_20: partial(_top_20, shape),
        "sage": baselines.sage,
        "kitchen-int8": baselines.kitchen_int8,
    }
    return starts[way](CallOptions())


def tensors(source: Sequence[Tensor], shape: Shape) -> list[Tensor]:
    """The first tokens, heads and channels of the source's q, k and v, which are repeated if they have too few."""
    made = []
    for x, length in zip(source, (shape.queries, shape.keys, shape.keys), strict=True):
        tokens = torch.arange(length, device=x.device) % x.shape[1]
        made.append(x[:, :, : shape.heads, : shape.head_dim].index_select(1, tokens))
    return made


def _through_the_node(shape: Shape, sparse: bool) -> Attend:
    """At the node's defaults, but that the call takes this way whatever its size."""
    settings = Settings.from_inputs(NodeInputs(min_tokens=0))
    sigmas = [1 - step / USUAL_STEPS for step in range(USUAL_STEPS + 1)]
    run = Run(settings, Schedule(settings, sigmas, lambda percent: 1 - percent), layers=1)
    forwards = (run.begin_forward(sigma, torch.zeros(1, 1)) for sigma in sigmas)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        call, site = (
            AttentionCall(q, k, v),
            CallSite(next(forwards) if sparse else Forward(0, None, None), 0, shape.tokens),
        )
        decision = run.route(call, site)
        if not sparse:
            decision = Decision(Route.DENSE, precision=mode_for("auto", q.device))
        out, entry = run.attend(call, site, decision)
        if out is None:
            raise Unavailable(entry.detail or entry.reason)
        return out

    return heads_first(attend)


def _top_20(shape: Shape, options: CallOptions) -> Attend:
    """As ComfyUI's node runs H3: every key before the video is kept, and the audio's queries are dense."""
    assert isinstance(shape.tokens, TokenLayout)
    keys, audio = shape.tokens.spans[-1].stop, total(shape.tokens.spans_of(["audio"]))
    rows = [(keys - audio) // baselines.KITCHEN_BLOCK, -(-keys // baselines.KITCHEN_BLOCK)]
    return baselines.kitchen_sparse(CallOptions(protected=((0, keys),)), topk_ratio=0.2, sink_q=rows)
