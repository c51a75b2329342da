"""The manual's examples and commands: two processes on gloo, under diffusers' own context parallelism."""

import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from manual_examples import COMMANDS, ONE_GPU, run_example
from numerics import error
from processes import without_interpreter
from tiny_diffusers import LAYERS, sparse_calls

HERE = Path(__file__).parent
pytestmark = [
    pytest.mark.xdist_group("torchrun"),
    pytest.mark.skipif(sys.platform != "linux", reason="the loopback interface is named as on Linux"),
]


def launch(commands, folder):
    """What each of the two ranks saved."""
    variables = {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(HERE.parent)}
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1"]
    lines = [[*torchrun, *command.split(), HERE / "rank.py", folder] for command in commands]
    launchers = [subprocess.Popen(line, cwd=folder, env=without_interpreter(**variables)) for line in lines]
    try:
        assert [launcher.wait(300) for launcher in launchers] == [0] * len(commands)
    finally:
        for launcher in launchers:
            launcher.terminate()
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.fixture(scope="module", params=["one machine", pytest.param("two machines", marks=pytest.mark.exhaustive)])
def ranks(request, tmp_path_factory):
    one_machine, *two_machines = COMMANDS
    with socket.create_server(("127.0.0.1", 0)) as unused:
        address = f"127.0.0.1 --master-port {unused.getsockname()[1]}"
    commands = [one_machine] if request.param == "one machine" else [c.replace("FIRST", address) for c in two_machines]
    return launch(commands, tmp_path_factory.mktemp("ranks"))


def test_the_manuals_first_example_is_sparse_after_step_0_and_prints_its_error(capsys):
    names = run_example(ONE_GPU)
    assert {call.step for call in sparse_calls(names["patch"])} == {1} and names["video"].isfinite().all()
    assert "Audited error" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["wan", "ltx", "minimax_h3"])
def test_ulysses_gives_the_single_process_result_with_one_head_on_each_rank(ranks, name):
    for result in (rank[name] for rank in ranks):
        assert error(result["split"], result["alone"]) < 0.02 * error(result["dense"], result["alone"])
        assert result["calls"] and all(heads == 1 and density < 1 for heads, density, *_ in result["calls"])


def test_flux_text_is_protected_where_ulysses_has_put_it(ranks):
    for result in (rank["flux"] for rank in ranks):
        assert error(result["split"], result["dense"]) < 2e-5
        assert [protected for *_, protected in result["calls"]] == [((0, 3), (129, 132), (246, 258))] * LAYERS


def test_ring_attention_runs_dense_and_says_so(ranks):
    for result in (rank["ring"] for rank in ranks):
        assert error(result["split"], result["dense"]) < 2e-5 and result["calls"] == []
        assert sum("Ring attention splits the keys" in warning for warning in result["warnings"]) == 1
