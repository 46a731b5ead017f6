"""Reads the docstrings' conventions that mkdocstrings does not know: Sphinx's roles, and a section named Example."""

import re
from typing import Any

import griffe


class Conventions(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring is not None:
            text = re.sub(r":(?:class|meth|func):(?=`)", "", obj.docstring.value)
            obj.docstring.value = re.sub(r"^Example:$", "Examples:", text, flags=re.MULTILINE)
