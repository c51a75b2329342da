"""Finds the request that a forward belongs to. diffusers tells a transformer nothing of its caller."""

import inspect
import weakref
from typing import Any

from .run import DiffusersRun


class Request:
    """One call of a pipeline, or a loop of the user's own. Its runs finish when nothing refers to it any longer."""

    def __init__(self, scheduler: Any = None) -> None:
        self.scheduler = scheduler
        self.runs: dict[int, DiffusersRun] = {}  # the latest of each patch, by the patch's id
        self.finish = weakref.finalize(self, _close_all, self.runs)
        self.finish.atexit = False


def _close_all(runs: dict[int, DiffusersRun]) -> None:
    for run in runs.values():
        run.close()


def pipelines_request() -> Request | None:
    """The request of the innermost pipeline whose `__call__` is running on this thread, if there is one.

    It is kept among that call's local variables. So no other call can see it, and it is freed with the call's latents,
    whether the call returns or raises.
    """
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name == "__call__" and hasattr(type(pipeline := frame.f_locals.get("self")), "components"):
            request: Request = frame.f_locals.setdefault("_winnow_request", Request())
            request.scheduler = getattr(pipeline, "scheduler", None)
            return request
    return None
