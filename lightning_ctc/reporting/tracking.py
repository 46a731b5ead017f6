"""Sends the config, tables and figures to the loggers that can show them. Call it on rank zero only."""

from collections.abc import Iterable
from typing import Any

from lightning_utilities.core.rank_zero import rank_zero_warn

from lightning_ctc._checks import import_extra
from lightning_ctc.reporting.plots import figures, target_figures
from lightning_ctc.reporting.summary import Summary


def log_config(loggers: Iterable[Any], config: dict[str, Any]) -> None:
    for logger in _of_kind(loggers, "WandbLogger"):
        logger.log_hyperparams({"adaptation": config})


def log_figures(loggers: Iterable[Any], summary: Summary, step: int) -> None:
    wandb_loggers, boards = _of_kind(loggers, "WandbLogger"), _of_kind(loggers, "TensorBoardLogger")
    if not wandb_loggers and not boards:
        return
    try:
        made = figures(summary)
        # By number, as the loggers make file names of these keys.
        for index, (name, own) in enumerate(summary.targets.items()):
            made |= {f"target_{index}/{kind}": figure for kind, figure in target_figures(own, name).items()}
    except ModuleNotFoundError as error:
        # A finished training run is worth more than its plots.
        rank_zero_warn(f"The adaptation plots were not logged. {error}")
        made = {}
    for logger in wandb_loggers:
        wandb = import_extra("wandb", "wandb")
        media = {f"adapt/plots/{name}": wandb.Image(figure) for name, figure in made.items()}
        if summary.targets:
            columns = ["domain", "class", "source", "target", "lower", "upper"]
            rows = [[name, *row] for name, own in summary.targets.items() for row in own.prior_rows()]
            media["adapt/prior_table"] = wandb.Table(columns=columns, data=rows)
        elif rows := summary.prior_rows():
            media["adapt/prior_table"] = wandb.Table(columns=["class", "source", "target", "lower", "upper"], data=rows)
        logger.log_metrics(media, step)
    for logger in boards:
        for name, figure in made.items():
            logger.experiment.add_figure(f"adapt/plots/{name}", figure, step, close=False)


def _of_kind(loggers: Iterable[Any], name: str) -> list[Any]:
    """By name, because each of the two Lightning packages has its own logger classes."""
    return [logger for logger in loggers if any(kind.__name__ == name for kind in type(logger).__mro__)]
