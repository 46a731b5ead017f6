"""The default logger."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import CSVLogger
from lightning_utilities.core.rank_zero import rank_zero_only

from lightning_ctc.app.run_folder import LOGS
from lightning_ctc.app.spreadsheet import write_csv

FLUSH_PERIOD = 100


class MetricsLog(CSVLogger):
    """Writes ``CSVLogger``'s ``metrics.csv``, but never in place, and nothing until there is something to keep."""

    def __init__(self, run: Path) -> None:
        super().__init__(run.absolute(), LOGS)
        self._rows: list[dict[str, str]] = []
        self._written_rows = self._written_step = 0

    @property
    def experiment(self) -> Any:
        return None

    def log_hyperparams(self, params: Any = None) -> None:
        """The run's config holds them."""

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        step = len(self._rows) if step is None else step
        values = {name: value.item() if hasattr(value, "item") else value for name, value in metrics.items()}
        self._rows.append({name: str(value) for name, value in (values | {"step": step}).items()})
        if step - self._written_step >= FLUSH_PERIOD:
            self._flush()

    def save(self) -> None:
        """Lightning calls this after every row, which is too often to write the whole file."""

    def after_save_checkpoint(self, checkpoint_callback: Any) -> None:
        self._flush()

    def finalize(self, status: str) -> None:
        self._flush()

    def _flush(self) -> None:
        if len(self._rows) > self._written_rows:
            header = sorted({name for row in self._rows for name in row})
            Path(self.log_dir).mkdir(parents=True, exist_ok=True)
            write_csv(Path(self.log_dir, "metrics.csv"), header, ([row.get(x) for x in header] for row in self._rows))
            self._written_rows, self._written_step = len(self._rows), int(self._rows[-1]["step"])
