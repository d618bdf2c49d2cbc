import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.metrics import log_loss

import torchdrop as td
from torchdrop.scoring.calibration import calibration, per_row_metrics
from torchdrop.training.gap_metrics import GapMetrics
from torchdrop.training.inputs import divide, read
from torchdrop.training.reporter import Reporter
from torchdrop.training.run import run
from torchdrop.training.session import Training
from torchdrop.training.setup import set_up


def probed(settings):
    training = Training(set_up(settings, divide(read(settings), settings), Reporter()), Reporter())
    split = training.setup.splits["train"]
    return training, GapMetrics(training.setup.task_model, split, 64), split


def test_the_losses_are_those_of_the_dense_model_and_of_a_sub_model(setups):
    training, measure, split = probed(replace(setups["bert"], method="rdrop:p=0.4", limit=20))
    model, found = training.setup.task_model.model, measure.losses()
    batch = training.setup.task_model.collate([split.rows[i] for i in measure._chosen])
    assert found["probe_dense_loss"] == pytest.approx(model.eval()(**batch).loss.item())
    training.handle.remove()
    td.apply(model, td.Dropout(0.4))
    torch.manual_seed(0)
    assert found["probe_sub_loss"] == pytest.approx(model.train()(**batch).loss.item())
    assert found["probe_gap"] == found["probe_sub_loss"] - found["probe_dense_loss"] != 0


def test_the_shift_is_not_inflated_by_its_few_samples(setups):
    training, measure, split = probed(replace(setups["bert"], method="dropout:p=0.3", limit=64))
    model, batch = (
        training.setup.task_model.model,
        training.setup.task_model.collate(list(split.rows)),
    )
    with torch.no_grad():  # a head that sees the encoder's shift clearly
        model.classifier.weight.normal_()
    true, few = (td.shift(model, batch, n).square().mean().sqrt().item() for n in (200, 8))
    assert abs(measure.shift() - true) < abs(few - true)
    assert measure.shift() == pytest.approx(true, rel=0.35)


@pytest.mark.parametrize(("family", "method"), [("bert", "unidrop+moredrop"), ("timm", "droppath")])
def test_measuring_changes_nothing_in_training(setups, tmp_path, monkeypatch, family, method):
    settings = replace(setups[family], method=method, max_steps=4, eval_every=2)
    run(settings, tmp_path / "with")
    lines = map(json.loads, (tmp_path / "with/history.jsonl").read_text().splitlines())
    assert [line["step"] for line in lines if line.get("probe_gap")] == [2, 4]
    monkeypatch.setattr(GapMetrics, "losses", lambda self: {})
    run(settings, tmp_path / "without")
    weights = (tmp_path / name / "model/model.safetensors" for name in ("with", "without"))
    assert next(weights).read_bytes() == next(weights).read_bytes()


def test_log_loss_and_calibration_error_equal_their_formulas():
    generator = torch.Generator().manual_seed(0)
    logits = 2 * torch.randn(500, 4, generator=generator)
    labels = torch.multinomial((logits / 2).softmax(-1), 1, generator=generator)[:, 0]
    p = logits.double().softmax(-1).numpy()
    top, right = p.max(1), p.argmax(1) == labels.numpy()
    bins = [(i / 15 <= top) & (top < (i + 1) / 15) for i in range(15)]
    error = sum(b.mean() * abs(right[b].mean() - top[b].mean()) for b in bins if b.any())
    padded = torch.cat([logits, logits]), torch.cat([labels, torch.full((500,), -100)])
    expected = {"log_loss": log_loss(labels, p), "calibration_error": error}
    assert calibration(per_row_metrics(*padded)) == pytest.approx(expected, rel=1e-5)

    tags = np.eye(4, dtype="float32")[labels]
    each = log_loss(tags.ravel(), logits.sigmoid().ravel())
    assert calibration(per_row_metrics(logits, torch.tensor(tags)))["log_loss"] == pytest.approx(
        each
    )
