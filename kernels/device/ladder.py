"""Launch policy: the tiles, warps and stages to try on a GPU, best first, and the rung that fitted."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Literal, NamedTuple

import torch

from ..spec.kernel_config import Rung
from .diagnose import KernelError
from .support import capability

GEFORCE_SHARED = 101_376  # bytes of shared memory for a block on sm_86, 89 and 120

Work = Literal["attend", "sample", "shares"]  # the main loop, the audit's rows, the key blocks' shares


class Hardware(NamedTuple):
    warpgroups: bool  # Hopper's asynchronous products; GeForce cards multiply one warp at a time
    tma: bool
    shared: int  # bytes


GEFORCE = Hardware(warpgroups=False, tma=False, shared=GEFORCE_SHARED)


class Shape(NamedTuple):
    """What a ladder depends on."""

    block_size: tuple[int, int]
    width: int  # the padded head dim
    qk_bytes: int
    pv_bytes: int
    lookup: bool  # reading a table doubles the stages that fetch one tile ahead
    work: Work = "attend"
    tail: bool = False  # a second source of keys


class NoRungFits(KernelError):
    pass


# (warps, stages) that run on an RTX 5090 in 16-bit at head dim 128, tile equal to block, as published for SLA kernels.
GEFORCE_RUNGS = {
    (128, 64): ((8, 3), (4, 3), (8, 2), (4, 1)),
    (128, 128): ((8, 2), (4, 2), (8, 1), (4, 1)),
    (64, 128): ((4, 2), (8, 2), (4, 1)),
    (64, 64): ((4, 1), (4, 3), (8, 3), (8, 1)),
    (32, 32): ((4, 2), (2, 1), (4, 1), (2, 2)),
}
LAST_RESORTS = (Rung(64, 64, 4, 2), Rung(64, 32, 4, 2), Rung(32, 32, 4, 1), Rung(16, 32, 2, 1))

_fitted: dict[Hashable, Rung] = {}
_pretended: Hardware | None = None


def rungs(hardware: Hardware, shape: Shape) -> list[Rung]:
    best = _hopper_rungs(shape) if hardware.warpgroups else _geforce_rungs(shape)
    block_q, block_k = shape.block_size
    if shape.work == "sample":  # its rows come from many blocks, so its tiles need not fit one
        block_q = min(block_q, 64) if hardware.warpgroups else 128
    cut = (r._replace(tile_q=min(r.tile_q, block_q), tile_k=min(r.tile_k, block_k)) for r in (*best, *LAST_RESORTS))
    return list(dict.fromkeys(cut))


def _hopper_rungs(shape: Shape) -> list[Rung]:
    """Timed on an H100. Most let two programs share a multiprocessor: one multiplies while the other takes exp2."""
    if shape.width > 128 and shape.pv_bytes == 1 and shape.block_size == (128, 128):
        return [Rung(128, 128, 8, 2)]
    if shape.width > 128:
        return [Rung(64, 64, 4, 2) if shape.qk_bytes == 1 else Rung(128, 64, 8, 2)]
    if shape.pv_bytes == 1:
        return [Rung(64, 128, 4, 3) if shape.block_size[1] == 128 else Rung(64, 64, 4, 3, registers=168)]
    if shape.qk_bytes == 2 and shape.width == 128:
        whole = shape.work == "attend" and shape.block_size[0] == 128
        return [Rung(128, 64, 8, 2, registers=128) if whole else Rung(64, 64, 4, 3)]
    return [Rung(128, 64, 4, 5 if shape.lookup else 3), Rung(128, 64, 4, 2)]


def _geforce_rungs(shape: Shape) -> list[Rung]:
    """Timed on the GeForce proxy, where wider tiles spill registers.

    The main loop's take under half of a GeForce multiprocessor's shared memory, so that it holds two programs, as the
    proxy's does.
    """
    if shape.width > 128:
        return [Rung(64, 32, 4, 2)]
    if shape.work == "shares":
        return [Rung(64, 64, 4, 3)]
    if shape.work == "sample":  # a tile with fewer rows than channels passes its weights through shared memory
        return [Rung(128, 32, 4, 3) if shape.qk_bytes == 1 and not shape.tail else Rung(128, 64, 8, 3)]
    if shape.qk_bytes == 1:
        return [Rung(128, 64, 4, 2) if shape.width < 128 else Rung(128, 32, 4, 5 if shape.lookup else 3)]
    if shape.width == 128 and shape.block_size[0] == 128:
        return [Rung(128, 32, 4, 3 if shape.lookup else 2)]
    return [Rung(*shape.block_size, warps, stages) for warps, stages in GEFORCE_RUNGS[shape.block_size]]


def loads_with_tma(hardware: Hardware, keys: torch.dtype) -> bool:
    """On the GeForce proxy most INT8 calls are faster through pointers, and sm_120's loop is a fifth shorter."""
    return hardware.tma and (hardware.warpgroups or keys != torch.int8)


def climb(
    device: torch.device,
    shape: Shape,
    variant: Hashable,
    shared_bytes: Callable[[Rung], int],
    launch: Callable[[Rung], bool],
) -> Rung:
    """Launch on the best rung that fits. `shared_bytes` compiles a rung; `launch` is False if the driver refuses it.

    `variant` names whatever else changes the kernel's use of shared memory.
    """
    hardware = hardware_of(device)
    key = (device, hardware, shape, variant)
    if key in _fitted and launch(_fitted[key]):
        return _fitted[key]
    for rung in rungs(hardware, shape):
        if shared_bytes(rung) <= hardware.shared and launch(rung):
            _fitted[key] = rung
            return rung
    raise NoRungFits(
        f"no tile fits this GPU's {hardware.shared:,} bytes of shared memory at head dim {shape.width}; try precision "
        "int8, whose tiles are smaller, or leave this model to its usual attention"
    )


def hardware_of(device: torch.device) -> Hardware:
    return _pretended or _detect(device)


@functools.cache
def _detect(device: torch.device) -> Hardware:
    if device.type != "cuda":  # the interpreter
        return GEFORCE
    major = capability(device)[0]
    properties: Any = torch.cuda.get_device_properties(device)  # torch's stubs lack this field
    return Hardware(major in (9, 10), major >= 9, properties.shared_memory_per_block_optin)


@contextlib.contextmanager
def pretend(hardware: Hardware) -> Iterator[None]:
    """Launch as if on other hardware, for benchmarks and tests."""
    global _pretended
    before, _pretended = _pretended, hardware
    try:
        yield
    finally:
        _pretended = before


def geforce_proxy() -> contextlib.AbstractContextManager[None]:
    """A GeForce card's limits. For its instructions too, start the process with DISABLE_MMA_V3=1."""
    return pretend(GEFORCE)
