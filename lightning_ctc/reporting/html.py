"""The report: one HTML file that loads nothing, for a reader who does not know the library."""

import io
import re
import warnings
from base64 import b64encode
from collections.abc import Iterable
from html import escape
from typing import Any

from lightning_ctc._checks import import_extra
from lightning_ctc.policy.config import Config
from lightning_ctc.reporting.plots import figures, target_figures
from lightning_ctc.reporting.summary import Summary

_TERMS = (
    "A model that learned from labelled data, the <em>source</em>, is to be used on unlabelled data, the"
    " <em>target</em>. They can differ in their <em>inputs</em>, or in their <em>prior</em>: how common each class or"
    " value is. The model's last layer is its <em>head</em>, which reads the <em>features</em> that the others compute."
)
_FIGURES = {
    "masks": ("Target pictures", "Each with the final model's predicted classes. No true mask was seen."),
    "prior_over_time": (
        "The estimate over time",
        "A running estimate of the target's shares. It should settle, and can differ from the final one.",
    ),
    "embedding": (
        "Features, before and after",
        "Each dot is a row of the first or the last training batches, on their two principal components. Mixed colours"
        " mean that the model sees source and target alike, though it may still pair the wrong classes.",
    ),
    "losses": ("Losses", "What training minimised, before any weights."),
}
_UNMEASURED = (
    "Nothing here measures whether accuracy on the target rose. Adaptation can lower it, and losses that fall or"
    " predictions that grow surer do not show otherwise."
)
_CHECK_ROWS = """<p>Compare with a model that was not adapted, and label 50 rows on which the two disagree:</p>
<pre>found = lightning_ctc.compare(unadapted, adapted, target)
checked = found.with_labels({row: label_of(row) for row in found.rows_to_label(50)})
print(checked.verdict, checked.gain_interval)</pre>"""
_CHECK_OTHERWISE = "<p>Label a few target samples, and score this model and one that was not adapted on them.</p>"
_LOSSES = {
    "CDAN": "Makes source and target hard to tell apart, class by class",
    "CIC": "Brings source and target together, and allows for another class balance",
    "CTC": "Brings source and target together, and lets each class move its own way",
    "ClusterAgreement": "Makes predictions follow the target's clusters",
    "DANN": "Makes source and target hard to tell apart",
    "Entropy": "Makes the target's predictions surer",
    "MCC": "Makes the target's predictions surer, in every class",
    "MMD": "Brings source and target together",
    "NeighborAgreement": "Gives similar target rows the same class",
}
_SETTINGS = {
    "task": "Task",
    "head": "Name of the head",
    "prior": "Prior during training",
    "batch_norm": "Statistics of any BatchNorm layers",
    "reweight": "Loss weighted by class",
    "labelled_target": "Trained on labelled target rows",
    "unknown_classes": "Allows for unknown classes",
}
_VALUES = {
    "prior": {"known": "given"} | {name: f"estimated by {name.upper()}" for name in ("bbse", "rlls", "mlls", "mmd")},
    "batch_norm": {"source": "the source's", "target": "the target's", "joint": "both domains' together"},
}
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1c2430; max-width: 56rem; margin: 2rem auto; padding: 0 1rem;
  overflow-wrap: break-word }
h2, h3 { margin: 2rem 0 0 } .note { color: #566070; margin: .2rem 0 }
.warning { padding: .6rem 1rem; border-left: 4px solid #ee7733; background: #fff4e5 }
pre { background: #f3f5f8; padding: .6rem 1rem; white-space: pre-wrap }
.wide { overflow-x: auto } img { width: 100%; min-width: 40rem }
table { border-collapse: collapse; width: 100% }
th, td { text-align: left; vertical-align: top; padding: .25rem .4rem; border-bottom: 1px solid #dde1e7 }
@media (max-width: 42rem) { table, pre { font-size: .8rem }
  .plot::before { content: "Scroll sideways for the whole plot."; color: #566070; font-size: .8rem; display: block } }
"""


def render_report(summary: Summary) -> str:
    has_one_class = summary.facts.config.get("task", "multiclass") in ("multiclass", "binary")
    parts = [
        f'<p class="note">{_TERMS}</p><h2>What was found</h2>',
        *_found(summary),
        *_warnings(summary, summary.warnings()),
        f"<h2>What was done</h2><p>{_prose(summary.done(), summary.targets)}</p>",
        f"<h2>How to check it</h2><p>{_UNMEASURED}</p>{_CHECK_ROWS if has_one_class else _CHECK_OTHERWISE}",
    ]
    for name, own in summary.targets.items():
        parts += [f"<h2>Target: {escape(name)}</h2><p>{_prose(own.done(with_losses=False))}</p>"]
        parts += [*_warnings(own, own.prior_warnings()), *_target(own, target_figures(own, name), "h3", name)]
    made = figures(summary)
    if not summary.targets:
        parts += _target(summary, made, "h2")
    if sources := summary.facts.source_priors:
        cells = [
            [name, *(f"{x[index]:.1%}" for x in sources.values())] for index, name in enumerate(summary.class_names)
        ]
        parts += ["<h2>Shares by source</h2>", _table([summary.facts.class_word(), *sources], cells)]
    parts += ["<h2>Details of the training</h2>"]
    parts += [_figure(name, made[name], "h3") for name in _FIGURES if name in made and name != "masks"]
    if any("dann_accuracy" in name or "cdan_accuracy" in name for name in summary.curves()):
        parts += ['<p class="note">A discriminator guesses the domain of each row. Its accuracy should near 0.5.</p>']
    parts += _settings(summary.facts.config)
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>Adaptation report</title><style>{_STYLE}</style></head>\n"
        "<body><h1>Adaptation report</h1>\n" + "\n".join(parts) + "\n</body></html>\n"
    )


def _found(summary: Summary) -> list[str]:
    each = [f"<p><strong>{escape(name)}</strong>: {_prose(own.found())}</p>" for name, own in summary.targets.items()]
    parts = each or [f"<p>{_prose(summary.found())}</p>"]
    if any(own.diagnosis and own.diagnosis.residual is not None for own in (summary, *summary.targets.values())):
        parts.append(
            '<p class="note">z is the difference in the inputs that no change of prior explains, in standard deviations'
            f" of chance. Above {Config().most_residual:g} counts as a shift.</p>"
        )
    return parts


def _warnings(summary: Summary, messages: list[str]) -> list[str]:
    if summary.facts.correction is None or summary.facts.correction.pool is None:
        # Such a run, a regression for one, takes no labels.
        messages = [message.replace("Label 20 rows, or pass", "Pass") for message in messages]
    return [f'<p class="warning">{_prose(message)}</p>' for message in messages]


def _target(summary: Summary, made: dict[str, Any], heading: str, name: str | None = None) -> list[str]:
    """What each target has of its own."""
    parts = [*_labels(summary, heading, name), *_shares(summary, made.get("prior"), heading)]
    return parts + ([_figure("masks", made["masks"], heading)] if "masks" in made else [])


def _labels(summary: Summary, heading: str, name: str | None) -> list[str]:
    if added := summary.labels_added():
        return [f"<{heading}>What the labels added</{heading}><p>{_prose(added)}</p>"]
    if not (offer := summary.labels_offered(20)):
        return []
    owner, first = ("adapt", "") if name is None else ("own", f"own = adapt.for_target({name!r})\n")
    code = f"{first}{owner}.add_labels({{row: label_of(row) for row in {owner}.rows_to_label(20)}})"
    return [
        f"<{heading}>What 20 labels would add</{heading}><p>{_prose(offer)}</p><pre>{escape(code)}</pre>",
        '<p class="note">For a run made on the command line, use <code>lightning-ctc label</code>.</p>',
    ]


def _shares(summary: Summary, figure: Any, heading: str) -> list[str]:
    if summary.priors is None:
        return []
    title, notes, header = "Class balance", [], [summary.facts.class_word(), "Source"]
    if summary.facts.edges is not None:
        title = "Distribution of the label"
        notes.append("The label, or the first of several, is split into ranges that are equally common in the source.")
    if summary.priors.target is not None and summary.priors.interval is not None:
        header += ["Target, estimated", "95% interval"]
        notes.append(
            "The target's shares are estimates, and the lines are their 95% intervals. Where the inputs differ, those"
            " are wide and can still miss."
        )
    elif summary.priors.target is not None:
        header += ["Target, as given"]
    cells = [
        [name, f"{source:.1%}", f"{target or 0:.1%}", f"{lower or 0:.1%} to {upper or 0:.1%}"][: len(header)]
        for name, source, target, lower, upper in summary.prior_rows()
    ]
    picture = "" if figure is None else _picture(title, figure)
    return [f'<{heading}>{title}</{heading}><p class="note">{" ".join(notes)}</p>{picture}', _table(header, cells)]


def _settings(config: dict[str, Any]) -> list[str]:
    losses = [[x["name"], _LOSSES.get(x["name"], ""), _arguments(x["options"])] for x in config["losses"]]
    settings = [
        [shown, "yes" if value is True else _VALUES.get(name, {}).get(value, value)]
        for name, shown in _SETTINGS.items()
        if (value := config.get(name))
    ]
    tables = ((["Added loss", "What it does", "Arguments"], losses), (["Setting", "Value"], settings))
    return ["<h3>Settings</h3>", "<br>".join(_table(header, rows) for header, rows in tables if rows)]


def _arguments(options: dict[str, Any]) -> str:
    return ", ".join(
        f"{name}={value}" for name, value in options.items() if value is not None and not name.startswith(("num_", "_"))
    )


def _prose(text: str, names: Iterable[str] = ()) -> str:
    """Backticks mark code, except within the quoted ``names``, which are the user's."""
    pattern = "|".join([*(re.escape(escape(repr(name))) for name in names), "`([^`]+)`"])
    return re.sub(pattern, lambda found: f"<code>{found[1]}</code>" if found[1] else found[0], escape(text))


def _table(header: list[str], rows: list[list[Any]]) -> str:
    lines = ["".join(f"<th>{escape(name)}</th>" for name in header)]
    lines += ["".join(f"<td>{escape(str(cell))}</td>" for cell in row) for row in rows]
    return '<div class="wide"><table>' + "\n".join(f"<tr>{line}</tr>" for line in lines) + "</table></div>"


def _figure(name: str, figure: Any, heading: str) -> str:
    title, note = _FIGURES[name]
    return f'<{heading}>{title}</{heading}><p class="note">{note}</p>{_picture(title, figure)}'


def _picture(title: str, figure: Any) -> str:
    """SVG with its text left as text, so that the browser's fonts draw names in any script."""
    buffer = io.BytesIO()
    with import_extra("matplotlib", "plot").rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(buffer, format="svg")
    url = "data:image/svg+xml;base64," + b64encode(buffer.getvalue()).decode()
    return f'<div class="wide plot"><img alt="{title}" src="{url}"></div>'
