import hashlib
import shutil
from dataclasses import replace

import pytest

from tests.study.runner.jobs import finish
from tests.tasks import tiny
from torchdrop.errors import TorchdropError
from torchdrop.study.runner import open_runner
from torchdrop.study.runner.events import Ended, Evaluated
from torchdrop.study.runner.training_job import TrainingJob, cached_corpus
from torchdrop.training.folder import read_result
from torchdrop.training.identity import differences, identity
from torchdrop.training.inputs import read


def test_runs_of_any_settings_report_their_scores_and_stop_when_cancelled(setups, tmp_path):
    short = replace(setups["bert"], epochs=None, max_steps=4, eval_every=2)
    long = replace(short, max_steps=10**6, lr=1e-4, method="rdrop")
    digest = read(short).digest()
    with open_runner(tmp_path) as runner:
        loser = runner.submit(TrainingJob(long, tmp_path / "long", digest))
        while not any(isinstance(event, Evaluated) for event in runner.wait()):
            assert runner.unfinished
        runner.cancel(loser)
        winner = runner.submit(TrainingJob(short, tmp_path / "short", digest))
        events = finish(runner)
    assert Ended(loser, cancelled=True) in events and not (tmp_path / "long").exists()
    result = read_result(tmp_path / "short")
    assert events[-1].result["metrics"] == result["metrics"]
    scored = [e for e in events if isinstance(e, Evaluated) and e.job_id == winner]
    assert [(event.step, event.steps) for event in scored] == [(2, 4), (4, 4)]
    assert scored[-1].scores["accuracy"] == result["metrics"]["accuracy"]


def test_the_data_is_read_once_for_all_settings_and_must_not_have_changed(setups, tmp_path):
    tiny.write_reviews(data := tmp_path / "reviews.csv")
    settings = replace(setups["bert"], train=data)
    digest = read(settings).digest()
    corpus = cached_corpus(settings, digest)
    assert cached_corpus(replace(settings, lr=1.0, seed=3), digest) is corpus
    changed = tmp_path / "changed.csv"
    changed.write_text(data.read_text().replace("great", "great film"))
    with pytest.raises(TorchdropError, match="data has changed"):
        cached_corpus(replace(settings, train=changed), digest)


def test_a_model_file_is_hashed_again_only_once_it_has_changed(setups, tmp_path, monkeypatch):
    model = shutil.copytree(setups["bert"].model, tmp_path / "model")
    settings, corpus = replace(setups["bert"], model=str(model)), read(setups["bert"])
    first = identity(settings, corpus)
    (model / "config.json").write_text("{}")
    hashed, file_digest = [], hashlib.file_digest

    def counted(file, algorithm):
        hashed.append(file.name)
        return file_digest(file, algorithm)

    monkeypatch.setattr(hashlib, "file_digest", counted)
    assert differences(first, identity(settings, corpus)) == ["its model's files"]
    assert hashed == [str(model / "config.json")]
