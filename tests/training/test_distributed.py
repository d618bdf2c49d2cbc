"""Two processes on this machine, started as a launcher starts them."""

import json
import os
import socket
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from tests.tasks import tiny
from torchdrop.cli import main

# One launch runs several commands, since starting Python twice takes longer than all of them.
SCRIPT = """
import json, os, sys
import torch.distributed as dist
from torchdrop.cli import main
from torchdrop.training.loop import TrainingLoop

dist.init_process_group("gloo")
step, statuses = TrainingLoop.train_step, []
for stop_at, command in json.loads(sys.argv[1]):
    def train_step(self, *arguments):
        step(self, *arguments)
        if self.step == stop_at:
            raise KeyboardInterrupt
    TrainingLoop.train_step = train_step
    statuses.append(main(command.split()))
    dist.barrier()
with open(f"statuses{os.environ['RANK']}.json", "w") as file:
    json.dump(statuses, file)
dist.destroy_process_group()
"""
BASE = "train --precision fp32 --lr 1e-2"
TEXT = f"{BASE} --model ./bert --train reviews.csv --eval eval.csv --epochs 3"
EXACT = f"{TEXT} --method none --optimizer sgd"
# With the three class names, 57 rows fill whole batches. Two processes would pad a short one.
PROBED = f"{EXACT} --head probe --lr 1e-6 --limit 57"
NOISY = f"{TEXT} --method unidrop+moredrop --batch-size 8 --keep best"
WORDS = f"{BASE} --model ./t5 --train numbers --eval new --source de --target en --max-steps 12"
TAUGHT = (
    f"{TEXT} --method consistency:p=0.2 --unlabelled reviews.csv --head probe --strength auto "
    "--batch-size 8 --max-steps 6"
)
COMMANDS = [
    (None, f"{EXACT} --batch-size 6 --out two"),
    (None, f"{NOISY} --out unbroken"),
    (6, f"{NOISY} --out broken"),
    (None, f"{NOISY} --out broken"),
    (None, f"{WORDS} --method unidrop+rdrop --batch-tokens 60 --beams 2 --out words"),
    (None, f"{EXACT} --out two"),
    (None, f"{NOISY} --lr 1e30 --out diverged"),
    (None, f"{TAUGHT} --out taught"),
    (6, f"{TAUGHT} --out retaught"),
    (None, f"{TAUGHT} --out retaught"),
    (None, f"{PROBED} --batch-size 6 --out probed-two"),
]


# One worker runs them all, so that the two processes start once.
pytestmark = pytest.mark.xdist_group("torchrun")


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    root = tmp_path_factory.mktemp("ranks")
    tiny.save_text_model(root / "bert")
    tiny.save_t5(root / "t5")
    tiny.write_reviews(root / "reviews.csv")
    tiny.write_reviews(root / "eval.csv", 31, seed=1)
    tiny.write_parallel(root / "numbers", 40)
    tiny.write_parallel(root / "new", 17, seed=1)
    (root / "script.py").write_text(SCRIPT)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = (
        f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    )
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    done = subprocess.run(
        [sys.executable, *launcher.split(), "script.py", json.dumps(COMMANDS)],
        cwd=root,
        env={**os.environ, **loopback, "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return root, done


def result(folder):
    return json.loads((folder / "result.json").read_text())


def gradient_norms(folder):
    lines = map(json.loads, (folder / "history.jsonl").read_text().splitlines())
    return [line["grad_norm"] for line in lines if "grad_norm" in line]


def weights(folder):
    return load_file(folder / "model/model.safetensors")


def test_two_processes_train_and_score_as_one_with_twice_the_batch(launched, monkeypatch):
    root, _ = launched
    monkeypatch.chdir(root)
    assert main(f"{EXACT} --batch-size 12 --out one".split()) == 0
    one, two = result(root / "one"), result(root / "two")
    assert (two["processes"], two["steps"], two["metrics"]) == (2, one["steps"], one["metrics"])
    assert sum(row["rows"] for row in two["per_class"]) == 31
    torch.testing.assert_close(weights(root / "two"), weights(root / "one"), atol=1e-5, rtol=0)


def test_two_processes_average_their_gradients_after_a_probe_was_scored(launched, monkeypatch):
    root, _ = launched
    monkeypatch.chdir(root)
    assert main(f"{PROBED} --batch-size 12 --out probed-one".split()) == 0
    assert result(root / "probed-one")["steps"] == 3 * 5
    one, two = (gradient_norms(root / name) for name in ("probed-one", "probed-two"))
    # The two heads differ a little: fitting one magnifies the rounding in its features.
    assert len(one) == 15 and two == pytest.approx(one, rel=0.05)


def test_an_interrupted_run_of_two_resumes_exactly(launched):
    root, done = launched
    assert "from step 4" in done.stdout
    torch.testing.assert_close(weights(root / "broken"), weights(root / "unbroken"), atol=0, rtol=0)


def test_two_processes_resume_exactly_with_a_probe_and_unlabelled_rows(launched):
    root, _ = launched
    torch.testing.assert_close(weights(root / "retaught"), weights(root / "taught"), atol=0, rtol=0)


def test_translations_from_two_processes_meet_their_own_references(launched, monkeypatch):
    import sacrebleu

    root, _ = launched
    monkeypatch.chdir(root)
    assert main(["predict", "words", "new.de", "--out", "new.txt"]) == 0
    written, references = ((root / name).read_text().splitlines() for name in ("new.txt", "new.en"))
    score = sacrebleu.corpus_chrf(written, [references]).score
    assert 0 < score == result(root / "words")["metrics"]["chrf"]


def test_one_process_speaks_and_both_stop_on_an_error(launched):
    root, done = launched
    for rank in (0, 1):
        statuses = json.loads((root / f"statuses{rank}.json").read_text())
        assert statuses == [0, 0, 130, 0, 0, 2, 2, 0, 130, 0, 0]
    assert done.stdout.count("Saved     two") == 1
    assert done.stderr.count("holds a finished run") == done.stderr.count("NaN or infinite") == 1
