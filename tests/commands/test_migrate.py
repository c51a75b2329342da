"""`winnow migrate`, on files as people really have them."""

import json
import os
import struct
import subprocess
import sys
import zlib
from pathlib import Path
from random import Random

import av
import pytest
from PIL import Image, ImageFile
from PIL.PngImagePlugin import PngInfo

from winnow_attention import migrate_workflow
from winnow_attention.cli.find_comfyui import PACK
from winnow_attention.cli.main import main
from winnow_attention.migration.parsing import MAX_BYTES

LEGACY = Path(__file__).parents[1] / "fixtures" / "legacy"
UI, API = (
    json.loads((LEGACY / f"{name}.json").read_bytes()) for name in ("sla_short_list_ui", "sla_after_backend_api")
)
UI["extra"] = {"author's note": "vidéo 视频"}


@pytest.fixture
def migrate(capsys, tmp_path):
    """Runs the command on a file with these bytes, and gives its status, output and notes."""

    def run(data, *arguments):
        source = tmp_path / "my workflow; $HOME.json"
        source.write_bytes(data)
        status = main(["migrate", str(source), *map(str, arguments)])
        assert source.read_bytes() == data
        return status, *capsys.readouterr()

    return run


def png(tmp_path, frames=1, **texts):
    info, images = PngInfo(), [Image.new("RGB", (8, 8), (50 * n, 0, 0)) for n in range(frames)]
    for key, value in texts.items():
        if frames > 1:  # as ComfyUI's Save Animated PNG does
            info.add(b"comf", f"{key}\0{json.dumps(value)}".encode(), after_idat=True)
        else:
            info.add_text(key, json.dumps(value), zip=key == "prompt")
    images[0].save(tmp_path / "image.png", pnginfo=info, save_all=frames > 1, append_images=images[1:])
    return (tmp_path / "image.png").read_bytes()


def webp(folder, **tags):
    """As ComfyUI's Save Animated WEBP writes it."""
    exif, frames = Image.Exif(), [Image.new("RGB", (16, 16), colour) for colour in ("red", "blue")]
    exif.update({0x0110 - index: f"{key}:{json.dumps(value)}" for index, (key, value) in enumerate(tags.items())})
    frames[0].save(folder / "clip.webp", save_all=True, append_images=frames[1:], exif=exif)
    return (folder / "clip.webp").read_bytes()


def video(path, codec, texts, **options):
    with av.open(str(path), "w", options=options) as file:
        file.metadata.update(texts)
        stream = file.add_stream(codec, rate=8)
        stream.width = stream.height = 16
        for frame in (av.VideoFrame.from_image(Image.new("RGB", (16, 16))), None):
            file.mux(stream.encode(frame))
    return path.read_bytes()


def mp4(folder, **tags):
    texts = {key: json.dumps(value) for key, value in tags.items()}
    return video(folder / "clip.mp4", "h264", texts | {"comment": "my clip"}, movflags="use_metadata_tags")


def webm(folder, **tags):
    return video(folder / "clip.webm", "libvpx-vp9", {key: json.dumps(value) for key, value in tags.items()})


def helper_suite_mp4(folder, **tags):
    """VideoHelperSuite writes one comment, in which the prompt is JSON text and the workflow is not."""
    comment = {key: json.dumps(value) if key == "prompt" else value for key, value in tags.items()}
    return video(folder / "clip.mp4", "h264", {"comment": json.dumps(comment)})


def twice_encoded_mp4(folder, **tags):
    """As VideoHelperSuite wrote it for some months: JSON text inside JSON text."""
    return mp4(folder, **{key: json.dumps(value) for key, value in tags.items()})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_json_goes_to_standard_output_and_notes_to_standard_error_whatever_the_encoding(migrate, encoding):
    status, out, err = migrate(json.dumps(UI, indent=1, ensure_ascii=False).replace("\n", "\r\n").encode(encoding))
    due = migrate_workflow(UI)
    assert status == 0 and json.loads(out) == due.workflow != UI
    assert err.splitlines() == [*due.notes, "Converted 1 node."]


def test_core_nodes_and_aliases_are_converted_on_request(migrate):
    forked = json.dumps(API).replace("H3SLAAttention", "My Fork").encode()

    def types(*arguments):
        return [node["class_type"] for node in json.loads(migrate(forked, *arguments)[1]).values()][1:3]

    assert types() == ["ModelAttentionBackend", "My Fork"]
    assert types("--core") == ["WinnowAttention", "My Fork"]
    assert types("--alias", "My Fork = H3SLAAttention") == ["ModelAttentionBackend", "WinnowAttention"]


@pytest.mark.parametrize("frames", [1, 3])
def test_a_png_gives_its_workflow_or_else_its_prompt(migrate, tmp_path, frames):
    assert json.loads(migrate(png(tmp_path, frames, prompt=API, workflow=UI))[1]) == migrate_workflow(UI).workflow
    assert json.loads(migrate(png(tmp_path, frames, prompt=API))[1]) == migrate_workflow(API).workflow


@pytest.mark.parametrize("clip", [webp, mp4, webm, helper_suite_mp4, twice_encoded_mp4])
def test_a_video_gives_its_workflow_or_else_its_prompt_or_else_a_clear_error(migrate, tmp_path, clip):
    whole = clip(tmp_path, prompt=API, workflow=UI)
    assert json.loads(migrate(whole)[1]) == migrate_workflow(UI).workflow
    assert json.loads(migrate(clip(tmp_path, prompt=API))[1]) == migrate_workflow(API).workflow
    for data, cause in ((clip(tmp_path), "holds no workflow"), (whole[:30], "cut off or damaged")):
        status, out, err = migrate(data)
        assert (status, out, len(err.splitlines())) == (2, "", 1) and cause in err


@pytest.mark.parametrize("clip", [mp4, webm])
def test_a_title_that_is_not_utf_8_does_not_hide_the_workflow(migrate, tmp_path, clip):
    before, after = clip(tmp_path, workflow=UI, title="my cafe").split(b"my cafe")
    status, out, _ = migrate(before + "my café".encode("latin-1") + after)
    assert status == 0 and json.loads(out) == migrate_workflow(UI).workflow


@pytest.mark.parametrize(("text", "status", "words"), [(UI, 0, "Converted 1 node"), (None, 2, "holds no workflow")])
def test_a_huge_picture_is_read_without_decoding_it(migrate, monkeypatch, text, status, words):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    monkeypatch.delattr(ImageFile.ImageFile, "load")
    chunks = [chunk(b"IHDR", struct.pack(">IIBBBBB", 10**5, 10**5, 8, 2, 0, 0, 0)), chunk(b"IDAT", b"no pixels")]
    chunks += [chunk(b"tEXt", b"workflow\0" + json.dumps(text).encode())] * bool(text)
    result = migrate(b"\x89PNG\r\n\x1a\n" + b"".join(chunks) + chunk(b"IEND", b""))
    assert result[0] == status and words in result[2]


def test_a_webp_whose_size_is_damaged_still_gives_its_workflow(migrate, tmp_path):
    data = bytearray(webp(tmp_path, workflow=UI))
    data[26] = 0xB8  # the canvas is now 12 million pixels wide
    assert json.loads(migrate(bytes(data))[1]) == migrate_workflow(UI).workflow


@pytest.mark.parametrize("picture", [png, webp])
def test_a_picture_damaged_anywhere_gives_its_workflow_or_one_line(migrate, tmp_path, picture):
    whole, random = picture(tmp_path, prompt={"1": API["1"]}), Random(0)
    for place in range(len(whole)):
        for data in (whole[:place], whole[:place] + random.randbytes(1) + whole[place + 1 :]):
            status, out, err = migrate(data)
            assert (status == 0 and json.loads(out)) or (status, out, len(err.splitlines())) == (2, "", 1)


def test_the_command_converts_a_video_without_importing_torch(tmp_path):
    mp4(tmp_path, workflow=UI)
    command = [sys.executable, "-X", "importtime", PACK / "scripts" / "winnow", "migrate", tmp_path / "clip.mp4"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "Converted 1 node." in imported and "av" in imported and "torch" not in imported


BAD = {
    "it is empty": lambda folder: b"",
    "line 1, column": lambda folder: json.dumps(UI).encode()[:200],
    "not UTF-8 or UTF-16": lambda folder: b"\xff\xd8\xff\xe0 a JPEG",
    "nested too deeply": lambda folder: b"[" * 200_000,
    "larger than the limit": lambda folder: b" " * (MAX_BYTES + 1),
    "workflow": lambda folder: b'{"name": "a package"}',
    "holds no workflow": png,
    "cut off or damaged": lambda folder: png(folder, workflow=UI)[:300],
}


@pytest.mark.parametrize("cause", BAD)
def test_what_is_no_workflow_gets_one_line_and_nothing_is_written(migrate, tmp_path, cause):
    status, out, err = migrate(BAD[cause](tmp_path), "-o", tmp_path / "out.json")
    (line,) = err.splitlines()
    assert (status, out) == (2, "") and cause in line.partition("$HOME.json: ")[2]
    assert not (tmp_path / "out.json").exists()


def test_a_missing_file_or_an_empty_folder_gets_one_line(capsys, tmp_path):
    for path, cause in ((tmp_path / "absent.json", "cannot be read"), (tmp_path, "has no JSON")):
        assert main(["migrate", str(path), "-o", str(tmp_path / "out")]) == 2
        (line,) = capsys.readouterr().err.splitlines()
        assert str(path) in line and cause in line


def files_in(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "wan").mkdir()
    (tmp_path / "wan" / "clip.json").write_text(json.dumps(UI))
    (tmp_path / "clip.json").write_text(json.dumps(API))
    (tmp_path / "plain.JSON").write_text('{"nodes": []}')
    (tmp_path / "notes.txt").write_text("not a workflow")
    mp4(tmp_path, workflow=UI)
    return tmp_path


def test_a_folder_is_converted_into_another_with_the_same_layout_and_a_bad_file_stops_nothing(folder, capsys):
    before = files_in(folder)
    for status in (0, 2):  # the second run also finds the results of the first inside the folder
        assert main(["migrate", str(folder), "-o", str(folder / "new")]) == status
        written = {name: json.loads(data) for name, data in files_in(folder / "new").items()}
        ui, api = (migrate_workflow(each).workflow for each in (UI, API))
        assert written == {"clip.json": api, "clip.mp4.json": ui, "wan/clip.json": ui}
        out, err = capsys.readouterr()
        assert out == "" and "plain.JSON: Converted 0 nodes." in err and ("a.json: It is not" in err) == bool(status)
        (folder / "a.json").write_text("{")
    assert before.items() <= files_in(folder).items()


def test_several_files_go_to_a_folder_unless_one_would_replace_an_input_or_another_result(folder, capsys):
    (folder / "linked").mkdir()
    os.link(folder / "clip.json", folder / "linked" / "clip.mp4.json")
    before = files_in(folder)
    for inputs, output, cause in (
        (["clip.json", "clip.mp4"], None, "Name a folder"),
        (["clip.json", "clip.mp4"], "notes.txt", "need a folder"),
        (["clip.mp4", "clip.json"], ".", "is the original"),
        (["clip.mp4", "clip.json"], "linked", "is the original"),
        (["wan"], "wan", "is the original"),
        (["clip.json", "wan/clip.json"], "new", "would both become"),
    ):
        option = ["-o", str(folder / output)] if output else []
        assert main(["migrate", *(str(folder / name) for name in inputs), *option]) == 2
        assert cause in capsys.readouterr().err and files_in(folder) == before
    assert main(["migrate", str(folder / "clip.json"), str(folder / "clip.mp4"), "-o", str(folder / "new")]) == 0
    assert set(files_in(folder / "new")) == {"clip.json", "clip.mp4.json"}


def test_the_output_is_written_whole_or_not_at_all_and_never_over_the_original(migrate, tmp_path, monkeypatch):
    data, out = json.dumps(UI).encode(), tmp_path / "out.json"
    assert migrate(data, "-o", out)[:2] == (0, "")
    assert json.loads(out.read_bytes()) == migrate_workflow(UI).workflow
    assert "is the original" in migrate(data, "-o", tmp_path / "." / "my workflow; $HOME.json")[2]
    assert "no JSON file" in migrate(data, "-o", tmp_path / "out.png")[2]
    assert "was not written" in migrate(data, "-o", tmp_path / "absent" / "out.json")[2]

    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    out.write_text("what was there")
    monkeypatch.setattr(os, "fsync", full_disk)
    status, _, err = migrate(data, "-o", out)
    assert status == 2 and "No space left" in err
    assert out.read_text() == "what was there" and len(list(tmp_path.iterdir())) == 2
