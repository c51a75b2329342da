"""WinnowCapture: what it saves, where, and when it stops."""

import os
import shlex
import sys

import pytest
import torch
from tiny_sampling import on_top, tiny_of
from torch._dynamo.testing import CompileCounterWithBackend
from workflow_parts import compiled, denoised, noise, with_override, with_replaced_block

from winnow_attention.patches.call import ComfyCall
from winnow_attention.patches.capture_file import Capture, read_capture
from winnow_attention.sampling.tokens import TokenLayout

HEADS, TOKENS, HEAD_DIM = 2, 264, 128  # of the toy's clip


@pytest.fixture
def output(comfyui, tmp_path):
    import folder_paths

    before = folder_paths.get_output_directory()
    (tmp_path / "output").mkdir()
    folder_paths.set_output_directory(str(tmp_path / "output"))
    yield tmp_path / "output"
    folder_paths.set_output_directory(before)


@pytest.fixture
def node(output):
    from winnow_attention.nodes import WinnowCapture

    return WinnowCapture


@pytest.fixture
def said(winnow_log):
    return lambda: [line for line in winnow_log() if line.startswith("Winnow Capture")]


@pytest.fixture
def call_megabytes(tensor_options):
    return 3 * HEADS * TOKENS * HEAD_DIM * tensor_options["dtype"].itemsize / 1e6


@pytest.fixture
def wan(comfyui, tensor_options):
    """Two layers, and quicker than the toy."""
    return tiny_of("Wan Camera", tensor_options["dtype"])


def files(output):
    return sorted(path for path in output.rglob("*") if path.is_file())


def captures(output):
    return [read_capture(path) for path in files(output)]


def places(output):
    return [(capture.step, capture.layer) for capture in captures(output)]


def test_saved_workflows_keep_their_order(node):
    names = [name for part in ("required", "optional") for name in node.INPUT_TYPES()[part]]
    assert names == ["model", "layers", "steps", "filename_prefix", "max_megabytes"]


def test_the_defaults_save_four_calls_change_no_bit_and_say_how_to_bench(node, toy, output, said):
    assert torch.equal(toy.sample(node.execute(toy.model)[0], steps=3), toy.sample(toy.model, steps=3))
    assert places(output) == [(1, 1), (1, 6), (2, 1), (2, 6)]
    assert files(output)[0] == output / "winnow" / "capture_00001_step01_layer01.safetensors"
    first = captures(output)[0]
    assert (first.q.shape, first.grid, first.family) == ((1, HEADS, TOKENS, HEAD_DIM), (3, 8, 11), "Wan")
    assert (first.model, first.layers, first.steps) == ("WanModel", 8, 3)
    (line,) = said()
    _, script, command, *paths = shlex.split(line.partition("run: ")[2], posix=os.name != "nt")
    assert os.path.isfile(script) and (command, paths) == ("bench", list(map(str, files(output))))


def test_under_cfg_the_file_holds_the_prompts_own_call(node, wan, output):
    def watch(winnow, backend, q, k, v, **kwargs):
        seen.append((kwargs["transformer_options"]["cond_or_uncond"], q.cpu(), k.cpu(), v.cpu()))
        return winnow(backend, q, k, v, **kwargs)

    seen, model = [], tiny_of("Wan Phantom", wan.model.model_dtype()).model
    positive, negative = ([[noise(1, 7, 32, seed=seed), {}]] for seed in (1, 2))
    model = on_top(node.execute(model, "1", "0")[0], watch)
    denoised(model, torch.zeros(2, 16, 2, 8, 8), positive, negative, steps=1, cfg=2.0)
    conditions, *tensors = seen[2]  # after the first layer's two calls
    (capture,) = captures(output)
    assert (conditions, capture.source_batch) == ([1, 0], 4)
    for saved, given in zip((capture.q, capture.k, capture.v), tensors, strict=True):
        assert torch.equal(saved.transpose(1, 2).flatten(2), given[2:3])


@pytest.mark.parametrize("place", ["before", "after"])
def test_beside_attention_and_emphasis_it_saves_their_spans_and_bias(node, output, tensor_options, place):
    from winnow_attention.nodes import WinnowEmphasis
    from winnow_attention.patches.install import last_record

    def others(model):
        return WinnowEmphasis.execute(flux.patch(model, density=0.5), text=1.5, audio=0.0, reference=0.0)[0]

    def ours(model):
        return node.execute(model, "", "")[0]

    flux = tiny_of("Flux", tensor_options["dtype"])
    model = others(ours(flux.model)) if place == "before" else ours(others(flux.model))
    assert torch.equal(flux.sample(model), flux.sample(others(flux.model)))
    assert [capture.tokens for capture in captures(output)] == [
        entry.token_layout for entry in last_record(model).entries
    ]
    last = captures(output)[-1]
    ((start, stop),) = last.protected(["text"])
    assert last.mask.flatten().tolist() == [1.5 * (start <= key < stop) for key in range(last.k.shape[2])]


def test_another_override_acts_and_a_block_patchs_own_attention_is_not_saved(node, toy, output):
    def patched(model):
        return with_override(with_replaced_block(model))

    assert torch.equal(
        toy.sample(patched(node.execute(toy.model, "1", "0")[0]), steps=1), toy.sample(patched(toy.model), steps=1)
    )
    (capture,) = captures(output)
    assert not torch.equal(capture.q, capture.v)  # as they are in the patch's calls


def test_two_nodes_both_save_and_a_sampler_that_evaluates_twice_saves_once(node, wan, output):
    model = node.execute(node.execute(wan.model, "0", "", "a")[0], "-1", "-1", "b")[0]
    wan.sample(model, steps=2, sampler="heun")
    assert places(output) == [(0, 0), (1, 0), (1, 1)]


@pytest.mark.exhaustive
def test_a_compiled_model_is_captured_from_one_whole_graph(node, wan, output):
    torch._dynamo.reset()
    counter = CompileCounterWithBackend("eager")
    wan.sample(compiled(node.execute(wan.model, "1", "1")[0], counter, fullgraph=True), steps=2)
    assert (places(output), counter.frame_count) == ([(1, 1)], 1)


def test_the_limit_spans_runs_until_files_are_deleted(node, toy, output, said, call_megabytes):
    model = node.execute(toy.model, "0-1", "0", max_megabytes=3.5 * call_megabytes)[0]
    for total in (2, 3, 3):
        toy.sample(model, steps=1)
        assert len(files(output)) == total
    assert ["stopped at max_megabytes" in line for line in said()] == [False, True, True]
    files(output)[0].unlink()
    toy.sample(model, steps=1)
    assert [path.name[8:13] for path in files(output)] == ["00001", "00002", "00003"]
    assert all(capture.q.shape[1] == HEADS for capture in captures(output))


def test_of_a_call_larger_than_the_limit_the_heads_that_fit_are_saved(node, toy, output, said, call_megabytes):
    model = toy.model
    for prefix, calls in (("none", 0.4), ("some", 0.9), ("whole", 1.1)):
        model = node.execute(model, "", "", prefix, calls * call_megabytes)[0]
    toy.sample(model, steps=1)
    some, whole = captures(output)
    assert torch.equal(some.v, whole.v[:, :1]) and some.source_heads == HEADS
    assert "saved nothing. It stopped at max_megabytes" in said()[0] and "1 of the 2 heads" in said()[1]


def test_heads_are_cut_by_whole_groups_with_their_masks():
    from winnow_attention.patches.capture.recorder import heads_within

    capture = Capture(noise(1, 6, 64, 32, seed=0), *[noise(1, 3, 64, 32, seed=1)] * 2, noise(1, 6, 1, 64, seed=2))
    part = heads_within(capture, capture.file_bytes - 1)
    assert [x.shape[1] for x in (part.q, part.k, part.v, part.mask)] == [4, 2, 2, 4]


def test_an_expanded_mask_is_saved_at_its_real_size():
    from winnow_attention.patches.capture.recorder import prompts_item

    x, bias = noise(2, 16, 8, seed=0), noise(2, 1, 16, seed=1)
    capture = prompts_item(ComfyCall(x, x, x, 2, bias.expand(2, 16, 16)), TokenLayout(), {"cond_or_uncond": [1, 0]})
    assert torch.equal(capture.mask, bias[1:, None])


def test_a_name_that_is_taken_during_the_pass_is_left_alone(node, wan, output):
    def rival(winnow, backend, *args, **kwargs):
        if files(output) and not taken.exists():
            taken.write_text("mine")
        return winnow(backend, *args, **kwargs)

    taken = output / "x_00001_step00_layer01.safetensors"
    wan.sample(on_top(node.execute(wan.model, "", "", "x")[0], rival))
    assert taken.read_text() == "mine"
    assert read_capture(output / "x_00002_step00_layer01.safetensors").layer == 1


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on the size of files")
def test_a_disk_that_takes_no_more_leaves_no_file_one_line_and_the_same_render(node, wan, output, said):
    import resource

    due, model = wan.sample(wan.model), node.execute(wan.model, "", "", "x")[0]
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, before[1]))
    try:
        result = wan.sample(model)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert torch.equal(result, due) and not os.listdir(output)
    (line,) = said()
    assert "could not save step 0, layer 0" in line and "too large" in line


@pytest.mark.parametrize(
    ("layers", "steps", "why"), [("9", "0", "layers, which are 0 to 1"), ("0", "5", "steps, which are 0 to 0")]
)
def test_lists_that_name_nothing_are_reported(node, wan, output, said, layers, steps, why):
    wan.sample(node.execute(wan.model, layers, steps)[0])
    assert why in said()[0] and not os.listdir(output)


BAD_PREFIXES = [
    "",
    "..",
    "../x",
    "a/../../x",
    "..\\x",
    "/tmp/x",
    "\\\\host\\x",
    "C:x",
    "C:\\x",
    "a/",
    "a\0",
    "a\nb",
    "a?",
]
BAD_PREFIXES += ["%date%", "nul/x", "a./x", "\ud800", "x" * 300]


@pytest.mark.parametrize(
    "inputs", [{"layers": "3-x"}, {"steps": "5-2"}, *({"filename_prefix": text} for text in BAD_PREFIXES)], ids=ascii
)
def test_bad_text_is_refused_by_name_when_queued_and_when_linked(node, wan, inputs):
    (name,) = inputs
    assert node.validate_inputs(**inputs).startswith(name)
    with pytest.raises(ValueError, match=name):
        node.execute(wan.model, **inputs)


@pytest.mark.parametrize("limit", [0, -1, float("nan"), "9"])
def test_a_linked_limit_must_be_a_size(node, wan, limit):
    with pytest.raises(ValueError, match="max_megabytes"):
        node.execute(wan.model, max_megabytes=limit)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows lets few users make a link")
def test_a_link_out_of_the_output_folder_is_not_followed_even_if_made_later(node, wan, output, said):
    model, outside = node.execute(wan.model, "", "", "link/x")[0], output.with_name("outside")
    outside.mkdir()
    (output / "link").symlink_to(outside)
    (output / "file").touch()
    assert "through a link" in node.validate_inputs(filename_prefix="link/deeper/x")
    assert "not a folder" in node.validate_inputs(filename_prefix="file/x")
    assert node.validate_inputs(filename_prefix="my clips\\été v1.2/x") is True
    wan.sample(model)
    assert "through a link" in said()[0] and not os.listdir(outside)
