"""Reads sentences with a tag for each word. Whatever their scheme, the tags become IOB2."""

from __future__ import annotations

import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torchdrop.data.examples import Examples
from torchdrop.data.formats.conll import TAG
from torchdrop.data.rejected import rejected_rows
from torchdrop.data.spellings import known_spellings, usual_spellings
from torchdrop.data.table import Column, Table, clean, some_rows
from torchdrop.errors import TorchdropError
from torchdrop.tasks.tokens.tags import OUTSIDE, Entity, as_iob2, find_entities, with_prefixes
from torchdrop.tasks.tokens.words import Sentence

_MAX_LABELS = 1000


def take_sentences(
    table: Table, words: int, tags: int, notes: list[str], as_written: bool = False
) -> Examples:
    """Keep the rows that have words and tags, and note those that have not.

    Raises:
        TorchdropError: If a row does not have one tag for each word, or a tag cannot be read.
    """
    inputs, targets, numbers, skipped = [], [], [], []
    rejected = rejected_rows(table, (words, tags), notes)
    for row, number in enumerate(table.numbers):
        if row in rejected:
            continue
        given, marks = (list_at(table, table.columns[i], row) for i in (words, tags))
        if not given or not any(marks):
            skipped.append(number)
            continue
        if len(given) != len(marks):
            raise TorchdropError(
                f"{table.where(row)}: it has {len(given):,} words and {len(marks):,} tags. "
                f"Give each word one tag, with {OUTSIDE} for those outside any entity."
            )
        inputs.append((Sentence.of(map(_plain, given)),))
        targets.append(list(map(_plain, marks)))
        numbers.append(number)
    if not targets:
        raise TorchdropError(f"{table.path} has no row with both words and tags.")
    if skipped:
        notes.append(
            f"{table.path}: skipped {len(skipped):,} row(s) without words or tags "
            f"({some_rows(skipped)})."
        )
    if 2 * sum(sentence.words.count("") for (sentence,) in inputs) > sum(map(len, targets)) + 1:
        raise TorchdropError(
            f"Most words in column {table.columns[words].name!r} of {table.path} are empty. "
            f"Name the column of words with --text. {table.listing()}"
        )
    usual = {} if as_written else with_prefixes(Counter(tag for row in targets for tag in row))
    targets = [[usual.get(tag, tag) for tag in row] for row in targets]
    written = Examples(table.path, inputs, targets, numbers)
    where = partial(_where, written, table)
    find = _choose_scheme(written, where, bool(table.columns[tags].class_names), notes)
    return replace(written, targets=[as_iob2(find(marks), len(marks)) for marks in targets])


def list_at(table: Table, column: Column, row: int) -> list[str]:
    """Return the list in a cell, with an empty text for each missing item.

    Raises:
        TorchdropError: If the cell holds anything but a list of texts.
    """
    cell = column.cells[row] or []
    if not isinstance(cell, list) or not all(isinstance(item, str | None) for item in cell):
        raise TorchdropError(
            f"{table.where(row)}: column {column.name!r} should hold a list with an item for each "
            f"word, not {repr(cell)[:40]}."
        )
    return [item or "" for item in cell]


def _plain(text: str) -> str:
    return unicodedata.normalize("NFC", clean(text) or "")


def _choose_scheme(
    written: Examples, where: Callable[[set[str]], str], has_names: bool, notes: list[str]
) -> Callable[[Sequence[str]], list[Entity]]:
    """Check a split's tags, and return the function that finds a row's entities in them."""
    counts = Counter(tag for tags in written.targets for tag in tags)
    if "" in counts:
        raise TorchdropError(f"{where({''})} has no tag. Use {OUTSIDE} for no entity.")
    if not has_names and all(tag.lstrip("-").isdecimal() for tag in counts):
        raise TorchdropError(
            f"The tags in {written.path} are numbers, and the file does not say what they stand "
            "for. Write them as names, such as O and B-PER, or save the data as Parquet with "
            "Hugging Face's class names."
        )
    plain = {tag for tag in counts if not TAG.fullmatch(tag)}
    prefixed = counts.keys() - plain - {OUTSIDE, OUTSIDE.lower()}
    if plain and prefixed:
        rare, usual = sorted((plain, prefixed), key=lambda tags: sum(map(counts.__getitem__, tags)))
        raise TorchdropError(
            f"{where(rare)} has a tag of another form than "
            f"{max(sorted(usual), key=counts.__getitem__)!r}. Either every tag but the letter "
            f"{OUTSIDE} has a prefix such as B- or I-, or none has."
        )
    if plain == counts.keys():
        notes.append(f"{written.path} has no tag {OUTSIDE}, so each word counts as one entity.")
        return lambda tags: [Entity(i, i + 1, tag) for i, tag in enumerate(tags)]
    return find_entities


def _where(written: Examples, table: Table, wanted: set[str]) -> str:
    """Return the place of the first word that has one of these tags, with the word and the tag."""
    row, i, tag = next(
        (row, i, tag)
        for row, tags in enumerate(written.targets)
        for i, tag in enumerate(tags)
        if tag in wanted
    )
    shown = f"{written.inputs[row][0].words[i]} {tag}".strip()[:60]
    if table.has_word_rows:
        return f"{written.path}, line {written.numbers[row] + i}: {shown!r}"
    return f"{written.where(row)}, word {i + 1}: {shown!r}"


def count_entities(split: Examples) -> Counter[str]:
    """Return the number of entities of each type."""
    return Counter(entity.label for tags in split.targets for entity in find_entities(tags))


def list_entity_types(splits: Sequence[Examples], notes: list[str]) -> list[str]:
    """Return the entity types of all splits, sorted. The first split is the training set.

    Raises:
        TorchdropError: If it has no entities or too many types, or a split shares none of them.
    """
    train, *others = splits
    known = count_entities(train).keys()
    if not known:
        raise TorchdropError(
            f"Every word of {train.path} has the tag {OUTSIDE}. Tag some entities."
        )
    if len(known) > _MAX_LABELS:
        raise TorchdropError(
            f"{train.path} has {len(known):,} entity types, and the limit is {_MAX_LABELS:,}. "
            "Name the column of tags with --label."
        )
    labels = set(known)
    for split in others:
        counts = count_entities(split)
        unseen = sorted(counts.keys() - known)
        if not counts:
            notes.append(f"{split.path} has no entities, so every score on it is 0.")
        elif len(unseen) == len(counts):
            raise TorchdropError(
                f"{split.path} shares no entity type with {train.path}: it has {unseen[:3]}, "
                f"and the training file has {sorted(known)[:3]}."
            )
        elif unseen:
            notes.append(
                f"{split.path} has {len(unseen):,} entity type(s) that the training data lacks, "
                f"such as {unseen[0]!r}. The model cannot learn them."
            )
        labels.update(unseen)
    return sorted(labels)


def merge_spellings(splits: dict[str, Examples], notes: list[str]) -> dict[str, Examples]:
    """Return the splits with one spelling for entity types that differ only in case."""
    usual = usual_spellings(sum(map(count_entities, splits.values()), Counter()), notes)
    return {name: _respelt(split, usual) for name, split in splits.items()}


def match_types(split: Examples, types: Sequence[str]) -> Examples:
    """Spell each entity type as a saved model does, or refuse one that it does not know."""
    found = [[entity.label for entity in find_entities(tags)] for tags in split.targets]
    return _respelt(split, known_spellings(found, types, split.where))


def _respelt(split: Examples, types: dict[str, str]) -> Examples:
    tags = {f"{at}-{name}": f"{at}-{other}" for name, other in types.items() for at in "BI"}
    return replace(split, targets=[tuple(tags.get(t, t) for t in row) for row in split.targets])


def rarest_types(split: Examples) -> Sequence[Any]:
    """Return each sentence's rarest entity type, which a random split would most easily lose."""
    counts = count_entities(split)
    labels = ([entity.label for entity in find_entities(tags)] for tags in split.targets)
    return [min(some, key=counts.__getitem__, default="") for some in labels]
