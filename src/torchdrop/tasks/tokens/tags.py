"""Converts between the tags of words and the entities that they mark."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from torchdrop.data.formats.conll import TAG

OUTSIDE = "O"
_UNTYPED = "entity"
_FIRST, _LAST = "BSU", "ELSU"
_OTHER_FORMS = (
    re.compile(r"(?P<type>.+)[-_:./](?P<position>[BIESLUMbi])"),
    re.compile(r"(?P<position>[BIESLUMbi])[:./ ](?P<type>.+)"),
)
_OTHER_OUTSIDES = ("0", "-", "_", "none", "out", "outside", "other")


class Entity(NamedTuple):
    """The words from ``start`` up to, but not including, ``end``."""

    start: int
    end: int
    label: str


def find_entities(tags: Sequence[str]) -> list[Entity]:
    """Return the entities that IOB1, IOB2, BIOES, BILOU or plain IO tags mark.

    As in CoNLL's scorer, a tag that continues nothing starts an entity.
    """
    entities: list[Entity] = []
    open_label = None
    for i, tag in enumerate(tags):
        prefix, label = _split_tag(tag)
        if label is not None and label == open_label and prefix not in _FIRST:
            entities[-1] = entities[-1]._replace(end=i + 1)
        elif label is not None:
            entities.append(Entity(i, i + 1, label))
        open_label = None if prefix in _LAST else label
    return entities


def with_prefixes(counts: Mapping[str, int]) -> dict[str, str]:
    """Map a file's tags of another form, such as PER-B, or 0 for O, to the usual one."""
    usual, tags = {}, set(counts) - {OUTSIDE, OUTSIDE.lower(), ""}
    commonest = max(sorted(counts), key=counts.__getitem__, default="")
    if OUTSIDE not in counts and commonest.lower() in _OTHER_OUTSIDES and tags != {commonest}:
        is_a_number = all(tag.isdecimal() for tag in tags)
        usual = {} if is_a_number else {commonest: OUTSIDE}
    tags -= usual.keys()
    for form in _OTHER_FORMS:
        found = {tag: match for tag in tags if (match := form.fullmatch(tag))}
        if len(found) > sum(bool(TAG.fullmatch(tag)) for tag in tags) and 2 * len(found) > len(
            tags
        ):
            return usual | {tag: f"{m['position']}-{m['type']}" for tag, m in found.items()}
    return usual


def as_iob2(entities: Iterable[Entity], words: int) -> tuple[str, ...]:
    """Return the tag of each word: ``B-`` starts an entity, and ``I-`` continues it."""
    tags = [OUTSIDE] * words
    for start, end, label in entities:
        tags[start:end] = [f"B-{label}"] + [f"I-{label}"] * (end - start - 1)
    return tuple(tags)


def list_tags(labels: Iterable[str]) -> list[str]:
    """Return a model's classes for these entity types."""
    return [OUTSIDE, *(f"{prefix}-{label}" for label in labels for prefix in "BI")]


def list_labels(tags: Sequence[str]) -> list[str]:
    """Return the entity types that `list_tags` was given."""
    return [tag.removeprefix("B-") for tag in tags[1::2]]


@cache
def _split_tag(tag: str) -> tuple[str, str | None]:
    """Return a tag's prefix and its entity type. A word outside any entity has no type."""
    if (match := TAG.fullmatch(tag)) is None:
        return "I", tag
    prefix = match[1] or match[3]
    return (prefix.upper(), match[2] or _UNTYPED) if prefix else (OUTSIDE, None)
