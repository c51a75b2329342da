"""Keeps an error in measuring or reporting from stopping the render."""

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
        # The traceback is logged as text, because a handler that kept the exception would keep its tensors alive.
        logger.debug("Winnow could not %s:\n%s", task, traceback.format_exc())
