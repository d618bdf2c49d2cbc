import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st

import torchdrop as td
from tests import families
from tests.families import BOS, EOS, PAD
from tests.helpers import record_outputs, step


def seen_by(module):
    seen = []
    module.register_forward_pre_hook(lambda _, a, k: seen.append((a, k)), with_kwargs=True)
    return seen


def check_two_stages(dropped, count, p=0.3, keep=0.25):
    """``dropped`` is how many of its ``count`` droppable tokens each row lost."""
    touched = dropped > 0
    assert 1 - touched.float().mean() == pytest.approx(keep, abs=0.06)
    assert dropped[touched].sum() / count[touched].sum() == pytest.approx(p, abs=0.025)


@pytest.mark.parametrize("family", [*families.ENCODERS, *families.SEQ2SEQ])
def test_a_classifiers_input_and_a_source_lose_tokens_in_two_stages(family):
    model, batch = families.build(family, dropout=0), families.batch(family, 512, length=20)
    stack = model.get_encoder() if family in families.SEQ2SEQ else model.base_model
    seen = seen_by(stack)
    td.apply(model, td.TokenDropout(0.3, keep=0.25))
    with torch.no_grad():
        model(**batch)
    before = batch["attention_mask"].sum(1)
    check_two_stages(before - seen[0][1]["attention_mask"].sum(1), before - 2)


@pytest.mark.parametrize("family", [*families.CAUSAL, *families.SEQ2SEQ])
def test_a_decoders_embeddings_are_zeroed_in_two_stages_and_not_scaled(family):
    model, batch = families.build(family, dropout=0), families.batch(family, 512, length=24)
    table = (model.get_decoder() if family in families.SEQ2SEQ else model).get_input_embeddings()
    seen, outputs = seen_by(table), record_outputs(table)
    td.apply(model, td.TokenDropout(0.3, keep=0.25))
    with torch.no_grad():
        model(**batch)
    ids = seen[0][0][0]
    zeroed = (outputs[0] != table.weight[ids]).any(-1)
    assert not outputs[0][zeroed].any()
    assert not zeroed[ids <= EOS].any()
    count = (ids > EOS).sum(1)
    assert zeroed.sum() / count.sum() == pytest.approx(0.3 * 0.75, abs=0.03)
    assert (~zeroed.any(1)).float().mean() == pytest.approx(0.25, abs=0.06)


def test_image_patches_are_zeroed_in_two_stages():
    model = families.build("vit", dropout=0)
    outputs = record_outputs(model.vit.embeddings.patch_embeddings)
    td.apply(model, td.TokenDropout(0.3, keep=0.25))
    with torch.no_grad():
        model(**families.batch("vit", 512))
    zeroed = outputs[0].eq(0)
    assert torch.equal(zeroed.any(-1), zeroed.all(-1))
    check_two_stages(zeroed.all(-1).sum(1), torch.full((512,), 16))


@given(st.integers(0, 999), st.floats(0.05, 0.99), st.integers(1, 6))
def test_removal_keeps_the_order_the_separators_and_the_token_types(seed, p, half):
    # BERT's config does not name [CLS] and [SEP]: they are known by opening and closing the row.
    model = families.build("bert", bos_token_id=None, eos_token_id=None)
    first, second = list(range(10, 10 + half)), list(range(30, 30 + half))
    ids = torch.tensor([[BOS, *first, EOS, *second, EOS, PAD]] * 8)
    types = torch.tensor([[0] * (half + 2) + [1] * (half + 1) + [0]] * 8)
    seen = seen_by(model.bert)
    td.apply(model, td.TokenDropout(p, keep=0))
    torch.manual_seed(seed)
    model(ids, (ids != PAD).long(), types)
    (new_ids,), given_to = seen[0]
    for row, mask, kinds in zip(
        new_ids, given_to["attention_mask"], given_to["token_type_ids"], strict=True
    ):
        length = int(mask.sum())
        assert mask[:length].all() and row[length:].eq(PAD).all()
        kept = row[:length].tolist()
        assert kept == [token for token in ids[0].tolist() if token in kept or token in (BOS, EOS)]
        middle = kept.index(EOS) + 1
        assert kinds[:length].tolist() == [0] * middle + [1] * (length - middle)


def test_protect_names_what_stays_and_a_sequence_never_goes_whole():
    model = families.build("bert")
    seen = seen_by(model.bert)
    td.apply(model, td.TokenDropout(0.999, keep=0, protect=[7]))
    model(torch.tensor([[BOS, 7, 8, EOS], [5, 6, 8, 9]]))
    assert seen[0][0][0].tolist() == [[7, PAD, PAD, PAD], [5, 6, 8, 9]]
    assert seen[0][1]["attention_mask"].tolist() == [[1, 0, 0, 0], [1, 1, 1, 1]]


def test_token_labels_stay_aligned():
    model = families.build("bert", auto=hf.AutoModelForTokenClassification)
    batch = families.batch("bert") | {"labels": torch.zeros(4, 9, dtype=torch.long)}
    with pytest.raises(td.TorchdropError, match="mode='zero'"):
        td.apply(model, td.TokenDropout(mode="remove"))
    seen = seen_by(model.bert)
    handle = td.apply(model, td.TokenDropout(0.9, keep=0))
    model(**batch)
    assert torch.equal(seen[0][0][0], batch["input_ids"])
    assert [site.kind for site in handle.sites] == ["token zeroing"]


def test_a_target_as_long_as_its_source_is_left_alone():
    model, batch = families.build("t5", dropout=0), families.batch("t5")
    batch["labels"] = batch["input_ids"].clone()
    td.apply(model, td.TokenDropout(0.5, keep=0))
    output = model(**batch)
    expected = torch.nn.functional.cross_entropy(output.logits.mT, batch["labels"])
    torch.testing.assert_close(output.loss, expected)


def test_unidrop_is_its_three_parts():
    parts = [td.FeatureDropout(0.2), td.LayerDrop(0.3), td.TokenDropout(0.4, keep=0.1)]
    whole, results = td.UniDrop(0.2, structure=0.3, data=0.4, keep=0.1), []
    for methods in (parts, whole):
        model = families.build("bart")
        td.apply(model, methods)
        results.append(step(model, families.batch("bart")))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    kinds = {site.kind for site in td.apply(families.build("bert"), td.UniDrop(0, data=0)).sites}
    assert kinds == {"layer"}
