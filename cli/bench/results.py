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
    proxy: bool = False  # measured under the GeForce proxy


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


@dataclass
class PlanMemoryTable:
    plans: int
    heads: int
    tokens: int
    kept_megabytes: float  # in VRAM and in host memory
    device_megabytes: float  # the peak


@dataclass
class NewLength:
    tokens: int
    compiled: int  # new entries in Triton's cache


@dataclass
class FirstRunTable:
    shape: tuple[int, int, int, int]  # batch, tokens, heads, head_dim
    dtype: str
    first_seconds: float  # of a plan and a call, with an empty cache
    later_seconds: float
    kernels: int  # that the first call compiled
    lengths: list[NewLength]


@dataclass
class StageRow:
    name: str
    milliseconds: float  # the sum of its kernels' times
    share: float


@dataclass
class LoopRow:
    name: str
    milliseconds: float | None = None  # of the main loop alone
    density: float | None = None  # the share of blocks that it walked
    teraflops: float | None = None
    failure: str | None = None


@dataclass
class StageTable:
    shape: tuple[int, int, int, int]  # of the reference input: batch, tokens, heads, head_dim
    dtype: str
    stages: list[StageRow]  # of the default preset's call
    loops: list[LoopRow]
    product_teraflops: float | None  # of a plain bf16 matrix product; None under the proxy
    proxy: bool


@dataclass
class WanRow:
    name: str
    seconds_per_step: float | None = None
    cpu_seconds_per_step: float | None = None  # until the step's last launch, which a full queue also delays
    peak_gigabytes: float | None = None  # allocated VRAM, with the weights; None on the CPU
    sparse_calls: int = 0  # in all steps, the warm-up too
    timed_plans: int = 0
    density: float | None = None
    failure: str | None = None


@dataclass
class WanTable:
    size: str
    parameters: int
    layers: int
    tokens: int
    dtype: str
    steps: int  # that were timed, after one that was not
    rows: list[WanRow]


@dataclass
class Failure:
    """Stands in for the tables that a part of --targets could not make."""

    part: str
    reason: str


Row = CallRow | ClipRow | LoopRow | WanRow
Table = (
    CallTable
    | CaptureTable
    | LibraryTable
    | ClipTable
    | OverheadTable
    | PlanMemoryTable
    | FirstRunTable
    | StageTable
    | WanTable
    | Failure
)
