"""The sidebar's "Check my GPU": what this process knows already. It compiles nothing, as that can abort Python."""

from typing import Any

import torch

from ...kernels.device import support
from ...kernels.device.machine import Machine, Readiness, as_sentence, describe_machine, readiness
from ...kernels.pipeline import first_use, retry
from ...kernels.spec.precision import MODES
from ...patches.environment import comfyui_version, command_line

PRECISIONS = [name for name in MODES if name not in ("auto", "fp8-qk")]  # those that the node can run


def examine() -> dict[str, Any]:
    machine, command = describe_machine(comfyui_version()), command_line("doctor")
    modes, state = _modes(machine), readiness(machine)
    if state.status == "ready" and (bad := [mode for mode in modes if mode["result"] in ("wrong", "failed")]):
        names = ", ".join(mode["name"] for mode in bad)
        state = Readiness("limited", f"Winnow does not use what failed on this GPU: {names}.", bad[0]["detail"])
    lines = [f"{mode['name']}: {mode['result']}. {mode['detail'] or ''}".rstrip() for mode in modes]
    return {
        **state._asdict(),
        "facts": [{"name": name, "value": value} for name, value in machine.facts()],
        "modes": modes,
        "command": command,
        "text": "\n\n".join(filter(None, [str(state), str(machine), "\n".join(lines)])),
    }


def _modes(machine: Machine) -> list[dict[str, Any]]:
    devices = [torch.device(gpu.device) for gpu in machine.gpus]
    devices = [device for device in devices if support.unsupported_device(device) is None]
    return [
        {"name": f"{precision} on {device}" if len(devices) > 1 else precision, **_first_use(device, precision)}
        for device in devices
        for precision in PRECISIONS
    ]


def _first_use(device: torch.device, precision: str) -> dict[str, str | None]:
    if MODES[precision].needs_fp8 and not support.has_fp8(device):
        return {"result": "unavailable", "detail": as_sentence(support.NO_FP8)}
    made = [one for one in list(first_use.comparisons.values()) if (one.device, one.precision) == (device, precision)]
    if not all(one.passed for one in made):
        return {
            "result": "wrong",
            "detail": "Its results differ from PyTorch's. Please report this, with the full text.",
        }
    if failure := retry.failure_in(device, precision):
        return {"result": "failed", "detail": as_sentence(failure)}
    if made:
        return {"result": "works", "detail": f"Within {max(one.error for one in made):.1%} of PyTorch."}
    return {"result": "not used yet", "detail": None}
