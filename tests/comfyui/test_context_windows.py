"""Under ComfyUI's context windows, each window's references are protected, wherever it has them."""

import pytest
import torch
from tiny_sampling import Tiny, spans_of
from tiny_workflows import WORKFLOWS, plain

from winnow_attention.sampling.record import Route

WINDOWS = {"context_length": 2, "context_overlap": 1, "context_schedule": "standard_static", "context_stride": 1}
WINDOWS |= {"closed_loop": False, "fuse_method": "flat", "dim": 2, "freenoise": False}
LOOPED = {"context_length": 3, "context_schedule": "looped_uniform", "closed_loop": True}
RETAINED = {"cond_retain_index_list": "0"}
FRAMES, SIZE = 5, (16, 20)


def reference_then_video(draw, channels):
    return torch.cat([draw("reference", 1, channels, 1, *SIZE), torch.ones(1, channels, FRAMES - 1, *SIZE)], dim=2)


def animate(draw):
    """As ComfyUI's node makes it: the character's picture is the first frame of what is concatenated to the latent."""
    return {"concat_latent_image": reference_then_video(draw, 16)}


def vace(draw):
    """Outside its first 16 channels, a reference's frame is zero once ComfyUI has normalised it."""
    from comfy.latent_formats import Wan21

    is_video = (torch.arange(FRAMES) > 0).float()[:, None, None].expand(1, 16, FRAMES, *SIZE)
    frames = torch.cat([reference_then_video(draw, 16), Wan21().process_out(is_video)], dim=1)
    return {"vace_frames": [frames], "vace_mask": [is_video.repeat(1, 4, 1, 1, 1)]}


def in_windows(workflow, tensor_options, **windows):
    from comfy_extras.nodes_context_windows import ContextWindowsManualNode

    tiny = Tiny(workflow, tensor_options["dtype"])
    tiny.model = ContextWindowsManualNode.execute(tiny.model, **WINDOWS | windows)[0]
    return tiny


def main_calls(tiny):
    """Each call's entry in the record, and the input that each of its keys was made from."""
    record, _ = tiny.run(density=0.1, method="sla")
    calls = zip(record.entries, tiny.kinds_of_keys, strict=True)
    return [(entry, kinds) for entry, kinds in calls if entry.token_layout is not None]


@pytest.mark.parametrize("windows", [{}, RETAINED], ids=["plain", "first frame retained"])
@pytest.mark.parametrize(
    "name", ["Wan Phantom", "Wan 2.2 Fun", "Wan S2V", "Wan HuMo", "Wan SCAIL", "HunyuanVideo", "LTX-2"]
)
def test_each_window_has_its_own_spans(tensor_options, name, windows):
    calls = main_calls(in_windows(WORKFLOWS[name], tensor_options, **windows))
    assert len(calls) == 2 * sum(call.isdigit() for call in WORKFLOWS[name].calls)
    for entry, kinds in calls:
        assert entry.token_layout.spans == spans_of(kinds)
        assert torch.Size(entry.token_layout.grid).numel() == kinds.count("picture")
    assert min(entry.token_layout.grid[0] for entry, _ in calls) == 2


@pytest.mark.parametrize(
    ("windows", "places"),
    [
        ({"causal_window_fix": False}, [0, None, None, None]),
        ({}, [0, 0, None, None]),  # the second window is also given the frame before it
        (RETAINED, [0, 0, 0, 0]),
        (LOOPED | {"causal_window_fix": False}, [0, None, 1]),  # the last window wraps round to the clip's start
    ],
    ids=["plain", "anchored", "retained", "looped"],
)
@pytest.mark.parametrize(("name", "conds"), [("Wan Animate", animate), ("Wan VACE", vace)], ids=["Animate", "VACE"])
def test_a_reference_inside_the_latent_is_protected_in_each_window_that_has_it(
    tensor_options, name, conds, windows, places
):
    supported, config = WORKFLOWS[name].model
    model = supported, config | ({"in_dim": 36} if conds is animate else {"num_layers": 2, "vace_layers": 1})
    workflow = WORKFLOWS[name]._replace(model=model, inputs=plain(16, FRAMES, *SIZE, extra=conds))
    calls = main_calls(in_windows(workflow, tensor_options, **windows))
    frame, per_window = 80, len(calls) // len(places)
    for number, place in enumerate(places):
        window = calls[number * per_window : (number + 1) * per_window]
        due = () if place is None else ((place * frame, (place + 1) * frame),)
        assert {entry.protected for entry, _ in window} == {due}
        _, kinds = window[-1]  # by the last block, VACE's control has reached the model's own keys
        assert [index for index, kind in enumerate(kinds) if "reference" in kind] == [
            index for span in due for index in range(*span)
        ]


@pytest.mark.parametrize("has_layout", [False, True])
def test_h3_is_protected_in_a_window_without_a_layout_of_its_own(tensor_options, has_layout):
    """The tested ComfyUI has no windows for H3. Newer ones drop the layout beside a keyframe, or keep the clip's."""
    from comfy.ldm.minimax.model import PackedLayout
    from comfy.patcher_extension import WrappersMP

    def as_in_a_window(executor, *args, minimax_payload, **conds):
        payload = {key: value for key, value in minimax_payload.items() if key != "layout"}
        payload |= {"layout": PackedLayout(13, 9, 22, 28, 33)} if has_layout else {}
        return executor(*args, minimax_payload=payload, **conds)

    tiny = Tiny(WORKFLOWS["MiniMax-H3, keyframe"], tensor_options["dtype"])
    tiny.model.add_wrapper(WrappersMP.APPLY_MODEL, as_in_a_window)
    kinds = tiny.kinds_of_keys[0]
    model = tiny.patch(density=0.1, method="sla")
    tiny.sample(model)

    from winnow_attention.patches.install import last_record

    assert [entry.token_layout.spans for entry in last_record(model).on(Route.SPARSE)] == [spans_of(kinds)] * 2
    assert {span.kind for span in spans_of(kinds)} == {"text", "reference", "audio"}
