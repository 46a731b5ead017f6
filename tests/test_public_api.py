"""Every call in public_api.txt has been released, and must keep working. Lines may be added, never changed."""

import ast
import dataclasses
import functools
import inspect
import re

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


def public_objects():
    """By the shortest path of each."""
    modules = (lightning_ctc.app, lightning_ctc.linear, lightning_ctc.functional, lightning_ctc.metrics)
    paths = {
        getattr(module, name): f"{module.__name__}.{name}"
        for module in (*modules, lightning_ctc.priors, lightning_ctc)
        for name in module.__all__
    }
    return {path: value for value, path in paths.items() if not inspect.ismodule(value)}


def test_both_reference_pages_hold_every_public_name_and_no_other():
    api, reference = ((ROOT / f"docs/{page}.md").read_text(encoding="utf-8") for page in ("api", "reference"))
    rows = re.findall(r"^\| \[`(\w+)`\]\(reference\.md#(\S+)\) \| .+ \| `(\S+)\.py` \|$", api, re.MULTILINE)
    assert sorted(rows) == sorted(
        (value.__name__, path, "/".join(value.__module__.split(".")[1:])) for path, value in public_objects().items()
    )
    assert sorted(re.findall(r"^::: (\S+)$", reference, re.MULTILINE)) == sorted(public_objects())


def test_help_shows_real_arguments_and_for_each_loss_a_formula_citation_and_example():
    for path, value in public_objects().items():
        assert value.__doc__ and not {"args", "kwargs"} & set(inspect.signature(value).parameters), path
        if lightning_ctc.AdaptationLoss in getattr(value, "__mro__", ())[1:]:
            for pattern in (r"\n\n {4}\w+ += ", r'",\s[A-Za-z\s]+\s20\d\d', rf">>> .*{value.__name__}\("):
                assert re.search(pattern, inspect.getdoc(value)), (path, pattern)
