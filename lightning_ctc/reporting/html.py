"""The report: one HTML file that loads nothing."""

import io
import warnings
from base64 import b64encode
from html import escape
from typing import Any

from lightning_ctc._checks import import_extra
from lightning_ctc.reporting.plots import figures, target_figures
from lightning_ctc.reporting.summary import Summary

_SECTIONS = {
    "prior": (
        "Class balance",
        "Whiskers are nominal 95% intervals. Where the inputs differ they are wide, and can still miss.",
    ),
    "prior_over_time": (
        "The estimate over time",
        "It should settle. A share that is still moving is not to be trusted.",
    ),
    "embedding": (
        "Features, before and after",
        "The first and the last training batches, each on its own two principal components. Colours that mix can"
        " still pair the wrong classes.",
    ),
    "masks": ("Target pictures", "Each with the final model's predicted classes. No true mask was seen."),
    "losses": ("Losses", "Terms before their weights. A discriminator's accuracy near 0.5 means aligned domains."),
}
_UNMEASURED = (
    "Nothing here measures whether accuracy on the target rose. Adaptation can lower it, and losses that fall or"
    " predictions that grow surer do not show otherwise."
)
_CHECK_ROWS = """<p>Compare with a model that was not adapted, and label the rows on which the two disagree:</p>
<pre>found = lightning_ctc.compare(unadapted, adapted, target)
checked = found.with_labels({row: label_of(row) for row in found.rows_to_label(50)})
print(checked.verdict, checked.gain_interval)</pre>"""
_LABELS = """<p>Without labels, a shift of the inputs cannot be told from a change of class balance, so the
correction was held back and the intervals are wide. Twenty labels settle both, with no more training:</p>
<pre>adapt.add_labels({row: label_of(row) for row in adapt.rows_to_label(20)})</pre>
<p>On the command line: <code>lightning-ctc label RUN TARGET</code>.</p>"""
_SETTINGS = {
    "task": "Task",
    "head": "Final layer",
    "prior": "Prior",
    "batch_norm": "BatchNorm's statistics",
    "reweight": "Loss weighted by class",
    "labelled_target": "Trained on labelled target rows",
    "unknown_classes": "Allows for unknown classes",
}
_CHECK_OTHERWISE = "<p>Label a few target samples, and score this model and one that was not adapted on them.</p>"
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1c2430; max-width: 56rem; margin: 2rem auto; padding: 0 1rem }
h2 { margin: 2rem 0 0 } img { width: 100% } .note { color: #566070; margin: .2rem 0 }
.warning { padding: .6rem 1rem; border-left: 4px solid } .warning { background: #fff4e5; border-color: #ee7733 }
pre { background: #f3f5f8; padding: .6rem 1rem; overflow-x: auto }
table { border-collapse: collapse; width: 100% }
th, td { text-align: left; padding: .25rem .6rem; border-bottom: 1px solid #dde1e7; overflow-wrap: anywhere }
"""


def render_report(summary: Summary) -> str:
    has_one_class = summary.facts.config.get("task", "multiclass") in ("multiclass", "binary")
    parts = [
        f"<h2>What was found</h2><p>{escape(summary.found())}</p>",
        *(f'<p class="warning">{escape(message)}</p>' for message in summary.warnings()),
        f"<h2>What was done</h2><p>{escape(summary.done())}</p>",
        f"<h2>How to check it</h2><p>{_UNMEASURED}</p>{_CHECK_ROWS if has_one_class else _CHECK_OTHERWISE}",
    ]
    if summary.offers_labels():
        parts.append(f"<h2>What 20 labels would add</h2>{_LABELS}")
    for name, own in summary.targets.items():
        parts += [f"<h2>Target: {escape(name)}</h2><p>{escape(own.found())} {escape(own.done())}</p>"]
        parts += [f'<p class="warning">{escape(message)}</p>' for message in own.prior_warnings()]
        parts += [*_figures(target_figures(own, name), "h3"), *_shares(own, "h3")]
    parts += [*_figures(figures(summary), "h2"), *([] if summary.targets else _shares(summary, "h2"))]
    if sources := summary.facts.source_priors:
        cells = [
            [name, *(f"{x[index]:.1%}" for x in sources.values())] for index, name in enumerate(summary.class_names)
        ]
        parts += ["<h2>Shares by source</h2>", _table(["Class", *sources], cells)]
    config = summary.facts.config
    settings = [[loss["name"], _arguments(loss["options"])] for loss in config["losses"]]
    settings += [[shown, config[name]] for name, shown in _SETTINGS.items() if config.get(name)]
    parts += ["<h2>Settings</h2>", _table(["Setting", "Value"], settings)]
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>Adaptation report</title><style>{_STYLE}</style></head>\n"
        "<body><h1>Adaptation report</h1>\n" + "\n".join(parts) + "\n</body></html>\n"
    )


def _figures(made: dict[str, Any], heading: str) -> list[str]:
    each = ((*_SECTIONS[name], _as_data_url(figure)) for name, figure in made.items())
    return [
        f'<{heading}>{title}</{heading}><p class="note">{note}</p><img alt="{title}" src="{url}">'
        for title, note, url in each
    ]


def _shares(summary: Summary, heading: str) -> list[str]:
    cells = [[name, *("" if x is None else f"{x:.1%}" for x in shares)] for name, *shares in summary.prior_rows()]
    table = _table(["Class", "Source", "Target", "At least", "At most"], cells)
    return [f"<{heading}>Shares by class</{heading}>", table] if cells else []


def _arguments(options: dict[str, Any]) -> str:
    return ", ".join(
        f"{name}={value}" for name, value in options.items() if value is not None and not name.startswith("num_")
    )


def _table(header: list[str], rows: list[list[Any]]) -> str:
    lines = ["".join(f"<th>{escape(name)}</th>" for name in header)]
    lines += ["".join(f"<td>{escape(str(cell))}</td>" for cell in row) for row in rows]
    return "<table>" + "\n".join(f"<tr>{line}</tr>" for line in lines) + "</table>"


def _as_data_url(figure: Any) -> str:
    """SVG with its text left as text, so that the browser's fonts draw names in any script."""
    buffer = io.BytesIO()
    with import_extra("matplotlib", "plot").rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(buffer, format="svg")
    return "data:image/svg+xml;base64," + b64encode(buffer.getvalue()).decode()
