"""A finished run's folder: its result, its small files, and the rows that it was trained on."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torchdrop.data.corpus import Corpus
from torchdrop.data.formats.excel import split_sheet
from torchdrop.data.formats.hub import is_hub_name
from torchdrop.data.formats.parallel import find_stem
from torchdrop.data.memory import was_held
from torchdrop.errors import TorchdropError
from torchdrop.tasks import registry
from torchdrop.tasks.base import DataSource
from torchdrop.training.folder import RunFolder, check_result, read_result
from torchdrop.training.reporter import Reporter


class FinishedRun:
    """Reading one loads no model.

    Raises:
        TorchdropError: If the folder holds no finished run.
    """

    def __init__(self, path: Path, reporter: Reporter | None = None) -> None:
        self.path, self.result = path, _read_finished(path)
        self.settings: dict[str, Any] = self.result["settings"]
        self.task = registry.find(self.result["task"], self.result["modality"])
        if reporter and not self.result.get("fit", {}).get("finished", True):
            reporter.note(
                f"The fit in {path} has not finished, so this is its first, frozen model. "
                "Repeat its command to resume it."
            )

    def read(self, name: str) -> bytes | None:
        """Return one of the run's files, unless it never had it, or was handed on without it."""
        file = self.path / name
        return file.read_bytes() if name in self.result["files"] and file.is_file() else None

    def source(self, path: Path, given: Mapping[str, Any] | None = None) -> DataSource:
        """Return how to read labelled rows as the run did, with the flags ``given`` in place."""
        flags, columns = self.settings | dict(given or {}), self.result["columns"]
        labels = flags.get("label") or ()
        source = DataSource(
            {"train": path},
            flags.get("text") or (),
            [labels] if isinstance(labels, str) else labels,
            self.task.name,
            self._languages,
            flags.get("label_separator"),
            flags.get("decimal_mark"),
            flags.get("as_written", False),
            self.result["labels"],
        )
        return self.task.with_columns(source, columns["inputs"], columns["label"])

    def read_labelled(self, source: DataSource) -> Corpus:
        """Return the rows as the split ``train``.

        Raises:
            TorchdropError: If they are not of the model's kind, or have a label that it never saw.
        """
        corpus, trained = self.task.read(source), self.result["columns"]["inputs"]
        if (corpus.modality, len(corpus.input_columns)) != (self.task.modality, len(trained)):
            raise TorchdropError(
                f"The model reads {len(trained)} {self.task.modality} column(s) a row, and "
                f"{source.paths['train']} gives {len(corpus.input_columns)} of {corpus.modality}. "
                "Name the input with --text."
            )
        return corpus

    def find_data(self, flag: str) -> list[Path]:
        """Return the files or folders that a flag such as ``train`` may have named."""
        if not (stored := self.settings.get(flag)) or was_held(stored):
            return []
        if is_hub_name(Path(stored)):
            return [Path(stored)]
        # The run stores its paths as they were given, and not the folder that they were given in.
        paths = [Path(stored), *(base / stored for base in self.path.absolute().parents)]
        distinct = {path.resolve(): path for path in reversed(paths)}.values()
        return [
            path
            for path in sorted(distinct, key=paths.index)
            if split_sheet(path)[0].exists()
            or (self._languages and find_stem(path, self._languages))
        ]

    def training_rows(self, path: Path | None = None) -> tuple[DataSource, Corpus]:
        """Read the run's training file again, or a copy of it at ``path``.

        Raises:
            TorchdropError: If it is gone, or has changed.
        """
        if not (paths := [path] if path else self.find_data("train")):
            stored = self.settings["train"]
            cause = "came from Python" if was_held(stored) else f"are no longer in {stored}"
            raise TorchdropError(f"The training rows of {self.path} {cause}. Pass them as --train.")
        problem = ""
        for each in paths:
            try:
                corpus = self.read_labelled(source := self.source(each))
            except TorchdropError as error:
                if path and not split_sheet(path)[0].exists():
                    raise
                problem = f" {error}"
            else:
                if self._is_unchanged(corpus):
                    return source, corpus
        raise TorchdropError(
            f"{paths[0]} has changed since {self.path} was trained on it. Fit again on the file as "
            f"it is, or pass the earlier one as --train.{problem}"
        )

    def _is_unchanged(self, corpus: Corpus) -> bool:
        if "train_digest" in self.result:
            return bool(self.result["train_digest"] == corpus.train_digest())
        used, rows = self.result["rows"], len(corpus.splits["train"])  # all that format 1 recorded
        return bool(self.settings.get("limit")) or rows - used["train"] in (0, used["eval"])

    @property
    def _languages(self) -> tuple[str, str] | None:
        source, target = self.settings.get("source"), self.settings.get("target")
        return (source, target) if source and target else None


def _read_finished(run: Path) -> dict[str, Any]:
    if (result := read_result(run)) is not None:
        check_result(run, result)
        return result
    if read_result(run.parent) is not None:
        raise TorchdropError(f"{run} is part of a run folder. Give the folder itself: {run.parent}")
    if RunFolder(run, overwrite=False).can_resume():
        raise TorchdropError(f"The run in {run} has not finished. Repeat its command to resume it.")
    cause = "it has no result.json of torchdrop's" if run.is_dir() else "there is no such folder"
    raise TorchdropError(f"{run} is not a run folder: {cause}. Give the --out of fit or train.")
