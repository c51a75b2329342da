"""One block of each model that `save_vram` splits, sampled in pieces and whole."""

import tiny_models
import torch
import weight_kinds
from tiny_sampling import Tiny, relative_error
from tiny_workflows import Workflow, h3, plain

DENSE = {"sparsity": False, "precision": "auto"}
LTX_2_3 = tiny_models.LTX2 | {"apply_gated_attention": True, "cross_attention_adaln": True, "rope_type": "split"}
LTX_2_3 |= {"audio_num_attention_heads": 2, "audio_cross_attention_dim": 128}
MODELS = {
    "H3": ("MiniMaxH3", tiny_models.H3 | {"num_attention_heads": 3, "num_layers": 1}),
    "Wan": ("WAN21_T2V", tiny_models.WAN | {"dim": 192, "num_heads": 3, "num_layers": 1}),
    "LTX-Video": ("LTXV", tiny_models.LTX | {"num_layers": 1}),
    "LTX-2": ("LTXAV", LTX_2_3 | {"num_layers": 1}),
}


def both_ways(tiny, model=None, inputs=DENSE, **sampling):
    """The relative error of the clip in pieces, and the records of the passes in pieces and whole."""
    from winnow_attention.patches.install import last_record

    models = [tiny.patch(model, **inputs, save_vram=save_vram) for save_vram in (True, False)]
    return relative_error(*(tiny.sample(one, **sampling) for one in models)), *map(last_record, models)


def clip_of(family, frames, rows, columns, batch=1):
    def inputs(draw):
        if family == "H3":
            return h3((frames, 2 * rows, 2 * columns))(draw)
        if family == "Wan":
            return plain(16, frames, 2 * rows, 2 * columns)(draw) | {
                "noise": draw("picture", batch, 16, frames, 2 * rows, 2 * columns)
            }
        video, text = draw("picture", batch, 128, frames, rows, columns), tiny_models.TEXT_DIM
        if family == "LTX-Video":
            return {"noise": video, "text": draw("text", 1, 13, text), "attention_mask": torch.ones(1, 13).long()}
        return {"noise": [video, draw("audio", batch, 8, 9, 16)], "text": draw("text", 1, 13, 2 * text)}

    return inputs


def loaded(family, dtype, inputs, kind="plain", **options):
    tiny = Tiny(Workflow(None, MODELS[family], "", inputs), dtype)
    with torch.inference_mode():
        tiny.model = weight_kinds.load(*MODELS[family], dtype, kind, **options)
    return tiny
