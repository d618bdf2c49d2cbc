from pathlib import Path

import pytest

from torchdrop.data.examples import Examples
from torchdrop.tasks.common.language import is_english


@pytest.mark.parametrize(
    ("text", "english"),
    [
        ("Why has my card not arrived?", True),
        ("turn off the kitchen lights", True),
        ("Was ist in der Tasche, die am Tisch hängt?", False),
        ("¿Por qué no ha llegado mi tarjeta a casa?", False),
        ("我的卡还没有到", False),
    ],
)
def test_english_is_told_from_other_languages(text, english):
    assert is_english(Examples(Path(), [(text,)], ["a"], [1])) == english
