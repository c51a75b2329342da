"""Keeps a fault in measuring or reporting away from the render."""

import contextlib
import logging
import traceback
from collections.abc import Iterator

logger = logging.getLogger("winnow")


@contextlib.contextmanager
def log_and_ignore(task: str) -> Iterator[None]:
    """Log an error in the block, and carry on after it. Cancelling still cancels."""
    try:
        yield
    except Exception as error:
        if type(error).__name__ == "InterruptProcessingException":  # an Exception in ComfyUI 0.18
            raise
        # As text: a log handler may keep its records, and one that held the exception would hold its tensors.
        logger.debug("Winnow could not %s:\n%s", task, traceback.format_exc())
