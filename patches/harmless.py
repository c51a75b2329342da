"""Keeps a fault in measuring or reporting away from the render."""

import contextlib
import logging
import traceback
from collections.abc import Iterator

import comfy.model_management

logger = logging.getLogger("winnow")


@contextlib.contextmanager
def harmless(task: str) -> Iterator[None]:
    """Log an error in the block, and carry on after it. Cancelling still cancels."""
    try:
        yield
    except comfy.model_management.InterruptProcessingException:  # an Exception in older hosts
        raise
    except Exception:
        # As text: a log handler may keep its records, and one that held the exception would hold its tensors.
        logger.debug("Winnow could not %s:\n%s", task, traceback.format_exc())
