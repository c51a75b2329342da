"""The tests' child processes."""

import json
import os
import subprocess
import sys
from pathlib import Path


def without_interpreter(**variables):
    """This process's environment, with these variables, and with Triton's interpreter off."""
    return {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"} | variables


def compile_offline(arch, cases):
    """Each case's kernels, compiled for a GPU that is not here: see library/offline.py."""
    command = [sys.executable, Path(__file__).parent / "library" / "offline.py", str(arch), json.dumps(cases)]
    return json.loads(subprocess.run(command, env=without_interpreter(), stdout=subprocess.PIPE, check=True).stdout)
