"""What is fixed when Python starts: the locale, and the packages that it has imported. The tests share one start."""

import os
import re
import subprocess
import sys

import pytest

from tests.app.support import save
from tests.helpers import ROOT

PROGRAM = """
import logging, runpy, sys

def command(*arguments):
    sys.argv[1:] = arguments
    try:
        runpy.run_module("lightning_ctc", run_name="__main__")
    except SystemExit as error:
        print(error, file=sys.stderr)

extras = ["sklearn", "timm", "wandb", "mlxtend", "jsonargparse"]
sys.modules.update(dict.fromkeys(extras))
import lightning
logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
from tests.helpers import Model, fit, target_loader
from lightning_ctc import DomainAdaptation
fit(Model(), DomainAdaptation(target_loader()))
command("demo")

for name in extras:
    del sys.modules[name]
command("evaluate", "run", "list.txt")
"""


@pytest.fixture(scope="module")
def said(tmp_path_factory):
    folder = tmp_path_factory.mktemp("interpreter")
    save(folder / "é.png")
    (folder / "list.txt").write_text("é.png a", encoding="utf-8")
    settings = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "PYTHONPATH": str(ROOT)}
    return subprocess.run(
        [sys.executable, "-c", PROGRAM], cwd=folder, env=settings, capture_output=True, text=True
    ).stderr


def test_the_core_needs_no_extra_and_a_missing_one_is_named(said):
    assert "needs `mlxtend.data`, which comes with lightning-ctc's `demo` extra" in said
    assert "GPU available" not in said


@pytest.mark.skipif(sys.platform != "linux", reason="Elsewhere, file names do not depend on the locale.")
def test_an_ascii_locale_is_named_as_the_cause(said):
    assert re.search(r"error: list.txt, line 1.*locale's encoding, ascii.*PYTHONUTF8=1", said)
