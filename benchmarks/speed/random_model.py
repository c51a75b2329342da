"""One of ComfyUI's own models with random weights, and the time and memory of sampling it."""

import gc
import json
import logging
from typing import Any

import comfy.model_management
import comfy.ops
import comfy.sample
import comfy.supported_models
import torch
from comfy.model_patcher import ModelPatcher
from comfy.nested_tensor import NestedTensor
from comfy.quant_ops import QUANT_ALGOS, QuantizedTensor
from torch import Tensor

from ...cli.bench.call_options import Attend, CallOptions
from ...cli.bench.candidates import CANDIDATES, SLA
from ...cli.bench.measure import now, require_finite
from ...nodes import WinnowAttention
from ...patches.families import layers_of
from ...patches.install import last_record
from ...sampling.stopwatch import Stopwatch
from ..clips.jobs import Grid
from ..session import Row
from .model_sizes import FIXED_DENSITY, STEPS, ModelSize, served
from .overhead import OVERRIDE

NODE_INPUTS: dict[str, dict[str, Any]] = {
    "winnow": FIXED_DENSITY,
    "winnow-sla": FIXED_DENSITY | SLA,
    "winnow-dense": {"sparsity": False},
}


class RandomModel:
    """`weights` is bf16, int8 or offloaded. The first two stay on the device, as under --highvram."""

    def __init__(self, size: ModelSize, layers: int, weights: str = "bf16") -> None:
        device = comfy.model_management.get_torch_device()
        logging.getLogger("winnow").setLevel(logging.ERROR)
        self._size, self._layers, self._device = size, layers, device
        config = size.config | {"num_layers": layers}
        supported = getattr(comfy.supported_models, size.supported)(config)
        supported.unet_config |= config
        supported.set_inference_dtype(torch.bfloat16 if device.type == "cuda" else torch.float32, None)
        model, generator = supported.get_model({}, device=device), torch.Generator(device).manual_seed(0)
        for name, weight in model.diffusion_model.state_dict().items():
            if weight.ndim == 1:
                weight.fill_(0 if name.endswith("bias") else 1)
            else:  # Each layer keeps its input's variance, so the activations stay finite at any depth.
                weight.normal_(0, weight[0].numel() ** -0.5, generator=generator)
        self._blocks = torch.nn.ModuleList(block for block, *_ in layers_of(model.diffusion_model))
        for name, layer in list(self._blocks.named_modules()) if weights == "int8" else ():
            if isinstance(layer, torch.nn.Linear):
                rotation = {"convrot": layer.in_features % 256 == 0}  # The rotation mixes groups of 256 channels.
                self._blocks.set_submodule(name, quantised(layer, "int8_tensorwise", per_channel=True, **rotation))
        # On a card with room to spare, --lowvram offloads nothing. This is what it does on one with none.
        is_offloaded = weights == "offloaded"
        states, home = comfy.model_management.VRAMState, torch.device("cpu") if is_offloaded else device
        if device.type == "cuda":
            comfy.model_management.vram_state = states.NO_VRAM if is_offloaded else states.NORMAL_VRAM
        self.patcher = ModelPatcher(model.to(home), device, home)

    def measure(self, name: str, **inputs: Any) -> Row:
        """A row gets figures only if every self-attention call took its path. `inputs` are more of the node's."""
        if name == "unpatched":
            return self.sample(self.patcher)
        if name in CANDIDATES:
            return self.measure_with(CANDIDATES[name].start(CallOptions(protected=((0, self._size.protected_tokens),))))
        patched = WinnowAttention.execute(self.patcher, **NODE_INPUTS[name] | inputs)[0]
        self.sample(patched)  # This compiles the kernels, those of a later step's plan included.
        return self.sample(patched) | served(last_record(patched), self._layers)

    def measure_with(self, attend: Attend) -> Row:
        """With `attend` as the main self-attention."""
        rival, patched, due = _Rival(attend, self._size.tokens), self.patcher.clone(), self._layers * STEPS
        patched.model_options.setdefault("transformer_options", {})[OVERRIDE] = rival
        figures = self.sample(patched)
        if rival.calls != due:
            raise RuntimeError(f"It served {rival.calls} of {due} self-attention calls.")
        return figures

    def unload(self) -> None:
        comfy.model_management.unload_all_models()
        del self.patcher, self._blocks
        gc.collect()

    def sample(self, patcher: ModelPatcher, grid: Grid | None = None, steps: int = STEPS) -> Row:
        size, device = self._size._replace(grid=grid or self._size.grid), self._device
        on_gpu = device.type == "cuda"
        # The blocks that are left out would be like the later ones: only the first waits for the CPU to get ahead.
        timed, step_ends, watches = self._blocks[1:] or self._blocks, list[float](), list[Stopwatch]()

        empty: Any = torch.zeros(size.latent)
        if size.audio:
            empty = NestedTensor((empty, torch.zeros(1, *size.audio)))
        text = [[torch.randn(1, *size.text, generator=torch.Generator().manual_seed(0)), {}]]
        options = {"callback": lambda *_: step_ends.append(now(device)), "disable_pbar": True, "seed": 0}
        gc.collect()
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        with (
            timed[0].register_forward_pre_hook(lambda *_: watches.append(Stopwatch(device))),
            timed[-1].register_forward_hook(lambda *_: watches[-1].stop()),
        ):
            noise = comfy.sample.prepare_noise(empty, 0)
            out = comfy.sample.sample(patcher, noise, steps, 1.0, "euler", "simple", text, text, empty, **options)
        require_finite(out.unbind()[0])

        left_out = size.layers - self._layers
        measured = (step_ends[-1] - step_ends[0]) / (steps - 1)
        in_a_block = sum(watch.seconds() for watch in watches[1:]) / (steps - 1) / len(timed)
        row = {"tokens": size.tokens, "layers": f"{self._layers} of {size.layers}", "measured": measured}
        row["seconds"] = measured + left_out * in_a_block
        if on_gpu:
            peak, weights = torch.cuda.max_memory_allocated(), _bytes_of(patcher.model)
            row["vram"] = (peak + left_out * _bytes_of(self._blocks[-1])) / 1e9
            row["beyond_weights"] = (peak - weights) / 1e9
        return row


def quantised(layer: torch.nn.Linear, format_name: str, **options: Any) -> torch.nn.Module:
    """The layer as ComfyUI loads it from a checkpoint in this format. `options` are those of the format's quantiser."""
    weight = QuantizedTensor.from_float(layer.weight.data, QUANT_ALGOS[format_name]["comfy_tensor_layout"], **options)
    description = torch.tensor(list(json.dumps({"format": format_name} | options).encode()), dtype=torch.uint8)
    operations = comfy.ops.mixed_precision_ops(compute_dtype=layer.weight.dtype)
    new = operations.Linear(layer.in_features, layer.out_features, layer.bias is not None, layer.weight.device)
    new.load_state_dict(layer.state_dict() | weight.state_dict("weight") | {"comfy_quant": description})
    return new


class _Rival:
    """An attention override that gives the main self-attention to a rival."""

    def __init__(self, attend: Attend, tokens: int) -> None:
        self._attend, self._tokens, self.calls = attend, tokens, 0

    def __call__(self, backend: Any, q: Tensor, k: Tensor, v: Tensor, heads: int, **options: Any) -> Tensor:
        if not q.shape[-2] == k.shape[-2] == self._tokens:
            return backend(q, k, v, heads, **options)
        self.calls += 1
        if options.get("skip_reshape"):
            return self._attend(*(x.transpose(1, 2) for x in (q, k, v))).flatten(2)
        return self._attend(*(x.unflatten(2, (heads, -1)) for x in (q, k, v))).flatten(2)


def _bytes_of(module: torch.nn.Module) -> int:
    """Of the weights that are on the GPU."""
    return sum(weight.nbytes for weight in module.parameters() if weight.is_cuda)
