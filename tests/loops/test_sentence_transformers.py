"""sentence-transformers' trainers, whose losses are modules that hold the model."""

import datasets
import pytest
import sentence_transformers as st
import torch
import torch.nn.functional as F
import transformers as hf
from sentence_transformers.cross_encoder.losses import BinaryCrossEntropyLoss
from sentence_transformers.sentence_transformer import losses

import torchdrop as td
from tests import families
from tests.helpers import assert_same, gradients
from torchdrop.callbacks import TrainerCallback

WORDS = torch.randint(4, families.VOCAB, (2, 8, 5), generator=torch.Generator().manual_seed(0))
TEXTS = [[" ".join(f"t{word}" for word in row) for row in side] for side in WORDS.tolist()]
PAIRS = dict(zip(("anchor", "positive"), TEXTS, strict=True))
SCORED = PAIRS | {"score": [0.0, 1.0] * 4}
CLASSES = PAIRS | {"label": [0, 1] * 4}
LOSSES = {
    "ranking": (losses.MultipleNegativesRankingLoss, PAIRS),
    "cosent": (losses.CoSENTLoss, SCORED),
    "softmax": (lambda model: losses.SoftmaxLoss(model, families.WIDTH, 2), CLASSES),
    "matryoshka": (
        lambda model: losses.MatryoshkaLoss(model, losses.CoSENTLoss(model), [16, 8]),
        SCORED,
    ),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("encoder")
    families.tokenizer().save_pretrained(path)
    families.build("bert", auto=hf.AutoModel).save_pretrained(path)
    return str(path)


def encoder(folder):
    return st.SentenceTransformer(folder, device="cpu").train()


def features(model):
    return [model.preprocess(texts) for texts in TEXTS]


def train(model, loss, columns, out, kind="SentenceTransformer"):
    settings = {"max_steps": 8, "learning_rate": 3e-3, "logging_steps": 8, "save_strategy": "no"}
    arguments = getattr(st, f"{kind}TrainingArguments")(str(out), use_cpu=True, **settings)
    data = datasets.Dataset.from_dict(columns)
    trainer = getattr(st, f"{kind}Trainer")(
        model, arguments, data, data, loss=loss, callbacks=[TrainerCallback()]
    )
    before = trainer.evaluate()["eval_loss"]
    assert trainer.evaluate()["eval_loss"] == before
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < before
    return trainer.state.log_history[0]


@pytest.mark.parametrize("spec", ["unidrop+moredrop", "rdrop", "simcut:p=0.2"])
@pytest.mark.parametrize("name", LOSSES)
def test_an_objective_on_the_loss_trains(folder, name, spec, tmp_path):
    model, (build, columns) = encoder(folder), LOSSES[name]
    loss = build(model)
    td.apply(loss, spec)
    assert abs(train(model, loss, columns, tmp_path)["torchdrop/regularizer"]) > 1e-4
    model.save(str(tmp_path / "saved"))
    assert_same(encoder(str(tmp_path / "saved")).encode(TEXTS[0]), model.encode(TEXTS[0]))


def test_noises_may_go_on_the_model_itself(folder, tmp_path):
    model = encoder(folder)
    assert len(td.apply(model, td.UniDrop()).sites) > 10
    train(model, losses.MultipleNegativesRankingLoss(model), PAIRS, tmp_path)


def test_an_objective_on_the_model_says_where_it_belongs(folder, tmp_path):
    model = encoder(folder)
    td.apply(model, td.MoReDrop())
    with pytest.raises(td.TorchdropError, match=r"td\.apply\(loss"):
        train(model, losses.MultipleNegativesRankingLoss(model), PAIRS, tmp_path)


def test_a_cross_encoder_trains(folder, tmp_path):
    model = st.CrossEncoder(folder, num_labels=1, device="cpu")
    loss = BinaryCrossEntropyLoss(model)
    td.apply(loss, "featuredropout+rdrop")
    assert train(model, loss, SCORED, tmp_path, "CrossEncoder")["torchdrop/regularizer"] > 0


def test_rdrop_compares_embeddings_by_their_cosine(folder):
    model, seen = encoder(folder), []
    model.register_forward_hook(lambda _m, _args, out: seen.append(out["sentence_embedding"]))
    loss = losses.MultipleNegativesRankingLoss(model)
    handle = td.apply(loss, td.RDrop(weight=2))
    loss(features(model), None)
    first, second = torch.cat(seen).detach().chunk(2)
    expected = 2 * 2 * (1 - F.cosine_similarity(first, second)).mean()
    assert handle.metrics["regularizer"] == pytest.approx(float(expected), rel=1e-3)


def test_a_loss_that_caches_gradients_embeds_again_under_the_right_pass(folder):
    found = []
    for kind in (losses.MultipleNegativesRankingLoss, losses.CachedMultipleNegativesRankingLoss):
        model = encoder(folder)
        loss = kind(model)
        # Every layer is skipped, so the sub-model is the same whatever is drawn.
        td.apply(loss, td.Dropout(0), td.LayerDrop(0.999999), td.MoReDrop())
        found.append(gradients(model, loss(features(model), None)))
    assert_same(*found)
    td.handle_of(model).remove()
    td.apply(loss, td.RDrop())
    with pytest.raises(td.TorchdropError, match="caches gradients"):
        loss(features(model), None)


@pytest.mark.parametrize("spec", ["unidrop:structure=0.5", "droppath:p=0.5", "dropout:p=0.3"])
def test_a_caching_loss_draws_the_same_noise_when_it_embeds_again(folder, spec):
    model, seen = encoder(folder), []
    loss = losses.CachedMultipleNegativesRankingLoss(model, mini_batch_size=4)
    td.apply(loss, spec)
    model.register_forward_hook(lambda _, __, out: seen.append(out["sentence_embedding"].detach()))
    for _ in range(2):
        seen.clear()
        loss(features(model), None).backward()
        assert len(seen) == 8
        assert_same(seen[:4], seen[4:])


def test_a_loss_in_named_parts_sums_to_the_regularised_loss(folder):
    class InParts(losses.MultipleNegativesRankingLoss):
        def forward(self, *args):
            whole = super().forward(*args)
            return {"one": whole / 4, "other": whole * 3 / 4}

    found = []
    for kind in (losses.MultipleNegativesRankingLoss, InParts):
        model = encoder(folder)
        loss = kind(model)
        td.apply(loss, td.MoReDrop())
        torch.manual_seed(0)
        value = loss(features(model), None)
        value = sum(value.values()) if kind is InParts else value
        found.append((value.detach(), gradients(model, value)))
    assert_same(*found)
