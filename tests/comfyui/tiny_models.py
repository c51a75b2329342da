"""Each family's real ComfyUI classes at a tiny size, with random weights. Heads are 64 or 128 wide throughout."""

import torch

TEXT_DIM = 32
SDXL_VECTOR = 8 + 6 * 256  # the pooled prompt, then six sizes

UNET = {"image_size": 32, "in_channels": 4, "out_channels": 4, "model_channels": 64, "channel_mult": [1, 2]}
UNET |= {"num_res_blocks": [1, 1], "use_spatial_transformer": True, "context_dim": TEXT_DIM, "legacy": False}
SD15 = UNET | {"num_heads": 1, "num_head_channels": -1, "transformer_depth": [1, 0]}
SD15 |= {"transformer_depth_middle": 1, "transformer_depth_output": [1, 0, 0, 0]}
SDXL = UNET | {"num_classes": "sequential", "adm_in_channels": SDXL_VECTOR, "use_linear_in_transformer": True}
SDXL |= {"transformer_depth": [2, 0], "transformer_depth_middle": 2, "transformer_depth_output": [0, 0, 0, 0]}
SVD = SD15 | {"in_channels": 8, "num_classes": "sequential", "adm_in_channels": 768, "use_linear_in_transformer": True}
SVD |= {"use_temporal_resblock": True, "use_temporal_attention": True, "video_kernel_size": [3, 1, 1]}
SVD |= {"extra_ff_mix_layer": True, "use_spatial_context": True, "merge_strategy": "learned_with_images"}

SD3 = {"input_size": None, "in_channels": 16, "depth": 2, "num_blocks": 3, "mlp_ratio": 1.0, "adm_in_channels": 8}
SD3 |= {"pos_embed_max_size": 32, "num_patches": 32 * 32}
SD3["context_embedder_config"] = {"target": "torch.nn.Linear", "params": {"in_features": TEXT_DIM, "out_features": 128}}

STREAMS = {"in_channels": 16, "out_channels": 16, "vec_in_dim": 8, "context_in_dim": TEXT_DIM, "hidden_size": 128}
STREAMS |= {"mlp_ratio": 1.0, "num_heads": 2, "depth": 1, "depth_single_blocks": 2, "axes_dim": [16, 24, 24]}
STREAMS |= {"theta": 10000, "qkv_bias": True}
FLUX = STREAMS | {"patch_size": 2, "guidance_embed": False, "txt_ids_dims": []}
FLUX2 = FLUX | {"in_channels": 128, "out_channels": 128, "patch_size": 1, "axes_dim": [16] * 4, "txt_ids_dims": [3]}
FLUX2 |= {"vec_in_dim": None, "global_modulation": True, "mlp_silu_act": True, "default_ref_method": "index"}
CHROMA = STREAMS | {"in_channels": 64, "out_channels": 64, "patch_size": 2, "txt_ids_dims": [], "vec_in_dim": None}
CHROMA |= {"in_dim": 64, "out_dim": 128, "hidden_dim": 64, "n_layers": 1}
HUNYUAN = STREAMS | {"patch_size": [1, 2, 2], "guidance_embed": False, "vision_in_dim": None, "byt5": False}
HUNYUAN |= {"meanflow": False, "meanflow_sum": False, "use_cond_type_embedding": False}
HUNYUAN15 = HUNYUAN | {"in_channels": 65, "out_channels": 32, "patch_size": [1, 1, 1], "vec_in_dim": None}
HUNYUAN15 |= {"vision_in_dim": 24, "byt5": True, "use_cond_type_embedding": True}
HUNYUAN_IMAGE = HUNYUAN | {"in_channels": 64, "out_channels": 64, "patch_size": [1, 1], "axes_dim": [32, 32]}
HUNYUAN_IMAGE |= {"vec_in_dim": None, "byt5": True}

QWEN = {"num_layers": 2, "attention_head_dim": 64, "num_attention_heads": 2, "joint_attention_dim": TEXT_DIM}
QWEN |= {"axes_dims_rope": (16, 24, 24)}

LUMINA = {"in_channels": 16, "dim": 128, "n_layers": 2, "n_refiner_layers": 1, "n_heads": 2, "n_kv_heads": 1}
LUMINA |= {"ffn_dim_multiplier": 1.0, "qk_norm": True, "cap_feat_dim": TEXT_DIM, "axes_dims": [16, 24, 24]}
Z_IMAGE = LUMINA | {"dim": 256, "n_heads": 4, "n_kv_heads": 4, "z_image_modulation": True, "pad_tokens_multiple": 32}
Z_PIXELS = Z_IMAGE | {"in_channels": 3, "patch_size": 4, "decoder_in_channels": 48, "decoder_hidden_size": 32}

WAN = {"dim": 128, "num_heads": 2, "ffn_dim": 128, "num_layers": 2, "text_dim": TEXT_DIM}

LTX = {"num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 64, "cross_attention_dim": 128}
LTX |= {"caption_channels": TEXT_DIM}
LTX2 = LTX | {"audio_num_attention_heads": 1, "audio_cross_attention_dim": 64}
LTX2 |= {"connector_num_attention_heads": 1, "connector_attention_head_dim": TEXT_DIM, "connector_num_layers": 1}

COSMOS = {"max_img_h": 240, "max_img_w": 240, "max_frames": 128, "in_channels": 16, "out_channels": 16}
COSMOS |= {"patch_spatial": 2, "patch_temporal": 1, "model_channels": 128, "num_blocks": 2, "num_heads": 2}
COSMOS |= {"mlp_ratio": 1.0, "crossattn_emb_channels": TEXT_DIM, "pos_emb_cls": "rope3d", "use_adaln_lora": True}

H3 = {"hidden_size": 64, "num_layers": 2, "token_refiner_num_layers": 1, "num_attention_heads": 2}
H3 |= {"ffn_hidden_size": 64, "text_dim": TEXT_DIM, "time_embed_hidden_size": 64, "time_embed_dim": 32}

KREA2 = {"features": 128, "tdim": 32, "txtdim": 64, "heads": 2, "kvheads": 1, "multiplier": 1, "layers": 2}
KREA2 |= {"txtlayers": 3, "txtheads": 1, "txtkvheads": 1}

KANDINSKY = {"in_text_dim": TEXT_DIM, "in_text_dim2": 8, "time_dim": 32, "model_dim": 128, "ff_dim": 128}
KANDINSKY |= {"num_text_blocks": 1, "num_visual_blocks": 2}

AURA_FLOW = {"dim": 128, "n_layers": 2, "n_double_layers": 1, "n_heads": 2, "global_conddim": 128}
AURA_FLOW |= {"cond_seq_dim": TEXT_DIM}


def build(name, config, dtype):
    """A ModelPatcher, as a loader makes it from the class `name` in comfy.supported_models."""
    import comfy.model_management
    import comfy.model_patcher
    import comfy.supported_models

    supported = getattr(comfy.supported_models, name)(config)
    supported.unet_config |= config
    supported.set_inference_dtype(dtype, None)
    model = supported.get_model({}, device=torch.device("cpu"))
    generator = torch.Generator().manual_seed(0)
    for key, tensor in model.diffusion_model.state_dict().items():
        tensor.copy_(_random_like(key, tensor, generator))
    return comfy.model_patcher.ModelPatcher(model, comfy.model_management.get_torch_device(), torch.device("cpu"))


def _random_like(key, tensor, generator):
    """Weights that keep activations near 1, so that attention is far from uniform and every input shows in it."""
    noise = torch.randn(tensor.shape, generator=generator)
    if tensor.ndim == 1 and key.endswith(("weight", "scale")):  # a norm's gain
        return 1 + 0.1 * noise
    if tensor.ndim > 1 and key.endswith("weight"):
        return noise / tensor[0].numel() ** 0.5
    return 0.1 * noise
