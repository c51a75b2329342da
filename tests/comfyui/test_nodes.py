"""The nodes' schemas, and the input that they refuse."""

import pytest
import torch

from winnow_attention.kernels.spec.sparsity import PRESETS
from winnow_attention.sampling.settings import NodeInputs, Settings


@pytest.fixture
def pack(comfyui):
    from winnow_attention import nodes

    return nodes


def test_saved_workflows_keep_their_order_and_defaults(pack):
    schema = pack.WinnowAttention.INPUT_TYPES()
    required, optional = (
        [(name, options.get("default")) for name, (_, options) in schema[part].items()]
        for part in ("required", "optional")
    )
    assert required == [("model", None), ("sparsity", True), ("precision", "auto"), ("quality", "balanced")]
    assert optional == [
        ("method", "clustered"),
        ("density", PRESETS["balanced"][0]),
        ("error_limit", PRESETS["balanced"][1]),
        ("start_percent", NodeInputs.start_percent),
        ("end_percent", 1.0),
        ("dense_steps", ""),
        ("dense_layers", ""),
        ("min_tokens", 8192),
        ("block_size", "128x64"),
        ("protect", "all"),
        ("save_vram", True),
    ]
    assert all(options["advanced"] for _, options in schema["optional"].values())
    assert schema["optional"]["block_size"][1]["options"] == ["128x64", "128x128", "64x128", "64x64", "32x32"]


@pytest.mark.parametrize(
    "inputs",
    [
        {"dense_layers": "3-x"},
        {"dense_steps": "5-2"},
        {"start_percent": 0.8, "end_percent": 0.3},
        {"density": 0.0, "quality": "custom"},
        {"method": "best"},
        {"precision": "fp4"},
        {"block_size": "7x7", "method": "sla"},
    ],
)
def test_a_bad_value_is_refused_by_name_before_sampling(toy, inputs):
    with pytest.raises(ValueError, match=next(iter(inputs))):
        toy.patch(**inputs)


@pytest.mark.parametrize(
    ("inputs", "expected"),
    [
        ({}, ("clustered", *PRESETS["balanced"])),
        ({"quality": "draft", "density": 0.5}, ("clustered", *PRESETS["draft"])),
        ({"quality": "high"}, ("clustered", *PRESETS["high"])),
        ({"method": "window"}, ("window", 0.1, 0.2)),
        ({"quality": "custom"}, ("clustered", 0.1, 0.2)),  # what an API prompt that leaves them out has always had
    ],
)
def test_a_preset_sets_density_and_the_error_limit(inputs, expected):
    sparsity = Settings.from_inputs(NodeInputs(**inputs)).sparsity
    assert (sparsity.method, sparsity.density, sparsity.error_limit) == expected


def test_validation_refuses_a_bad_list_and_lets_a_linked_one_through(pack):
    assert "dense_layers: '3-x'" in pack.WinnowAttention.validate_inputs(dense_steps="0", dense_layers="3-x")
    assert pack.WinnowAttention.validate_inputs(dense_steps=None) is True


def test_decoding_gives_frames_of_the_size_asked_for(pack, toy):
    batch_of_two = {"samples": toy.latent["samples"].repeat(2, 1, 1, 1, 1)}
    assert pack.WinnowDemoDecode.execute(batch_of_two)[0].shape == (6, 32, 44, 3)


def test_decoding_another_models_latent_says_what_to_do(pack):
    with pytest.raises(ValueError, match="its own VAE"):
        pack.WinnowDemoDecode.execute({"samples": torch.zeros(1, 4, 8, 8)})
