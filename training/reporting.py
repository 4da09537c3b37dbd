"""Progress reports for every training loop: one log line with the loss and validation metrics at each checkpoint."""

import time
from collections.abc import Callable, Mapping
from datetime import timedelta

type Report = dict[str, float]


def format_metrics(metrics: Mapping[str, float]) -> str:
    """Format each metric as `, NAME VALUE`, to append to a log line."""
    return "".join(f", {name} {value:.4f}" for name, value in metrics.items())


class ProgressReporter:
    """Validates and logs for one stage. Only the main process should call it. Elapsed time counts from its creation."""

    def __init__(
        self, stage_name: str, step_count: int, validate: Callable[[], Report], log: Callable[[str], None]
    ) -> None:
        self._stage_name = stage_name
        self._step_count = step_count
        self._validate = validate
        self._log = log
        self._start_time = time.monotonic()

    def report_start(self, step: int) -> list[Report]:
        """Log the start of training, and return the reports to store: the initial one, or none when resuming."""
        if step == 0:
            return [self.report_step(0)]
        self._log(f"{self._stage_name}: resuming after step {step}")
        return []

    def report_step(self, step: int, loss: float | None = None) -> Report:
        """Validate the model, log the metrics, and return them with `step`."""
        metrics = ({} if loss is None else {"loss": loss}) | self._validate()
        elapsed = timedelta(seconds=round(time.monotonic() - self._start_time))
        self._log(f"{self._stage_name}: step {step} of {self._step_count} ({elapsed}){format_metrics(metrics)}")
        return {"step": step, **metrics}
