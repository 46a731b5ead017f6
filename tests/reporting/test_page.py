"""What the report tells a reader who does not know the library."""

import re
from html import unescape
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from lightning_ctc import AdaptationLoss, DomainAdaptation
from lightning_ctc.reporting.summary import Facts
from tests.helpers import Adam, Model, blobs, fit, loader, target_loader


@pytest.fixture(autouse=True)
def without_plots(monkeypatch):
    """They take most of a report's time, and test_reporter.py draws them."""
    for name in ("figures", "target_figures"):
        monkeypatch.setattr(f"lightning_ctc.reporting.html.{name}", lambda *_: {})


def report(adapt):
    adapt.write_report("report.html")
    return Path("report.html").read_text(encoding="utf-8")


def test_the_report_foretells_what_labels_add_and_then_tells_it():
    (x, y), model = blobs([100, 60, 40], shift=1.5, seed=1), Adam()
    adapt = DomainAdaptation(loader(x, batch_size=50), losses=[Private()])
    fit(model, adapt, source=loader(*blobs([60] * 3), batch_size=45), max_steps=30)
    page, before = report(adapt), model(x).argmax(1)
    was, foretold = map(int, re.search(r"are (\d+) points wide on average, and would be at most (\d+)", page).groups())
    assert was == round(100 * adapt.target_prior_interval.diff().mean().item())
    assert "shown=1" in page and "hidden" not in page and "`" not in page

    adapt.add_labels({row: y[row] for row in adapt.rows_to_label(20)})
    page, now = report(adapt), round(100 * adapt.target_prior_interval.diff().mean().item())
    assert foretold - 5 <= now <= foretold < was
    assert f"were {was} points wide on average, and are now {now}." in page and "would add" not in page
    assert f"predicted class of {(model(x).argmax(1) != before).float().mean():.0%} of" in page


class Private(AdaptationLoss):
    def __init__(self, shown=1, _hidden=2):
        super().__init__()
        self.shown, self._hidden = shown, _hidden

    def compute(self, source, target, context):
        return {"nothing": 0 * target.features.sum()}


def test_each_targets_name_stays_text_and_its_code_for_labels_runs():
    name, (x, y) = "it's `a` <b>", blobs([40, 30, 20], shift=1.5, seed=1)
    adapt = DomainAdaptation({name: loader(x), "other": loader(blobs([30] * 3, seed=2)[0])})
    model = Model(norm=True)
    fit(model, adapt, source=loader(*blobs([30] * 3)))
    page = report(adapt)
    assert "<code>a</code>" not in page and "<b>" not in page and f"adapted to {name!r}" in unescape(page)
    (code,) = (code for code in map(unescape, re.findall("<pre>(.*?)</pre>", page, re.DOTALL)) if name in code)
    names = {"adapt": adapt, "label_of": y.__getitem__}
    exec(code, names)
    assert "by 20 labelled rows" in names["own"].diagnosis.done


@pytest.mark.parametrize(
    ("prior", "columns"),
    [("auto", ["Target, estimated", "95% interval"]), ([0.5, 0.3, 0.2], ["Target, as given"]), (None, [])],
)
def test_the_table_says_where_the_targets_shares_come_from(prior, columns):
    adapt = DomainAdaptation(target_loader(), prior=prior, class_names=["cat", "dog", "eel"])
    fit(Model(), adapt)
    header, first = re.findall("<tr>(.*?)</tr>", report(adapt))[:2]
    assert re.findall("<th>(.*?)</th>", header) == ["Class", "Source", *columns]
    assert first.startswith("<td>cat</td><td>33.3%</td>") and first.count("<td>") == 2 + len(columns)


def test_a_regression_shows_its_ranges_and_is_not_asked_for_labels():
    class Regressor(Model):
        def training_step(self, batch, batch_idx):
            return F.mse_loss(self(batch[0]), batch[1])

    adapt = DomainAdaptation(target_loader(), task="regression")
    fit(Regressor(outputs=1), adapt, source=loader(blobs([4] * 3)[0], torch.arange(12.0)[:, None]))
    page = report(adapt)
    assert "<th>Range of the label</th>" in page and "<td>up to 5.5</td>" in page and "<td>over 5.5</td>" in page
    assert "unreliable" in page and not re.search("20 (rows|labels)", page)


@pytest.mark.parametrize(
    ("edges", "middle"),
    [
        ([2011.26, 2012.71], "2011.3 to 2012.7"),
        ([181234.0, 250678.0], "181000 to 251000"),
        ([-0.012345, 0.5], "-0.0123 to 0.5"),
        ([0.0, 0.0], "0 to 0"),
    ],
)
def test_bin_edges_have_the_digits_that_tell_them_apart(edges, middle):
    assert Facts({}, edges=torch.tensor(edges)).bin_names()[1] == middle
