"""Runs every Python example in the README and the docs, and keeps the messages that they quote true."""

import ast
import re
import shutil
import textwrap
import warnings
from pathlib import Path

import lightning as L
import matplotlib
import pytest

from tests.app.support import save
from tests.helpers import ROOT, Model, blobs, loader, without_verdicts

PAGES = {path.stem: path for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])}
#: A reader can paste these as they are, so they get no names from `usual_names`.
WHOLE = ("tutorial",)
MOST_STEPS = 4
FENCE = re.compile(r"^( *)```(\w*)[^\n]*\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)


def examples(page):
    """Padded, so that a traceback gives the page's own line numbers."""
    text = PAGES[page].read_text(encoding="utf-8")
    blocks = list(FENCE.finditer(text))
    assert 2 * len(blocks) == text.count("```"), f"{page} has a block that is not closed"
    assert {block[2] for block in blocks} <= {"python", "bash", "yaml", "text"}, (
        f"{page} has a block that may be Python"
    )
    return [
        "\n" * text.count("\n", 0, block.start(3)) + textwrap.dedent(block[3])
        for block in blocks
        if block[2] == "python"
    ]


class Validated(Model):
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.training_step(batch, batch_idx))


def usual_names():
    """What a reader has already: a model and data, but no imports."""
    (x, y), (target_x, target_y) = blobs([32, 32, 32]), blobs([48, 32, 16], shift=0.7, seed=1)
    return {
        "Classifier": Validated,
        "model": Validated(),
        "plain_model": Model(seed=1),
        "source_loader": loader(x, y, batch_size=24),
        "held_out_source_loader": loader(*blobs([16, 16, 16], seed=2)),
        "target_rows": target_x,
        "target_loader": loader(target_x, batch_size=24),
        "other_target_loader": loader(blobs([16, 32, 48], seed=3)[0], batch_size=24),
        "labelled_loader": loader(target_x[:9], target_y[:9]),
        "label_of": target_y.__getitem__,
        "X": x.numpy(),
        "y": y.numpy(),
        "X_target": target_x.numpy(),
    }


def make_files(code):
    if "runs/first" in code:
        shutil.copytree(ROOT / "tests/fixtures/run_format_1", "runs/first")
        save(*re.findall(r"photos/[\w/]+\.jpg", code), kind="JPEG")


@pytest.fixture
def short_runs(monkeypatch):
    original = L.Trainer.__init__

    def shortened(self, **options):
        steps = min(MOST_STEPS, options.get("max_steps", MOST_STEPS))
        original(self, **options | {"max_steps": steps, "accelerator": "cpu", "devices": 1})

    monkeypatch.setattr(L.Trainer, "__init__", shortened)
    # `seed_everything` would leave these to later tests.
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")
    monkeypatch.setenv("PL_SEED_WORKERS", "0")
    matplotlib.use("agg")
    warnings.filterwarnings("ignore", category=L.fabric.utilities.warnings.PossibleUserWarning)
    with without_verdicts():
        yield


@pytest.mark.usefixtures("short_runs")
@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)])
def test_a_pages_examples_run_in_order(page):
    blocks = examples(page)
    make_files("".join(blocks))
    names = {"__name__": "__main__"} | ({} if page in WHOLE else usual_names())
    for block in blocks:
        exec(compile(block, PAGES[page], "exec"), names)
    if page == "tutorial":
        shown = re.findall(r"!\[.*\]\((.*)\)", PAGES[page].read_text(encoding="utf-8"))
        assert sorted(shown) == sorted(path.name for path in Path().glob("*.png"))


def messages():
    """The package's strings other than docstrings, with "…" for an f-string's fields."""
    for path in (ROOT / "lightning_ctc").rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        for node in nodes:
            if isinstance(node, ast.JoinedStr):
                yield "".join(part.value if isinstance(part, ast.Constant) else "…" for part in node.values)
            elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in docstrings:
                yield node.value


def test_troubleshooting_quotes_messages_that_exist():
    cells = re.findall(r"^\| (.+?) \|", PAGES["troubleshooting"].read_text(encoding="utf-8"), re.MULTILINE)
    quotes, said = set(cells) - {"Message"}, "\0".join(messages())
    assert len(quotes) > 30
    assert [q for q in quotes if not re.search("[^\0]+".join(map(re.escape, q.split(" … "))), said)] == []


def test_links_outside_the_site_lead_somewhere():
    """The site's own are checked when it is built."""
    for path in ROOT.glob("*.md"):
        links = re.findall(r"\]\((?!https?:)([^)#]+)", path.read_text(encoding="utf-8"))
        assert [link for link in links if not (ROOT / link).exists()] == []
