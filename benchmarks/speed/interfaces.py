"""What the same attention calls cost through the node, `patch_diffusers` and `SamplingRun`, eager and compiled."""

import argparse
import contextlib
import functools
import statistics
from collections.abc import Callable, Iterator
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...cli.bench.call_options import heads_first
from ...cli.bench.measure import now, require_finite
from ...cli.host import start_comfyui
from ...diffusers_adapter.patch import patch_diffusers
from ...kernels.library.ops import empty_out
from ...serving.sampling_run import SamplingRun
from ..session import Row, Session
from .diffusers_step import random_wan, sample
from .model_sizes import FIXED_DENSITY, MODELS, STEPS, ModelSize, served

NOTE = (
    "Wan 1.3B's width and 480p clip, with fewer layers and random weights. A call's cost is a step with Winnow, less a "
    "step of the same model with no Winnow and no self-attention, for each layer. So it holds the hooks, the plans and "
    "the waits. A step is the mean of four, and the median of the rounds. Blocks are compiled with fullgraph=True."
)
HEAD_DIM = 128

_skipped_calls: list[None] = []


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--layers", type=int, choices=range(1, 31), default=4, metavar="N", help="(default: 4)")
    parser.add_argument("--rounds", type=int, choices=range(1, 100), default=3, metavar="N", help="(default: 3)")


def run(session: Session, args: argparse.Namespace) -> None:
    size = (MODELS["wan1.3b"] if session.on_gpu else MODELS["wan1.3b"].tiny())._replace(layers=args.layers)
    backend = "inductor" if session.on_gpu else "aot_eager"
    interfaces: dict[str, Callable[[bool], contextlib.AbstractContextManager[Callable[[], Row]]]] = {
        "node": functools.partial(_node, size),
        "SamplingRun": functools.partial(_own_model, size, session.device, None),
        "diffusers": functools.partial(_diffusers, size, session.device, None),
        "SamplingRun, compiled": functools.partial(_own_model, size, session.device, backend),
        "diffusers, compiled": functools.partial(_diffusers, size, session.device, backend),
    }
    nodes_ms = None
    with session.table("interfaces", NOTE) as table:
        for name, interface in interfaces.items():
            with table.row(name=name) as row:
                for column, attends in (("step ms", True), ("without attention", False)):
                    torch.compiler.reset()
                    _skipped_calls.clear()
                    with interface(attends) as one_pass:
                        _, *passes = (one_pass() for _ in range(1 + args.rounds))  # the first one compiles
                    row[column] = 1000 * statistics.median(figures["seconds"] for figures in passes)
                    row |= {key: passes[-1][key] for key in ("plans", "density") if attends}
                if len(_skipped_calls) != (1 + args.rounds) * STEPS * size.layers:
                    raise RuntimeError("The step without attention still ran some.")
                row["call ms"] = (row["step ms"] - row["without attention"]) / size.layers
                nodes_ms = row["call ms"] if name == "node" else nodes_ms
                row["of the node's"] = nodes_ms and row["call ms"] / nodes_ms
                print(name, row, flush=True)


@torch.library.custom_op("winnow_benchmarks::no_attention", mutates_args=())
def _no_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """It is an op, so that a compiler still makes q, k and v."""
    _skipped_calls.append(None)
    return empty_out(q, v).zero_()


_no_attention.register_fake(lambda q, k, v: empty_out(q, v))


@contextlib.contextmanager
def _node(size: ModelSize, attends: bool) -> Iterator[Callable[[], Row]]:
    """Without `save_vram`, which would change the rest of the step too."""
    start_comfyui()
    from .random_model import RandomModel  # It imports ComfyUI.

    model = RandomModel(size, size.layers)
    if attends:
        yield lambda: model.measure("winnow", save_vram=False)
    else:
        yield lambda: model.measure_with(heads_first(_no_attention))
    model.unload()


@contextlib.contextmanager
def _diffusers(
    size: ModelSize, device: torch.device, backend: str | None, attends: bool
) -> Iterator[Callable[[], Row]]:
    model, sdpa = random_wan(size, device), F.scaled_dot_product_attention
    if backend is not None:
        model.compile_repeated_blocks(fullgraph=True, backend=backend)

    def only_cross_attention(query: Tensor, key: Tensor, value: Tensor, **options: object) -> Tensor:
        return _no_attention(query, key, value) if query.shape == key.shape else sdpa(query, key, value)

    if attends:
        with patch_diffusers(model, **FIXED_DENSITY) as patch:
            yield lambda: sample(model, size) | served(patch.record, size.layers)
    else:
        with mock.patch.object(F, "scaled_dot_product_attention", only_cross_attention):
            yield lambda: sample(model, size)


class Block(nn.Module):
    """A DiT's block, with no conditioning."""

    def __init__(self, size: ModelSize, layer: int) -> None:
        super().__init__()
        dim, self.grid, self.layer = size.config["dim"], size.grid, torch.tensor(layer, device="cpu")
        self.qkv, self.out, self.norm = nn.Linear(dim, 3 * dim), nn.Linear(dim, dim), nn.LayerNorm(dim)
        self.mlp = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, 4 * dim), nn.GELU(), nn.Linear(4 * dim, dim))

    def forward(self, x: Tensor, winnow: SamplingRun | None) -> Tensor:
        q, k, v = self.qkv(self.norm(x)).unflatten(2, (3, -1, HEAD_DIM)).permute(2, 0, 3, 1, 4).unbind()
        out = _no_attention(q, k, v) if winnow is None else winnow.attention(q, k, v, layer=self.layer, grid=self.grid)
        x = x + self.out(out.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


@contextlib.contextmanager
def _own_model(
    size: ModelSize, device: torch.device, backend: str | None, attends: bool
) -> Iterator[Callable[[], Row]]:
    torch.manual_seed(0)
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    with device:
        blocks = [Block(size, layer).to(dtype) for layer in range(size.layers)]
        noise = torch.randn(1, size.tokens, size.config["dim"], dtype=dtype)
    for block in blocks if backend is not None else ():
        block.compile(fullgraph=True, backend=backend)

    def one_pass() -> Row:
        latent, step_ends = noise, []
        with SamplingRun(STEPS, size.layers, **FIXED_DENSITY) if attends else contextlib.nullcontext() as winnow:
            for step in range(STEPS):
                if winnow is not None:
                    winnow.begin_forward(step, latent)
                velocity = latent
                for block in blocks:
                    velocity = block(velocity, winnow)
                latent = latent - velocity / STEPS
                step_ends.append(now(device))
        require_finite(latent)
        seconds = (step_ends[-1] - step_ends[0]) / (STEPS - 1)
        return {"seconds": seconds} | ({} if winnow is None else served(winnow.record, size.layers))

    yield one_pass
