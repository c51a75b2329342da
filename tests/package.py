"""Importing this loads the repository's root as `winnow_attention`, whatever its folder is called."""

import importlib.util
import sys
from pathlib import Path

spec = importlib.util.spec_from_file_location("winnow_attention", Path(__file__).parents[1] / "__init__.py")
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[spec.name])
