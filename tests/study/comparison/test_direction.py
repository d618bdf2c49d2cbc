import pytest

import torchdrop as td
from torchdrop.study.comparison.direction import direction


@pytest.mark.parametrize(
    ("metric", "lower"),
    [("dice_loss", True), ("valF1Loss", True), ("dice", False), ("error_reduction", False)],
)
def test_the_last_word_of_a_name_gives_its_direction(metric, lower):
    assert direction(metric, None) == (lower, [])


@pytest.mark.parametrize(
    "metric",
    [
        "neg_log_loss",
        "negLogLoss",
        "1 - accuracy",
        "loss_accuracy",
        "accuracy_drop",
        "error_free_rate",
    ],
)
def test_an_unclear_direction_is_asked_for(metric):
    with pytest.raises(td.TorchdropError, match="--lower-is-better or --higher-is-better"):
        direction(metric, None)
    assert direction(metric, False) == (False, [])
