"""What the bench found. These fields are also its JSON."""

from dataclasses import dataclass


@dataclass
class CallRow:
    """One contender on one input. With a `failure`, it has no figures."""

    name: str
    milliseconds: float | None = None  # the median, for a whole call
    error: float | None = None  # norm of the difference from float32 attention, over that attention's norm
    extra_memory: float | None = None  # the peak beyond inputs and output, in sizes of q; None on the CPU
    failure: str | None = None


@dataclass
class CallTable:
    input: str
    shape: tuple[int, int, int, int]  # batch, tokens, heads, head_dim
    note: str | None
    dtype: str
    rows: list[CallRow]


@dataclass
class CaptureTable:
    path: str
    model: str | None  # its family, or else its class
    layer: int | None
    step: int | None
    shape: tuple[int, int, int, int]  # of q: batch, tokens, heads, head_dim
    kv_len: int
    kv_heads: int
    masked: bool
    scale: float | None  # None for head_dim ** -0.5
    protected: tuple[tuple[int, int], ...]  # spans of tokens
    grid: tuple[int, int, int] | None
    dtype: str
    notes: list[str]
    rows: list[CallRow]


@dataclass
class LibraryTable:
    subject: str  # fp8 or module
    shape: tuple[int, int, int, int]  # batch, tokens, heads, head_dim
    note: str | None
    dtype: str
    causal: bool
    rows: list[CallRow]  # PyTorch's is the first


@dataclass
class ClipRow:
    name: str
    psnr: float | None = None  # dB against the dense clip, the mean over seeds; infinite if identical
    milliseconds: float | None = None  # of all the batch's attention calls, the dense steps' too, over its clips
    failure: str | None = None
    psnr_by_seed: list[float] | None = None
    early_limit: float | None = None  # if given, the table's dense steps ran sparse, with this error limit


@dataclass
class ClipTable:
    grid: tuple[int, int, int]  # frames, rows, columns of tokens
    steps: int
    dense_steps: int
    seeds: int
    dtype: str
    rows: list[ClipRow]
    split: int | None = None  # the step at which a second model took over


@dataclass
class OverheadRow:
    """Times are medians, for one call through the host's wrapper to a backend that does nothing."""

    name: str
    q_len: int
    kv_len: int
    plain_microseconds: float  # with no override
    patched_microseconds: float
    added_microseconds: float


@dataclass
class OverheadTable:
    dtype: str
    calls: int  # behind each time
    rows: list[OverheadRow]


Table = CallTable | CaptureTable | LibraryTable | ClipTable | OverheadTable
