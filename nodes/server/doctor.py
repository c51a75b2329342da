"""The sidebar's "Check my GPU": what this process knows already. It compiles nothing, as that can abort Python."""

from dataclasses import replace
from typing import Any

import comfy.model_management
import torch

from ...kernels.device import ladder, support
from ...kernels.device.machine import Machine, Readiness, as_sentence, describe_machine, readiness
from ...kernels.pipeline import first_use, retry
from ...kernels.spec.precision import MODES
from ...patches.environment import comfyui_version, command_line
from ...patches.history import latest_report
from ...report.speed import ON_CPU
from ...report.summary import Report
from ...sampling.settings import PRECISIONS


def examine() -> dict[str, Any]:
    machine, command = describe_machine(comfyui_version()), command_line("doctor")
    modes, state = _modes(machine), readiness(machine)
    if comfy.model_management.cpu_mode():
        why = "ComfyUI was started with --cpu." if machine.gpus else "PyTorch sees no GPU."
        next_step = "Start it without that, to use the GPU." if machine.gpus else state.next_step
        modes, state = [], Readiness("unavailable", f"{why} {ON_CPU}", next_step)
    elif state.status == "ready" and (bad := [mode for mode in modes if mode["result"] in ("wrong", "failed")]):
        names = ", ".join(mode["name"] for mode in bad)
        state = Readiness("limited", f"Winnow does not use what failed on this GPU: {names}.", bad[0]["detail"])
    lines = [f"{mode['name']}: {mode['result']}. {mode['detail'] or ''}".rstrip() for mode in modes]
    return {
        **state._asdict(),
        "facts": [{"name": name, "value": value} for name, value in machine.facts()],
        "modes": modes,
        "command": command,
        "text": "\n\n".join(filter(None, [str(state), str(machine), "\n".join(lines), _latest_report()])),
    }


def _latest_report() -> str | None:
    """Without the titles of the user's nodes."""
    passes = tuple(replace(one, name="sampler") for one in latest_report().passes)
    return f"The latest run:\n{Report(passes).text}" if passes else None


def _modes(machine: Machine) -> list[dict[str, Any]]:
    """One for each choice of the node's `precision`."""
    devices = [torch.device(gpu.device) for gpu in machine.gpus]
    devices = [device for device in devices if support.unsupported_device(device) is None]
    return [
        {
            "name": f"{precision} on {device}" if len(devices) > 1 else precision,
            **_first_use(device, ladder.mode_for(precision, device)),
        }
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
