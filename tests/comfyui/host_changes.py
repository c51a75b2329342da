"""Prints, as JSON, what loading the pack into ComfyUI and sampling with it change in that process. On the CPU.

python host_changes.py COMFYUI PACK. It needs a process of its own: one that has not imported the pack yet.
"""

import asyncio
import importlib.util
import json
import logging
import os
import random
import sys

import torch

WATCHED = ("comfy", "nodes", "folder_paths", "latent_preview", "torch.nn", "torch.backends")
CONTAINERS = (dict, list, set)


def watched_names():
    """Each global of ComfyUI and of the parts of torch that attention packs patch, and each member of a class."""
    modules = {name: module for name, module in sys.modules.items() if name == "torch" or name.startswith(WATCHED)}
    for name, module in modules.items():
        for key, value in list(vars(module).items()):
            yield f"{name}.{key}", value
            if isinstance(value, type) and value.__module__ == name:
                yield from ((f"{name}.{key}.{member}", what) for member, what in vars(value).items())


def switches():
    from comfy.cli_args import args

    cuda, root = torch.backends.cuda, logging.getLogger()
    return {
        "arguments": dict(vars(args)),
        "environment": dict(os.environ),
        "sys.path": list(sys.path),
        "root logger": (root.level, list(root.handlers)),
        "SDPA backends": (cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()),
        "matmul": (torch.get_float32_matmul_precision(), cuda.matmul.allow_fp16_reduced_precision_reduction),
        "torch": (torch.get_default_dtype(), torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()),
        "compiler": torch._dynamo.config.get_config_copy(),
        "random": random.getstate(),
    }


class Snapshot:
    def __init__(self):
        self.values, self.switches = dict(watched_names()), switches()
        self.sizes = {name: len(value) for name, value in self.values.items() if type(value) in CONTAINERS}

    def changes(self):
        now = Snapshot()
        rebound = [name for name, value in self.values.items() if now.values.get(name, self) is not value]
        resized = [name for name, size in self.sizes.items() if now.sizes.get(name) != size]
        switched = [name for name, value in self.switches.items() if now.switches[name] != value]
        return sorted({*rebound, *resized, *switched})


def main(root, pack):
    sys.path.insert(0, root)
    from comfy.cli_args import args

    args.cpu = args.use_pytorch_cross_attention = True
    importlib.import_module("torch._dynamo")  # it patches torch as it loads, whoever imports it
    import nodes

    def run(node, **inputs):
        return nodes.NODE_CLASS_MAPPINGS[node].execute(**inputs).result

    package, installed = pack.replace(".", "_x_"), Snapshot()  # the loader's name for it
    assert asyncio.run(nodes.load_custom_node(pack))
    if importlib.util.find_spec("triton"):  # on a GPU the first call imports the kernels
        importlib.import_module(".kernels.jit", package)
    result = {"loading": installed.changes()}

    with torch.inference_mode():
        model, text, latent = run("WinnowDemoModel", width=44, height=32, frames=3)
        nodes.common_ksampler(model, 0, 1, 1.0, "euler", "simple", text, text, latent)  # ComfyUI's own first changes
        sampled = Snapshot()
        (patched,) = run("WinnowAttention", model=model, min_tokens=0, dense_layers="2-7")
        nodes.common_ksampler(patched, 0, 1, 1.0, "euler", "simple", text, text, latent)
    record = importlib.import_module(".patches.install", package).last_record(patched)
    sparse = sum(entry.path.name == "SPARSE" for entry in record.entries)
    print(json.dumps(result | {"sampling": sampled.changes(), "sparse calls": sparse}))


if __name__ == "__main__":
    main(*sys.argv[1:])
