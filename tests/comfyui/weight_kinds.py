"""A tiny model's weights in each form in which users load them, and a count of how often each is fetched."""

from collections import Counter

import tiny_models
import torch

QUANTISED = {  # each with ComfyUI's name for its format, and the options that quantise a weight to it
    "int8": ("int8_tensorwise", {"per_channel": True}),
    "int8 rotated": ("int8_tensorwise", {"per_channel": True, "convrot": True, "convrot_groupsize": 16}),
    "fp8 scaled": ("float8_e4m3fn", {"scale": "recalculate"}),
}
KINDS = ("plain", "fp8", "fp8 fast", *QUANTISED, "gguf")


def load(name, config, dtype, kind, lora=False, offloaded=False):
    """A ModelPatcher. An offloaded one patches each weight as it is used, as ComfyUI does for those left in RAM."""
    model = tiny_models.build(name, config, dtype)
    layers = linear_layers(model)
    for key, layer in layers.items():
        if kind != "plain":
            parent, _, child = key.rpartition(".")
            setattr(model.model.get_submodule(parent), child, _converted(layer, kind))
    generator = torch.Generator().manual_seed(1)
    for key, layer in layers.items() if lora else ():
        model.add_patches({f"{key}.weight": lora_for(layer, generator)})
    if kind == "gguf" or offloaded:
        _patch_on_use(model)
    return model


def linear_layers(model):
    """Those of the blocks, which are the ones that checkpoints quantise."""
    named = model.model.named_modules()
    return {key: layer for key, layer in named if "blocks." in key and hasattr(layer, "in_features")}


def count_fetches(model):
    """Call it on an offloaded model. The counter has each layer's fetches from then on."""
    fetches = Counter()
    for key, layer in linear_layers(model).items():
        layer.weight_function = [*layer.weight_function, lambda weight, key=key: fetches.update([key]) or weight]
    return fetches


def _patch_on_use(model):
    from comfy.model_patcher import LowVramPatch

    patches, model.patches = model.patches, {}
    for key, layer in linear_layers(model).items():
        layer.comfy_cast_weights = True
        layer.weight_function = [LowVramPatch(f"{key}.weight", patches)] if patches else []
    model.load = lambda *args, **kwargs: None
    model.clone = _keeping_load(model.clone)


def _keeping_load(clone):
    """Loading on the CPU would make every weight resident again."""

    def cloned(*args, **kwargs):
        model = clone(*args, **kwargs)
        model.load, model.clone = lambda *args, **kwargs: None, _keeping_load(model.clone)
        return model

    return cloned


def lora_for(layer, generator):
    from comfy.weight_adapter import LoRAAdapter

    up, down = (torch.randn(shape, generator=generator) for shape in ((layer.out_features, 4), (4, layer.in_features)))
    return LoRAAdapter(set(), (0.2 * up, down / layer.in_features**0.5, None, None, None, None))


def _converted(layer, kind):
    import comfy.ops

    from winnow_attention.benchmarks.speed.random_model import quantised

    if kind == "gguf":
        return _packed_linear(layer)
    if kind in QUANTISED:
        return quantised(layer, QUANTISED[kind][0], **QUANTISED[kind][1])
    operations = comfy.ops.fp8_ops if kind == "fp8 fast" else comfy.ops.manual_cast
    new = operations.Linear(layer.in_features, layer.out_features, layer.bias is not None, dtype=torch.float8_e4m3fn)
    new.load_state_dict(layer.state_dict())
    return new


def _packed_linear(layer):
    """Works as ComfyUI-GGUF's layers do: it stores bytes of another shape, and unpacks them in a method of its own."""
    import comfy.ops

    class Linear(comfy.ops.manual_cast.Linear):
        def forward_comfy_cast_weights(self, input):
            weight = (self.weight.to(input) * self.step).view(self.out_features, self.in_features)
            for patch in self.weight_function:
                weight = patch(weight)
            return torch.nn.functional.linear(input, weight, None if self.bias is None else self.bias.to(input))

    new = Linear(layer.in_features, layer.out_features, layer.bias is not None)
    new.step, new.bias = float(layer.weight.abs().max()) / 127, layer.bias
    new.weight = torch.nn.Parameter((layer.weight / new.step).round().to(torch.int8).view(-1, 32), requires_grad=False)
    return new
