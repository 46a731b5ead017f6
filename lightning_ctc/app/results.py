"""The prior's table and the report, in a run's folder."""

from pathlib import Path

from lightning_ctc.app.run_folder import PRIOR, REPORT
from lightning_ctc.app.spreadsheet import write_csv
from lightning_ctc.callbacks.adaptation import DomainAdaptation
from lightning_ctc.callbacks.monitor import summary_of


def write_results(run: Path, adaptation: DomainAdaptation, classes: list[str]) -> None:
    summary, header = summary_of(adaptation, classes), ["label", "source", "target", "lower", "upper"]
    if summary.targets:
        rows = [[*row, name] for name, own in summary.targets.items() for row in own.prior_rows()]
        write_csv(run / PRIOR, [*header, "domain"], rows)
    else:
        write_csv(run / PRIOR, header, summary.prior_rows())
    adaptation.write_report(run / REPORT, class_names=classes)
    if adaptation.unknown_share is not None:
        print(f"About {adaptation.unknown_share:.0%} of the target fits no class; `predict --unknown_score` ranks it.")
    print(f"Done. Open {run / REPORT}; the estimated class balance is in {run / PRIOR}.")
