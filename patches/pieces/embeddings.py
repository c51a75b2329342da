"""What is largest outside the blocks' modules: embeddings, rotary tables, modulation and the last layer."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .deferred import Deferred, gathered
from .split import Arguments, Job, Split, joined, once, sliced
from .weights import ready_linear, stand_in, with_ready_weights

SAMPLED_FRAMES = 3


class DeferredLinear(Split):
    """H3 copies its video's embedding into the sequence, and then keeps it until the forward ends."""

    def run(self, job: Job) -> Tensor:
        x = self.main_input(job.arguments)
        layer = ready_linear(stand_in(job.module), x)

        def compute(index: tuple[slice, ...], dtype: torch.dtype) -> Tensor:
            rows = x[index[0]]
            out = rows.new_empty(len(rows), layer.out_features, dtype=dtype)
            pieces = job.slices(len(rows), 2 * layer.out_features)  # The layer's output is in float32.
            return joined(lambda piece: layer(rows[piece]), pieces, out)[:, index[1]]

        return Deferred((len(x), layer.out_features), x.dtype, x.device, compute)


class ChannelsLast(Split):
    """Wan's first block copies the embedding into this layout, while the model still holds the original."""

    def tokens(self, arguments: Arguments) -> int:
        return self.main_input(arguments)[0, 0].numel() // 4  # A token is a patch of 2x2.

    def sample(self, arguments: Arguments, tokens: int) -> Arguments:
        return sliced(arguments, self.token_axes, slice(1))

    def run(self, job: Job) -> Tensor:
        return job.own(**job.arguments).contiguous(memory_format=torch.channels_last_3d)


@dataclass(frozen=True, eq=False, kw_only=True)
class OncePerValue(Split):
    """LTX embeds a timestep or a time for every token, though all tokens of a frame have the same one."""

    result_axis: int  # the tokens' axis in each result

    def tokens(self, arguments: Arguments) -> int:
        """Positions in space as well as time differ for every token."""
        values = self.main_input(arguments)
        return super().tokens(arguments) if values.ndim == 1 or values.shape[1] == 1 else 0

    def run(self, job: Job) -> Any:
        ((name, axis),) = self.token_axes.items()
        values, rows = torch.unique_consecutive(job.arguments[name], return_inverse=True, dim=axis)
        results = job.own(**job.arguments | {name: values})
        return tree_map_only(Tensor, lambda table: gathered(table, self.result_axis, rows), results)


class OncePerFrame(Split):
    """LTX-2 expands each frame's shifts and scales to all its tokens, four at a time, and then uses two."""

    def main_input(self, arguments: Arguments) -> Tensor:
        return arguments["timestep"].data

    def tokens(self, arguments: Arguments) -> int:
        return _tokens_in_frames(arguments["timestep"])

    def sample(self, arguments: Arguments, tokens: int) -> Arguments:
        return arguments | {"timestep": _first_frames(arguments["timestep"], tokens)}

    def run(self, job: Job) -> Any:
        timestep, frames = job.arguments["timestep"], self.main_input(job.arguments)
        rows = torch.arange(self.tokens(job.arguments), device=frames.device) // timestep.patches_per_frame
        return tuple(gathered(table, 1, rows) for table in job.own(**job.arguments | {"timestep": frames}))


class OutputByFrames(Split):
    """LTX-2's last layer expands each frame's modulation too. With the frames as a batch, it broadcasts instead."""

    def tokens(self, arguments: Arguments) -> int:
        return _tokens_in_frames(arguments["embedded_timestep"][0])

    def sample(self, arguments: Arguments, tokens: int) -> Arguments:
        (video, audio), (timestep, audio_timestep) = arguments["x"], arguments["embedded_timestep"]
        timestep = _first_frames(timestep, tokens)
        return arguments | {
            "x": [video[:, : _tokens_in_frames(timestep)], audio],
            "embedded_timestep": [timestep, audio_timestep],
            "keyframe_idxs": None,
            "orig_shape": [*arguments["orig_shape"][:2], timestep.num_frames, 1, timestep.patches_per_frame],
        }

    def run(self, job: Job) -> Any:
        (video, audio), (timestep, audio_timestep) = job.arguments["x"], job.arguments["embedded_timestep"]
        by_frames = {
            "x": [video.reshape(-1, timestep.patches_per_frame, video.shape[-1]), audio],
            "embedded_timestep": [timestep.data.flatten(0, 1)[:, None], audio_timestep],
        }
        model = stand_in(job.module, proj_out=lambda x: job.module.proj_out(x).view(*video.shape[:2], -1))
        return type(model)._process_output(model, **job.arguments | by_frames)


class FinalLayer(Split):
    """H3's last layer modulates the whole video in float32. Its arguments say which rows are the video."""

    def sample(self, arguments: Arguments, tokens: int) -> Arguments:
        start, stop, *rest = arguments["video_seg"]
        return arguments | {"video_seg": (start, min(stop, start + tokens), *rest)}

    def run(self, job: Job) -> tuple[Tensor, Tensor]:
        constants = {name: once(getattr(job.module, name)) for name in ("adaln_proj", "audio_out")}
        like = self.main_input(job.arguments).new_empty(0, dtype=torch.float32)
        module = stand_in(with_ready_weights(job.module, like, skip=constants), **constants)
        (start, stop, *rest), audio = job.arguments["video_seg"], list[Tensor]()

        def compute(piece: slice) -> Tensor:
            segment = (start + piece.start, start + piece.stop, *rest)
            video, *audio[:] = module.forward(**job.arguments | {"video_seg": segment})
            return video

        width = 6 * self.main_input(job.arguments).shape[-1]  # It holds up to three tensors in float32.
        return joined(compute, job.slices(stop - start, width)), audio[0]


def _tokens_in_frames(timestep: Any) -> int:
    """Of LTX-2's `CompressedTimestep`. 0 unless it has one row for each frame."""
    frame = getattr(timestep, "patches_per_frame", 1)
    return frame * timestep.num_frames if frame > 1 else 0


def _first_frames(timestep: Any, tokens: int) -> Any:
    """A `CompressedTimestep` of a few frames, with about this many tokens in all."""
    first = copy.copy(timestep)
    first.data = timestep.data[:, :SAMPLED_FRAMES]
    first.num_frames = first.data.shape[1]
    first.patches_per_frame = min(timestep.patches_per_frame, tokens // SAMPLED_FRAMES)
    return first
