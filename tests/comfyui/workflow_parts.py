"""What workflows put beside Winnow: samplers, and other nodes that patch the model. Each of those returns a clone."""

import torch
from numerics import GPU

SLOT = "optimized_attention_override"
SAME = 45 if GPU else 80  # dB between clips that differ by rounding alone: float16's on a GPU, else float32's
CHANGED = 35  # dB under which a patch has plainly acted
SPARSE_LAYERS = (0, 1, 2)  # the others stay dense, to keep these tests quick
FEW_LAYERS = {"dense_layers": "3-7"}
EVERY_BLOCK = FEW_LAYERS | {"quality": "custom", "density": 1.0}
TOWER_HEADS = 2


def psnr(clip, reference):
    return float(-10 * (clip - reference).square().mean().log10())


def noise(*shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def denoised(model, latent, positive, negative=None, *, steps=2, cfg=1.0, sampler="euler", add_noise=True, **options):
    """A latent's samples, as KSamplerAdvanced makes them."""
    import comfy.sample

    start = comfy.sample.prepare_noise(latent, 0) * add_noise
    arguments = (steps, cfg, sampler, "simple", positive, negative or positive, latent)
    with torch.inference_mode():
        return comfy.sample.sample(model, start, *arguments, disable_pbar=True, seed=0, **options)


def decoded(samples):
    from winnow_attention.nodes import WinnowDemoDecode

    return WinnowDemoDecode.execute({"samples": samples})[0].cpu()


def sparse_calls(record):
    from winnow_attention.sampling.record import Route

    return [(entry.step, entry.layer) for entry in record.on(Route.SPARSE)]


def at_steps(*steps):
    """`sparse_calls` of one forward at each of these steps."""
    return [(step, layer) for step in steps for layer in SPARSE_LAYERS]


def tower(x, options):
    """A control tower's block: self-attention over as many tokens as the model has, through ComfyUI's hook."""
    from comfy.ldm.modules.attention import optimized_attention

    x = torch.nn.functional.layer_norm(x, x.shape[-1:])
    return 0.5 * optimized_attention(x, x.flip(1), x, TOWER_HEADS, transformer_options=options)


def with_replaced_block(model):
    def block(arguments, extra):
        control = tower(arguments["img"], arguments["transformer_options"])
        out = extra["original_block"](arguments)["img"]
        return {"img": out + control + tower(out, arguments["transformer_options"])}

    clone = model.clone()
    clone.set_model_patch_replace(block, "dit", "double_block", 1)
    return clone


def with_patch_after_a_block(model):
    def after_block(arguments):
        if arguments["block_index"] != 1:
            return arguments
        return arguments | {"img": arguments["img"] + 2 * tower(arguments["img"], arguments["transformer_options"])}

    clone = model.clone()
    clone.set_model_double_block_patch(after_block)
    return clone


def with_function_wrapper(model):
    def mirrored(apply_model, arguments):
        return apply_model(arguments["input"].flip(-1), arguments["timestep"], **arguments["c"]).flip(-1)

    clone = model.clone()
    clone.set_model_unet_function_wrapper(mirrored)
    return clone


def with_override(model):
    """Takes the slot without chaining, as Sage nodes do. It leaves its mark on the layers that stay dense."""

    def override(backend, *args, **kwargs):
        out = backend(*args, **kwargs)
        return out if kwargs["transformer_options"]["block_index"] in SPARSE_LAYERS else -out

    clone = model.clone()
    clone.model_options["transformer_options"][SLOT] = override
    return clone


def compiled(model, counter, **options):
    """What TorchCompileModel does, with a backend that counts graphs and needs no C++ compiler."""
    from comfy_api.torch_helpers import set_torch_compile_wrapper
    from comfy_extras.nodes_torch_compile import skip_torch_compile_dict

    clone = model.clone()
    options.setdefault("options", {"guard_filter_fn": skip_torch_compile_dict})
    set_torch_compile_wrapper(clone, lambda graph, inputs, **_: counter(graph, inputs), **options)
    return clone


def with_context_windows(model):
    """Two windows over the toy's three frames. The second also holds the frame before it, so it has more tokens."""
    from comfy_extras.nodes_context_windows import ContextWindowsManualNode

    windows = {"context_length": 2, "context_overlap": 1, "context_schedule": "standard_static", "context_stride": 1}
    rest = {"closed_loop": False, "fuse_method": "pyramid", "dim": 2, "freenoise": False, "causal_window_fix": True}
    return ContextWindowsManualNode.execute(model, **windows, **rest)[0]


def with_lora(model):
    """Reads the file that `save_lora` wrote."""
    from nodes import LoraLoaderModelOnly

    return LoraLoaderModelOnly().load_lora_model_only(model, "random.safetensors", 1.0)[0]


def save_lora(folder):
    from safetensors.torch import save_file

    from winnow_attention.demo.model import DIM

    names = [f"diffusion_model.blocks.{layer}.self_attn.{part}" for layer in SPARSE_LAYERS for part in "qkvo"]
    weights = {}
    for seed, name in enumerate(names):
        weights[f"{name}.lora_up.weight"] = 0.15 * noise(DIM, 4, seed=2 * seed)
        weights[f"{name}.lora_down.weight"] = 0.15 * noise(4, DIM, seed=2 * seed + 1)
    save_file(weights, folder / "random.safetensors")
