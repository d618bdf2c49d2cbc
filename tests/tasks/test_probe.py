import csv
import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers as hf

import torchdrop as td
from tests.helpers import METHODS
from tests.tasks import tiny
from torchdrop.errors import TorchdropError
from torchdrop.tasks.registry import load_corpus

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
FAMILIES = {
    "roberta": {**SIZES, "intermediate_size": 32},
    "xlm-roberta": {**SIZES, "intermediate_size": 32},
    "mpnet": {**SIZES, "intermediate_size": 32},
    "distilbert": {**SIZES, "hidden_dim": 32},
    "modernbert": {**SIZES, "intermediate_size": 32, "cls_token_id": 2, "sep_token_id": 3},
}


def declare_pooling(folder, config):
    (folder / "1_Pooling").mkdir()
    module = {"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}
    (folder / "modules.json").write_text(json.dumps([module]))
    (folder / "1_Pooling" / "config.json").write_text(json.dumps(config))
    return folder


def write_pairs(path, reviews):
    """A pair is the same review twice, or two reviews."""
    texts = [text for text, _ in reviews]
    rows = [(text, texts[i - i % 2], ["same", "other"][i % 2]) for i, text in enumerate(texts)]
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("sentence1", "sentence2", "label"), *rows])


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("probe")
    tiny.save_text_model(root / "bert")
    declare_pooling(tiny.save_text_model(root / "embedder"), {"pooling_mode_mean_tokens": True})
    write_pairs(root / "pairs.csv", tiny.write_reviews(root / "reviews.csv"))
    tiny.write_reviews(root / "prices.csv", labels={"bad": 100.5, "fair": 200.5, "good": 300.5})
    tiny.write_tagged(root / "tagged.jsonl")
    tiny.write_colours(root / "colours")
    tiny.save_image_model(root / "vit", "vit")
    tiny.save_image_model(root / "timm", "timm")
    return root


def load(model, data, **flags):
    corpus = load_corpus(data)
    task_model = tiny.build_task(str(model), corpus, None, **{"head": "probe"} | flags)
    train = corpus.splits["train"]
    return task_model, train, task_model.encode(train, [])


def batch_of(task_model, encoded, count=None):
    return task_model.collate([encoded.rows[i] for i in range(count or len(encoded.rows))])


@torch.no_grad()
def logits_of(task_model, encoded):
    return task_model.model.eval()(**batch_of(task_model, encoded)).logits


@pytest.mark.parametrize(
    ("model", "data"),
    [
        ("bert", "reviews.csv"),
        ("bert", "tagged.jsonl"),
        ("bert", "prices.csv"),
        ("embedder", "pairs.csv"),
        ("vit", "colours"),
        ("timm", "colours"),
    ],
)
def test_a_probe_answers_held_out_rows_and_is_put_into_the_model(root, model, data):
    task_model, _, encoded = load(root / model, root / data)
    random_state = torch.get_rng_state()
    fit = tiny.fit_probe(task_model, load_corpus(root / data)).held_out
    assert torch.equal(torch.get_rng_state(), random_state)
    assert (task_model.defaults.lr, task_model.defaults.batch_size) == (1e-4, 16)
    for logits in (fit.predictions, logits_of(task_model, encoded).numpy()):
        predicted, truth = task_model.head.answers(logits, fit.label_ids)
        if data == "prices.csv":
            assert (predicted - truth).std() < 0.7 * truth.std()
        else:
            assert (predicted == truth).mean() > 0.85
    assert ("confidence" in task_model.answers(fit, encoded)) == (data != "prices.csv")


@pytest.mark.parametrize(
    ("config", "pool"),
    [
        (None, lambda tokens: tokens.mean(0)),
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, lambda t: t[0]),
        ({"pooling_mode": "lasttoken"}, lambda tokens: tokens[-1]),
        ({"pooling_mode": "max"}, lambda tokens: tokens.amax(0)),
    ],
)
def test_tokens_are_pooled_as_the_checkpoint_says_without_padding(root, tmp_path, config, pool):
    folder = shutil.copytree(root / "bert", tmp_path / "bert")
    if config:
        declare_pooling(folder, config)
    task_model, _, encoded = load(folder, root / "reviews.csv")
    batch, row = batch_of(task_model, encoded), encoded.lengths.index(min(encoded.lengths))
    alone = hf.AutoModel.from_pretrained(folder)(torch.tensor(encoded.rows[row]["input_ids"]))
    found = task_model.model.embed(batch["input_ids"], batch["attention_mask"])[row]
    torch.testing.assert_close(found, pool(alone.last_hidden_state[0]))


@pytest.mark.parametrize("family", [*FAMILIES, "bert", "embedder"])
def test_each_family_trains_under_methods_and_loads_again(root, tmp_path, family):
    folder, data = root / family, root / ("pairs.csv" if family == "embedder" else "reviews.csv")
    if family in FAMILIES:
        ids = {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
        config = hf.AutoConfig.for_model(family, vocab_size=16, **ids, **FAMILIES[family])
        hf.AutoModel.from_config(config).save_pretrained(
            shutil.copytree(root / "bert", folder, ignore=shutil.ignore_patterns("model.*"))
        )
    task_model, _, encoded = load(folder, data)
    tiny.fit_probe(task_model, load_corpus(data))
    model, batch = task_model.model.train(), batch_of(task_model, encoded, 4)
    for spec in ("unidrop+moredrop", "drophead") if family in FAMILIES else METHODS:
        handle = td.apply(model, spec)
        model.zero_grad()
        model(**batch).loss.backward()
        handle.remove()
        untrained = [p for p in model.parameters() if p.grad is None]
        assert [id(p) for p in untrained] == [id(model.get_input_embeddings().weight)], spec
    task_model.save(tmp_path)
    assert str(root) not in (tmp_path / "config.json").read_text()
    (tmp_path / "pooled_classifier.py").write_text("raise SystemExit")
    expected = logits_of(task_model, encoded)
    again = load(tmp_path, data, head="random")[0]
    torch.testing.assert_close(logits_of(again, encoded), expected)
    again = load(tmp_path, data)[0]
    tiny.fit_probe(again, load_corpus(data))
    torch.testing.assert_close(logits_of(again, encoded), expected)


def test_class_weights_move_the_probe_toward_a_rare_class(root, tmp_path):
    labels = ["common", "common", "common", "rare"] * 10
    rows = [f"{text},{label}" for text in ("film", "plot") for label in labels]
    (tmp_path / "uneven.csv").write_text("\n".join(["text,label", *rows]))
    for weight, expected in ((None, 0.25), ("balanced", 0.5)):
        task_model, _, encoded = load(root / "bert", tmp_path / "uneven.csv", class_weight=weight)
        tiny.fit_probe(task_model, load_corpus(tmp_path / "uneven.csv"))
        rare = logits_of(task_model, encoded).softmax(1)[0, 1]
        assert float(rare) == pytest.approx(expected, abs=0.05)


def test_a_model_without_features_says_why_it_has_no_probe(root, tmp_path):
    for model, data, cause in (
        ("scratch/vit", "colours", "random weights"),
        (tiny.save_t5(tmp_path), "reviews.csv", "encoder-decoder"),
    ):
        assert cause in load(model, root / data)[0].probe_problem()


@pytest.mark.parametrize(
    ("model", "data"), [("bert", "reviews.csv"), ("embedder", "pairs.csv"), ("vit", "colours")]
)
def test_unlabelled_rows_share_a_batch_and_a_temperature_divides_the_logits(root, model, data):
    task_model, train, encoded = load(root / model, root / data)
    unlabelled = task_model.encode_unlabelled(train.inputs[:1], Path("new.csv"), [])
    batch = task_model.collate([encoded.rows[0], unlabelled.rows[0]])
    assert batch["labels"].tolist() == [encoded.rows[0]["labels"], -100]
    output = task_model.model.eval()(**batch)
    torch.testing.assert_close(output.logits[0], output.logits[1])
    balanced = task_model.loss_fn(train, True, 0.0)(output.logits, batch["labels"])
    torch.testing.assert_close(balanced, output.loss)
    task_model.apply_temperature(4.0)
    torch.testing.assert_close(task_model.model(**batch).logits, output.logits / 4)


def test_regression_refuses_unlabelled_rows_and_a_temperature(root):
    task_model, train, _ = load(root / "bert", root / "prices.csv")
    with pytest.raises(TorchdropError, match="Leave out --unlabelled"):
        task_model.encode_unlabelled(train.inputs, train.path, [])
    with pytest.raises(TorchdropError, match="predicts classes"):
        task_model.apply_temperature(2.0)


def test_a_trained_head_follows_its_classes_by_name(root, tmp_path):
    names = {0: "GOOD", 1: "bad", 2: "neutral"}
    trained = hf.AutoModelForSequenceClassification.from_pretrained(root / "bert", id2label=names)
    trained.save_pretrained(shutil.copytree(root / "bert", tmp_path / "tuned"))
    with pytest.warns(UserWarning, match="1 of your 3, such as 'fair'.*such as 'neutral'"):
        model = load(tmp_path / "tuned", root / "reviews.csv", head="random")[0].model
    assert list(model.config.id2label.values()) == ["bad", "fair", "good"]
    assert torch.equal(model.classifier.weight[[0, 2]], trained.classifier.weight[[1, 0]])
    assert not model.classifier.weight[1].any()


def test_unknown_tokens_are_counted(root):
    task_model, notes = load(root / "bert", root / "reviews.csv")[0], []
    task_model.encode_unlabelled([("καλή ταινία film",)], Path("greek.csv"), notes)
    assert notes[0].startswith("greek.csv: 2 of 5 tokens are unknown")
