import json
import re

import pytest
import torch
import transformers as hf
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules as st

from tests.tasks import tiny
from torchdrop.errors import TorchdropError
from torchdrop.tasks.registry import load_corpus, task_of

TEXTS = ["the film was great", "Awful PLOT and it was very awful and a plot", "okay", "eins Zwei"]
PROMPT = {"prompts": {"topic": "the plot "}, "default_prompt_name": "topic"}


def layer_norm(width):
    module = st.LayerNorm(width)
    torch.nn.init.normal_(module.norm.weight)
    return module


CHECKPOINTS = {
    **{mode: lambda mode=mode: [st.Pooling(16, mode)] for mode in st.Pooling.POOLING_MODES},
    "no prompt": lambda: [st.Pooling(16, st.Pooling.POOLING_MODES[::-1], include_prompt=False)],
    "layers": lambda: [
        st.Pooling(16, ("cls", "mean")),
        st.Dense(32, 12, use_residual=True),
        st.Dropout(0.5),
        layer_norm(12),
        st.Dense(12, 12, bias=False, activation_function=torch.nn.GELU(), use_residual=True),
        st.Normalize(),
    ],
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("sentences")
    bert = tiny.save_text_model(root / "bert")
    vocab = hf.AutoTokenizer.from_pretrained(bert).get_vocab()
    hf.BertTokenizer(vocab=vocab, do_lower_case=False).save_pretrained(bert)
    tiny.write_reviews(root / "reviews.csv", 12)
    return root


def save(folder, base, after, **settings):
    model = SentenceTransformer(modules=[st.Transformer(str(base)), *after], **settings)
    model.save(str(folder), create_model_card=False)
    return folder


def update_json(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def load(root, folder, **flags):
    corpus = load_corpus(root / "reviews.csv")
    usual = {"head": "probe", "long_texts": "cut"}  # as that library cuts them
    return tiny.build_task(str(folder), corpus, None, **usual | flags), corpus


@torch.no_grad()
def features(task_model, path):
    rows = task_model.encode_unlabelled([(text,) for text in TEXTS], path, []).rows
    return task_model.embed(list(rows))[:, 0]


def check_against_the_library(root, folder, saved, **flags):
    """The features are the library's: at first, from the saved folder, and in the card's code."""
    library = SentenceTransformer(str(folder), device="cpu")
    expected = library.encode(TEXTS, prompt=flags.get("prefix"), convert_to_tensor=True)
    task_model, corpus = load(root, folder, **flags)
    torch.testing.assert_close(features(task_model, folder), expected)
    task_model.save(saved)
    torch.testing.assert_close(features(load(root, saved)[0], saved), expected)
    predictor = task_of(corpus).load_predictor(str(saved), {}, False)
    batch = predictor.collate([(text,) for text in TEXTS])
    torch.testing.assert_close(predictor.model.embed(**batch), expected)
    card, seen = {}, []
    exec(task_model.usage(str(saved)).replace("remote_code=True", "remote_code=False"), card)
    card["model"].vector_layers.register_forward_hook(lambda *call: seen.append(call[-1]))
    card["predict"](TEXTS)
    torch.testing.assert_close(seen[0], expected)
    return task_model


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_features_are_the_librarys_own(root, tmp_path, name):
    settings = {"layers": PROMPT | {"truncate_dim": 7}, "no prompt": PROMPT}.get(name, {})
    folder = save(tmp_path / "st", root / "bert", CHECKPOINTS[name](), **settings)
    check_against_the_library(root, folder, tmp_path / "saved")


@pytest.mark.parametrize("prefix", ["a ", ""])
def test_a_prefix_replaces_the_default_prompt(root, tmp_path, prefix):
    folder = save(tmp_path / "st", root / "bert", CHECKPOINTS["no prompt"](), **PROMPT)
    check_against_the_library(root, folder, tmp_path / "saved", prefix=prefix)


def test_an_old_layout_keeps_its_subfolder_length_and_lower_case(root, tmp_path):
    folder = save(tmp_path / "st", root / "bert", [st.Pooling(16)])
    (inner := folder / "0_Transformer").mkdir()
    for file in [*folder.glob("tokenizer*"), folder / "config.json", folder / "model.safetensors"]:
        file.rename(inner / file.name)
    (inner / "sentence_bert_config.json").write_text('{"max_seq_length": 7, "do_lower_case": true}')
    listed = json.loads((folder / "modules.json").read_text())
    listed[0] |= {"path": inner.name, "type": "sentence_transformers.models.Transformer"}
    (folder / "modules.json").write_text(json.dumps(listed))
    (folder / "1_Pooling/config.json").write_text(
        '{"word_embedding_dimension": 16, "pooling_mode_max_tokens": true, '
        '"pooling_mode_cls_token": true}'
    )
    assert check_against_the_library(root, folder, tmp_path / "saved").max_length == 7
    stock = load(root, folder, head="random")[0].model
    assert isinstance(stock, hf.BertForSequenceClassification)


def test_a_t5_encoder_has_features_and_trains_under_a_random_head_too(root, tmp_path):
    folder = save(tmp_path / "st", tiny.save_t5(tmp_path / "t5"), [st.Pooling(16), st.Dense(16, 8)])
    check_against_the_library(root, folder, tmp_path / "saved")
    task_model, corpus = load(root, folder, head="random")
    rows = task_model.encode(corpus.splits["train"], []).rows
    task_model.model(**task_model.collate(list(rows))).loss.backward()
    assert all(parameter.grad is not None for parameter in task_model.model.parameters())


def test_pooled_features_leave_out_the_prompt_and_the_layers(root, tmp_path):
    folder = save(tmp_path / "st", root / "bert", CHECKPOINTS["layers"](), **PROMPT)
    found = features(load(root, folder, features="pooled")[0], folder)
    torch.testing.assert_close(found, features(load(root, root / "bert")[0], folder))


@pytest.mark.parametrize(
    ("after", "settings", "named"),
    [
        (lambda: [st.CNN(16, 4), st.Pooling(12)], {}, "a CNN module"),
        (
            lambda: [st.Pooling(16), st.Dense(16, 4, module_input_name="token_embeddings")],
            {},
            "a Dense module on token_embeddings",
        ),
        (lambda: [st.Pooling(16)], {"config_args": {"is_decoder": True}}, "config_args={"),
    ],
)
def test_what_cannot_be_reproduced_is_refused_by_name(root, tmp_path, after, settings, named):
    folder = save(tmp_path / "st", root / "bert", after())
    update_json(folder / "sentence_bert_config.json", **settings)
    with pytest.raises(TorchdropError, match=f"{re.escape(named)}.*--features pooled"):
        load(root, folder)
