"""A sampling pass whose caller knows the step, and hears of problems as Python warnings."""

from ..kernels.library.fallback import warn_once
from ..report.python import report_text, report_warnings
from ..sampling.record import RunRecord
from ..sampling.run import Run
from ..sampling.schedule import StepSchedule
from ..sampling.settings import Settings

GRADIENTS = "Winnow computes no gradients, so attention ran dense, without it. Sample inside torch.no_grad()."


class PythonRun(Run):
    """Set `schedule.step` before each forward. `steps` is None if their number is not known."""

    schedule: StepSchedule

    def __init__(self, settings: Settings, steps: int | None, layers: int, model_name: str) -> None:
        super().__init__(settings, StepSchedule(settings, steps), layers)
        self.record.family, self.has_ended = model_name, False

    def read_record(self) -> RunRecord:
        """With the densities and errors of the calls so far, which waits for the GPU."""
        self.record.steps = self.schedule.total or self.schedule.step + 1
        self.record.close()
        return self.record

    def report(self) -> str:
        return report_text(self.read_record(), str(self.record.family))

    def note_obstacle(self, message: str) -> None:
        """Say what keeps attention from Winnow. Only the first obstacle counts."""
        if self.record.winner is None:
            self.record.winner = message
            self.record.note(message)

    def end(self, stopped: bool, if_unused: str) -> None:
        """Frees the plans, and warns of what kept Winnow from working. `if_unused` is for a run with no main call."""
        if self.has_ended:
            return
        self.has_ended, self.record.stopped = True, stopped
        self.schedule.total = self.schedule.total or self.schedule.step + 1
        if not stopped and not any(entry.token_layout for entry in self.record.entries):
            self.note_obstacle(if_unused)
        for warning in report_warnings(self.finish()):
            warn_once(warning)
