from dataclasses import replace

import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import cross_entropy

import torchdrop as td
from tests.tasks import tiny
from tests.tasks.tiny import build_task
from torchdrop.errors import TorchdropError
from torchdrop.tasks.registry import load_corpus
from torchdrop.tasks.translation.bleu import NgramCounter
from torchdrop.tasks.translation.bpe import learn_bpe
from torchdrop.tasks.translation.languages import set_languages
from torchdrop.tasks.translation.scratch import TRANSFORMERS, build_transformer


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    stem = tmp_path_factory.mktemp("parallel") / "numbers"
    tiny.write_parallel(stem, 8)
    return load_corpus(stem, languages=("de", "en"))


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    return str(tiny.save_t5(tmp_path_factory.mktemp("t5")))


def prepared(name, corpus, method):
    task, train = build_task(name, corpus, None), corpus.splits["train"]
    handle = td.apply(task.model.train(), method, loss_fn=task.loss_fn(train, False, 0.1))
    return task.model, handle, task.collate(list(task.encode(train, []).rows))


@given(st.lists(st.text("aßB語,.'-(9", min_size=1, max_size=6), min_size=1, max_size=6))
def test_the_joint_bpe_gives_a_text_back_as_it_was(words):
    text = " ".join(words)
    tokenizer = learn_bpe([text, text], 40)
    assert tokenizer.decode(tokenizer(text)["input_ids"], skip_special_tokens=True) == text


def test_the_iwslt_size_is_fairseqs_recipe():
    with torch.device("meta"):
        model, _, recipe = build_transformer("scratch/transformer-iwslt", ["a b"], None)
    config = model.config
    assert (config.encoder_layers, config.decoder_layers, config.d_model) == (6, 6, 512)
    assert (config.encoder_ffn_dim, config.encoder_attention_heads, config.dropout) == (
        1024,
        4,
        0.3,
    )
    assert (recipe.lr, recipe.warmup, recipe.schedule) == (5e-4, 4000, "inverse-sqrt")
    assert model.lm_head.weight is model.model.encoder.embed_tokens.weight


@pytest.mark.parametrize("name", ["scratch/transformer", "t5"])
def test_every_part_of_unidrop_acts_in_both_stacks(corpus, t5, name):
    _, handle, _ = prepared(t5 if name == "t5" else name, corpus, "unidrop")
    kinds = {
        side: {site.kind for site in handle.sites if side in site.path}
        for side in ("encoder", "decoder")
    }
    assert kinds["decoder"] - kinds["encoder"] == {"token zeroing"}
    assert "token removal" in {site.kind for site in handle.sites}
    assert len(kinds["encoder"]) >= 4


def test_label_smoothing_is_inside_the_regularised_loss(corpus):
    model, handle, batch = prepared("scratch/transformer", corpus, "unidrop+moredrop")
    output = model(**batch)
    logits, labels = output.logits.flatten(0, 1), batch["labels"].flatten()
    dense = cross_entropy(logits, labels, label_smoothing=0.1).item()
    assert handle.metrics["dense_loss"] == pytest.approx(dense)
    expected = dense + torch.tensor(handle.metrics["gap"] / 2).tanh().item()
    assert output.loss.item() == pytest.approx(expected)


@pytest.mark.parametrize(
    "objective",
    [
        *("moredrop", "moredrop:stop_gradient=true", "moredrop:single_pass=true", "moredropl"),
        *("rdrop", "fraternal", "eld", "worstcasedrop"),
    ],
)
def test_every_objective_trains_both_stacks_per_token(corpus, t5, objective):
    def watch(module, args, logits):
        if logits.requires_grad:
            logits.register_hook(lambda grad: reached.append(grad.abs().sum(-1) > 0))

    model, _, batch = prepared(t5, corpus, objective)
    reached, real = [], batch["labels"] != -100
    model.lm_head.register_forward_hook(watch)
    model(**batch).loss.backward()
    assert reached and not real.all()
    assert all(torch.equal(positions, real) for positions in reached)
    for stack in (model.encoder, model.decoder):
        assert stack.final_layer_norm.weight.grad.abs().sum() > 0


@pytest.mark.parametrize("norm_first", [True, False])
def test_a_saved_built_in_model_loads_the_same_in_plain_transformers(
    corpus, tmp_path, monkeypatch, norm_first
):
    name = "scratch/transformer"
    monkeypatch.setitem(TRANSFORMERS, name, TRANSFORMERS[name]._replace(norm_first=norm_first))
    task = build_task(name, corpus, None)
    task.save(tmp_path)
    texts = {"text": "eins zwei", "text_target": "one two", "return_tensors": "pt"}
    model = hf.AutoModelForSeq2SeqLM.from_pretrained(tmp_path)
    loaded = model(**hf.AutoTokenizer.from_pretrained(tmp_path)(**texts)).logits
    assert torch.equal(loaded, task.model.eval()(**task.processor(**texts)).logits)


def test_t5_gets_its_own_instruction_unless_another_is_given(corpus, t5):
    def first_token(**flags):
        task = build_task(t5, corpus, None, **flags)
        row = task.encode(corpus.splits["train"], []).rows[0]
        return task.processor.decode(row["input_ids"][0])

    assert first_token() == "say:"
    assert first_token(prefix="") in tiny.NUMBERS


@pytest.mark.parametrize(
    ("kind", "field"),
    [("MBartTokenizer", "decoder_start_token_id"), ("MBart50Tokenizer", "forced_bos_token_id")],
)
def test_a_multilingual_model_is_told_its_languages(kind, field):
    tokenizer = getattr(hf, kind)()
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "vocab_size": len(tokenizer)}
    model = hf.MBartForConditionalGeneration(hf.MBartConfig(**sizes))
    set_languages(model, tokenizer, "de", "ro")
    assert getattr(model.generation_config, field) == tokenizer.convert_tokens_to_ids("ro_RO")
    assert tokenizer.convert_tokens_to_ids("de_DE") in tokenizer("")["input_ids"]
    with pytest.raises(TorchdropError, match="no language code 'xx'"):
        set_languages(model, tokenizer, "xx", "en")


@pytest.mark.parametrize(
    ("language", "tokenize"),
    [("zho_Hans", "zh"), ("zh-TW", "zh"), ("jpn_Jpan", "char"), ("ja_XX", "char"), ("jav", "13a")],
)
def test_bleu_splits_a_language_without_spaces_by_any_of_its_codes(language, tokenize):
    assert NgramCounter(language, None).tokenize == tokenize


def test_targets_in_a_script_that_the_tokenizer_lacks_are_counted(corpus, t5):
    train, notes = corpus.splits["train"], []
    task = build_task(t5, corpus, None, prefix="")
    task.encode(replace(train, targets=["ሀለ ሐመ"] * len(train)), notes)
    # Each of the 8 targets is two marks of a word's start, two unknown words and an end.
    assert len(notes) == 1 and "in the targets, 16 of 40 tokens are unknown" in notes[0]
