import hashlib
import shutil
from dataclasses import replace

import pytest

from tests.study.runner.jobs import finish
from tests.tasks import tiny
from torchdrop.errors import TorchdropError
from torchdrop.study.runner import open_runner
from torchdrop.study.runner.events import Progressed
from torchdrop.study.runner.training_job import TrainingJob, cached_corpus
from torchdrop.training.folder import read_result
from torchdrop.training.identity import differences, identity
from torchdrop.training.inputs import read


@pytest.mark.usefixtures("performed")
def test_a_run_reports_its_progress_and_result_but_repeats_no_note(setups, tmp_path):
    settings = replace(setups["bert"], epochs=1, max_steps=4)  # which has a note on --epochs
    with open_runner(tmp_path) as runner:
        job_id = runner.submit(TrainingJob(settings, tmp_path / "run", read(settings).digest()))
        *progress, ended = finish(runner)
    assert progress[-1] == Progressed(job_id, 4, 4) and ended.warnings == ()
    assert ended.result["metrics"] == read_result(tmp_path / "run")["metrics"]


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
