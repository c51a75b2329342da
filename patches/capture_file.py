"""One attention call as a safetensors file. `docs/captures.md` specifies the format; a released version never changes.

Readers ignore what they do not know, so a field may be added. What an older reader would misread needs a new VERSION.
"""

import json
import os
import shutil
import uuid
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from ..kernels.spec.call import Call
from ..kernels.spec.spans import Spans
from ..sampling.tokens import Grid, Span, TokenLayout
from .capture_fields import FIELDS, is_whole
from .families.layout import count_keys

FORMAT = "winnow-capture"
VERSION = 1
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
TENSOR_TABLE_BYTES = 1024  # more than a header spends on anything but the metadata


@dataclass(frozen=True, eq=False)
class Capture:
    """q is (batch, heads, q_len, head_dim); k and v are (batch, kv_heads, kv_len, head_dim). None means not known.

    Fields that disagree raise ValueError, so whatever can be written can be read.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None = None  # 4-D, and broadcasts to (batch, heads, q_len, kv_len)
    scale: float | None = None  # None for head_dim ** -0.5
    spans: tuple[Span, ...] = ()  # the keys that are not the picture, ascending
    grid: Grid | None = None  # frames, rows and columns of all the other keys
    may_quantize: bool = True  # whether the model allows 8-bit attention for this call
    family: str | None = None
    model: str | None = None  # the name of its class
    layer: int | None = None
    layers: int | None = None
    step: int | None = None
    steps: int | None = None
    source_batch: int | None = None  # the batch and the heads of the model's call, of which this may be a part
    source_heads: int | None = None

    def __post_init__(self) -> None:
        for name, (is_valid, expected) in FIELDS.items():
            if not is_valid(getattr(self, name)):
                raise ValueError(f"its {name} is not {expected}")
        object.__setattr__(self, "spans", tuple(Span(*span) for span in self.spans))
        object.__setattr__(self, "grid", self.grid and tuple(self.grid))
        _check_tensors(self)
        _check_tokens(self.tokens, self.k.shape[2])

    @property
    def tokens(self) -> TokenLayout:
        return TokenLayout(self.spans, self.grid)

    def protected(self, kinds: Collection[str]) -> Spans:
        """The (start, stop) spans of these kinds, as `Sparsity` takes them."""
        return self.tokens.spans_of(kinds)

    @property
    def file_bytes(self) -> int:
        """An upper bound on its file's size, within a kilobyte."""
        header = TENSOR_TABLE_BYTES + len(json.dumps(_metadata(self)))
        return header + sum(x.nbytes for x in _tensors(self).values())


def write_capture(capture: Capture, path: str | os.PathLike[str]) -> None:
    """The file appears whole or not at all. If the name is taken, even meanwhile, this raises FileExistsError."""
    # Always a copy: safetensors refuses tensors that share memory, as views of a packed QKV do.
    tensors = {name: torch.empty(x.shape, dtype=x.dtype).copy_(x.detach()) for name, x in _tensors(capture).items()}
    # In a folder, as safetensors makes a temporary file of its own beside the one that it is given.
    draft = Path(path).with_name(f".winnow-{uuid.uuid4().hex}") / "draft"
    try:
        draft.parent.mkdir()
        draft.touch()
        usual_mode = draft.stat().st_mode
        save_file(tensors, draft, _metadata(capture))
        draft.chmod(usual_mode)  # safetensors leaves it to its owner alone, who may be a container's root
        with draft.open("r+b") as file:
            os.fsync(file.fileno())  # or a power cut could leave the name without the data
        Path(path).touch(exist_ok=False)  # claims the name, as a rename would overwrite and not every drive can link
        draft.replace(path)
    finally:
        shutil.rmtree(draft.parent, ignore_errors=True)


def read_capture(path: str | os.PathLike[str]) -> Capture:
    """With its tensors on the CPU. Any fault raises ValueError, with one line that gives the cause and the fix."""
    try:
        return _read(Path(path))
    except _Refused as refusal:
        problem = str(refusal)
    except (SafetensorError, RuntimeError):
        problem = "is cut off, damaged or not a Winnow capture. Copy it again, or make a new one with Winnow Capture."
    except OSError as error:
        problem = f"cannot be read ({error.strerror or error}). Check the path and the file's permissions."
    except ValueError as error:
        problem = f"is a damaged capture: {error}. Copy it again, or make a new one with Winnow Capture."
    raise ValueError(" ".join(f"{os.fspath(path)} {problem}".splitlines()))


class _Refused(Exception):
    """Its message goes after the file's name."""


def _read(path: Path) -> Capture:
    if path.is_dir():
        raise _Refused("is a folder. Give the .safetensors files in it that the Winnow Capture node saved.")
    if not path.is_file():  # opening a pipe could wait for ever
        raise _Refused("does not exist as a file. Check the path: Winnow Capture saves under ComfyUI's output folder.")
    with safe_open(path, "numpy") as file:  # for PyTorch, a model given by mistake would be mapped whole
        metadata = file.metadata() or {}
    if metadata.get("format") != FORMAT:
        raise _Refused("is not a Winnow capture. Give a .safetensors file that the Winnow Capture node saved.")
    version = _decoded(metadata, "version")
    if not is_whole(version, 1):
        raise ValueError("its version is not a whole number from 1")
    if version > VERSION:
        raise _Refused(f"is a capture of version {version}, and this Winnow reads up to {VERSION}. Update Winnow.")
    fields = {name: _decoded(metadata, name) for name in FIELDS if name in metadata}
    tensors = load_file(path)
    if missing := [name for name in "qkv" if name not in tensors]:
        raise ValueError(f"it has no tensor {missing[0]}")
    return Capture(tensors["q"], tensors["k"], tensors["v"], tensors.get("mask"), **fields)


def _decoded(metadata: dict[str, Any], name: str) -> Any:
    try:
        return json.loads(metadata[name])
    except (KeyError, RecursionError, TypeError, ValueError) as error:
        raise ValueError(f"its {name} cannot be read") from error


def _metadata(capture: Capture) -> dict[str, str]:
    return {"format": FORMAT, "version": str(VERSION)} | {name: json.dumps(getattr(capture, name)) for name in FIELDS}


def _tensors(capture: Capture) -> dict[str, Tensor]:
    return {name: x for name in ("q", "k", "v", "mask") if (x := getattr(capture, name)) is not None}


def _check_tensors(capture: Capture) -> None:
    for name, x in _tensors(capture).items():
        if x.ndim != 4 or not x.numel() or not (x.dtype in FLOATS or (name, x.dtype) == ("mask", torch.bool)):
            raise ValueError(f"its {name} cannot be {x.dtype} of shape {tuple(x.shape)}")
    try:
        Call(capture.q, capture.k, capture.v, capture.mask)
    except ValueError as error:
        found = ", ".join(f"{name} {x.dtype} {tuple(x.shape)}" for name, x in _tensors(capture).items())
        raise ValueError(f"its tensors do not fit together ({found})") from error
    for name, held in (("source_batch", capture.q.shape[0]), ("source_heads", capture.q.shape[1])):
        if (getattr(capture, name) or held) < held:
            raise ValueError(f"its {name} is less than the {held} that it holds")


def _check_tokens(tokens: TokenLayout, kv_len: int) -> None:
    bounds = [*(bound for span in tokens.spans for bound in span[:2]), kv_len]
    if bounds != sorted(bounds):
        raise ValueError(f"its spans do not ascend within its {kv_len} keys")
    if tokens.grid and count_keys(tokens) != kv_len:
        raise ValueError(f"its grid and spans cover {count_keys(tokens)} keys, and it has {kv_len}")
