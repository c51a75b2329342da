"""The capture format: what is written is read, and anything else is refused in one line."""

import json
import os
import sys
from dataclasses import fields, replace
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

from winnow_attention.patches.capture_file import Capture, read_capture, write_capture
from winnow_attention.sampling.settings import PROTECTED_KINDS

PACKED = torch.randn(2, 12, 8, 4, generator=torch.Generator().manual_seed(0)).bfloat16().transpose(1, 2)
TENSORS = {"q": PACKED[:, :4], "k": PACKED[:, 4:6], "v": PACKED[:, 6:], "mask": torch.arange(12).view(1, 1, 1, 12) > 0}
# Version 1 as it was released. Files like this are on users' disks.
METADATA = {
    "format": "winnow-capture",
    "version": "1",
    "scale": "0.25",
    "spans": '[[0, 2, "text"], [2, 3, "audio"], [9, 12, "reference"]]',
    "grid": "[1, 2, 3]",
    "may_quantize": "false",
    "family": '"Flux"',
    "model": '"Flux"',
    "layer": "3",
    "layers": "57",
    "step": "1",
    "steps": "20",
    "source_batch": "2",
    "source_heads": "24",
}
CAPTURE = Capture(**TENSORS, **{name: json.loads(text) for name, text in list(METADATA.items())[2:]})


def by_hand(path, **changes):
    """A file as the docs specify it. A change to None leaves that part out."""
    parts = {name: part for name, part in (TENSORS | METADATA | changes).items() if part is not None}
    tensors = {name: part.contiguous().clone() for name, part in parts.items() if isinstance(part, torch.Tensor)}
    save_file(tensors, path, {name: part for name, part in parts.items() if isinstance(part, str)})
    return path


def assert_same(found, due):
    for field in fields(Capture):
        ours, theirs = getattr(found, field.name), getattr(due, field.name)
        assert torch.equal(ours, theirs) if isinstance(theirs, torch.Tensor) else ours == theirs, field.name


def refusal(path):
    with pytest.raises(ValueError) as caught:
        read_capture(path)
    (line,) = str(caught.value).splitlines()
    assert line.startswith(str(path))
    return line.removeprefix(str(path))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "call.safetensors"


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    path = tmp_path_factory.mktemp("captures") / "call.safetensors"
    write_capture(CAPTURE, path)
    return path


@pytest.mark.parametrize("capture", [CAPTURE, Capture(*[torch.ones(1, 1, 3, 2)] * 3)], ids=["full", "bare"])
def test_a_capture_comes_back_as_it_went_in_a_file_of_the_size_foretold(path, capture):
    write_capture(capture, path)
    assert_same(read_capture(path), capture)
    assert 0 <= capture.file_bytes - path.stat().st_size <= 1024
    assert os.listdir(path.parent) == [path.name]


def test_version_1_is_read_whatever_has_been_added_to_it(path):
    capture = read_capture(by_hand(path, novelty="anything", extra=torch.zeros(3)))
    assert_same(capture, CAPTURE)
    assert [capture.protected(kinds) for kinds in PROTECTED_KINDS.values()] == [((0, 3), (9, 12)), ((0, 3),), ()]


def test_a_file_gets_the_usual_permissions(written, path):
    path.touch()
    assert written.stat().st_mode == path.stat().st_mode


def test_a_taken_name_is_left_as_it_is(path):
    path.write_text("mine")
    with pytest.raises(FileExistsError):
        write_capture(CAPTURE, path)
    assert (os.listdir(path.parent), path.read_text()) == ([path.name], "mine")


def test_a_drive_without_hard_links_takes_a_capture(path, monkeypatch):
    monkeypatch.setattr(os, "link", mock.Mock(side_effect=PermissionError))  # as on exFAT and many cloud mounts
    write_capture(CAPTURE, path)
    assert_same(read_capture(path), CAPTURE)


def test_an_interrupt_leaves_nothing_behind(path, monkeypatch):
    def interrupt(_):
        assert not path.exists()
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        write_capture(CAPTURE, path)
    assert not os.listdir(path.parent)


def test_other_files_are_named_for_what_they_are(path):
    assert "does not exist" in refusal(path)
    assert "is a folder" in refusal(path.parent)
    assert "Update Winnow" in refusal(by_hand(path, version="2", q=None, spans="{}"))
    assert "not a Winnow capture" in refusal(by_hand(path, format="pt"))
    save_file({"weight": torch.zeros(2)}, path)
    assert "not a Winnow capture" in refusal(path)
    for content in (b"\x89PNG\r\n\x1a\n" * 9, bytes(100), (10**5).to_bytes(8, "little") + b"[" * 10**5):
        path.write_bytes(content)
        assert "not a Winnow capture" in refusal(path)


@pytest.mark.skipif(sys.platform == "win32", reason="needs sparse files")
def test_a_model_too_large_for_any_memory_is_refused_from_its_header(path):
    header = json.dumps({"weight": {"dtype": "U8", "shape": [2**40], "data_offsets": [0, 2**40]}}).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header)
    os.truncate(path, 8 + len(header) + 2**40)
    try:
        assert "not a Winnow capture" in refusal(path)
    finally:
        path.unlink()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"version": None}, "version"),
        ({"version": "1.0"}, "version"),
        ({"k": None}, "no tensor k"),
        ({"q": TENSORS["q"][0]}, "its q"),
        ({"q": TENSORS["q"][:, :, :0]}, "its q"),
        ({"v": TENSORS["v"].int()}, "its v"),
        ({"v": TENSORS["v"][:, :, 1:]}, "do not fit"),
        ({"k": TENSORS["k"].half()}, "do not fit"),
        ({"mask": TENSORS["mask"][..., 1:]}, "do not fit"),
        ({"scale": "NaN"}, "scale"),
        ({"spans": '[[0, 6, "smell"]]'}, "spans"),
        ({"spans": '[[9, 15, "text"]]'}, "spans"),
        ({"spans": '[[0, 3, "text"], [2, 5, "audio"]]'}, "spans"),
        ({"grid": "[2, 2, 3]"}, "grid"),
        ({"grid": "[-1, -2, 3]"}, "grid"),
        ({"layer": "true"}, "layer"),
        ({"family": "Flux"}, "family"),
        ({"source_heads": "3"}, "source_heads"),
    ],
)
def test_parts_that_disagree_are_refused_by_name(path, changes, cause):
    line = refusal(by_hand(path, **changes))
    assert cause in line and "damaged" in line


def test_what_could_not_be_read_cannot_be_made():
    with pytest.raises(ValueError, match="grid"):
        replace(CAPTURE, grid=(9, 9, 9))


@settings(max_examples=40)
@given(st.floats(0, 1, exclude_max=True))
def test_a_file_that_is_cut_off_anywhere_says_so(written, share):
    whole, cut = written.read_bytes(), written.with_name("cut")
    cut.write_bytes(whole[: int(share * len(whole))])
    assert "cut off" in refusal(cut)


@settings(max_examples=100)
@given(st.dictionaries(st.integers(0, 600), st.sampled_from(b'019-.e"[]{},:\\\n\0\xff'), min_size=1, max_size=3))
def test_a_damaged_header_gives_a_capture_or_one_line(written, damage):
    content, damaged = bytearray(written.read_bytes()), written.with_name("damaged")
    for place, byte in damage.items():
        content[place] = byte
    damaged.write_bytes(content)
    try:
        assert read_capture(damaged).q.shape == CAPTURE.q.shape
    except ValueError:
        assert "Winnow" in refusal(damaged)


@pytest.mark.parametrize(
    ("release", "sums"),
    [
        ("registry_release", [22.984902, 404.312784, -251.235388]),
        ("compare_release", [22.984816, 404.312732, -251.233219]),
        ("save_vram_release", [22.984902, 404.312784, -251.235388]),
    ],
)
def test_a_capture_that_a_release_saved_opens_whole(release, sums):
    """The node wrote this file, in format 1. Never edit it: add others."""
    capture = read_capture(Path(__file__).parents[1] / "fixtures" / release / "capture.safetensors")
    fields = vars(capture).copy()
    tensors = [fields.pop(name) for name in "qkv"]
    assert {(x.shape, x.dtype) for x in tensors} == {((1, 2, 24, 128), torch.float32)}
    assert [float(x.double().sum()) for x in tensors] == pytest.approx(sums)
    place = {"layer": 3, "layers": 8, "step": 1, "steps": 2, "source_batch": 1, "source_heads": 2}
    call = {"mask": None, "scale": None, "spans": (), "grid": (1, 4, 6), "may_quantize": True}
    assert fields.items() >= (place | call | {"family": "Wan", "model": "WanModel"}).items()
