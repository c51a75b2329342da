"""The `winnow` command as a user runs it."""

import re
import subprocess
import sys

import pytest
from PIL import Image
from processes import without_interpreter

from winnow_attention.cli.find_comfyui import PACK
from winnow_attention.cli.main import main


def test_the_demo_writes_its_pictures_and_prints_time_psnr_and_paths(tmp_path):
    out = tmp_path / "my clips; $HOME"
    environment = without_interpreter()
    command = [sys.executable, PACK / "scripts" / "winnow", "demo", "--steps", "2", "--out", out]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    psnr = dict(re.findall(r"^(\w+) +[\d.]+ s .* PSNR ([\d.]+) dB", done.stdout, re.MULTILINE))
    assert "robably" not in done.stdout  # what it has measured, it does not estimate
    assert 15 < float(psnr["sla"]) < float(psnr["clustered"]) < 100
    assert len(re.findall(r"^[1-9]\d* sparse calls \(int8", done.stdout, re.MULTILINE)) == 2
    with Image.open(out / "report.png") as report:
        assert report.height > 600  # two passes, each with its plots
    with Image.open(out / "comparison.png") as sheet, Image.open(out / "comparison.webp") as animation:
        assert sheet.width == animation.width
        assert animation.n_frames >= 8


@pytest.mark.parametrize("arguments", [[], ["dance"], ["demo", "--steps", "many"]])
def test_a_bad_command_line_gets_one_line_and_status_2(capsys, arguments):
    with pytest.raises(SystemExit) as stopped:
        main(arguments)
    (line,) = capsys.readouterr().err.splitlines()
    assert stopped.value.code == 2
    assert "--help" in line


@pytest.mark.parametrize(
    ("arguments", "said"),
    [(["--steps", "0"], "--steps"), (["--seed", "-1"], "--seed"), (["--out", "a file"], "--out"), ([], "COMFYUI_ROOT")],
)
def test_a_demo_that_cannot_start_says_what_to_change(tmp_path, monkeypatch, capsys, arguments, said):
    (tmp_path / "a file").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COMFYUI_ROOT", str(tmp_path))
    assert main(["demo", *arguments]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert said in line
