"""Usage: python server.py KIND FOLDER TEXTS.json

Loads one model in a process of its own. It prints a line at its first answer, and then its times.
"""

import json
import os
import runpy
import statistics
import sys
import time
from pathlib import Path

_SINGLE_ROWS = 300


def load(kind, folder):
    if kind == "td.load":
        import torchdrop as td

        return td.load(folder).predict
    if kind == "SetFit":
        from setfit import SetFitModel

        model = SetFitModel.from_pretrained(folder)
        prefix = Path(folder, "prefix.txt").read_text()
        return lambda texts: model.predict(
            [prefix + text for text in texts], show_progress_bar=False
        )
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = int(os.environ.get("OMP_NUM_THREADS", 0))
    return runpy.run_path(f"{folder}/predict.py")["Model"](folder, options).predict


def timed(predict, texts):
    started = time.perf_counter()
    answers = predict(texts)
    return time.perf_counter() - started, answers


if __name__ == "__main__":
    kind, folder, file = sys.argv[1:]
    texts, predict = json.loads(Path(file).read_bytes()), load(kind, folder)
    predict(texts[:1])
    print("ready", flush=True)
    single = statistics.median(timed(predict, [text])[0] for text in texts[:_SINGLE_ROWS])
    seconds, answers = timed(predict, texts)
    print(json.dumps([1000 * single, len(texts) / seconds, list(map(str, answers))]))
