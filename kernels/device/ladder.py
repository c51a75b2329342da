"""Launch policy: the tiles, warps and stages to try on a GPU, best first. The first that fits is remembered."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import torch

from ..spec.call import Call
from ..spec.kernel_config import KernelConfig
from .amd import AMD_SHARED, amd_configs
from .diagnose import KernelError
from .support import amd_family, capability, device_kind, gfx_name, triton_is_before

GEFORCE_SHARED = 101_376  # bytes of shared memory for a block on sm_86, 89 and 120

Work = Literal["attend", "mark"]  # the main loop, and the pass that chooses single keys


class Hardware(NamedTuple):
    warpgroups: bool  # Hopper's asynchronous products; GeForce cards multiply one warp at a time
    tma: bool
    shared: int  # bytes
    auto: str = "int8"  # on GeForce cards a 16-bit P.V has a quarter of INT8's rate, so there it is int8-full
    # With float32 sums, FP8 has half its rate on GeForce cards. An RTX 40 has the full rate with float16 sums, and an
    # RTX 50 with block-scaled products.
    fp8_sums: Literal["float32", "float16", "scaled"] = "float32"
    amd: str | None = None  # the family of an AMD GPU
    measured_as: Literal["GeForce", "Hopper", "unmeasured"] = "unmeasured"  # whose speeds routing assumes


CPU = Hardware(warpgroups=False, tma=False, shared=GEFORCE_SHARED)
GEFORCE = CPU._replace(auto="int8-full", fp8_sums="float16", measured_as="GeForce")  # an RTX 40
# By compute capability, or else by its major number.
NVIDIA: dict[tuple[int, int] | int, Hardware] = {
    (8, 6): GEFORCE,
    (8, 9): GEFORCE,
    8: CPU._replace(measured_as="Hopper"),
    9: CPU._replace(warpgroups=True, measured_as="Hopper"),
    10: CPU._replace(warpgroups=True),
    12: GEFORCE._replace(fp8_sums="scaled"),
}


class Shape(NamedTuple):
    """What a ladder depends on."""

    block_size: tuple[int, int]
    width: int  # the padded head dim
    qk: torch.dtype
    pv: torch.dtype
    lookup: bool  # reading a table doubles the stages that fetch one tile ahead
    work: Work = "attend"
    half_sums: bool = False
    biased: bool = False

    @property
    def gathered(self) -> bool:
        return self.block_size[1] == 1


class NoConfigFits(KernelError):
    pass


# (warps, stages) that run on an RTX 5090 in 16-bit at head dim 128, tile equal to block, as published for SLA kernels.
GEFORCE_CONFIGS = {
    (128, 64): ((8, 3), (4, 3), (8, 2), (4, 1)),
    (128, 128): ((8, 2), (4, 2), (8, 1), (4, 1)),
    (64, 128): ((4, 2), (8, 2), (4, 1)),
    (64, 64): ((4, 1), (4, 3), (8, 3), (8, 1)),
    (32, 32): ((4, 2), (2, 1), (4, 1), (2, 2)),
}
LAST_RESORTS = (
    KernelConfig(64, 64, 4, 2),
    KernelConfig(64, 32, 4, 2),
    KernelConfig(32, 32, 4, 1),
    KernelConfig(16, 32, 2, 1),
)

_config_cache: dict[Hashable, KernelConfig] = {}
_override: Hardware | None = None


def configs(hardware: Hardware, shape: Shape) -> list[KernelConfig]:
    block_q, block_k = shape.block_size
    if shape.gathered:
        best, block_k = _gathered_configs(hardware, shape), 64
    else:
        best = _hopper_configs(shape) if hardware.warpgroups else _geforce_configs(shape)
    if hardware.warpgroups and shape.pv == torch.int8 and shape.width > 128:
        best = [KernelConfig(32, 32, 4, 1)]  # too small for a warpgroup, whose code Triton 3.6 miscompiles here
    if hardware.amd:
        best = amd_configs(hardware.amd, shape.width, shape.gathered)
    cut = (r._replace(tile_q=min(r.tile_q, block_q), tile_k=min(r.tile_k, block_k)) for r in (*best, *LAST_RESORTS))
    # A word of marks covers 32 keys.
    return list(dict.fromkeys(r._replace(tile_k=max(32, r.tile_k)) if shape.work == "mark" else r for r in cut))


def _gathered_configs(hardware: Hardware, shape: Shape) -> list[KernelConfig]:
    if shape.width > 128:
        return [KernelConfig(64, 32, 4, 2)]
    if hardware.warpgroups:
        return [KernelConfig(64, 64, 4, 3) if shape.work == "mark" else KernelConfig(64, 32, 4, 5, registers=128)]
    # A GeForce multiprocessor holds two programs of these, and three under the cap. Each is set so as not to spill.
    if shape.width == 128 and not shape.half_sums:
        return [KernelConfig(64, 32 if shape.work == "mark" else 64, 4, 2)]
    is_biased_on_rtx_50 = shape.biased and hardware.fp8_sums == "scaled"
    return [KernelConfig(64, 64, 4, 2, registers=None if shape.work == "mark" or is_biased_on_rtx_50 else 168)]


def _hopper_configs(shape: Shape) -> list[KernelConfig]:
    """Timed on an H100. Most let two programs share a multiprocessor: one multiplies while the other takes exp2."""
    if shape.width > 128 and shape.pv.itemsize == 1 and shape.block_size == (128, 128):
        return [KernelConfig(128, 128, 8, 2)]
    if shape.width > 128:
        return [KernelConfig(64, 64, 4, 2) if shape.qk.itemsize == 1 else KernelConfig(128, 64, 8, 2)]
    if shape.pv.itemsize == 1:
        return [
            KernelConfig(64, 128, 4, 3) if shape.block_size[1] == 128 else KernelConfig(64, 64, 4, 3, registers=168)
        ]
    if shape.qk.itemsize > 1 and shape.width == 128:
        return [
            KernelConfig(128, 64, 8, 2, registers=128) if shape.block_size[0] == 128 else KernelConfig(64, 64, 4, 3)
        ]
    return [KernelConfig(128, 64, 4, 5 if shape.lookup else 3), KernelConfig(128, 64, 4, 2)]


def _geforce_configs(shape: Shape) -> list[KernelConfig]:
    """Chosen by the projection from the GeForce proxy, where wider tiles spill registers.

    They take under half of a GeForce multiprocessor's shared memory, so that it holds as many programs as the proxy's.
    """
    if shape.width > 128:
        return [KernelConfig(64, 32, 4, 2)]
    if shape.pv == torch.int8:
        registers = 168 if triton_is_before(3, 7) else None  # a cap for a third program, under which 3.8 spills
        return [KernelConfig(64, 64, 4, 5) if shape.lookup else KernelConfig(64, 64, 4, 3, registers)]
    if shape.qk.itemsize == 1:
        return [
            KernelConfig(128, 64, 4, 2) if shape.width < 128 else KernelConfig(128, 32, 4, 5 if shape.lookup else 3)
        ]
    if shape.width == 128 and shape.block_size[0] == 128:
        return [KernelConfig(128, 32, 4, 3 if shape.lookup else 2)]
    return [KernelConfig(*shape.block_size, warps, stages) for warps, stages in GEFORCE_CONFIGS[shape.block_size]]


def loads_with_tma(hardware: Hardware, shape: Shape) -> bool:
    """On the GeForce proxy most INT8 calls are faster through pointers, and sm_120's loop is a fifth shorter."""
    by_pointers = shape.pv == torch.int8 or (shape.qk == torch.int8 and not hardware.warpgroups)
    return hardware.tma and not (shape.gathered or by_pointers)


def launch_first_fit(
    device: torch.device,
    shape: Shape,
    variant: Hashable,
    shared_bytes: Callable[[KernelConfig], int],
    launch: Callable[[KernelConfig], bool],
) -> KernelConfig:
    """Launch the best config that fits. `shared_bytes` compiles one; `launch` is False if the driver refuses it.

    `variant` names whatever else changes the kernel's use of shared memory.
    """
    hardware = hardware_of(device)
    key = (device, hardware, shape, variant)
    if key in _config_cache and launch(_config_cache[key]):
        return _config_cache[key]
    for config in configs(hardware, shape):
        if shared_bytes(config) <= hardware.shared and launch(config):
            _config_cache[key] = config
            return config
    raise NoConfigFits(
        f"no tile fits this GPU's {hardware.shared:,} bytes of shared memory at head dim {shape.width}; try precision "
        "int8, whose tiles are smaller, or leave this model to its usual attention"
    )


def hardware_of(device: torch.device) -> Hardware:
    """A precompiled call's tensors are on the meta device, and stand for the current GPU's."""
    if device.type == "meta" and torch.cuda.is_available():
        device = torch.device("cuda", torch.cuda.current_device())
    return _override or _detect(device)


def mode_for(precision: str, device: torch.device) -> str:
    return hardware_of(device).auto if precision == "auto" else precision


def resolve_auto(call: Call) -> Call:
    return replace(call, precision=mode_for("auto", call.q.device)) if call.precision == "auto" else call


@functools.cache
def _detect(device: torch.device) -> Hardware:
    if device.type != "cuda":
        return CPU
    if device_kind(device) == "ROCm":
        return amd_hardware(gfx_name(device))
    properties: Any = torch.cuda.get_device_properties(device)  # torch's stubs lack this field
    return nvidia_hardware(capability(device), properties.shared_memory_per_block_optin)


def amd_hardware(gfx: str) -> Hardware:
    return Hardware(warpgroups=False, tma=False, shared=AMD_SHARED, amd=amd_family(gfx))


def nvidia_hardware(found: tuple[int, int], shared: int) -> Hardware:
    hardware = NVIDIA.get(found, NVIDIA.get(found[0], CPU))._replace(tma=found[0] >= 9, shared=shared)
    # Triton 3.4 cannot compile FP8 products with float16 sums, and 3.4 and 3.5 spill heavily with block scales.
    return hardware._replace(fp8_sums="float32") if triton_is_before(3, 6) else hardware


@contextlib.contextmanager
def override_hardware(hardware: Hardware) -> Iterator[None]:
    """Launch as if on other hardware, for benchmarks and tests."""
    global _override
    before, _override = _override, hardware
    try:
        yield
    finally:
        _override = before


def geforce_proxy() -> contextlib.AbstractContextManager[None]:
    """An RTX 40's limits and choices. For its instructions too, start the process with DISABLE_MMA_V3=1."""
    return override_hardware(GEFORCE)
