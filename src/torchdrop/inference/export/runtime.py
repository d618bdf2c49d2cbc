"""Runs an exported model with onnxruntime, NumPy, and tokenizers or Pillow.

>>> from predict import Model
>>> Model("exported").predict(["Where is my parcel?"])

``torchdrop export`` checks a model through this file, and copies it beside the model as predict.py.
"""

import json
import unicodedata
from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate, compress, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

_ROWS_AT_ONCE, _CHARACTERS_AT_ONCE = 32, 8192


class Model:
    """The model in ``folder``. A row is a text, an image or its path, or a dict of columns.

    Several texts may also be a tuple, in the order of ``settings["columns"]``.
    """

    def __init__(self, folder: str | Path, options: Any = None) -> None:
        self.settings = json.loads(Path(folder, "export.json").read_bytes())
        self.labels = self.settings["labels"]
        self.session = onnxruntime.InferenceSession(
            Path(folder, "model.onnx"), options, providers=["CPUExecutionProvider"]
        )
        if self.settings["modality"] == "text":
            from tokenizers import Regex, Tokenizer, pre_tokenizers

            self.tokenizer: Any = Tokenizer.from_file(str(Path(folder, "tokenizer.json")))
            if words := self.settings.get("words"):
                self.splitter = pre_tokenizers.Split(Regex(words["pattern"]), "removed", True)
                self.tokenizer.encode_special_tokens = True
                self.tokenizer.no_padding()
                self.tokenizer.no_truncation()

    def predict(self, rows: Sequence[Any]) -> list[Any]:
        """Return each row's label, list of labels, number, or list of entities."""
        rows = self._checked(rows)
        return list(map(self.answer, rows, self.outputs(rows)))

    def outputs(self, rows: Sequence[Any]) -> list[Any]:
        """Return each row's probabilities, those of each of its words, or its number."""
        rows = self._checked(rows)
        if self.settings["task"] == "tokens":
            return [self._tag([word for word, _ in self._words(text)]) for text in rows]
        if self.settings["modality"] == "image":
            parts = (rows[at : at + _ROWS_AT_ONCE] for at in range(0, len(rows), _ROWS_AT_ONCE))
            pixels = (np.stack(list(map(self._pixels, part))) for part in parts)
            return [one for x in pixels for one in self.session.run(None, {"pixel_values": x})[0]]
        sizes, found = [len("".join(row)) + 1 for row in rows], dict[int, Any]()
        waiting = sorted(range(len(rows)), key=sizes.__getitem__, reverse=True)
        while waiting:  # texts of about one length need little padding
            count = max(1, min(_ROWS_AT_ONCE, _CHARACTERS_AT_ONCE // sizes[waiting[0]]))
            part, waiting = waiting[:count], waiting[count:]
            found.update(zip(part, self._read([rows[i] for i in part]), strict=True))
        return [found[i] for i in range(len(rows))]

    def answer(self, row: Any, output: Any) -> Any:
        task = self.settings["task"]
        if task == "classification":
            return self.labels[output.argmax()]
        if task == "multilabel":
            return list(compress(self.labels, output > self.settings["threshold"]))
        return self._entities(row, output) if task == "tokens" else float(output[0])

    def _checked(self, rows: Any) -> list[Any]:
        """Return the rows as a list, each with as many texts as the model reads."""
        if isinstance(rows, str | dict):
            raise TypeError("Pass a list of rows. For one row, pass a list of one.")
        names, found = self.settings["columns"], []
        for row in rows.to_dict("records") if hasattr(rows, "columns") else rows:
            if isinstance(row, dict) and set(names) <= set(row):
                row = [row[name] for name in names] if names[1:] else row[names[0]]
            cells = row if names[1:] and isinstance(row, list | tuple) else [row]
            is_text = len(cells) == len(names) and all(isinstance(cell, str) for cell in cells)
            if "read_as" in self.settings and not is_text:
                raise TypeError(f"A row needs a text for each of {names}, and one is {row!r:.60}.")
            found.append(row)
        return found

    def _read(self, rows: Sequence[Any]) -> Any:
        reading = self.settings["read_as"]
        if reading == "pairs apart":
            texts = [text for pair in rows for text in pair]
        elif reading == "document":
            texts = list(map(self._join, rows))
        else:
            texts = [row if reading == "text" else tuple(row) for row in rows]
        encodings = self.tokenizer.encode_batch(texts)
        shape = (len(rows), 2, -1) if reading == "pairs apart" else (len(rows), -1)
        ids = np.array([each.ids for each in encodings], np.int64).reshape(shape)
        mask = np.array([each.attention_mask for each in encodings], np.int64).reshape(shape)
        return self.session.run(None, {"input_ids": ids, "attention_mask": mask})[0]

    def _join(self, row: Sequence[str]) -> str:
        """Put each text on a line. If they are too long, the longest are cut to equal shares."""
        texts, tokenizer = [text for text in row if text], self.tokenizer
        room = tokenizer.truncation["max_length"]
        if len(tokenizer.encode("\n".join(texts))) >= room:
            skipped = len(tokenizer.encode("a", add_special_tokens=False)) - 1  # the prefix
            pieces = [tokenizer.encode(text, add_special_tokens=False) for text in texts]
            room -= len(tokenizer.encode("\n".join("a" * len(texts)))) - len(texts)
            for done, i in enumerate(sorted(range(len(texts)), key=lambda i: len(pieces[i]))):
                kept = pieces[i].offsets[skipped:][: max(1, room // (len(texts) - done))]
                room, texts[i] = room - len(kept), texts[i][: kept[-1][1] if kept else 0]
        return "\n".join(texts)

    def _words(self, text: str | Sequence[str]) -> list[tuple[str, tuple[int, int]]]:
        if isinstance(text, str):
            return list(self.splitter.pre_tokenize_str(text))
        ends = accumulate(len(word) + 1 for word in text)
        return [
            (word, (end - len(word) - 1, end - 1)) for word, end in zip(text, ends, strict=True)
        ]

    def _tag(self, words: list[str]) -> Any:
        """Read a sentence in overlapping windows. A word's tag is that of its first piece."""
        own = self.settings["words"]
        spaced = [
            own["space"] * bool(i) + unicodedata.normalize("NFC", w) for i, w in enumerate(words)
        ]
        pieces = [self.tokenizer.encode(word, add_special_tokens=False).ids for word in spaced]
        pieces = [some or [own["unknown"]] for some in pieces]
        ids = [piece for some in pieces for piece in some]
        firsts = list(accumulate(map(len, pieces), initial=0))[:-1]
        room, last = own["room"], max(0, len(ids) - own["room"])
        starts = [*range(0, last, room - own["overlap"]), last]
        middles = [bisect_left(firsts, (a + room + b) // 2) for a, b in pairwise(starts)]
        found = []
        for start, (first, end) in zip(starts, pairwise([0, *middles, len(words)]), strict=True):
            window = np.array([own["before"] + ids[start : start + room] + own["after"]], np.int64)
            inputs = {"input_ids": window, "attention_mask": np.ones_like(window)}
            places = [at - start + len(own["before"]) for at in firsts[first:end]]
            found.append(self.session.run(None, inputs)[0][0, places])
        return np.concatenate(found)

    def _entities(self, row: Any, probabilities: Any) -> list[dict[str, Any]]:
        text, previous = row if isinstance(row, str) else " ".join(row), None
        spans: list[dict[str, Any]] = []
        for (_, (start, end)), best in zip(self._words(row), probabilities.argmax(1), strict=True):
            position, _, label = self.labels[best].partition("-")
            if label and (position == "B" or label != previous):
                spans.append({"label": label, "start": start})
            if label:
                spans[-1] |= {"end": end, "text": text[spans[-1]["start"] : end]}
            previous = label
        return spans

    def _pixels(self, source: Any) -> Any:
        from PIL import Image, ImageOps

        own = self.settings["image"]
        image = ImageOps.exif_transpose(
            source if isinstance(source, Image.Image) else Image.open(source)
        )
        if image.mode.startswith(("I", "F")):  # more than 8 bits
            levels = 256 * np.nan_to_num(np.asarray(image, float)) / own["white_level"]
            image = Image.fromarray(levels.clip(0, 255).astype(np.uint8))
        behind = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(behind, image.convert("RGBA")).convert("RGB")
        if isinstance(size := own["resize"], int):  # that of the shorter side
            size = [size * side // min(image.size) for side in (image.height, image.width)]
        image = image.resize(size[::-1], Image.Resampling[own["resample"].upper()])
        height, width = own["crop"] or size
        nearest = round if own["rounds_crop"] else int
        top, left = nearest((size[0] - height) / 2), nearest((size[1] - width) / 2)
        pixels = np.asarray(image.crop((left, top, left + width, top + height))) * own["scale"]
        return ((pixels - own["mean"]) / own["std"]).transpose(2, 0, 1).astype(np.float32)
