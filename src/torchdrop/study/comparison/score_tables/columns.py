"""Decides which columns of a table hold scores."""

from __future__ import annotations

import re
from collections.abc import Sequence

from torchdrop.data.numbers import is_number
from torchdrop.data.table import name_key
from torchdrop.errors import TorchdropError
from torchdrop.study.comparison.score_tables import words
from torchdrop.study.comparison.score_tables.sheet import Sheet, check_spec_is_whole


def candidates(sheet: Sheet, rows: list[int]) -> list[int]:
    """Return all columns but the method, the seed, row numbers, and empty ones with no name."""
    others = (i for i in range(len(sheet.names)) if i not in (sheet.method, sheet.seed))
    return [i for i in others if not _is_index(sheet, i, rows)]


def _is_index(sheet: Sheet, column: int, rows: list[int]) -> bool:
    if sheet.names[column] != str(column):  # a column with no name is named by its position
        return bool(words.INDEX.fullmatch(sheet.keys[column]))
    cells = sheet.filled(rows, column)
    return not cells or (column == 0 and all(cell.isdecimal() for cell in cells))


def of_methods(sheet: Sheet, columns: list[int], rows: list[int], metric: str | None) -> list[int]:
    """Return a wide table's score columns. Refuse a long table with a misnamed method column."""
    path, methods = sheet.path, []
    for i in columns:
        name, key, cells = sheet.names[i], sheet.keys[i], sheet.filled(rows, i)
        check_spec_is_whole(str(path), sheet.names[i - 1] if i else "", name)
        is_known = words.SUMMARY.fullmatch(key) or words.NOT_A_SCORE.fullmatch(key)
        if is_known or key in (*words.SECONDS, *words.SEEDS):
            sheet.note(f"skipped the column {name!r}, which is not a method.")
        elif cells and not any(is_number(cell) or words.FAILED.fullmatch(cell) for cell in cells):
            raise TorchdropError(
                f"{path} has no method column, and {name!r} holds text, not scores. "
                "Rename it to method if it names the methods, or else delete it."
            )
        elif words.METRIC.fullmatch(key) or key == name_key(metric or ""):
            raise sheet.lacks("method column")
        elif name == str(i):
            raise TorchdropError(
                f"{path}: column {i}, counting from 0, has scores but no method's name. "
                "Name it, or delete it."
            )
        else:
            methods.append(i)
    if _test_and_eval_pairs(sheet, methods):
        raise TorchdropError(
            f"{path} has an eval and a test column for a method. Give a row for each run, "
            "with the columns method, seed, eval and test."
        )
    if metric and name_key(metric) != "score":
        raise TorchdropError(
            f"--metric names a score column, but {path} has a column for each method. Leave it out."
        )
    return methods


def of_score(sheet: Sheet, columns: list[int], metric: str | None) -> tuple[int, int | None]:
    """Return a long table's score column, and for a test score the matching eval column."""
    pairs, rows = _test_and_eval_pairs(sheet, columns), range(len(sheet.table))
    numeric = [i for i in columns if any(map(is_number, sheet.filled(rows, i)))]
    numeric = [i for i in numeric if not words.NOT_A_SCORE.fullmatch(sheet.keys[i])]
    score = sheet.find([wanted := name_key(metric or "score")])
    if score is None and wanted in pairs:
        score = pairs[wanted][0]
    if score is None:
        score = sheet.table.find(metric) if metric else _only_score(sheet, numeric, pairs)
    if sheet.keys[score] in (*words.METHODS, *words.SEEDS):
        raise TorchdropError(f"--metric {metric} does not name a score. {sheet.table.listing()}")
    on_eval = dict(pairs.values()).get(score)
    others = ", ".join(repr(sheet.names[i]) for i in numeric if i not in (score, on_eval))
    if others and not metric:
        sheet.note(f"read {sheet.names[score]!r}, not {others}. --metric names another column.")
    return score, on_eval


def _only_score(sheet: Sheet, numeric: list[int], pairs: dict[str, tuple[int, int]]) -> int:
    """Return the one column of numbers, or the test column of the one pair."""
    if not numeric:
        raise sheet.lacks("column of scores")
    for group in [(numeric[0],), *pairs.values()]:
        if set(group) == set(numeric):
            return group[0]
    listed = ", ".join(repr(sheet.names[i]) for i in numeric)
    raise TorchdropError(
        f"{sheet.path} has several columns of numbers: {listed}. Name the score with --metric."
    )


def _test_and_eval_pairs(sheet: Sheet, columns: list[int]) -> dict[str, tuple[int, int]]:
    """Return pairs such as test_acc and val_acc, by the part of the name that they share."""

    def by_stem(splits: Sequence[str]) -> dict[str, int]:
        split = "|".join(splits)
        found: dict[str, int] = {}
        for i in columns:
            key = re.sub(r"[/.()]", "", sheet.keys[i])
            if match := re.fullmatch(rf"(?:{split})(.*)|(.*?)(?:{split})", key):
                found.setdefault(match[1] or match[2] or "score", i)
        return found

    evals = by_stem(words.EVAL)
    return {stem: (i, evals[stem]) for stem, i in by_stem(["test"]).items() if stem in evals}
