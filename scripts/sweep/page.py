"""The text of docs/models.md."""

from __future__ import annotations

import re
from collections import Counter
from importlib.metadata import version
from typing import Any

from scripts.sweep.checks import CHECKS

Row = dict[str, Any]
_VERDICTS = ("works", "warns", "refused", "broken", "silently wrong")
_INTRODUCTION = """\
# Models

`python -m scripts.sweep` writes this page. It builds each architecture small, with random
weights, and trains it on a CPU with {versions}.
For a model that is not here, run `td.inspect`, and see [your own model](own-models.md).

| Verdict | Meaning |
|---|---|
| works | The noise was seen to change the output of every layer, and the contract held |
| warns | It trains, with a warning that names the part that is missing |
| refused | An error gives the reason |
| broken | An error of another kind |
| silently wrong | A check failed, and nothing had told the user |

The script finds the layers by its own means, and runs each on the input that it had in a dense
pass. For UniDrop, each position is tried alone: attention and Q/K/V in each layer that takes a
softmax, the activation in each layer that has a feed-forward block, and skipping in each layer but
the first of a stack. For the contract: the dense pass is deterministic, eval output is bit-
identical, and a pickled copy with checkpointing on gives the same gradients. MoReDrop runs with
`Dropout`, or, where some layer has no dropout rate to set, with the noise that the table names. A
Transformer is a model whose layers take a softmax over keys.
"""


def _summary(title: str, method: str, rows: list[Row]) -> str:
    counts = Counter(row[method][0] for row in rows)
    cells = [f"{counts['works']} ({counts['works'] / len(rows):.1%})"]
    cells += [str(counts[verdict]) for verdict in _VERDICTS[1:]]
    return f"| {method} | {title} | {len(rows)} | {' | '.join(cells)} |"


def _names(rows: list[Row]) -> str:
    return ", ".join(f"`{row['name'].removeprefix('transformers/')}`" for row in rows)


def _exceptions(method: str, rows: list[Row]) -> list[str]:
    """One line for each outcome other than a plain "works", with the models that have it."""
    groups: dict[tuple[str, str], list[Row]] = {}
    for row in rows:
        verdict, reason = row[method]
        reason = re.sub(r" in \w*[A-Z]\w+|\. UniDrop\(.*|, and acts at .*", "", reason)
        if reason or verdict != "works":
            groups.setdefault((verdict, " ".join(reason.replace("|", "/").split())), []).append(row)
    ordered = sorted(groups.items(), key=lambda group: _VERDICTS.index(group[0][0]))
    return [f"| {verdict} | {reason} | {_names(same)} |" for (verdict, reason), same in ordered]


def _tables(lines: dict[str, list[str]]) -> list[str]:
    """A table for each method, after one of the lines that they all have."""
    shared = [x for x in next(iter(lines.values())) if all(x in own for own in lines.values())]
    tables = {method: [x for x in own if x not in shared] for method, own in lines.items()}
    head = "\n## {}\n\n| Verdict | Detail | Models |\n|---|---|---|"
    titled = {"All three methods": shared, **tables}
    return ["\n".join([head.format(title), *table]) for title, table in titled.items()]


def render(rows: list[Row]) -> str:
    packages = ("torch", "transformers", "timm", "torchvision")
    built = [row for row in rows if "unbuilt" not in row]
    hub = [row for row in built if row["name"].startswith("transformers/")]
    groups = {
        "transformers: all": hub,
        "transformers: Transformers": [row for row in hub if row["transformer"]],
        "timm and torchvision": [row for row in built if row not in hub],
    }
    lines = [
        _INTRODUCTION.format(versions=", ".join(f"{p} {version(p)}" for p in packages)),
        "## Summary\n",
        f"| Method | Models | Tried | {' | '.join(v.capitalize() for v in _VERDICTS)} |",
        "|---" * (3 + len(_VERDICTS)) + "|",
        *(_summary(title, method, group) for method in CHECKS for title, group in groups.items()),
    ]
    lines += [
        "\n## Tried\n",
        "Each works under all three methods, unless a table below names it.\n",
    ]
    for task in dict.fromkeys(row["task"] for row in built):
        lines.append(f"- **{task}:** {_names([row for row in built if row['task'] == task])}")
    lines += _tables({method: _exceptions(method, built) for method in CHECKS})
    unbuilt = [row for row in rows if "unbuilt" in row]
    lines += [
        "\n## Not tried\n",
        f"The script could not make these {len(unbuilt)} take a training step at a small size, "
        f"even without torchdrop: {_names(unbuilt)}.",
    ]
    return "\n".join(lines) + "\n"
