"""A save from each version of each known node: its type, its widgets_values, and the inputs that it must give."""

from legacy_graphs import FP16, SAGE


def dense(precision):
    return {"sparsity": False, "precision": precision}


def share(density, precision, block_size, protect, min_tokens=8192, **others):
    fixed = {"sparsity": True, "quality": "custom", "method": "sla", "error_limit": 0, "density": density}
    return (
        fixed
        | others
        | {"precision": precision, "block_size": block_size, "protect": protect, "min_tokens": min_tokens}
    )


def threshold(precision, protect, min_tokens, start=0, end=1, layers=""):
    chosen = {"sparsity": True, "quality": "balanced", "method": "clustered", "precision": precision}
    limits = {"start_percent": start, "end_percent": end, "dense_layers": layers, "dense_steps": ""}
    return chosen | limits | {"protect": protect, "min_tokens": min_tokens}


def window(layers, steps, block_size):
    return {
        "sparsity": True,
        "method": "window",
        "dense_layers": layers,
        "dense_steps": steps,
        "block_size": block_size,
    }


H3, ROCM, FUN_UI = "H3SLAAttention", "H3SLAAttentionROCM", "FunUIDiffusionModelLoader"
FUN_PACK, ADVANCED = "FunPackDiffusionModelLoader", "H3SparseAttentionAdvanced"
SOL_H3, SOL_SCHEDULED = "MiniMaxH3MemoryEfficientSolAttentionPatch", "MiniMaxH3ScheduledSolAttentionPatch"
SLA_6 = [0.9, "32", 8000, 0, True, True]
SLA_10 = [0.7, "128", 4096, 2, True, True, "1", "auto", False, False]
FUN_4 = ["m.safetensors", "default", "default", "default"]
FUN_11 = [*FUN_4, False, True, 0.8, "128", True, 5000, 0]
FUN_19 = [*FUN_11, False, "comfy_kitchen", "0, 1, 3-4", "off", False, False, "sla", 1.3]
SOL_8 = [1.3, 0.1, 0.8, 5000, True, "off", False, "3d"]
SOL = threshold("auto", "off", 5000, 0.1, 0.8)
MINIMAX_12 = [0.1, 0.8, 5000, "off", False, "3d", True, False, False, "3"]
BLOCK_9 = [0.1, 0.8, "1 - 2", 5000, 256, "off", False]
TOP_K = share(0.2, "auto", "64x64", "off", 5000, start_percent=0.1, end_percent=0.8)
SLA_STEPS = {"dense_steps": "1, -2, -1"}

VERSIONS = [
    (H3, SLA_6, share(0.1, "16-bit", "32x32", "all", 8000, dense_steps="")),
    (H3, ["0.9", 32.0, "8e3", "0", True, True], share(0.1, "16-bit", "32x32", "all", 8000, dense_steps="")),
    (H3, [*SLA_6[:4], "off", True], share(0.1, "16-bit", "32x32", "off", 8000)),
    (H3, [*SLA_6[:5], False], dense("16-bit") | {"density": 0.1}),
    (H3, SLA_10, share(0.3, "16-bit", "128x64", "all", 4096, **SLA_STEPS)),
    (H3, [*SLA_10, False], {"protect": "text and audio"}),
    *[(H3, [*SLA_10, references], {"protect": "all"}) for references in (True, "True", "Manual", "Heavy Enforcement")],
    (H3, [*SLA_10, "Off", False, True, "hybrid"], share(0.3, "auto", "128x64", "text and audio", 4096)),
    (H3, [*SLA_10, "Off", False, False, "comfy_kitchen"], {"precision": "auto", "block_size": "64x64"}),
    (H3, [*SLA_10, "Off", False, False, True, "comfy_kitchen"], {"precision": "auto", "block_size": "64x64"}),
    (H3, [*SLA_10, "Heavy Enforcement", False, True, "comfy_kitchen"], {"protect": "text and audio"}),
    (ROCM, None, share(0.1, "16-bit", "64x64", "text and audio", 8192, dense_steps="")),
    ("PatchRadialAttn", None, window("0", "0, -1", "128x128")),
    (H3, [1.0, "64", 10**9, 9], {"density": 0.001, "min_tokens": 2**24, "dense_steps": "-9--1"}),
    (ROCM, [*SLA_10, True, False], share(0.3, "16-bit", "128x64", "text and audio", 4096, **SLA_STEPS)),
    (ROCM, [*SLA_10, False, True], {"protect": "all"}),
    (FUN_UI, [*FUN_19, 0.0, False, "auto", False], share(0.2, "auto", "64x64", "text and audio", 5000)),
    (FUN_UI, [*FUN_19[:17], "sol-attn", 1.3], {"method": "clustered", "quality": "balanced"}),
    (FUN_UI, [*FUN_4[:3], "comfy_kitchen_int8", False, False, 0.8], dense("auto")),
    (FUN_PACK, [*FUN_4, "None", *FUN_11[4:]], share(0.2, "16-bit", "128x64", "all", 5000)),
    (FUN_PACK, [*FUN_4[:3], "sage", False], dense("auto")),
    (FUN_PACK, FUN_11, share(0.2, "16-bit", "128x64", "all", 5000, dense_steps="")),
    (FUN_PACK, FUN_19, share(0.2, "auto", "64x64", "text and audio", 5000, dense_steps="0, 2-3")),
    (SAGE, ["auto"], dense("auto")),
    (SAGE, [FP16, True], dense("auto")),
    (SAGE, ["sageattn_qk_int8_pv_fp8_cuda++", False], dense("auto")),
    (SAGE, ["sageattn3", False], dense("auto")),
    *[(SAGE, values, dense("16-bit")) for values in (["disabled", False], [False], None)],
    *[("PatchFlashAttentionKJ", values, dense("16-bit")) for values in ([True], [True, False])],
    ("MiniMaxH3MemoryEfficientSageAttentionPatch", [], dense("auto")),
    ("WanVideoMemoryEfficientSageAttentionPatch", None, dense("auto")),
    *[("LTX2MemoryEfficientSageAttentionPatch", values, dense("auto")) for values in ([True], [])],
    ("DiffusionModelLoaderKJ", ["m", "default", "default", False, FP16, False], dense("auto")),
    ("DiffusionModelLoaderKJ", ["m", "fp8_e5m2", False, "auto"], dense("auto")),
    ("CheckpointLoaderKJ", ["m", "default", "default", False, FP16, False], dense("auto")),
    ("CheckpointLoaderKJ", ["m", False, FP16], dense("auto")),
    ("CheckpointLoaderKJ", ["m", False, True], dense("auto")),
    ("GGUFLoaderKJ", ["m.gguf", "none", "default", "default", False, False, "sageattn"], dense("auto")),
    ("GGUFLoaderKJ", ["m.gguf", "none", "default", "default", False, False, "flashattn"], dense("16-bit")),
    ("SolAttnPatch", [*SOL_8, True, False, False, "0-2,-1"], SOL | {"dense_layers": "0-2, -1"}),
    ("SolAttnPatch", [*SOL_8, False], SOL),
    ("SolAttnPatch", [*SOL_8[:4], False, "exact_kv", False, "3d", False, True], {"precision": "16-bit"}),
    ("SolAttnPatch", [*SOL_8, False, False, "4"], SOL | {"dense_layers": "4"}),
    ("SolAttnPatch", [*SOL_8, "7-5", False, False], SOL | {"dense_layers": "5-7"}),
    ("SolAttnMiniMax", [1.3, *MINIMAX_12[:7], 0, *MINIMAX_12[7:]], SOL | {"dense_layers": "3"}),
    ("SolAttnMiniMax", ["adaptive tau", 1.3, *MINIMAX_12], SOL | {"dense_layers": "3"}),
    ("SolAttnMiniMax", ["top-k (SLA)", 20, *MINIMAX_12], TOP_K | {"dense_layers": "3"}),
    ("SolAttnMiniMax", ["top-k (SLA)", 20, *MINIMAX_12[:5]], TOP_K | {"dense_layers": ""}),
    ("SolAttentionPatch", [True, 1.0], threshold("16-bit", "all", 8192)),
    ("SolAttentionPatch", [False, 1.0, "triton"], dense("16-bit")),
    ("SolAttentionPatch", [True, 1.0, "flex", 0.3, 0.7], {"start_percent": 0.3, "block_size": "128x128"}),
    (
        "SolAttentionPatch",
        [True, 1.0, "triton", 0.1, 0.8, 0.0, 2, "5, 9", "off", 5000, "diag"],
        threshold("16-bit", "off", 5000, 0.1, 0.8, "5, 9"),
    ),
    ("SolAttentionPatch", [True, 1.3, 5000, False, "diag", True, False], threshold("auto", "all", 5000)),
    ("H3SparseAttention", [0.3, True], share(0.3, "auto", "64x64", "all", dense_steps="")),
    ("H3SparseAttention", [0.3, False, ""], share(0.3, "auto", "128x64", "all")),
    ("H3SparseAttention", [True, 0.5, False], share(0.5, "auto", "128x64", "all")),
    ("H3SparseAttention", [False, 0.5, False], dense("16-bit")),
    (ADVANCED, [0.3, 2, 1, 2, 0.5], share(0.3, "auto", "64x64", "all", dense_steps="0-1")),
    (ADVANCED, [0.3, 2, 1, 1, 1, "INT8 Triton", "Ramp"], share(0.3, "16-bit", "64x64", "all", dense_steps="-1")),
    (ADVANCED, [0.3, 0, 1, 0, 1, "Kitchen INT8 64x128 (experimental)", "Hold", "4x4x4"], {"block_size": "64x128"}),
    ("PatchRadialAttn", [0, 2, 64, 0.2], window("", "0-1", "64x64")),
    ("PatchRadialAttn", [3, 1, 2, 128, 0.2], window("0-2", "0, -2, -1", "128x128")),
    ("PatchRadialAttn", [1, 0, 1, 64, 0.2, True], window("0", "-1", "64x64")),
    ("BlockSparseAttention", ["sol-attn", 1.3, *BLOCK_9], SOL | {"dense_layers": "1-2"}),
    ("BlockSparseAttention", ["Sol-Attn (adaptive tau)", 1.3, *BLOCK_9], SOL | {"dense_layers": "1-2"}),
    ("BlockSparseAttention", ["sla", 20, *BLOCK_9], TOP_K | {"dense_layers": "1-2"}),
    (
        "BlockSparseAttention",
        ["spark-attn", 20, 0, 1, "", 5000, 256, "text_and_audio", False],
        share(0.1, "auto", "128x64", "text and audio", 5000, method="clustered", start_percent=0),
    ),
    (SOL_H3, [True, 1.0, 8192, False], threshold("16-bit", "all", 8192)),
    (SOL_H3, [True, 1.0, 4096, False, "diag", True, "off", "0-1"], threshold("auto", "off", 4096, layers="0-1")),
    (SOL_H3, [False, 1.3, 4096, False, "diag", True, True, "exact_kv", ""], dense("16-bit")),
    (SOL_SCHEDULED, [True, 2.0, 0.8, "linear", 8192, False], threshold("16-bit", "all", 8192)),
    (
        SOL_SCHEDULED,
        [True, 1.3, 0.8, "cosine", 4096, True, 0.2, "diag", True, False, "exact_kv_and_rows", "-1"],
        threshold("auto", "all", 4096, 0.2, layers="-1"),
    ),
    ("MiniMaxH3SageAttention", ["auto", False], dense("auto")),
    ("MiniMaxH3SageAttention", ["fp16 (most accurate)", False, 1], dense("auto")),
    ("PatchSageAttentionKJAlternative", [FP16, False], dense("auto")),
    ("PatchSageAttentionDM", ["auto", False, "0.5"], dense("auto")),
    *[(name, [True], dense("auto")) for name in ("ApplySageAttention", "BlehGlobalSageAttention")],
    *[(name, [False], dense("16-bit")) for name in ("ApplySageAttention", "BlehGlobalSageAttention")],
    ("XB_SageAttentionAccelerator", ["Mode C (128x16x16)"], dense("auto")),
    ("XB_SageAttentionAccelerator", ["关闭"], dense("16-bit")),
    ("Sage3AttentionOnlySwitch", [True, False], dense("auto")),
    ("Sage3AttentionOnlySwitch", [False, True], dense("16-bit")),
    ("PatchFlashAttention", [True, 0.0, False, -1, False, "disabled"], dense("16-bit")),
    ("PathchComfyKitchenAttentionDaSiWa", [], dense("auto")),
    ("ComfyKitchenAttentionEnabler", [False], dense("16-bit")),
    ("ComfyKitchenAttentionEnabler //ZImagePowerNodes", [True], dense("auto")),
    ("ModelAttentionSelector", ["sage"], dense("auto")),
    ("ModelAttentionSelector", ["optimized"], dense("16-bit")),
    ("AttentionOptimizer", ["sage_cuda", False, True, 8192, 24], dense("auto")),
    ("AttentionOptimizer", ["auto", False, False, 8192, 24], dense("16-bit")),
    ("ModelAttentionBackend", ["comfy kitchen attention"], dense("auto")),
    *[("ModelAttentionBackend", [name], dense("16-bit")) for name in ("pytorch attention", "any other")],
]

# Nodes that are left as they are, each with some words of its note.
LEFT = [
    ("NABLA_AttentionKJ", [11, 3, 3, 0.9, True], "mass"),
    ("ApplySpargeAttn", [], "tuned"),
    ("BlehSageAttentionSampler", [], "sampler"),
    *[
        (f"WanVideo{name}", [], "WanVideoWrapper")
        for name in ("ModelLoader", "SetRadialAttention", "SetAttentionModeOverride")
    ],
    ("PatchFlashAttention", [True, 0.0, False, 512], "window_size changes the picture"),
    ("SolAttnBlockProbe", [], "measures"),
    ("SolAttnMiniMax", ["VSA (FastVideo)", 10, *MINIMAX_12[:5]], "trained"),
    ("BlockSparseAttention", ["vsa", 10, *BLOCK_9], "trained"),
    (FUN_UI, [*FUN_19[:17], "veda"], "trained"),
    (FUN_PACK, [*FUN_4[:3], "sla_h3", "None"], "sla_h3"),
    ("DiffusionModelLoaderKJ", ["m", "default", "default", False, "disabled", False], "nothing to convert"),
    ("BlockSparseAttention", ["sla", None, *BLOCK_9], "no saved value"),
    (SAGE, ["sageattn9"], "sageattn9"),
    (H3, ["Light", 0.9], "no known version"),
    (H3, [90, "64"], "between 0 and 1"),
    (H3, [*SLA_6, "first"], "not a list"),
    ("SolAttnPatch", [1.3, 0.9, 0.2], "after its end_percent"),
]
