"""Runs `winnow doctor` for the sidebar. It gets a process of its own, as a bad compile can abort Python."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import folder_paths  # type: ignore[import-not-found]

from ...patches.environment import COMMAND

PATIENCE_MINUTES = 20


class DoctorFailed(Exception):
    pass


def examine() -> dict[str, Any]:
    environment = {**os.environ, "COMFYUI_ROOT": str(Path(folder_paths.__file__).parent)}
    command = [*COMMAND, "doctor", "--json"]
    cure = f"To see all that it prints, run scripts/winnow doctor with {sys.executable}."
    try:
        done = subprocess.run(command, env=environment, capture_output=True, timeout=60 * PATIENCE_MINUTES)
    except subprocess.TimeoutExpired:
        raise DoctorFailed(f"The check did not end in {PATIENCE_MINUTES} minutes. {cure}") from None
    try:
        return json.loads(done.stdout)
    except ValueError:
        last = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise DoctorFailed(f"The check ended with status {done.returncode}, after: {last}. {cure}") from None
