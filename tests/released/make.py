"""Stores what a release writes, so that later versions are tested against it.

It made ``format_1``, with the first release on the path:

    PYTHONPATH=RELEASE/src python -m tests.released.make tests/released/format_1

A later release gets a folder and a maker of its own, such as ``make_a9aeed7.py``. Never make an
existing folder again with newer code.
"""

import contextlib
import csv
import inspect
import json
import pickle
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers as hf
from torch.optim.optimizer import register_optimizer_step_post_hook

import torchdrop as td
from tests.released import models, surface
from tests.tasks import tiny
from torchdrop.cli import main
from torchdrop.study import compare

# The models have no dropout of their own, since torch's builds differ in its random draws.
TEXT = "--model bert --train reviews.csv --lr 0.01 --batch-size 8 --precision fp32"
RUNS = {
    "text": (f"train {TEXT} --epochs 3 --method dropout:p=[0:0.1,1:0.3]+moredrop", "reviews.csv"),
    "image": (
        "train --model resnet --train colours --max-steps 4 --precision fp32 --method dropblock "
        "--trust-remote-code",
        "colours --trust-remote-code",
    ),
    "translation": (
        "train --model t5 --train numbers --source de --target en --max-steps 40 --lr 0.03 "
        "--max-length 8 --precision fp32 --method rdrop:p=0.1",
        "numbers.de",
    ),
}
COMPARE = f"compare {TEXT} --epochs 2 --method rdrop:p=0.2 --seeds 2 --jobs 1"


def write_json(path, value):
    Path(path).write_text(json.dumps(value, indent=1) + "\n")


def command(line, status=0):
    assert main(shlex.split(line)) == status, line


def interrupted(line, after_steps):
    """Run a training command, and press Ctrl-C after some updates."""
    steps = iter(range(after_steps, 0, -1))

    def count(*_):
        if next(steps) == 1:
            raise KeyboardInterrupt

    with register_optimizer_step_post_hook(count):
        command(line, status=130)


def make_inputs():
    tiny.write_reviews(Path("reviews.csv"), 30)
    tiny.write_colours(Path("colours"), each=5)
    tiny.write_parallel(Path("numbers"), 20)
    text = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    quiet = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    shrink(tiny.save_text_model("bert"), hf.AutoModel, **text, **quiet)
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_decoder_layers": 1}
    shrink(tiny.save_t5("t5"), hf.AutoModelForSeq2SeqLM, **sizes, dropout_rate=0.0)
    # A saved built-in ResNet carries its own code, which later versions must still load.
    command(
        "train --model scratch/resnet18-quarter --train colours --max-steps 1 --method none "
        "--out large"
    )
    Path("large/model").rename("resnet")
    shutil.rmtree("large")
    sizes = {"embedding_size": 2, "hidden_sizes": [2, 2, 2, 4], "depths": [1, 1, 1, 1]}
    shrink("resnet", hf.AutoModelForImageClassification, **sizes)


def shrink(folder, auto_class, **sizes):
    config = hf.AutoConfig.from_pretrained(folder, trust_remote_code=True, **sizes)
    torch.manual_seed(0)
    auto_class.from_config(config, trust_remote_code=True).save_pretrained(folder)


def predicted(line):
    command(f"{line} --out predicted.csv")
    with Path("predicted.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))[::4]
    Path("predicted.csv").unlink()
    return {"predict": line, "every_fourth_row": rows}


def make_runs():
    expected = {}
    for name, (train, rows) in RUNS.items():
        command(f"{train} --out {name}")
        expected[name] = {"train": train} | predicted(f"predict {name} {rows} --samples 3")
    interrupted(f"{RUNS['text'][0]} --out unfinished", after_steps=5)
    return expected


def make_comparisons():
    command(f"{COMPARE} --out comparison")
    # The pages and plots are large, and nothing reads them back.
    shutil.rmtree("comparison/plots")
    Path("comparison/report.html").unlink()

    out = Path("unfinished_comparison")
    line = [sys.executable, "-m", "torchdrop", *shlex.split(COMPARE), "--out", str(out)]
    with subprocess.Popen(line) as process:
        while not any(out.glob("runs/*/*/result.json")):
            assert process.poll() is None
            time.sleep(0.005)
        process.send_signal(signal.SIGINT)
    assert process.returncode == 130
    # A comparison saves a checkpoint only after minutes, so `train` leaves one in its place.
    last = sorted(Path("comparison").glob("runs/*/*"))[-1].relative_to("comparison")
    interrupted(f"train --config comparison/{last}/result.json --out {out / last}", after_steps=5)
    return {"command": COMPARE}


def make_journal():
    def right_answers(spec, seed):
        return [(row + seed) % (2 + len(spec)) > 0 for row in range(20)]

    compare(right_answers, ["rdrop:p=0.1/0.3"], seeds=2, out="journal", metric="accuracy")
    shutil.rmtree("journal/plots")
    Path("journal/report.html").unlink()


def make_pickles(pickles):
    Path("pickles").mkdir()
    expected, weights = {}, {}
    for name, (build, spec, has_loss_fn) in pickles.items():
        torch.manual_seed(0)
        model = build()
        handle = td.apply(model, spec, loss_fn=F.cross_entropy if has_loss_fn else None)
        handle.progress = 0.25
        for seed in range(2):
            models.train_step(model, has_loss_fn, seed)
        torch.save(model, f"pickles/{name}.pt")
        weights[name] = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
        expected[name] = {
            "spec": spec,
            "has_loss_fn": has_loss_fn,
            "state": handle.state_dict(),
            "metrics": handle.metrics,
            "sites": models.sites(handle.sites),
            "logits": models.logits(model),
            "next_losses": [models.train_step(model, has_loss_fn, seed) for seed in (2, 3)],
        }
    torch.save(weights, "pickles/weights.pt")
    return expected


def make_values():
    """Pickle everything else that the library hands out."""
    torch.manual_seed(0)
    model = models.mlp()
    x, labels = models.batch_for(model)
    with td.apply(model, td.MoReDrop(0.3), loss_fn=F.cross_entropy) as handle:
        models.train_step(model, True, 0)
        with torch.no_grad():
            output = model.eval()(x, labels=labels)
        sites, prediction = handle.sites, td.mc_predict(model, x, samples=3)
    torch.save((model, handle), "pickles/removed.pt")

    public = [getattr(td, name) for name in td.__all__]
    kinds = [k for k in public if isinstance(k, type) and issubclass(k, td.Noise | td.Objective)]
    specs = [
        kind.__name__.lower() + ":p=0.2" * ("p" in inspect.signature(kind).parameters)
        for kind in kinds
        if kind not in (td.Noise, td.Objective)
    ]
    specs += ["none", "default", "dropout:p=[0:0.1,1:0.5],exclude=[head]"]
    values = {
        "methods": {spec: td.parse(spec) for spec in specs},
        "schedule": td.Schedule({0: 0.1, 1: 0.5}),
        "pass": td.Pass(noisy=False, grad=False),
        "result": td.Result(output.loss, logits=output.logits, kind="classification"),
        "output": output,
        "sites": sites,
        "prediction": prediction,
        "inspection": td.inspect(model, td.Dropout(0.3)),
        "comparison": compare(lambda spec, seed: len(spec) + seed / 10, "rdrop", seeds=2),
        "error": td.TorchdropError("stored"),
    }
    # One pickle each, so that a failure names the class.
    stored = {name: pickle.dumps(value) for name, value in values.items()}
    Path("pickles/values.pkl").write_bytes(pickle.dumps(stored))
    return {
        "loss": output.loss.item(),
        "logits": models.logits(model),
        "sites": models.sites(sites),
        "prediction": {
            k: getattr(prediction, k).flatten().tolist() for k in ("mean", "std", "entropy")
        },
    }


def make(folder):
    torch.set_num_threads(1)
    folder.mkdir()
    with contextlib.chdir(folder):  # so that every stored path is relative
        write_json("surface.json", {"library": surface.library(), "commands": surface.commands()})
        expected = {"models": make_pickles(models.PICKLES), "values": make_values()}
        make_journal()
        make_inputs()
        expected |= {"runs": make_runs(), "comparison": make_comparisons()}
        write_json("expected.json", expected)


if __name__ == "__main__":
    make(Path(sys.argv[1]))
