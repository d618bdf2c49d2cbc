from dataclasses import replace

import pytest
import torch

from tests.training.conftest import prepare
from torchdrop.study.timing import measure_speed, method_fits


@pytest.fixture
def uneven(setups, tmp_path):
    """Settings for texts of 1 to 20 words."""
    rows = (f"{'film ' * (1 + i % 20)}{i},{'ab'[i % 2]}" for i in range(200))
    (tmp_path / "rows.csv").write_text("\n".join(["text,label", *rows]))
    return replace(setups["bert"], train=tmp_path / "rows.csv", batch_size=8, holdout=0)


def token_clock(setup, seconds_a_token):
    """Return a clock that each token of a forward pass moves on, and the sizes of the passes."""
    passes = []
    embedding = setup.task_model.model.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda _, args: passes.append(args[0].numel()))
    return lambda: seconds_a_token * sum(passes), passes


def test_the_speed_is_that_of_an_average_update_and_row(uneven):
    setup = prepare(uneven)
    updates = setup.batches().from_step(0)
    sizes = [next(updates)[0]["input_ids"].numel() for _ in range(setup.steps_per_epoch)]
    lengths, before = (
        setup.splits["train"].lengths,
        setup.task_model.model.classifier.weight.clone(),
    )
    now, passes = token_clock(setup, 1e-4)
    speed = measure_speed(setup, now)
    assert len(passes) == 1 + 3 + 1
    assert speed.update_seconds == pytest.approx(1e-4 * sum(sizes) / len(sizes))
    assert speed.row_seconds == pytest.approx(1e-4 * sum(lengths) / len(lengths), rel=0.1)
    assert torch.equal(setup.task_model.model.classifier.weight, before)


def test_a_slow_model_is_timed_on_one_update_after_the_first(uneven):
    setup = prepare(uneven)
    now, passes = token_clock(setup, 1.0)
    measure_speed(setup, now)
    assert len(passes) == 1 + 1 + 1


def test_translations_are_timed_with_their_search(setups):
    setup = prepare(setups["t5"])
    beams = []
    generate = setup.task_model.model.generate
    setup.task_model.model.generate = lambda **kw: beams.append(kw["num_beams"]) or generate(**kw)
    assert measure_speed(setup).row_seconds > 0
    assert beams == [2]


def test_a_method_fits_only_a_model_that_it_can_act_on(setups):
    setup = prepare(setups["bert"])
    assert [method_fits(setup, spec) for spec in ("dropblock", "unidrop")] == [False, True]
