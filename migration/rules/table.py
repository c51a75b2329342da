"""Every node that a migration knows: its widget orders, as `widget_names` reads them, and the rule that converts it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from . import dense, sla, sol, video
from .conversion import Conversion
from .saved import SavedValues
from .target import CHECKPOINT_LOADER, UNET_LOADER


@dataclass(frozen=True)
class Loader:
    core_type: str | None  # the core loader that can stand in
    switch_off: Mapping[str, Any]  # the values with which it leaves attention alone


@dataclass(frozen=True)
class KnownNode:
    pack: str
    rule: Callable[[SavedValues], Conversion]
    layouts: tuple[str, ...] = ("",)
    omitted: Mapping[str, Any] = field(default_factory=dict)  # defaults for inputs that an API prompt omits
    loader: Loader | None = None
    core: bool = False
    unsaved: Mapping[str, Any] = field(default_factory=dict)  # widget defaults, where they are not those of `omitted`

    def has_input(self, name: str) -> bool:
        name = "selection.*" if name.startswith("selection.") else name
        widgets = (widget.split(":")[0] for layout in self.layouts for widget in layout.split())
        return name in ("tau_profile", "extra_state_dict") or name in widgets  # those two are sockets


_H3_SLA = (
    "sparsity_ratio:n block_size:sn min_seq_len:n dense_last_steps:n protect_audio:bs enabled:b dense_steps:s "
    "dense_backend:s disable_fp16_accum:b stabilize_motion:b"
)
_H3_SLA_LATER = f"{_H3_SLA} reference_protection:sb tail_correction:b use_int8_qk:b"
_FUN_HEAD = "model_name:s weight_dtype:s compute_dtype:s attention:s"
_FUN_SLA = (
    "fp16_accumulation:b sla:b sla_sparsity:n sla_block_size:sn sla_protect_audio:b sla_min_seq_len:n "
    "sla_dense_last_steps:n"
)
_FUN = (
    f"{_FUN_HEAD} {_FUN_SLA} int8_convrot:b sla_engine:s sla_dense_steps:s sla_references:s sla_tail:b "
    "sla_stabilize_motion:b sla_method:s sla_tau:n sla_sparsity_start:n mxfp8:b veda_predictor:s veda_timing:b"
)
_FUN_OMITTED = {"sla_sparsity": 0.9, "sla_protect_audio": True, "sla_min_seq_len": 8192}
_FUN_OFF = {"attention": "default", "sla": False}
_KJ = "ComfyUI-KJNodes"
_KJ_SAGE = "patch_cublaslinear:b sage_attention:sb"
_KJ_OPTIONS = f"weight_dtype:s compute_dtype:s {_KJ_SAGE} enable_fp16_accumulation:b"
_SAGE = "sage_attention:sb allow_compile:b"
_KJ_OFF = {"sage_attention": "disabled"}
_WINDOW = "start_percent:n end_percent:n"
_SINK = "sink_conditioning:s"
_MORTON = "morton:b morton_curve:s"
_SOL_TRITON = f"tau:n {_WINDOW} min_tokens:n int8_qk:b {_SINK} {_MORTON}"
_SOL_SELECTION = f"selection:s selection.*:n {_WINDOW}"
_SOL_OMITTED = {"start_percent": 0.2, "end_percent": 0.9, "min_tokens": 12288}
_SOL_H3_ENDINGS = [f"thresh_type:s int8_qk:b{int8_pv} {_SINK} dense_blocks:s" for int8_pv in ("", " int8_pv:b")]
_KITCHEN_ENABLER = KnownNode("ComfyUI-ZImagePowerNodes", dense.kitchen, ("comfy_kitchen_attention:b",))

TABLE = {
    "H3SLAAttention": KnownNode(
        "ComfyUI-PlagueKind-Nodes",
        sla.h3_sla,
        (f"{_H3_SLA_LATER} engine:s", f"{_H3_SLA_LATER} use_int8_pv:b engine:s"),
        {
            "sparsity_ratio": 0.8,
            "block_size": "32",
            "min_seq_len": 12228,
            "dense_steps": "1",
            "dense_backend": "comfy_kitchen",
            "reference_protection": "Off",
            "use_int8_qk": True,
            "engine": "comfy_kitchen",
        },
    ),
    "H3SLAAttentionROCM": KnownNode(
        "comfyui-h3-sla-attention-rocm",
        sla.h3_sla,
        (f"{_H3_SLA} h3_cache:b reference_protection:b",),
        {
            "sparsity_ratio": 0.9,
            "min_seq_len": 8192,
            "dense_last_steps": 1,
            "protect_audio": True,
            "dense_backend": "comfy_kitchen",
            "reference_protection": False,
        },
        unsaved={"dense_last_steps": 0, "dense_backend": "auto"},
    ),
    "FunUIDiffusionModelLoader": KnownNode(
        "FunUI",
        sla.fun_loader,
        (_FUN,),
        _FUN_OMITTED | {"sla_engine": "comfy_kitchen", "sla_dense_steps": "1", "sla_references": "off"},
        Loader(UNET_LOADER, _FUN_OFF),
    ),
    "FunPackDiffusionModelLoader": KnownNode(
        "ComfyUI-FunPack",
        sla.fun_loader,
        (_FUN, f"{_FUN_HEAD} raven_lora:s {_FUN_SLA}"),
        _FUN_OMITTED,
        Loader(UNET_LOADER, _FUN_OFF),
    ),
    "PathchSageAttentionKJ": KnownNode(_KJ, dense.sage, (_SAGE,)),  # the typo is in the real id
    "PatchFlashAttentionKJ": KnownNode(_KJ, dense.flash, ("allow_compile:b", "deterministic:b allow_compile:b")),
    "MiniMaxH3MemoryEfficientSageAttentionPatch": KnownNode(_KJ, dense.lean_sage),
    "WanVideoMemoryEfficientSageAttentionPatch": KnownNode(_KJ, dense.lean_sage),
    "LTX2MemoryEfficientSageAttentionPatch": KnownNode(_KJ, dense.lean_sage, ("triton_kernels:b",)),
    "PatchSageAttentionKJAlternative": KnownNode("ComfyUI_Swwan", dense.sage, (_SAGE,)),
    "PatchSageAttentionDM": KnownNode("ComfyUI-DistorchMemoryManager", dense.sage, (f"{_SAGE} sparge_topk:sn",)),
    "MiniMaxH3SageAttention": KnownNode(
        "ComfyUI-h3-explorations", dense.h3_sage, ("mode:s patch_token_refiner:b head_chunks:n",)
    ),
    "ApplySageAttention": KnownNode("ComfyUI-Lightning", dense.lightning_sage, ("use_SageAttention:b",)),
    "BlehGlobalSageAttention": KnownNode("ComfyUI-bleh", dense.bleh_sage, ("enabled:b yaml_parameters:s",)),
    "XB_SageAttentionAccelerator": KnownNode("XB_ToolBox", dense.xb_sage, ("preset:s",)),
    "Sage3AttentionOnlySwitch": KnownNode("ComfyUI-SageAttention3", dense.sage3_switch, ("enable:b print_backend:b",)),
    "PatchFlashAttention": KnownNode(
        "ComfyUI-EulerDiscreteScheduler",
        dense.flash_with_options,
        ("enabled:b softmax_scale:n causal:b window_size:n deterministic:b debug:s",),
    ),
    "PathchComfyKitchenAttentionDaSiWa": KnownNode("ComfyUI-DaSiWa-Nodes", dense.kitchen),
    "ComfyKitchenAttentionEnabler": _KITCHEN_ENABLER,
    "ComfyKitchenAttentionEnabler //ZImagePowerNodes": _KITCHEN_ENABLER,
    "ModelAttentionSelector": KnownNode("ComfyUI-ppm", dense.registered_backend, ("attention:s",)),
    "AttentionOptimizer": KnownNode(
        "ComfyUI-Attention-Optimizer",
        dense.optimizer,
        ("attention_backend:s force_refresh:b auto_apply:b seq_len:n num_heads:n",),
    ),
    "DiffusionModelLoaderKJ": KnownNode(
        _KJ,
        dense.sage,
        (f"model_name:s {_KJ_OPTIONS}", f"ckpt_name:s weight_dtype:s {_KJ_SAGE}"),
        loader=Loader(UNET_LOADER, _KJ_OFF),
    ),
    "CheckpointLoaderKJ": KnownNode(
        _KJ,
        dense.sage,
        (f"ckpt_name:s {_KJ_OPTIONS}", f"ckpt_name:s {_KJ_SAGE}"),
        loader=Loader(CHECKPOINT_LOADER, _KJ_OFF),
    ),
    "GGUFLoaderKJ": KnownNode(
        _KJ,
        dense.gguf_override,
        (
            "model_name:s extra_model_name:s dequant_dtype:s patch_dtype:s patch_on_device:b "
            "enable_fp16_accumulation:b attention_override:s",
        ),
        loader=Loader(None, {"attention_override": "none"}),
    ),
    "SolAttnPatch": KnownNode(
        "ComfyUI-SolAttn_triton",
        sol.sol_triton,
        (
            f"{_SOL_TRITON} verbose:b use_tma:b dense_blocks:s",
            f"{_SOL_TRITON} dense_blocks:s verbose:b use_tma:b",
            f"{_SOL_TRITON} int8_pv:b verbose:b use_tma:b dense_blocks:s",
        ),
        _SOL_OMITTED | {"min_tokens": 4096, "int8_qk": True},
    ),
    "SolAttnMiniMax": KnownNode(
        "Sol-Attn for MiniMax",
        sol.sol_kitchen,
        (
            f"tau:n {_WINDOW} min_tokens:n {_SINK} {_MORTON} centroid_tail:b routed_cap_percent:n "
            "reuse_qkv_memory:b verbose:b dense_blocks:s",
            f"{_SOL_SELECTION} min_tokens:n {_SINK} verbose:b",
            f"{_SOL_SELECTION} min_tokens:n {_SINK} {_MORTON} centroid_tail:b reuse_qkv_memory:b verbose:b "
            "dense_blocks:s",
        ),
        _SOL_OMITTED,
    ),
    "SolAttentionPatch": KnownNode(
        "its Sol-Attn pack",
        sol.sol_shared_id,
        (
            f"enabled:b tau:n backend:s {_WINDOW} tau_end:n dense_blocks:n dense_block_ranges:s {_SINK} "
            "min_tokens:n thresh_type:s",
            "enabled:b tau:n min_tokens:n strict:b thresh_type:s int8_qk:b int8_pv:b",
        ),
        {"min_tokens": 4096},
    ),
    "MiniMaxH3MemoryEfficientSolAttentionPatch": KnownNode(
        "ComfyUI-sol-attn",
        sol.sol_h3,
        tuple(f"enabled:b tau:n min_tokens:n strict:b {ending}" for ending in _SOL_H3_ENDINGS),
    ),
    "MiniMaxH3ScheduledSolAttentionPatch": KnownNode(
        "ComfyUI-sol-attn",
        sol.sol_h3,
        tuple(
            f"enabled:b tau_start:n tau_end:n curve:s min_tokens:n strict:b dense_percent:n {ending}"
            for ending in _SOL_H3_ENDINGS
        ),
    ),
    "H3SparseAttention": KnownNode(
        "H3-Optimizations",
        video.h3_sparse,
        (
            "video_budget:n denser_early_late_steps:b layer_video_budgets:s",
            "enabled:b video_budget:n denser_early_late_steps:b",
        ),
        {"video_budget": 0.15, "denser_early_late_steps": True},
    ),
    "H3SparseAttentionAdvanced": KnownNode(
        "H3-Optimizations",
        video.h3_sparse_advanced,
        (
            "video_budget:n early_steps:n early_kv:n late_steps:n late_kv:n backend:s early_schedule:s "
            "video_token_order:s",
        ),
        {"video_budget": 0.15, "early_steps": 4, "early_kv": 0.5, "late_kv": 0.5, "backend": "Kitchen INT8"},
    ),
    "PatchRadialAttn": KnownNode(
        "ComfyUI-RadialAttn",
        video.radial,
        (
            "dense_block:n dense_timestep:n block_size:ns decay_factor:n",
            "dense_block:n dense_timestep:n last_dense_timestep:n block_size:ns decay_factor:n allow_compile:b",
        ),
        {"dense_block": 1, "dense_timestep": 1},
        unsaved={"last_dense_timestep": 1},
    ),
    "BlockSparseAttention": KnownNode(
        "ComfyUI",
        sol.sol_kitchen,
        (f"{_SOL_SELECTION} dense_blocks:s min_tokens:n extra_tokens:n {_SINK} verbose:b",),
        _SOL_OMITTED | {"end_percent": 1.0},
        core=True,
    ),
    "ModelAttentionBackend": KnownNode("ComfyUI", dense.core_backend, ("attention:s",), core=True),
}

# A promoted widget whose values need converting stays promoted, as this input of WinnowAttention.
PROMOTED_AS = {
    **dict.fromkeys(
        ("sage_attention", "attention", "attention_override", "attention_backend", "mode", "int8_qk", "use_int8_qk"),
        "precision",
    ),
    **dict.fromkeys(("sparsity_ratio", "sla_sparsity", "selection.keep_percent"), "density"),
    **dict.fromkeys(("block_size", "sla_block_size"), "block_size"),
    **dict.fromkeys(("protect_audio", "sla_protect_audio", "sink_conditioning"), "protect"),
    **dict.fromkeys(("dense_steps", "sla_dense_steps", "dense_timestep", "dense_last_steps"), "dense_steps"),
    **dict.fromkeys(("dense_block", "dense_blocks", "dense_block_ranges"), "dense_layers"),
    "enabled": "sparsity",
}
