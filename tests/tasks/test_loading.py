import json

import pytest
import torch
from safetensors.torch import load_file

from tests.tasks import tiny
from tests.tasks.tiny import build_task
from torchdrop.errors import TorchdropError
from torchdrop.tasks.registry import load_corpus


@pytest.fixture
def reviews(tmp_path):
    tiny.write_reviews(tmp_path / "reviews.csv", 6)
    return load_corpus(tmp_path / "reviews.csv")


@pytest.fixture
def colours(tmp_path):
    return load_corpus(tiny.write_colours(tmp_path / "colours", 2))


@pytest.fixture
def bert(tmp_path):
    return tiny.save_text_model(tmp_path / "bert")


def test_a_batch_is_padded_only_to_its_own_longest_text(bert, reviews):
    task = build_task(str(bert), reviews, None)
    encoded = task.encode(reviews.splits["train"], [])
    batch = task.collate([encoded.rows[0], encoded.rows[1]])
    assert batch["input_ids"].shape == (2, max(encoded.lengths[:2]))
    assert batch["attention_mask"].sum(1).tolist() == encoded.lengths[:2]
    assert batch["labels"].tolist() == [0, 1]


def test_texts_that_are_cut_are_counted(bert, reviews):
    notes = []
    encoded = build_task(str(bert), reviews, 4).encode(reviews.splits["train"], notes)
    assert encoded.lengths == [4] * 6
    assert "cut 6 text(s) to 4 tokens" in notes[0]


@pytest.mark.parametrize(("length", "message"), [(2, "no room"), (33, "32 tokens at most")])
def test_a_length_that_the_model_cannot_take_is_refused(bert, reviews, length, message):
    with pytest.raises(TorchdropError, match=message):
        build_task(str(bert), reviews, length)


def test_a_model_for_the_other_kind_of_input_is_refused(bert, reviews, colours):
    with pytest.raises(TorchdropError, match="cannot classify images"):
        build_task(str(bert), colours, None)
    with pytest.raises(TorchdropError, match="reads images"):
        build_task("scratch/vit", reviews, None)


def test_a_misspelt_built_in_model_gets_a_suggestion(colours):
    with pytest.raises(TorchdropError, match="Did you mean 'scratch/vit-small'"):
        build_task("scratch/vit-smal", colours, None)


def test_a_model_without_its_tokenizer_is_refused(bert, reviews):
    for file in bert.glob("tokenizer*"):
        file.unlink()
    with pytest.raises(TorchdropError, match="tokenizer"):
        build_task(str(bert), reviews, None)


def test_damaged_weights_are_refused(bert, reviews):
    (bert / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(TorchdropError, match="cannot be loaded"):
        build_task(str(bert), reviews, None)


def test_weights_that_do_not_fit_the_config_are_not_replaced_by_random_ones(bert, reviews):
    config = json.loads((bert / "config.json").read_text())
    (bert / "config.json").write_text(json.dumps({**config, "hidden_size": 32}))
    with pytest.raises(TorchdropError, match="do not fit"):
        build_task(str(bert), reviews, None)


def test_pickled_weights_load_only_on_request(bert, reviews):
    weights = load_file(bert / "model.safetensors")
    torch.save(weights, bert / "pytorch_model.bin")
    (bert / "model.safetensors").unlink()
    with pytest.raises(TorchdropError, match=r"no safetensors weights.*--trust-remote-code"):
        build_task(str(bert), reviews, None)
    model = build_task(str(bert), reviews, None, trust_remote_code=True).model
    assert torch.equal(model.bert.pooler.dense.weight, weights["pooler.dense.weight"])


def test_a_models_own_code_runs_only_on_request(bert, reviews, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "m"))
    (bert / "own.py").write_text(
        "from pathlib import Path\n"
        "from transformers import BertConfig, BertForSequenceClassification\n"
        f"Path({str(tmp_path / 'ran')!r}).touch()\n"
        "class Config(BertConfig):\n    model_type = 'own'\n"
        "class Model(BertForSequenceClassification):\n    config_class = Config\n"
    )
    config = json.loads((bert / "config.json").read_text())
    classes = {"AutoConfig": "own.Config", "AutoModelForSequenceClassification": "own.Model"}
    (bert / "config.json").write_text(
        json.dumps(config | {"model_type": "own", "auto_map": classes})
    )
    with pytest.raises(TorchdropError, match=r"code of its own.*--trust-remote-code"):
        build_task(str(bert), reviews, None)
    assert not (tmp_path / "ran").exists()
    task = build_task(str(bert), reviews, None, trust_remote_code=True)
    assert type(task.model).__name__ == "Model"
