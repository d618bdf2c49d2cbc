"""The pretrained models that ``fit`` chooses among, where the user names none."""

from __future__ import annotations

from typing import NamedTuple


class Encoder(NamedTuple):
    """A model on the Hub, a folder or a built-in model.

    Attributes:
        cost: Its time for a row, relative to the others in its list.
        prefix: The text that it was trained to expect before each input.
        is_large: Whether fine-tuning it takes so much time and memory that it needs a long budget.
        is_favoured: Whether it is chosen unless another is clearly better, as it usually is best.
    """

    name: str
    cost: float = 1.0
    prefix: str | None = None
    is_large: bool = False
    is_favoured: bool = False


ENGLISH = (
    Encoder("sentence-transformers/all-MiniLM-L6-v2"),
    Encoder("intfloat/e5-small-v2", 2.2, prefix="query: ", is_favoured=True),
    Encoder("sentence-transformers/all-mpnet-base-v2", 7, is_large=True),
)
MULTILINGUAL = (
    Encoder("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"),
    # Terse English, such as titles and search queries, has too few common words to look English.
    Encoder("intfloat/e5-small-v2", 1.1, prefix="query: "),
    Encoder("sentence-transformers/distiluse-base-multilingual-cased-v2", 2),
)
RESNET = Encoder("timm/resnet18.a1_in1k")
DINO = Encoder("facebook/dinov2-small", 3)
