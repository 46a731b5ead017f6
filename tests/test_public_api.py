"""Whatever public_api.txt lists has been released, and must keep working. Lines may be added, never changed."""

import dataclasses
import inspect
import subprocess
import sys

import lightning_ctc
import lightning_ctc.linear
from tests.helpers import ROOT


def signature(function):
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return str(inspect.Signature(parameters))


def describe(module):
    for name in module.__all__:
        value, path = getattr(module, name), f"{module.__name__}.{name}"
        if inspect.ismodule(value):
            yield from describe(value)
        elif name == "Context":
            yield from (f"{path}.{field.name}" for field in dataclasses.fields(value) if field.name[0] != "_")
        else:
            yield path + signature(value)
        if inspect.isclass(value):
            ours = {key for kind in value.__mro__ if kind.__module__.startswith("lightning_ctc") for key in vars(kind)}
            for key in sorted(key for key in ours if not key.startswith(("_", "on_", "set_"))):
                member = getattr(value, key)
                if inspect.isfunction(member) or inspect.ismethod(member) or isinstance(member, property):
                    yield f"{path}.{key}{signature(member) if callable(member) else ''}"


def test_the_public_surface_is_the_snapshot():
    found = [*describe(lightning_ctc), *describe(lightning_ctc.linear)]
    assert found == (ROOT / "tests/public_api.txt").read_text().splitlines()


def test_the_reference_mentions_every_public_name():
    reference = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    modules = (
        lightning_ctc,
        lightning_ctc.functional,
        lightning_ctc.priors,
        lightning_ctc.metrics,
        lightning_ctc.linear,
    )
    assert [name for module in modules for name in module.__all__ if name not in reference] == []


def test_the_core_needs_no_extra_and_a_missing_one_is_named():
    program = """
import sys
sys.modules.update(dict.fromkeys(["sklearn", "timm", "wandb", "mlxtend", "jsonargparse"]))
import logging, lightning
logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
from tests.helpers import Model, fit, target_loader
from lightning_ctc import DomainAdaptation
from lightning_ctc.app.cli import main
fit(Model(), DomainAdaptation(target_loader()))
main(["demo"])
"""
    result = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert "needs `mlxtend.data`, which comes with lightning-ctc's `demo` extra" in result.stderr
    assert "GPU available" not in result.stderr
