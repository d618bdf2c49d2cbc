"""The speed of ``td.load`` and of the exports, beside SetFit on the same encoder."""

from __future__ import annotations

import json
import random
import subprocess
import sys
import time
from pathlib import Path
from statistics import fmean, median

import torchdrop as td
from benchmarks.few_labels.results import markdown
from benchmarks.few_labels.sets import read_csv
from benchmarks.in_use.shared import E5, MINILM, Run, read_set
from torchdrop.cli import main
from torchdrop.tasks.common.hub import local_folder

CASES = [{"model": MINILM}, {"model": E5}]
_ROWS, _ROUNDS = 1000, 3
_FOLDERS = {"SetFit": "setfit", "td.load": "run", "ONNX": "onnx", "ONNX, int8": "int8"}


def measure(data: Path, work: Path, model: str) -> Run:
    train = data / "banking77_fewshot" / "train_5.csv"
    result = td.study.fit(train, model=model, budget="40s", out=work / "run")
    for folder, flags in ("onnx", []), ("int8", ["--int8"]):
        assert main(["export", str(work / "run"), "--out", str(work / folder), *flags]) == 0
    _save_setfit(model, result["settings"]["prefix"] or "", read_csv(train), work / "setfit")
    texts = [text for text, _ in random.Random(0).sample(read_set("Banking77", data)[1], _ROWS)]
    (work / "texts.json").write_text(json.dumps(texts))
    rounds = [{kind: _serve(kind, work) for kind in _FOLDERS} for _ in range(_ROUNDS)]
    found = {}
    for kind in _FOLDERS:
        found[kind] = [round(median(each[kind][i] for each in rounds), 2) for i in range(3)]
        pairs = zip(rounds[0][kind][3], rounds[0]["td.load"][3], strict=True)
        found[kind].append(None if kind == "SetFit" else 100 * fmean(a == b for a, b in pairs))
    return found


def _save_setfit(model: str, prefix: str, rows: list, folder: Path) -> None:
    """Only its head is fitted, since training its body would not change its speed."""
    from setfit import SetFitModel

    setfit = SetFitModel.from_pretrained(local_folder(model, False))
    setfit.model_head.fit(setfit.encode([prefix + text for text, _ in rows]), [c for _, c in rows])
    setfit.save_pretrained(folder)
    (folder / "prefix.txt").write_text(prefix)


def _serve(kind: str, work: Path) -> list:
    """Return the seconds to a first answer, one row's milliseconds, rows a second, and answers."""
    script, started = Path(__file__).with_name("server.py"), time.perf_counter()
    command = [sys.executable, "-P", script, kind, work / _FOLDERS[kind], work / "texts.json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout.readline().strip() == b"ready", f"{kind} failed to load"
        return [time.perf_counter() - started, *json.loads(process.stdout.read())]


def table(runs: list[Run]) -> str:
    rows = []
    for run in runs:
        for kind in _FOLDERS:
            start, single, rate, agreement = run[kind]
            speeds = (
                f"{start:.1f}",
                f"{single:.1f}",
                f"{run['SetFit'][1] / single:.1f}",
                f"{rate:.0f}",
            )
            same = "" if agreement is None else f"{agreement:.1f}%"
            rows.append([run["model"].rpartition("/")[2], kind, *speeds, same])
    titles = [
        "Cold start, s",
        "One row, ms",
        "Times SetFit's speed",
        "Rows a second",
        "Same answer",
    ]
    return markdown(["Encoder", "Served by", *titles], rows)
