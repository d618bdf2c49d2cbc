import json

import pytest

from tests.tasks import tiny
from torchdrop.data.corpus import load_corpus
from torchdrop.errors import TorchdropError
from torchdrop.tasks.choice import build_task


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
