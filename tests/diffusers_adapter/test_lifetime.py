"""The patch stays while caches come and go, is in no copy of the model, and leaves nothing behind."""

import copy
import io
import itertools

import pytest
import torch
from tiny_diffusers import CACHES, LAYERS, SPARSE, hunyuan_video, sample, sparse_calls, wan, wan_pipeline

from winnow_attention import patch_diffusers

# Each is switched on at its first mention, and off at its second.
ORDERS = sorted(set(itertools.permutations(["cache", "cache", "patch", "patch"])))


def make_up(model):
    """Each module's class, attributes and hooks."""
    hooks = "_forward_pre_hooks", "_forward_pre_hooks_with_kwargs", "_forward_hooks"
    return [(type(x), set(vars(x)), [len(getattr(x, name)) for name in hooks]) for x in model.modules()]


@pytest.mark.parametrize("order", ORDERS, ids="-".join)
@pytest.mark.parametrize("cache", CACHES)
def test_a_cache_and_the_patch_can_be_switched_in_any_order(cache, order):
    def fresh(has_cache, has_patch):
        pipe = wan_pipeline()
        if has_cache:
            pipe.transformer.enable_cache(CACHES[cache](pipe))
        if has_patch:
            patch_diffusers(pipe, **SPARSE)
        return sample(pipe, guidance_scale=1)

    pipe, patch = wan_pipeline(), None
    model = pipe.transformer
    for switched in order:
        if switched == "patch":
            patch = patch.remove() if patch else patch_diffusers(pipe, **SPARSE)
        elif model.is_cache_enabled:
            model.disable_cache()
        else:
            model.enable_cache(CACHES[cache](pipe))
        assert torch.equal(sample(pipe, guidance_scale=1), fresh(model.is_cache_enabled, patch))


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    assert b"winnow" not in file.getvalue()
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("make", [wan, hunyuan_video])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_a_copy_is_an_unpatched_model_with_its_own_weights_and_the_original_stays_patched(make, duplicate):
    case, other = make(), make()
    for weight in other.model.parameters():
        weight.mul_(0.5)
    with patch_diffusers(case.model, **SPARSE) as patch:
        twin = case._replace(model=duplicate(case.model))
        twin.model.load_state_dict(other.model.state_dict())
        assert make_up(twin.model) == make_up(other.model)
        assert torch.equal(twin(), other()) and patch.record is None
        case()
    assert len(sparse_calls(patch)) == LAYERS


def test_save_pretrained_writes_the_same_files_with_the_patch_on(tmp_path):
    model = wan().model
    model.save_pretrained(tmp_path / "plain")
    with patch_diffusers(model, **SPARSE):
        model.save_pretrained(tmp_path / "patched")
    plain, patched = ({file.name: file.read_bytes() for file in folder.iterdir()} for folder in tmp_path.iterdir())
    assert plain == patched != {}


def test_removal_leaves_no_class_attribute_or_hook_behind():
    plain, pipe = wan_pipeline(), wan_pipeline()
    with patch_diffusers(pipe, **SPARSE) as patch:
        sample(pipe)
    patch.remove()
    sample(plain)
    assert make_up(pipe.transformer) == make_up(plain.transformer)
