"""A griffe extension that renders the docstrings' examples as code in the API reference."""

import re
from typing import Any

import griffe

_EXAMPLE = re.compile(r"^>>> .*(\n(>>>|\.\.\.).*)*", re.MULTILINE)


class FenceExamples(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring is not None:
            obj.docstring.value = _EXAMPLE.sub(r"```pycon\n\g<0>\n```", obj.docstring.value)
