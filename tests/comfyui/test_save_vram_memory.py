"""The memory that `save_vram` saves, counted from the tensors that are alive, and what ComfyUI is told of it."""

import weakref
from dataclasses import replace

import pytest
import split_models
import tiny_models
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from made_up_passes import a_pass, answers, sparse
from split_models import DENSE, both_ways, clip_of, loaded
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from winnow_attention.kernels.pipeline import attend, chunking
from winnow_attention.kernels.pipeline.options import options_of
from winnow_attention.kernels.spec.call import USUAL, Call
from winnow_attention.kernels.spec.sparsity import SparsityConfig
from winnow_attention.sampling.record import SavedVram

# The real models' proportions. Their rotary tables and latents are no narrower here, so they weigh more.
WIDE = {
    "H3": tiny_models.H3 | {"hidden_size": 768, "num_attention_heads": 8, "ffn_hidden_size": 2048},
    "Wan": tiny_models.WAN | {"dim": 1024, "num_heads": 16, "ffn_dim": 2752},
    "LTX-2": tiny_models.LTX2 | {"num_attention_heads": 16, "cross_attention_dim": 1024},
}
WIDE["LTX-2"] |= {"audio_num_attention_heads": 8, "audio_cross_attention_dim": 512}
FRAME = 8, 8


class Peak(TorchDispatchMode):
    """The most bytes that tensors made inside this context have held at once."""

    def __init__(self):
        super().__init__()
        self.bytes, self._live = 0, weakref.WeakSet()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if types:  # A subclass comes back here with the tensors that it stands for.
            return NotImplemented
        out = func(*args, **kwargs or {})
        given, made = ({x.untyped_storage() for x in tree_leaves(xs) if torch.is_tensor(x)} for xs in (args, out))
        self._live.update(made - given)
        self.bytes = max(self.bytes, sum(storage.nbytes() for storage in self._live))
        return out


@pytest.mark.parametrize("family", WIDE)
def test_each_further_token_takes_what_the_footprint_says(family, comfyui, tensor_options, monkeypatch):
    from winnow_attention.patches.pieces import by_heads, groups, models, saver

    monkeypatch.setattr(saver, "MIN_TOKENS", 64)
    monkeypatch.setattr(saver, "footprint_of", lambda model: models.footprint_of(model)._replace(room=2**19))
    # Dense calls on the CPU need no workspace and no orders.
    monkeypatch.setattr(groups, "_workspace", lambda shape: 0)
    monkeypatch.setattr(groups.chunking, "ORDER_BYTES", 0)
    monkeypatch.setattr(by_heads, "groups_of", groups.groups_of.__wrapped__)
    monkeypatch.setattr(saver, "CHECKED_TOKENS", 12)
    monkeypatch.setitem(split_models.MODELS, family, (split_models.MODELS[family][0], WIDE[family] | {"num_layers": 1}))
    tiny, peaks = loaded(family, tensor_options["dtype"], None), []
    for frames in (4, 12):
        tiny.workflow = tiny.workflow._replace(inputs=clip_of(family, frames, *FRAME))
        with Peak() as peak:
            tiny.sample(tiny.patch(**DENSE))
        peaks.append(peak.bytes)
    values = (peaks[1] - peaks[0]) / (8 * 64) / tensor_options["dtype"].itemsize
    latents = 1500  # The sampler's copies, and the rotary table of H3 or Wan.
    assert values < models.footprint_of(tiny.model.model.diffusion_model).in_pieces + latents


@settings(max_examples=300)
@given(
    heads=st.integers(8, 56),
    tokens=st.integers(12288, 150_000),
    holds_q_and_k=st.booleans(),
    room=st.integers(200 * 10**6, 700 * 10**6),
)
def test_each_group_fits_in_the_room_and_the_kernels_need_not_cut_it_up(comfyui, heads, tokens, holds_q_and_k, room):
    from winnow_attention.patches.pieces.groups import Shape, groups_of

    groups, head = groups_of(Shape(heads, tokens, 128, holds_q_and_k, 0), room, 1), 2 * tokens * 128
    assert [number for group in groups for number in range(heads)[group.heads]] == list(range(heads))
    for group in groups:
        done, count = group.heads.start, group.heads.stop - group.heads.start
        if holds_q_and_k:  # The q and k that are left, the results so far, and this group's v and result.
            held = 2 * (heads - done) + done + 2 * count - 2 * heads
        else:  # The joined output, and this group's q, k, v and result.
            held = heads * (done > 0) + 4 * count - heads
        assert held * head + group.workspace <= 2 * room
        q = torch.empty(1, count, tokens, 128, dtype=torch.bfloat16, device="meta")
        call = Call(q, q, q, precision="int8", sparsity=SparsityConfig(), audit=True, workspace=group.workspace)
        chunks = 2 if group is groups[-1] else 1
        assert chunks * chunking.for_attending(call, options_of(call), USUAL) >= count


def test_every_condition_is_grouped_by_the_first_ones_length(tensor_options, small_pieces, monkeypatch):
    from winnow_attention.patches.pieces.by_heads import ByHeads

    jobs, run = [], ByHeads.run
    monkeypatch.setattr(ByHeads, "run", lambda self, job: jobs.append(job) or run(self, job))
    tiny = loaded("H3", tensor_options["dtype"], clip_of("H3", 5, 8, 9))
    tiny.sample(tiny.patch(**DENSE), negative=7)
    first, second = ((len(job.arguments["x"]), job.tokens) for job in jobs[-2:])
    assert second[0] != first[0] == first[1] == second[1]


def test_the_kernels_are_given_each_groups_workspace(tensor_options, small_pieces, replace_work):
    from winnow_attention.patches.pieces.models import footprint_of

    workspaces, run = [], attend.run
    replace_work(attend, "run", lambda call: workspaces.append(call.workspace) or run(call))
    tiny = loaded("Wan", tensor_options["dtype"], clip_of("Wan", 3, 6, 7, batch=2))
    tiny.sample(tiny.patch(density=0.3))
    room_bytes = 2 * footprint_of(tiny.model.model.diffusion_model).room
    assert workspaces[-2:] == pytest.approx([2 * room_bytes] * 2, rel=0.01)


@pytest.mark.parametrize("family", ["H3", "Wan", "LTX-2"])
def test_comfyuis_estimate_falls_but_still_holds_whole_modules(family, tensor_options, small_pieces, monkeypatch):
    import comfy.model_management

    from winnow_attention.patches.pieces.models import Footprint

    tiny, amounts = loaded(family, tensor_options["dtype"], clip_of(family, 3, 6, 7)), []
    load, footprint = comfy.model_management.load_models_gpu, Footprint(1000, 250, 10**6, masked=500)
    monkeypatch.setattr("winnow_attention.patches.pieces.saver.footprint_of", lambda model: footprint)

    def watched(models, memory_required=0, **options):
        amounts.append(memory_required)
        return load(models, memory_required, **options)

    monkeypatch.setattr(comfy.model_management, "load_models_gpu", watched)
    whole = 2 * 126 * footprint.whole * tensor_options["dtype"].itemsize  # ComfyUI asks for two conditions.
    for estimate, due in ((100 * whole, 100 * whole * footprint.in_pieces / footprint.whole), (1.1 * whole, whole)):
        tiny.model.model.memory_required = lambda *args, estimate=estimate, **kwargs: estimate
        for save_vram in (False, True):
            tiny.sample(tiny.patch(**DENSE, save_vram=save_vram))
        assert amounts[-2:] == pytest.approx([estimate, due])
    tiny.workflow = tiny.workflow._replace(inputs=_with_noise_mask(tiny.workflow.inputs))
    tiny.sample(tiny.patch(**DENSE))
    assert amounts[-1] == pytest.approx(1.1 * whole)


def _with_noise_mask(inputs):
    def masked(draw):
        given = inputs(draw)
        return given | {"mask": tree_map(torch.ones_like, given["noise"])}

    return masked


def test_the_report_says_what_was_saved_and_once_what_ran_whole():
    def said(*saved):
        return answers(*(replace(a_pass(sparse()), saved_vram=one) for one in saved)).get("VRAM")

    assert said(None) is said(SavedVram(10**6, ())) is None
    assert "save_vram saved about 2.5 GB, by an estimate" in said(None, SavedVram(5 * 2**29, ()))
    assert said(*[SavedVram(0, ("The MLP ran whole.",))] * 2).count("The MLP ran whole.") == 1


def test_the_record_has_the_saving_for_the_whole_batch(tensor_options, small_pieces, monkeypatch):
    from winnow_attention.patches.pieces.models import Footprint

    monkeypatch.setattr("winnow_attention.patches.pieces.saver.footprint_of", lambda model: Footprint(9, 4, room=60))
    _, record, _ = both_ways(loaded("Wan", tensor_options["dtype"], clip_of("Wan", 3, 6, 7, batch=2)))
    assert record.saved_vram == ((5 * 2 * 126 - 60) * tensor_options["dtype"].itemsize, ())
