"""Finds pairs of texts, or of images, that are nearly the same, in about linear time.

A pair is two positions and a distance, from 0 for no real difference to 1 for the largest.
"""

from __future__ import annotations

import math
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import count, pairwise
from typing import Any

import numpy as np

Pair = tuple[int, int, float]

_WITHOUT_SPACES = ("THAI", "LAO", "KHMER", "MYANMAR")
_CLUES, _NEIGHBOURS, _CANDIDATES = 8, 3, 4
_STOCK_ROWS = 6
"""Three words that follow each other in more rows than this are a stock phrase."""
_MOST_TYPOS = 6
_CORE_WORDS = 7
_IMAGE_REACH = 0.08
"""The largest difference between thumbnails, as a share of their contrast."""
_COLOUR_REACH = 6


class _Spacing(dict[int, str]):
    """For `str.translate`. Drops punctuation, and makes a word of each sign, emoji or ideograph."""

    def __missing__(self, code: int) -> str:
        character = chr(code)
        kind = unicodedata.category(character)
        if kind == "Cf" or character in "'\u2019":
            self[code] = ""
        elif kind[0] in "PZ" or kind == "Cc":
            self[code] = " "
        elif (
            kind[0] == "S"
            or unicodedata.east_asian_width(character) == "W"
            or unicodedata.name(character, "").startswith(_WITHOUT_SPACES)
        ):
            self[code] = f" {character} "
        else:
            self[code] = character
        return self[code]


_SPACING = _Spacing()


def _words(text: str) -> list[str]:
    return unicodedata.normalize("NFKC", text).casefold().translate(_SPACING).split()


def plain_key(cells: Sequence[str]) -> tuple[str, ...]:
    """Return a row's texts without their case, spacing, punctuation and order."""
    return tuple(sorted("".join(_words(cell)) or cell for cell in cells))


def near_texts(rows: Sequence[Sequence[str]]) -> list[Pair]:
    """Return the pairs of rows in which every column is nearly the same."""
    texts = _Texts(rows)
    measured = ((a, b, texts.distance(a, b)) for a, b in texts.candidates())
    return [pair for pair in measured if pair[2] <= 1]


class _Texts:
    """The words of all rows as numbers. A word weighs more the fewer rows have it."""

    def __init__(self, rows: Sequence[Sequence[str]]) -> None:
        numbers: dict[str, int] = defaultdict(count().__next__)
        self.rows = [[[numbers[word] for word in _words(cell)] for cell in row] for row in rows]
        self.spellings = list(numbers)
        words = np.fromiter((n for row in self.rows for cell in row for n in cell), np.int64)
        self.starts = np.cumsum([0, *(sum(map(len, row)) for row in self.rows)])
        self.owners = np.repeat(np.arange(len(rows)), np.diff(self.starts))
        twos = np.unique(words[:-1] * len(numbers) + words[1:], return_inverse=True)[1]
        threes = np.unique(twos[:-1] * len(numbers) + words[2:], return_inverse=True)[1]
        self.postings = [self._postings(words, 1), self._postings(twos + len(numbers), 2)]
        self.weights = np.log((len(rows) + 1) / np.bincount(self.postings[0][0])).tolist()
        self.rare = math.log(len(rows) + 1)
        rows_with = np.bincount(self._postings(threes, 3)[0], minlength=len(threes))
        stock = np.flatnonzero(rows_with[threes] > _STOCK_ROWS)
        self.is_stock = np.zeros(len(words), bool)
        self.is_stock[np.add.outer(stock, range(3))] = True

    def _postings(self, phrases: Any, length: int) -> tuple[Any, Any]:
        """Return each phrase of ``length`` words beside each row that has it, in sorted order."""
        owners = self.owners[: len(phrases)]
        keys = np.sort((phrases * len(self.rows) + owners)[owners == self.owners[length - 1 :]])
        return np.divmod(keys[np.diff(keys, prepend=-1) > 0], len(self.rows))

    def candidates(self) -> list[tuple[int, int]]:
        """Return, for each row, the few rows that have most of its rarest words and word pairs."""
        phrases, owners = map(np.concatenate, zip(*self.postings, strict=True))
        rows_with = np.bincount(phrases)[phrases]
        shared = np.flatnonzero(rows_with > 1)
        clues = shared[_smallest(owners[shared], rows_with[shared], _CLUES)]
        found = []
        for step in (*range(-_NEIGHBOURS, 0), *range(1, _NEIGHBOURS + 1)):
            beside = (clues + step) % len(phrases)
            same = (phrases[beside] == phrases[clues]) & (beside != clues)
            found.append(owners[clues[same]] * len(self.rows) + owners[beside[same]])
        pairs, votes = np.unique(np.concatenate(found), return_counts=True)
        rows, others = np.divmod(pairs, len(self.rows))
        best = _smallest(rows, -votes, _CANDIDATES)
        return sorted({*map(tuple, np.sort([rows[best], others[best]], 0).T.tolist())})

    def distance(self, a: int, b: int) -> float:
        """Return the distance of two rows: that of the column that differs most."""
        one, other = set().union(*self.rows[a]), set().union(*self.rows[b])
        if min(len(one), len(other)) > 1.5 * len(one & other) + 1:  # most candidates end here
            return math.inf
        ours, theirs = self._cells(a), self._cells(b)
        distances = [math.inf]
        for cells in (theirs, theirs[::-1]) if len(theirs) == 2 else (theirs,):
            columns = [self._compare(*pair) for pair in zip(ours, cells, strict=True)]
            changed, shared = map(sum, zip(*columns, strict=True))
            if shared >= min(self.rare / 2 + changed, 1.2 * self.rare):  # or else it may be chance
                distances.append(max(changed / (shared + 1e-9) for changed, shared in columns))
        return min(distances)

    def _cells(self, row: int) -> list[tuple[list[int], set[int]]]:
        """Return each cell's words, and those of them that stand in a stock phrase."""
        flags = iter(self.is_stock[self.starts[row] : self.starts[row + 1]].tolist())
        return [(cell, {word for word in cell if next(flags)}) for cell in self.rows[row]]

    def _compare(self, *cells: tuple[list[int], set[int]]) -> tuple[float, float]:
        """Return the weight of what differs between two cells, and that of what they share."""
        (short, short_stock), (long, long_stock) = sorted(cells, key=lambda cell: len(cell[0]))
        ours, theirs = Counter(short), Counter(long)
        lost, added = list((ours - theirs).elements()), list((theirs - ours).elements())
        kept = list((ours & theirs).elements())
        typos, own = 0, sum(word not in short_stock for word in kept)
        for word in lost[: min(_MOST_TYPOS, 1 + len(kept) // 3, 2 + own // 3)]:
            other = next((one for one in added[:50] if self._is_variant(word, one)), None)
            if other is not None:
                lost.remove(word)
                added.remove(other)
                if not self._is_code(word):  # any two numbers are variants, so they prove nothing
                    kept.append(min(word, other, key=self.weights.__getitem__))
                typos += 1

        # Edits must be few. A greeting or a signature may be long, as it leaves the text whole.
        joints = (Counter(pairwise(short)) & Counter(pairwise(long))).total() + 2 * typos
        is_whole = not lost and joints >= len(short) - 1
        has_core = joints >= max(len(kept) - 2, _CORE_WORDS)
        are_few = max(len(lost), len(added)) <= 1 + len(kept) // 12 and len(kept) >= 4 * len(lost)
        if not (is_whole or has_core or are_few):
            return math.inf, 0
        changed = 1.5 * self._weigh(lost, short_stock, 3) + 0.5 * typos
        changed += (0.4 if is_whole else 0.6) * self._weigh(added, long_stock, 2)
        return changed, self._weigh(kept, short_stock, 3)

    def _weigh(self, words: list[int], stock: set[int], most: float) -> float:
        """Add up the weights. However long a disclaimer is, it weighs ``most`` rare words."""
        own = sum(self.weights[word] for word in words if word not in stock)
        common = sum(self.weights[word] for word in words if word in stock)
        return own + min(common, most * self.rare)

    def _is_code(self, word: int) -> bool:
        return any(map(str.isdigit, self.spellings[word]))

    def _is_variant(self, *words: int) -> bool:
        """Return whether two words are both numbers or codes, or are one slip of a key apart."""
        if all(map(self._is_code, words)):
            return True
        short, long = sorted((self.spellings[word] for word in words), key=len)
        at = next((i for i, letter in enumerate(short) if letter != long[i]), len(short))
        rest = long[at + 1 :]
        slips = (rest, short[at : at + 1] + rest, rest[:1] + long[at : at + 1] + rest[1:])
        return len(long) > 2 and short[at:] in slips


def _smallest(rows: Any, values: Any, most: int) -> Any:
    """Return the positions of each row's ``most`` smallest values."""
    order = np.lexsort((values, rows))
    return order[np.arange(len(order)) - np.searchsorted(rows[order], rows[order]) < most]


def near_images(thumbnails: Sequence[bytes]) -> list[Pair]:
    """Return the pairs of images that are one picture, given their `Fingerprint.thumbnail`."""
    from scipy.spatial import KDTree

    values = np.frombuffer(b"".join(thumbnails), np.uint8).reshape(len(thumbnails), -1)
    colours, greys = np.split(values.astype(np.float32), [3], axis=1)
    coarse = greys.reshape(len(greys), 4, -1, 4, math.isqrt(greys.shape[1]) // 4).mean((2, 4))
    points = np.hstack([colours, coarse.reshape(len(greys), -1)])
    # A copy is far nearer than any other image, so a rough search finds it.
    nearest = KDTree(points).query(points, k=min(_CANDIDATES, len(points)), eps=3)[1]
    contrasts = greys.std(1) + 1e-3
    pairs = []
    for others in nearest.T:
        differences = np.sqrt(np.square(greys - greys[others]).mean(1))
        distances = differences / (_IMAGE_REACH * np.minimum(contrasts, contrasts[others]))
        is_near = (distances <= 1) & (abs(colours - colours[others]).max(1) <= _COLOUR_REACH)
        for row in np.flatnonzero(is_near & (others != np.arange(len(others)))).tolist():
            pairs.append((row, int(others[row]), float(distances[row])))
    return pairs
