import shutil
import warnings
from pathlib import Path

import pytest

from tests.app.support import Act, paint
from tests.helpers import ROOT


@pytest.fixture
def folders(isolated, monkeypatch):
    """``source`` and ``target``, for runs of a few steps."""
    paint(Path("source"), [8, 8, 8], 0)
    paint(Path("target"), [0, 8, 4], 40)
    # `seed_everything` leaves these behind, and later Trainers would read them.
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")
    monkeypatch.setenv("PL_SEED_WORKERS", "0")
    # A run of a few steps may or may not earn these, which the reporting tests assert.
    for verdict in ("estimated target prior is", "discriminator won", ".*predictions collapsed"):
        warnings.filterwarnings("ignore", f"The {verdict}")


@pytest.fixture
def run(folders):
    """A stored run of the three colours."""
    shutil.copytree(ROOT / "tests/fixtures/run_format_1", "run")


@pytest.fixture
def quick_report(monkeypatch):
    """Drawing the plots takes longer than a short run's training."""
    monkeypatch.setattr("lightning_ctc.DomainAdaptation.write_report", lambda _, path, **__: path.write_text("report"))


@pytest.fixture
def act(monkeypatch):
    def arrange(hook, action):
        monkeypatch.setattr(Act, "hook", hook)
        monkeypatch.setattr(Act, "action", action)

    return arrange
