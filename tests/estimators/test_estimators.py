import enum
import json
import pickle
import random
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import datasets
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from PIL import Image
from pytest import approx
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.compose import ColumnTransformer
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline

import torchdrop as td
from tests.inference.conftest import STARS, read, reviews, sentences, stored, write
from tests.report.test_escaping import Parsed

TEXTS, LABELS = map(list, zip(*reviews(45), strict=True))
NEW, TRUTH = map(list, zip(*reviews(12, 1), strict=True))
FRAME = pd.DataFrame({"subject": "the film", "body": TEXTS, "team": LABELS}, range(100, 145))


class Mood(enum.Enum):
    bad, fair, good = 1, 2, 3


@pytest.fixture
def classifier(setups):
    return td.Classifier("1h", model=setups["bert"].model, fine_tune=False)


def test_it_gives_the_commands_answers_and_leaves_no_file_or_seed(
    classifier, run_of, command, tmp_path, monkeypatch
):
    command(
        "predict",
        run_of("text"),
        write(tmp_path / "a.csv", [(t,) for t in NEW], ("text",)),
        "--out",
        tmp_path / "b.csv",
    )
    expected = read(tmp_path / "b.csv")
    (empty := tmp_path / "empty").mkdir()
    monkeypatch.chdir(empty)
    monkeypatch.setattr(tempfile, "tempdir", str(empty))
    before = random.getstate(), np.random.get_state()[1].tolist(), classifier.get_params()
    assert classifier.fit(TEXTS, LABELS) is classifier
    assert before == (random.getstate(), np.random.get_state()[1].tolist(), classifier.get_params())
    chances = classifier.predict_proba(NEW)
    assert list(classifier.predict(NEW)) == [row["prediction"] for row in expected] == TRUTH
    assert chances.max(1) == approx([float(row["confidence"]) for row in expected], abs=1e-5)
    assert list(classifier.classes_[chances.argmax(1)]) == TRUTH and chances.sum(1) == approx(1)
    assert classifier.transform(NEW).shape == (12, 16) and classifier.predict_proba([]).shape == (
        0,
        3,
    )
    assert list(empty.iterdir()) == []


@pytest.mark.parametrize(
    "convert",
    [
        lambda y: [{"bad": 10, "fair": 9, "good": -1}[label] for label in y],
        lambda y: np.array([label == "good" for label in y]),
        lambda y: pd.Series([STARS[label] * 2 for label in y], dtype="float32"),
        lambda y: pd.Series(
            [{"bad": "007", "fair": "7", "good": "a|b"}[x] for x in y], dtype="category"
        ),
        lambda y: [Mood[label] for label in y],
    ],
)
def test_labels_come_back_in_their_type_also_after_saving(convert, classifier, tmp_path):
    classifier.fit(np.array(TEXTS), convert(LABELS)).save(tmp_path)
    expected, are_plain = np.asarray(convert(TRUTH)), not isinstance(convert(TRUTH)[0], Mood)
    for model in (
        classifier,
        pickle.loads(pickle.dumps(classifier)),
        *[td.load(tmp_path)] * are_plain,
    ):
        found = model.predict(pd.Series(NEW))
        assert (found.dtype, list(found)) == (expected.dtype, list(expected))
        assert model.score(NEW, convert(TRUTH)) == 1
    assert not are_plain or list(classifier.classes_) == sorted(set(expected))


def test_several_labels_come_back_as_lists_or_as_flags(classifier):
    lists = [[1, 30] if label == "good" else [2] if label == "bad" else [] for label in LABELS]
    assert classifier.fit(TEXTS, lists).predict(TEXTS) == lists
    flags = np.array([[value in row for value in (1, 2, 30)] for row in lists], int)
    for y in flags, pd.DataFrame(flags, columns=["z", "y", "x"]):
        assert (classifier.fit(TEXTS, y).predict(TEXTS) == flags).all()
        assert classifier.score(TEXTS, y) == 1
    assert list(classifier.classes_) == ["z", "y", "x"]
    assert classifier.score(TEXTS, y[["x", "y", "z"]]) == 1
    assert (classifier.fit(TEXTS, scipy.sparse.csr_array(flags)).predict(TEXTS) == flags).all()


def test_columns_are_found_by_name_in_any_kind_of_table(classifier):
    classifier.fit(FRAME, "team", unlabelled=FRAME[:9].assign(body=NEW[:9]))
    new = pd.DataFrame({"id": range(12), "body": NEW, "subject": ["the film"] * 11 + [None]})
    rows = [("the film", text) for text in NEW]
    for table in (
        new,
        new.to_dict("records"),
        new.to_dict("list"),
        datasets.Dataset.from_pandas(new),
        rows,
    ):
        assert list(classifier.predict(table))[:11] == TRUTH[:11]
    assert list(classifier.feature_names_in_) == ["subject", "body"]
    with pytest.raises(ValueError, match="no column 'body'"):
        classifier.predict(new[["id", "subject"]])


def test_a_series_keeps_its_name_and_numpys_numbers_are_parameters(classifier):
    classifier.set_params(seed=np.int64(3)).fit(FRAME["body"], FRAME["team"])
    new = pd.DataFrame({"text": "it", "body": NEW, "team": TRUTH})
    assert classifier.score(new, "team") == 1
    assert classifier.set_output(transform="pandas").transform(new).shape == (12, 16)
    for wrong, message in (new[["text"]], "no column 'body'"), (np.ones(3), "holds numbers"):
        with pytest.raises(ValueError, match=message):
            classifier.predict(wrong)


def test_images_may_be_paths_pictures_or_arrays(setups):
    paths = sorted(setups["vit"].train.glob("*/*.png"))
    labels, pictures = [path.parent.name for path in paths], list(map(Image.open, paths))
    arrays = np.stack(pictures)
    model = td.Classifier("1h", model=setups["vit"].model, fine_tune=False).fit(pictures, labels)
    expected = model.predict_proba(paths)
    in_a_dataset = datasets.Dataset.from_dict({"image": pictures})
    for images in list(map(str, paths)), pictures, arrays, arrays / 255, in_a_dataset:
        assert model.predict_proba(images) == approx(expected, abs=1e-6)
    assert model.score(paths, labels) > 0.9
    with pytest.raises(ValueError, match="reads images"):
        model.predict(["a text"])


def test_it_works_in_scikit_learns_tools(classifier, setups):
    pipeline = make_pipeline(ColumnTransformer([("texts", "passthrough", ["body"])]), classifier)
    assert min(cross_val_score(pipeline, FRAME, FRAME["team"], cv=2, scoring="neg_log_loss")) > -0.5
    regressor = td.Regressor("1h", model=setups["bert"].model, fine_tune=False)
    stars = [1000 * STARS[label] for label in LABELS]
    assert min(cross_val_score(regressor, TEXTS, stars, cv=2)) > 0.8
    assert is_classifier(classifier) and is_regressor(regressor)
    copy = clone(classifier.fit(TEXTS, LABELS))
    assert copy.get_params() == classifier.get_params() and not hasattr(copy, "report_")


def test_fine_tuning_takes_the_method_and_the_metric(setups, jobs):
    model = td.Classifier("1h", model=setups["bert"].model, method="rdrop:p=0.1", metric="f1_macro")
    report = model.fit(TEXTS[:15], LABELS[:15]).report_
    assert {job.settings.method for job, _ in jobs} == {"rdrop:p=0.1"}
    assert "Macro F1" in str(report) and "torchdrop predict" not in str(report)


def test_what_is_saved_or_pickled_holds_no_row_and_serves_the_commands(
    classifier, command, tmp_path
):
    texts, labels = [f"zoe@example.org {text[30:]}" for text in TEXTS], ["good", *LABELS[1:]]
    classifier.fit(texts, labels).save(run := tmp_path / "run")
    assert "@example.org" in str(classifier.report_)
    for content in (
        pickle.dumps(classifier),
        *(f.read_bytes() for f in run.rglob("*") if f.is_file()),
    ):
        assert b"example.org" not in content
    data = write(tmp_path / "a.csv", zip(texts, labels, strict=True))
    assert "came from Python" in command("review", run, "--out", tmp_path / "b.csv", status=2)
    command("review", run, "--train", data, "--out", tmp_path / "b.csv")
    assert read(tmp_path / "b.csv")[0]["text"] == texts[0]
    assert "Counted apart: 45 rows" in command("evaluate", run, data)
    with pytest.raises(td.TorchdropError, match="overwrite=True"):
        classifier.save(run)
    td.load(run).save(run, overwrite=True)
    assert list(td.load(run).novelty(NEW)) == list(classifier.novelty(NEW))


@pytest.mark.parametrize(
    ("X", "y", "message"),
    [
        (TEXTS, LABELS[1:], "45 rows and y has 44"),
        (TEXTS, [None, *LABELS[1:]], "no label in 1 row"),
        ([*TEXTS[1:], float("nan")], LABELS, "row 44 is missing"),
        (TEXTS, [" ", *LABELS[1:]], "no label in 1 row"),
        (TEXTS, FRAME[["team", "subject"]], "several columns"),
        (TEXTS, [0.5, 1.5, 2.5] * 15, "td.Regressor"),
        (TEXTS, [1, "a", "b"] * 15, "mixes"),
        (TEXTS, ["one"] * 45, "two classes"),
        (TEXTS[:6], LABELS[:6], "at least 10"),
        (FRAME, FRAME["team"], "is y itself"),
        (FRAME, "teams", "no column 'teams'. Did you mean 'team'"),
        (np.ones((45, 3)), LABELS, "holds numbers"),
        ({"a": TEXTS, "b": TEXTS[1:]}, LABELS, "44 and 45 rows"),
        ("a text", LABELS, "pass a list of one"),
        ([], [], "no rows"),
        (TEXTS, None, "a label for each row"),
    ],
)
def test_bad_input_is_refused_before_a_model_loads(X, y, message):
    with pytest.raises(ValueError, match=message) as caught:
        td.Classifier(model="./missing").fit(X, y)
    assert isinstance(caught.value, td.TorchdropError)


def test_an_unfitted_model_and_unknown_labels_are_named(run_of):
    for name in "predict", "predict_proba", "transform", "novelty", "save":
        with pytest.raises(NotFittedError, match="Call fit first"):
            getattr(td.Classifier(), name)("a")
    model = td.load(run_of("text"))
    with pytest.raises(ValueError, match="never saw the label 0"):
        model.score(NEW, [0] * 12)
    with pytest.warns(td.TorchdropWarning, match="never saw the label 'new'"):
        assert model.score(NEW, ["new", *TRUTH[1:]]) == 11 / 12


@pytest.mark.parametrize("kind", ["train", "regression", "multilabel", "tokens", "translation"])
def test_load_serves_every_task_as_predict_does(kind, run_of, command, tmp_path):
    texts = ["eins zwei", "drei vier eins"] if kind == "translation" else NEW
    (data := tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"text": t}) for t in texts))
    command("predict", run_of(kind), data, "--out", out := tmp_path / "b.jsonl")
    expected = [json.loads(line)["prediction"] for line in out.read_text().splitlines()]
    model = td.load(copy := shutil.copytree(run_of(kind), tmp_path / "copy"))
    shutil.rmtree(copy)
    for each in model, pickle.loads(pickle.dumps(model)):
        assert list(each.predict(texts)) == (approx(expected) if kind == "regression" else expected)
        assert "<h1>" in each.report_.page and each.report_["task"] == stored(run_of(kind))["task"]


def test_an_entity_model_scores_lists_of_words(run_of):
    words, tags = zip(*sentences(9, 1), strict=True)
    model = td.load(run_of("tokens"))
    assert model.score(words, tags) == 1 > model.score(words, tags[::-1])
    assert model.predict(words)[0][0]["start_word"] == tags[0].index("B-bad")


def test_threads_load_and_call_it_and_no_code_from_the_folder_runs(run_of, tmp_path):
    copy = shutil.copytree(run_of("tuned"), tmp_path / "copy")
    (copy / "model" / "pooled_classifier.py").write_text("raise SystemExit")
    with ThreadPoolExecutor(6) as pool:
        models = list(pool.map(td.load, [copy] * 3))
        found = list(
            pool.map(
                lambda i: (models[0].transform(NEW[i:]), models[0].novelty(NEW[i:])), range(12)
            )
        )
    for i, (vectors, novelty) in enumerate(found):
        assert vectors == approx(models[1].transform(NEW[i:]))
        assert novelty == approx(models[2].novelty(NEW[i:]))


def test_a_notebook_gets_progress_and_the_report(classifier, monkeypatch, capsys):
    import IPython.display

    shown = []
    monkeypatch.setattr(IPython, "get_ipython", lambda: SimpleNamespace(kernel=object()))
    for name in "display", "update":
        monkeypatch.setattr(
            IPython.display.DisplayHandle,
            name,
            lambda _, data, raw: shown.append(data["text/html"]),
        )
    classifier.fit(pd.DataFrame({"<script>": TEXTS}), LABELS)
    assert "<progress" in shown[0] and "Accuracy" in Parsed(shown[-1]).text
    for html in shown[-1], classifier._repr_mimebundle_()["text/html"], classifier._repr_html_():
        assert "<iframe sandbox" in html and "<script>" not in html
    assert capsys.readouterr() == ("", "")


def test_study_fit_takes_tables_with_their_class_names(setups, tmp_path):
    flags = {"model": setups["bert"].model, "fine_tune": False, "out": tmp_path}
    test = pd.DataFrame({"body": NEW, "team": TRUTH})
    result = td.study.fit(FRAME[["body", "team"]], test=test, **flags)
    assert (result["columns"]["label"], result["test_metrics"]["accuracy"]) == ("team", 1)
    rows = datasets.Dataset.from_dict({"text": TEXTS, "label": LABELS}).class_encode_column("label")
    result = td.study.fit(rows.select(range(3, 33)), overwrite=True, **flags)
    assert (result["labels"], result["rows"]["train"]) == (["bad", "fair", "good"], 30)


def test_importing_the_package_loads_no_heavy_library():
    code = "import sys, torchdrop; print({'torch', 'sklearn', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
