"""Texts that are longer than the model's limit are read whole."""

import math
import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torchdrop as td
from tests.inference.conftest import write
from tests.tasks import tiny
from torchdrop.settings import TrainingSettings
from torchdrop.tasks.registry import load_corpus
from torchdrop.tasks.text import model as text_model
from torchdrop.tasks.text.pooled_classifier import find_windows
from torchdrop.training.reporter import Reporter
from torchdrop.training.setup import set_up


def long_reviews(count, seed):
    """The label shows only after the model's 32 positions."""
    rng, labels = random.Random(seed), list(tiny.CUES) * count
    return [
        (" ".join(rng.choices(tiny.FILLER, k=50) + [tiny.CUES[x]] * 12), x) for x in labels[:count]
    ]


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return str(tiny.save_text_model(tmp_path_factory.mktemp("bert")))


def prepared(bert, path, **flags):
    settings = TrainingSettings(
        model=bert, method="default", head="probe", precision="fp32", **flags
    )
    return set_up(settings, load_corpus(path), Reporter())


@given(
    st.lists(st.integers(0, 40), min_size=1, max_size=4),
    st.integers(0, 3),
    st.integers(0, 2),
    st.integers(1, 9),
)
def test_each_token_is_in_one_window_between_the_texts_ends(bodies, head, tail, room):
    lengths = torch.tensor(bodies) + head + tail
    whole = (torch.arange(max(1, lengths.max())) < lengths[:, None]).long()
    rows, positions, mask, shares = find_windows(whole, head + room + tail, head, tail)
    for row, body in enumerate(bodies):
        own = [
            p[m > 0].tolist()
            for p, m in zip(positions[rows == row], mask[rows == row], strict=True)
        ]
        ends = [*range(head), *range(head + body, head + body + tail)]
        assert len(own) == max(1, math.ceil(body / room))
        assert all(w[:head] + w[len(w) - tail :] == ends for w in own)
        assert [p for w in own for p in w[head : len(w) - tail]] == list(range(head, head + body))
        assert float(shares[rows == row].sum()) == pytest.approx(1)


def test_a_long_texts_vector_is_the_weighted_mean_of_its_windows(bert, tmp_path):
    setup = prepared(bert, write(tmp_path / "a.csv", long_reviews(9, 0)), prefix="it ")
    model, tokenizer = setup.task_model.model, setup.task_model.processor
    words = long_reviews(1, 1)[0][0].split()

    def vectors(*texts):
        return model.embed(
            **tokenizer([f"it {' '.join(t)}" for t in texts], padding=True, return_tensors="pt")
        )

    expected = torch.tensor([20, 21, 21]) / 62 @ vectors(words[:20], words[20:41], words[41:])
    for has_gradients in True, False:
        with torch.set_grad_enabled(has_gradients):
            found = vectors(words[:3], words)
        assert torch.allclose(found, torch.stack([vectors(words[:3])[0], expected]), atol=1e-5)


@pytest.mark.parametrize(
    ("flags", "is_whole"),
    [
        ({}, True),
        ({"max_length": 32}, False),
        ({"max_length": 16, "long_texts": "windows"}, True),
        ({"long_texts": "cut"}, False),
    ],
)
def test_the_end_of_a_long_text_is_read_unless_it_is_to_be_cut(flags, is_whole, bert, tmp_path):
    data = write(tmp_path / "a.csv", long_reviews(45, 0))
    result = td.study.fit(data, model=bert, fine_tune=False, out=tmp_path / "run", **flags)
    assert ("in windows" if is_whole else "cut 45") in " ".join(result["fit"]["notes"])
    with pytest.warns(td.TorchdropWarning, match="cut off") if not is_whole else torch.no_grad():
        score = td.load(tmp_path / "run").score(*zip(*long_reviews(30, 1), strict=True))
    assert min(score, result["fit"]["score"]) > 0.9 if is_whole else score < 0.6


@pytest.mark.parametrize(
    "method",
    [
        "moredrop",
        "moredropl",
        "rdrop",
        "unidrop",
        "simcut",
        "droppath:p=0.5",
        "moredrop:single_pass=true",
    ],
)
def test_methods_train_on_windows(method, bert, tmp_path):
    rows = [(text[: 60 + 30 * i], label) for i, (text, label) in enumerate(long_reviews(9, 0))]
    setup = prepared(bert, write(tmp_path / "a.csv", rows))
    model, losses = setup.task_model.model.train(), set()
    batch = setup.task_model.collate([setup.splits["train"].rows[i] for i in range(9)])
    with td.apply(model, method):
        for _ in range(4):
            (loss := model(**batch).loss).backward()
            losses.add(loss.item())
    assert len(losses) > 1 and all(
        p.grad.isfinite().all() for p in model.parameters() if p.requires_grad
    )


def test_training_bounds_the_tokens_of_a_text_and_of_a_batch(bert, tmp_path, monkeypatch):
    monkeypatch.setattr(text_model, "_MOST_TRAINED_TOKENS", 40)
    setup = prepared(bert, write(tmp_path / "a.csv", long_reviews(9, 0)))
    whole = setup.task_model.processor(long_reviews(1, 0)[0][0]).input_ids
    assert list(setup.splits["train"].rows[0]["input_ids"][0]) == whole[:20] + whole[-20:]
    assert setup.settings.batch_tokens == 40


def test_windows_are_refused_where_they_cannot_be_used(bert, tmp_path):
    settings = TrainingSettings(model=bert, method="none", long_texts="windows")
    with pytest.raises(td.TorchdropError, match="needs --head probe"):
        set_up(settings, load_corpus(write(tmp_path / "a.csv", long_reviews(9, 0))), Reporter())
