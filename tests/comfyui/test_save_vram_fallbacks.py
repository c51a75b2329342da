"""`save_vram` beside other packs, on a ComfyUI that has changed, and where it must not act."""

import types

import pytest
import torch
from split_models import DENSE, both_ways, clip_of, loaded
from tiny_sampling import on_top, relative_error
from torch._dynamo.testing import CompileCounter
from workflow_parts import SLOT, compiled

from winnow_attention.kernels.pipeline import attend
from winnow_attention.sampling.record import Route

DIFFERS = "ran whole, because it gives another result in pieces"
SAME = 0.005


@pytest.fixture
def h3(comfyui, tensor_options):
    return loaded("H3", tensor_options["dtype"], clip_of("H3", 3, 6, 7))


@pytest.fixture
def wan(comfyui, tensor_options):
    return loaded("Wan", tensor_options["dtype"], clip_of("Wan", 3, 6, 7))


def why_whole(tiny, model=None):
    """What the record says. The clip must be the same, whatever ran whole."""
    error, record, _ = both_ways(tiny, model)
    assert error < SAME
    return " ".join(record.saved_vram.whole)


def change_in_comfyui(monkeypatch, cls, forward):
    """Gives a class another `forward`, as an update would. It is passed the old one first."""

    def changed(self, x, forward=forward, old=cls.forward, **kwargs):
        return forward(old, self, x, **kwargs)

    function = types.FunctionType(changed.__code__, cls.forward.__globals__, argdefs=changed.__defaults__)
    monkeypatch.setattr(cls, "forward", function)


def test_a_short_clip_is_left_alone(wan):
    error, record, _ = both_ways(wan)
    assert (error, record.saved_vram) == (0, None)


def test_a_module_that_fits_in_the_room_runs_its_own_forward(wan, monkeypatch):
    from winnow_attention.patches.pieces import by_heads, by_tokens, saver

    monkeypatch.setattr(saver, "MIN_TOKENS", 64)
    monkeypatch.setattr(by_heads.ByHeads, "run", None)
    monkeypatch.setattr(by_tokens.ByTokens, "run", None)
    assert both_ways(wan)[1].saved_vram == (0, ())


def test_with_sparsity_off_and_16_bits_the_clip_is_that_of_no_node(wan, small_pieces):
    assert torch.equal(wan.sample(wan.patch(sparsity=False, precision="16-bit")), wan.sample(wan.model))
    assert not small_pieces


@pytest.mark.parametrize("failure", [torch.OutOfMemoryError, KeyboardInterrupt])
def test_a_stopped_pass_is_not_tried_whole_and_leaves_the_model_as_it_was(wan, small_pieces, monkeypatch, failure):
    def fail(*args):
        raise failure

    monkeypatch.setattr("winnow_attention.patches.pieces.by_tokens.ByTokens.run", fail)
    with pytest.raises(failure):
        wan.sample(wan.patch(**DENSE))
    assert [name for name, module in wan.model.model.named_modules() if "forward" in vars(module)] == []


def test_an_mlp_that_now_mixes_tokens_is_caught(h3, small_pieces, monkeypatch):
    from comfy.ldm.minimax.model import MLP

    change_in_comfyui(monkeypatch, MLP, lambda old, self, x: old(self, x + 0.2 * x.roll(1, 0).flip(0)))
    assert why_whole(h3).startswith(f"The MLP {DIFFERS}")
    assert "self-attention" in small_pieces


def test_attention_that_now_mixes_heads_is_caught(h3, small_pieces, monkeypatch):
    from comfy.ldm.minimax.model import Attention

    change_in_comfyui(monkeypatch, Attention, lambda old, self, x, **rest: old(self, x, **rest).roll(1, -1))
    assert why_whole(h3).startswith(f"The self-attention {DIFFERS}")
    assert "MLP" in small_pieces


def test_attention_that_now_writes_to_its_input_is_caught_and_the_check_leaves_no_trace(h3, small_pieces, monkeypatch):
    from comfy.ldm.minimax.model import Attention

    change_in_comfyui(monkeypatch, Attention, lambda old, self, x, **rest: old(self, x.mul_(2), **rest))
    assert why_whole(h3).startswith(f"The self-attention {DIFFERS}")


def test_a_forward_that_fails_in_pieces_runs_whole(h3, small_pieces, monkeypatch):
    from comfy.ldm.minimax.model import Attention

    change_in_comfyui(monkeypatch, Attention, lambda old, self, x, **rest: old(self, x, **rest) + x)
    assert why_whole(h3).startswith(f"The self-attention {DIFFERS}")


def test_a_new_input_is_not_tried_because_the_module_may_write_to_it(h3, small_pieces, monkeypatch):
    from comfy.ldm.minimax.model import MLP

    change_in_comfyui(monkeypatch, MLP, lambda old, self, x, residual=None: old(self, x))
    mlp = h3.model.get_model_object("diffusion_model.blocks.0.mlp")
    mlp.register_forward_pre_hook(lambda module, args, kwargs: (args, {"residual": args[0]}), with_kwargs=True)
    assert why_whole(h3) == "The MLP ran whole, because Winnow does not know its input residual."


def test_a_layer_that_scales_its_input_by_the_whole_tensor_runs_whole(wan, small_pieces):
    layer = wan.model.get_model_object("diffusion_model.blocks.0.ffn.0")

    def quantising(x, forward=layer.forward):
        scale = x.abs().max() / 448
        return forward((x / scale).to(torch.float8_e4m3fn).to(x.dtype) * scale)

    layer.forward = quantising
    assert why_whole(wan).startswith(f"The MLP {DIFFERS}")


def test_beside_a_low_vram_patch_like_kjnodes_the_rest_is_still_split(h3, small_pieces):
    """That patch replaces the block and its attention, which is handed its input in a list and attends by heads."""
    from comfy.ldm.minimax.model import Attention, DiTBlock

    def low_vram_attention(self, x, **rest):
        return Attention.forward(self, x.pop(), **rest)

    def low_vram_block(self, *args, **kwargs):
        boxing = types.SimpleNamespace(**self._modules | {"attn": lambda h, **rest: self.attn([h], **rest)})
        return DiTBlock.forward(boxing, *args, **kwargs)

    model = h3.model.clone()
    for name, forward in (
        ("diffusion_model.blocks.0", low_vram_block),
        ("diffusion_model.blocks.0.attn", low_vram_attention),
    ):
        model.add_object_patch(f"{name}.forward", types.MethodType(forward, model.get_model_object(name)))
    why = why_whole(h3, model)
    assert why.startswith("The self-attention ran whole, because ") and why.endswith(" has replaced it.")
    assert small_pieces == {"embedding", "MLP", "last layer"}
    assert why_whole(h3) == ""  # ComfyUI leaves the module's own method behind as an attribute.


def test_a_patch_that_is_handed_q_and_k_gets_them_whole(wan, small_pieces):
    shapes, model = set(), wan.model.clone()
    model.set_model_attn1_patch(lambda given: shapes.add(given["q"].shape[1:3]) or given["x"])
    assert "self-attention ran whole" in why_whole(wan, model)
    assert (shapes, small_pieces) == ({(126, 3)}, {"embedding", "cross-attention", "MLP"})


@pytest.mark.parametrize("above", [False, True], ids=["earlier", "on top"])
def test_another_packs_override_sees_whole_calls(wan, small_pieces, above):
    def override(backend, q, *args, **kwargs):
        shapes.add(q.shape[1:])
        return backend(q, *args, **kwargs)

    shapes, model = set(), wan.model.clone()
    if not above:
        model.model_options["transformer_options"][SLOT] = override
    model = wan.patch(model, **DENSE)
    wan.sample(on_top(model, lambda winnow, *args, **kwargs: override(*args, **kwargs)) if above else model)
    assert (shapes, small_pieces) == ({(126, 192)}, {"embedding", "MLP"})


def test_a_hook_on_a_layer_sees_whole_tensors(wan, small_pieces):
    shapes, layer = set(), wan.model.get_model_object("diffusion_model.blocks.0.self_attn.o")
    layer.register_forward_hook(lambda module, args, out: shapes.add(out.shape[1]))
    assert why_whole(wan) == "The self-attention ran whole, because another node watches its layers."
    assert shapes == {126}


def test_a_lora_that_runs_beside_its_layer_is_kept(h3, small_pieces):
    from comfy.weight_adapter import BypassInjectionManager
    from weight_kinds import linear_layers, lora_for

    manager, model = BypassInjectionManager(), h3.model.clone()
    for key, layer in linear_layers(model).items():
        manager.add_adapter(f"{key}.weight", lora_for(layer, torch.Generator().manual_seed(0)))
    model.set_injections("bypass_lora", manager.create_injections(model.model))
    assert relative_error(h3.sample(model), h3.sample(h3.model)) > 10 * SAME
    assert why_whole(h3, model) == ""


def test_it_steps_aside_for_torch_compile(wan, small_pieces):
    from winnow_attention.patches.install import last_record

    model = compiled(wan.patch(**DENSE), CompileCounter())
    assert relative_error(wan.sample(model), wan.sample(wan.model)) < SAME
    assert last_record(model).saved_vram.whole == ("The model ran whole, because torch.compile is on.",)
    assert not small_pieces


def test_a_group_of_heads_that_the_kernels_fail_on_is_attended_by_comfyui(wan, small_pieces, replace_work):
    def fail(call):
        raise RuntimeError("no kernel")

    replace_work(attend, "run", fail)
    assert relative_error(wan.sample(wan.patch(density=0.2)), wan.sample(wan.model)) < SAME
    assert "self-attention" in small_pieces


def test_routing_sees_the_whole_call(wan, small_pieces, monkeypatch):
    from winnow_attention.sampling.run import Run

    def route(self, call, site, route=Run.route):
        seen.add((call.heads, call.q_len, call.q.numel()))
        return route(self, call, site)

    seen = set()
    monkeypatch.setattr(Run, "route", route)
    wan.sample(wan.patch(**DENSE))
    assert seen == {(3, 126, 126 * 192)}
    assert {"self-attention", "cross-attention"} <= small_pieces


@pytest.mark.parametrize("family", ["h3", "wan"])
def test_a_capture_has_all_heads_and_changes_nothing(family, request, small_pieces, tmp_path, monkeypatch):
    from winnow_attention.nodes import WinnowCapture
    from winnow_attention.patches.capture_file import read_capture
    from winnow_attention.patches.install import last_record

    tiny = request.getfixturevalue(family)
    monkeypatch.setattr("folder_paths.output_directory", str(tmp_path))
    for save_vram in (False, True):
        model = tiny.patch(density=0.3, save_vram=save_vram)
        captured = WinnowCapture.execute(model, layers="0", steps="0")[0]
        assert torch.equal(tiny.sample(captured), tiny.sample(model))
    assert len(last_record(captured).on(Route.SPARSE)) == 1
    whole, gathered = map(read_capture, sorted(tmp_path.rglob("*.safetensors")))
    for name in "qkv":
        assert relative_error(getattr(gathered, name).float(), getattr(whole, name).float()) < SAME


def test_a_deferred_tensor_reads_and_writes_like_any_other(comfyui):
    from winnow_attention.patches.pieces.deferred import gathered

    table, rows = torch.arange(12.0).view(3, 4), torch.tensor([0, 0, 2, 1, 1])
    uses = [
        lambda x: x[1:4, :2],
        lambda x: x[2],
        lambda x: 1 + x.view(2, -1),
        lambda x: x.to(torch.float16)[3:],
        lambda x: torch.cat([x, x]),
        lambda x: (x.add_(1), x[1:])[1],
        lambda x: (x.__setitem__(0, 7.0), x * 2)[1],
    ]
    for use in uses:
        torch.testing.assert_close(use(gathered(table, 0, rows)), use(table[rows]))
