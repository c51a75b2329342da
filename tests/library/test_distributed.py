"""Two processes that each hold half of the tokens get the result of one. This file is also their program."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parents[1]))
    import package  # noqa: F401

from numerics import DEVICE, TOLERANCE, error, exact, exact_logits, gaussian, qkv

from winnow_attention import Sparsity, attention, merge_attention
from winnow_attention.kernels.device.ladder import geforce_proxy

pytestmark = pytest.mark.xdist_group("two processes")

RANKS = 2
ULYSSES = {
    "dense": {},
    "fp8": {"precision": "fp8"},
    "sla": {"precision": "int8", "sparsity": Sparsity("sla", 0.4)},
    "clustered": {"precision": "int8", "sparsity": Sparsity(density=0.4, protected=[(0, 20)])},
}


def whole_inputs():
    q, k, v = qkv(600, heads=4, kv_heads=2)
    return q, k + gaussian(64), v  # a mean, which each part of a ring takes off for itself


def exchange(x, split, join):
    """gloo sends from host memory."""
    sent = torch.stack(x.cpu().chunk(RANKS, split))
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent)
    return torch.cat(received.unbind(), join).to(DEVICE)


def ulysses(q, k, v, **options):
    return exchange(attention(*(exchange(x, 1, 2) for x in (q, k, v)), strict=True, **options), 2, 1)


def ring(q, k, v, **options):
    held, parts, rank = torch.stack([k, v]).cpu(), [], dist.get_rank()
    for _ in range(RANKS):
        arriving = torch.empty_like(held)
        transfers = dist.isend(held, (rank + 1) % RANKS), dist.irecv(arriving, (rank - 1) % RANKS)
        parts.append(attention(q, *held.to(DEVICE), return_lse=True, strict=True, **options))
        for transfer in transfers:
            transfer.wait()
        held = arriving
    return merge_attention(*zip(*parts, strict=True))


def main(folder, rank):
    dist.init_process_group("gloo", store=dist.FileStore(str(folder / "store"), RANKS), rank=rank, world_size=RANKS)
    mine = [x.chunk(RANKS, 2)[rank] for x in whole_inputs()]
    results = {f"ulysses {name}": ulysses(*mine, **options) for name, options in ULYSSES.items()}
    for precision in TOLERANCE:
        results[f"ring {precision}"], results[f"ring {precision} lse"] = ring(*mine, precision=precision)
    torch.save(results, folder / str(rank))
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    processes = [subprocess.Popen([sys.executable, __file__, folder, str(rank)]) for rank in range(RANKS)]
    try:
        assert [process.wait(timeout=400) for process in processes] == [0] * RANKS
    finally:
        for process in processes:
            process.kill()
    shares = [torch.load(folder / str(rank)) for rank in range(RANKS)]
    return {name: torch.cat([share[name] for share in shares], 2) for name in shares[0]}


@pytest.mark.parametrize("name", ULYSSES)
def test_exchanging_heads_gives_the_same_bits(results, full_speed, name):
    assert torch.equal(results[f"ulysses {name}"], attention(*whole_inputs(), strict=True, **ULYSSES[name]))


@pytest.mark.parametrize("precision", TOLERANCE)
def test_passing_keys_round_a_ring_gives_the_whole_softmax(results, full_speed, precision):
    q, k, v = whole_inputs()
    out, alone = results[f"ring {precision}"], attention(q, k, v, precision=precision, strict=True)
    assert error(out, exact(q, k, v)) < TOLERANCE[precision] and error(out, alone) < 1.5 * TOLERANCE[precision]
    assert (results[f"ring {precision} lse"] - exact_logits(q, k).logsumexp(3)).abs().max() < 4 * TOLERANCE[precision]


if __name__ == "__main__":
    with geforce_proxy() if os.environ.get("DISABLE_MMA_V3") else contextlib.nullcontext():  # as --geforce sets it
        main(Path(sys.argv[1]), int(sys.argv[2]))
