"""Where the pack is, and the command line that runs `winnow` from it with this Python."""

import os
import sys
from pathlib import Path

PACK = Path(os.path.abspath(__file__)).parents[1]  # links are not followed: the pack may be linked into custom_nodes
COMMAND = (sys.executable, str(PACK / "scripts" / "winnow"))
