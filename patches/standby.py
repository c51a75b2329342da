"""The attention override that a patched model carries outside its sampling passes."""

import logging
from typing import Any

from torch import Tensor

from .host_call import Backend, Override, hand_on

RUNNING_KEY = "winnow_running"  # in the options of a pass

logger = logging.getLogger("winnow")


class Standby:
    """Holds the slot between passes, and hands every call on.

    During a pass it is reached only if a later node chained to it, by calls that the pass has already declined.
    At any other time the model is being run by a sampler that skips the host's wrappers, and the user is told.
    """

    def __init__(self, previous: Override | None) -> None:
        self.previous = previous
        self._warned = False

    def __call__(self, backend: Backend, *args: Any, **kwargs: Any) -> Tensor:
        if not self._warned and RUNNING_KEY not in (kwargs.get("transformer_options") or {}):
            self._warned = True
            logger.warning(
                "Winnow is idle: this sampler runs the model without ComfyUI's sampling wrappers. "
                "Use KSampler or SamplerCustomAdvanced."
            )
        return hand_on(self.previous, backend, args, kwargs)


def without_standby(override: Override | None) -> Override | None:
    return override.previous if isinstance(override, Standby) else override
