"""Lets go of the tensors that an exception holds."""

import traceback


def release_frames(error: BaseException | None) -> None:
    """Free a failed call's scratch now, before the next try needs the memory.

    A traceback holds each frame's tensors, and an exception outlives its `except` block if a retry loop or a cache has
    kept it. The exceptions that led to this one hold frames too.
    """
    if error is not None and error.__traceback__ is not None:
        traceback.clear_frames(error.__traceback__)
        error.__traceback__ = None
        release_frames(error.__cause__)
        release_frames(error.__context__)
