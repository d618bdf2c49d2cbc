"""BLEU and chrF, by sacreBLEU. Both are computed from each sentence's n-gram counts."""

from __future__ import annotations

import re
from functools import cache, partial
from typing import Any

from torchdrop.errors import TorchdropError
from torchdrop.scoring.metrics import Metric

_CHINESE = "zh zho chi cmn yue cn chinese"
_BY_CHARACTER = (
    "ja jp jpn japanese ko kor korean th tha thai lo lao km khm khmer my mya burmese bo bod"
)
_TOKENIZERS = dict.fromkeys(_CHINESE.split(), "zh") | dict.fromkeys(_BY_CHARACTER.split(), "char")
"""For languages that do not put spaces between words, by each code or name that is in use."""


@cache
def _scorer(metric: str, tokenize: str = "none") -> Any:
    try:
        from sacrebleu.metrics import BLEU, CHRF
    except ImportError:
        raise TorchdropError(
            "Translation is scored by sacreBLEU: pip install 'torchdrop[translation]'."
        ) from None
    # `force` only silences a warning about text that is tokenised already, as IWSLT14's is.
    return BLEU(tokenize=tokenize, force=True) if metric == "bleu" else CHRF()


def _score_counts(metric: str, counts: Any) -> float:
    """Compute a corpus score from sentences' counts, as sacreBLEU's own resampling does."""
    return float(_scorer(metric)._compute_score_from_stats(counts.sum(0).tolist()).score)


TRANSLATION_METRICS = tuple(
    Metric(name, partial(_score_counts, name), arrays=(name,), decimals=2, best=100)
    for name in ("bleu", "chrf")
)


class NgramCounter:
    """Counts the n-grams that translations share with their references."""

    def __init__(self, target: str, tokenize: str | None) -> None:
        language = re.split(r"[\W_]", target.lower())[0]
        self.tokenize = tokenize or _TOKENIZERS.get(language, "13a")
        self._bleu, self._chrf = _scorer("bleu", self.tokenize), _scorer("chrf")

    def count(self, hypotheses: list[str], references: list[str]) -> dict[str, Any]:
        """Return each sentence's counts, for each metric."""
        import numpy as np

        return {
            name: np.array(scorer._extract_corpus_statistics(hypotheses, [references]))
            for name, scorer in (("bleu", self._bleu), ("chrf", self._chrf))
        }

    def bleu_signature(self) -> str:
        self._bleu.corpus_score([""], [[""]])  # it learns the number of references by scoring
        return str(self._bleu.get_signature())
