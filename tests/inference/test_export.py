import json
import runpy
import shutil
import subprocess
import sys
import threading
import urllib.error
import urllib.request
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import transformers as hf
from PIL import Image
from pytest import approx
from tokenizers import Tokenizer

import torchdrop as td
from tests.inference.conftest import reviews, stored, write
from torchdrop.inference.export import graph, runtime
from torchdrop.inference.export.inputs import image_settings

pytestmark = pytest.mark.xdist_group("export")
LONG = " ".join(text for text, _ in reviews(9, 1))


@pytest.fixture
def export(run_of, command, tmp_path):
    def export(kind, *flags):
        command("export", run_of(kind), "--out", tmp_path / "onnx", *flags)
        return runtime.Model(tmp_path / "onnx")

    return export


def test_onnxruntime_and_tokenizers_alone_give_predicts_answers(export, run_of, tmp_path):
    checked, folder = export("tuned").settings["check"], tmp_path / "onnx"
    assert (checked["rows"], checked["agreement"], checked["on"]) == (45, 1, "reviews.csv")
    texts = ["okay", f" \xa0{reviews(1, 1)[0][0]}", LONG]
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    for some in texts, texts[:1]:
        rows = Tokenizer.from_file(str(folder / "tokenizer.json")).encode_batch(some)
        inputs = {
            "input_ids": [r.ids for r in rows],
            "attention_mask": [r.attention_mask for r in rows],
        }
        (found,) = session.run(["probabilities"], inputs)
        assert found == approx(td.load(run_of("tuned")).predict_proba(some), abs=1e-4)
    assert sys.prefix.encode() not in (folder / "model.onnx").read_bytes()

    code = "import predict, sys\n"
    code += "print(predict.Model('.').predict(['great']), 'torch' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], cwd=folder, capture_output=True, text=True)
    assert done.stdout.split() == [
        str(td.load(run_of("tuned")).predict(["great"]).tolist()),
        "False",
    ]

    serve = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "serve.py"))["serve"]
    with serve(folder, port=0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        address = f"http://127.0.0.1:{server.server_port}"
        answers = json.load(opener.open(address, json.dumps(texts).encode()))
        assert [one["label"] for one in answers] == list(td.load(run_of("tuned")).predict(texts))
        for bad in b"{", b"[1]", b'"text"':
            with pytest.raises(urllib.error.HTTPError, match="400"):
                opener.open(address, bad)
        server.shutdown()


@pytest.mark.filterwarnings("ignore:Some texts are longer")
@pytest.mark.parametrize("kind", ["pair", "cross-encoder"])
def test_two_columns_are_read_as_the_model_reads_them(kind, export, run_of):
    rows = [("the film", "was great"), ("a plot", LONG), (LONG, "okay")]
    expected = td.load(run_of(kind)).predict_proba(rows)
    model, frame = export(kind), pd.DataFrame(rows, [2, 0, 1], ["subject", "body"])
    for each in rows, frame[["body", "subject"]], pd.Series(rows, frame.index):
        assert np.array(model.outputs(each)) == approx(expected, abs=1e-4)
    for wrong in "a text", {"subject": "it"}, ("it",):
        with pytest.raises(TypeError, match="a text for each of"):
            model.predict([wrong])


def test_entities_are_found_in_windows_as_predict_finds_them(export, run_of):
    texts = [LONG, "It was AWFUL, and [SEP] okay.", "zebra"]
    expected = td.load(run_of("tokens")).predict(texts)
    for span in (span for spans in expected for span in spans):
        del span["confidence"]
    assert export("tokens").predict(texts) == expected and len(expected[0]) > 5


def test_an_image_model_in_eight_bits_agrees(export, tmp_path):
    model = export("timm", "--int8")
    assert model.settings["check"]["agreement"] == 1
    assert model.predict([Image.new("RGB", (40, 30), (200, 50, 50))]) == ["red"]


def test_in_eight_bits_a_row_does_not_depend_on_its_batch(export, tmp_path):
    export("multilabel")
    file = tmp_path / "onnx" / "model.onnx"
    exact = runtime.Model(file.parent).outputs(texts := [text for text, _ in reviews(9, 1)])
    graph.quantise(file)
    model = runtime.Model(file.parent)
    assert 0 < np.abs(np.subtract(model.outputs(texts), exact)).max() < 0.1
    assert model.outputs(texts[:1])[0] == approx(model.outputs([*texts, LONG])[0], abs=1e-5)
    assert b"MatMulNBits" in file.read_bytes()


@pytest.mark.parametrize(
    "processor",
    [
        hf.ViTImageProcessor(size={"height": 20, "width": 24}),
        hf.ConvNextImageProcessor(size={"shortest_edge": 24}),
        hf.BitImageProcessor(size={"shortest_edge": 31}, crop_size={"height": 24, "width": 24}),
        hf.TimmWrapperImageProcessor(pretrained_cfg={"input_size": [3, 24, 24], "crop_pct": 0.9}),
    ],
    ids=lambda processor: type(processor).__name__,
)
def test_images_are_prepared_as_the_processor_prepares_them(processor):
    model = object.__new__(runtime.Model)
    model.settings = image_settings(processor, 65535)
    for size in (50, 37), (41, 64):
        image = Image.fromarray(np.random.default_rng(0).integers(0, 255, (*size, 3), np.uint8))
        expected = processor([image], return_tensors="pt")["pixel_values"][0].numpy()
        assert np.abs(model._pixels(image) - expected).max() < 0.05


def test_an_export_that_answers_differently_is_not_kept(run_of, command, tmp_path, monkeypatch):
    monkeypatch.setattr(runtime.Model, "outputs", lambda _, rows: [[9.0]] * len(rows))
    assert "not kept" in command(
        "export", run_of("regression"), "--out", tmp_path / "onnx", status=2
    )
    assert list(tmp_path.iterdir()) == []


def test_what_cannot_be_exported_or_checked_is_refused_before_any_work(run_of, command, tmp_path):
    assert "translates" in command("export", run_of("translation"), "--out", tmp_path, status=2)
    result = stored(run_of("text"))
    result["settings"]["train"] = "<X>"
    (tmp_path / "result.json").write_text(json.dumps(result))
    assert "--check" in command("export", tmp_path, "--int8", "--out", tmp_path / "a", status=2)
    shutil.copy(write(tmp_path / "a.csv", []), tmp_path / "predict.py")
    assert "not part of an export" in command("export", tmp_path, "--out", tmp_path, status=2)
