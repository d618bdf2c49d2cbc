"""``torchdrop export``: writes a folder, and keeps it only if it answers as the model does."""

from __future__ import annotations

import io
import json
import random
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from PIL import Image

from torchdrop.data.images import Stored, deep_levels
from torchdrop.errors import TorchdropError
from torchdrop.inference.model import LoadedModel, usable_inputs
from torchdrop.inference.run import FinishedRun
from torchdrop.storage import write_versioned
from torchdrop.training.reporter import Reporter

_SETTINGS, _GRAPH = "export.json", "model.onnx"
_FILES = (_GRAPH, f"{_GRAPH}.data", "tokenizer.json", "predict.py", _SETTINGS)
_FORMAT = 1
_MOST_TEXTS, _MOST_IMAGES = 500, 200
_LARGEST_DIFFERENCE = 0.1
"""Without --int8. Resizing an image with Pillow, and not with torch, stays well below it."""
_USUAL_AGREEMENT = 0.98
_SENTENCE = "Where is the parcel that Ada sent to Paris on 3 May? It was not good."


@dataclass(frozen=True)
class ExportRequest:
    """Each field is an argument of ``torchdrop export``."""

    run: Path
    out: Path
    int8: bool = False
    check: Path | None = None
    text: Sequence[str] = ()
    trust_remote_code: bool = False


def export_run(request: ExportRequest, reporter: Reporter) -> dict[str, Any]:
    """Write the folder, and return the content of its ``export.json``.

    Raises:
        TorchdropError: If the model cannot be exported, or the export answers differently.
    """
    run, out = FinishedRun(request.run, reporter), request.out
    _check(request, run)
    source, inputs = _rows_to_check(request, run, reporter)
    model = LoadedModel(run, trust=request.trust_remote_code)
    found = model.predict(inputs, reporter)

    from torchdrop.inference.export import agreement, graph, runtime

    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(
        prefix=".export-", dir=out if out.exists() else out.parent
    ) as name:
        settings = _write_model(model, inputs, staged := Path(name)) | {"int8": request.int8}
        if request.int8:
            graph.quantise(staged / _GRAPH)
        shutil.copyfile(runtime.__file__, staged / "predict.py")
        write_versioned(staged / _SETTINGS, settings, _FORMAT)
        checked = agreement.compare(runtime.Model(staged), inputs, found)
        if not request.int8 and checked["largest_difference"] > _LARGEST_DIFFERENCE:
            raise TorchdropError(
                f"The export's outputs differ from the model's by up to "
                f"{checked['largest_difference']:.2g}, so it was not kept. Use td.load, or fit "
                "again with another --model."
            )
        settings["check"] = {**checked, "on": source and source.name}
        write_versioned(staged / _SETTINGS, settings, _FORMAT)
        out.mkdir(exist_ok=True)
        for file in _FILES:
            (out / file).unlink(missing_ok=True)
            if (staged / file).exists():
                (staged / file).replace(out / file)
    size = sum(file.stat().st_size for file in out.glob(f"{_GRAPH}*")) / 1e6
    reporter.fact("Exported", f"{out / _GRAPH}, {size:,.1f} MB. {out / 'predict.py'} runs it")
    reporter.fact(
        "Checked",
        f"on {len(inputs):,} {f'rows of {source}' if source else 'made-up rows'}: it agrees with "
        f"the model on {checked['agreement']:.1%}, and no output differs by more than "
        f"{checked['largest_difference']:.1g}",
    )
    if request.int8 and checked["agreement"] < _USUAL_AGREEMENT:
        reporter.note(
            "That is less than is usual. Leave out --int8 to get the model's own answers."
        )
    return settings


def _check(request: ExportRequest, run: FinishedRun) -> None:
    out = request.out
    if run.task.name == "translation":
        raise TorchdropError(
            "export is for text, entity and image models, and this one translates. Serve it with "
            "td.load."
        )
    if missing := [name for name in ("onnx", "onnxruntime", "onnxscript") if not find_spec(name)]:
        raise TorchdropError(
            f"export needs {missing[0]}: run `pip install '.[onnx]'` in torchdrop's clone."
        )
    if not (above := next(p for p in (out, *out.absolute().parents) if p.exists())).is_dir():
        raise TorchdropError(f"--out {out} cannot be a folder: {above} is a file.")
    try:
        is_ours = {"format", "check"} <= json.loads((out / _SETTINGS).read_bytes()).keys()
    except (OSError, ValueError, AttributeError):
        is_ours = False
    if not is_ours and (taken := [name for name in _FILES if (out / name).exists()]):
        raise TorchdropError(f"{out / taken[0]} is not part of an export. Choose another --out.")


def _rows_to_check(
    request: ExportRequest, run: FinishedRun, reporter: Reporter
) -> tuple[Path | None, list[tuple[Any, ...]]]:
    """Prefer rows that the model was not trained on, since it is surer of those that it was."""
    names, are_images = run.result["columns"]["inputs"], run.task.modality == "image"
    own = (path for flag in ("test", "unlabelled", "train") for path in run.find_data(flag))
    if path := request.check or next(own, None):
        text = request.text or (() if request.check else run.settings.get("text") or ())
        table, positions = run.task.read_unlabelled(path, names, text)
        inputs = list(usable_inputs(run.task, table, positions, Reporter()).values())
        most = _MOST_IMAGES if are_images else _MOST_TEXTS
        return path, random.Random(0).sample(inputs, min(most, len(inputs)))
    if request.int8:
        raise TorchdropError(
            f"--int8 changes some answers, and the rows of {run.path} are not at hand to count "
            "them. Pass some rows as --check."
        )
    reporter.note("The run's rows are not at hand. To check the export on real ones, pass --check.")
    if not are_images:
        return None, [(" ".join(_SENTENCE.split()[start:]),) * len(names) for start in range(8)]
    images = []
    for turn in range(8):
        Image.linear_gradient("L").rotate(45 * turn).save(buffer := io.BytesIO(), "PNG")
        images.append((Stored(buffer.getvalue()),))
    return None, images


def _write_model(model: LoadedModel, inputs: list[tuple[Any, ...]], folder: Path) -> dict[str, Any]:
    """Write the graph and any tokenizer, and return the settings that go with them."""
    from torchdrop.inference.export.graph import write_graph
    from torchdrop.inference.export.inputs import image_settings, text_settings, word_settings

    run, task, separator = model.run, model.run.task, None
    predictor: Any = model.predictor
    columns = run.result["columns"]["inputs"]
    settings = {
        "task": task.name,
        "modality": task.modality,
        "columns": columns,
        "labels": run.result["labels"],
    }
    if task.name == "multilabel":
        settings["threshold"] = predictor.head.threshold
    if task.modality == "image":
        levels = (one.white for one in deep_levels(source for (source,) in inputs))
        white = run.settings.get("white_level") or max(levels, default=65535)
        settings |= image_settings(predictor.processor, white)
        batch = predictor.collate([inputs[0]] * 3)
    elif task.name == "tokens":
        settings |= word_settings(predictor.cutter, folder)
        batch = predictor.cutter.pad([[predictor.cutter.unknown] * size for size in (5, 4, 3)])
    else:
        settings |= text_settings(predictor.batches, len(columns), folder)
        batch = predictor.collate([("a " * size,) * len(columns) for size in (5, 2, 1)])
        if (types := batch.pop("token_type_ids", None)) is not None and types.any():
            separator = predictor.batches.tokenizer.sep_token_id
    write_graph(predictor.model.cpu(), task.name, batch, separator, folder / _GRAPH)
    return settings
