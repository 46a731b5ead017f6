"""Every call in public_api.txt has been released, and must keep working. Lines may be added, never changed."""

import ast
import dataclasses
import functools
import inspect
import subprocess
import sys

import pytest

import lightning_ctc
import lightning_ctc.app
import lightning_ctc.linear
from tests.helpers import ROOT

RELEASED = (ROOT / "tests/public_api.txt").read_text().splitlines()


def signature(function):
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return str(inspect.Signature(parameters))


def describe(module):
    for name in module.__all__:
        value, path = getattr(module, name), f"{module.__name__}.{name}"
        if inspect.ismodule(value):
            yield from describe(value)
        elif name in ("Context", "Diagnosis"):
            yield from (f"{path}.{field.name}" for field in dataclasses.fields(value) if field.name[0] != "_")
        elif name not in ("AdaptedModel", "Comparison", "Predictor"):  # Only the library builds them.
            yield path + signature(value)
        if inspect.isclass(value):
            ours = {key for kind in value.__mro__ if kind.__module__.startswith("lightning_ctc") for key in vars(kind)}
            for key in sorted(key for key in ours if not key.startswith(("_", "on_", "set_", "teardown"))):
                member = getattr(value, key)
                if inspect.isfunction(member) or inspect.ismethod(member) or isinstance(member, property):
                    yield f"{path}.{key}{signature(member) if callable(member) else ''}"


def check_binds(function, released):
    """`released` is a parameter list. Each way of calling it must reach the same parameters, with the same defaults."""
    old, now = ast.parse(f"def released{released}: ...").body[0].args, inspect.signature(function)
    places = [argument.arg for argument in old.args]
    keywords = {argument.arg: None for argument in old.kwonlyargs}
    defaults = dict(zip(places[::-1], old.defaults[::-1], strict=False)) | dict(
        zip(keywords, old.kw_defaults, strict=True)
    )
    defaults = {name: ast.literal_eval(value) for name, value in defaults.items() if value is not None}

    assert (
        list(now.bind(*places, **keywords).arguments.values())[: len(places)]
        == places
        == list(now.parameters)[: len(places)]
    )
    now.bind(**dict.fromkeys(places), **keywords)
    now.bind(**{name: None for name in (*places, *keywords) if name not in defaults})
    if old.vararg:
        now.bind(*places, None, None)
    assert {name: now.parameters[name].default for name in defaults} == defaults


@pytest.mark.parametrize("line", RELEASED)
def test_a_released_call_still_binds(line):
    path, bracket, parameters = line.partition("(")
    *owners, name = path.split(".")[1:]
    owner = functools.reduce(getattr, owners, lightning_ctc)
    assert hasattr(owner, name) or name in {field.name for field in dataclasses.fields(owner)}
    if bracket:
        check_binds(getattr(owner, name), bracket + parameters)


def test_adding_a_keyword_binds_and_any_other_change_does_not():
    released = "(a, b=1, *, c=2)"
    check_binds(lambda a, b=1, *, new=0, c=2: None, released)
    for changed in (
        lambda a, b=1: None,
        lambda a, new=0, b=1, *, c=2: None,
        lambda a, b=1, *, c=2, new: None,
        lambda a, *, b=1, c=2: None,
        lambda a, b=1, *, c=3: None,
    ):
        with pytest.raises((TypeError, AssertionError)):
            check_binds(changed, released)


def test_nothing_is_public_by_accident():
    found = {
        line.partition("(")[0]
        for module in (lightning_ctc, lightning_ctc.app, lightning_ctc.linear)
        for line in describe(module)
    }
    assert found == {line.partition("(")[0] for line in RELEASED}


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
