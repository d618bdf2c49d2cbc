"""BLEU and chrF, by sacreBLEU."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np

from torchdrop.errors import TorchdropError

_TOKENIZERS = {"zh": "zh", "ja": "char", "ko": "char", "th": "char"}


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


def score_counts(metric: str, counts: Any) -> float:
    """The corpus score of some lines of ``Bleu.counts``, as sacreBLEU's own resampling gets it."""
    return float(_scorer(metric)._compute_score_from_stats(counts.sum(0).tolist()).score)


class Bleu:
    def __init__(self, target: str, tokenize: str | None) -> None:
        self.tokenize = tokenize or _TOKENIZERS.get(target.replace("-", "_").split("_")[0], "13a")
        self._bleu, self._chrf = _scorer("bleu", self.tokenize), _scorer("chrf")

    def score(self, hypotheses: list[str], references: list[str]) -> dict[str, float | None]:
        return {
            "bleu": self._bleu.corpus_score(hypotheses, [references]).score,
            "chrf": self._chrf.corpus_score(hypotheses, [references]).score,
        }

    def counts(self, hypotheses: list[str], references: list[str]) -> dict[str, Any]:
        """Each sentence's n-gram counts, whose sums give the corpus scores."""
        return {
            name: np.array(scorer._extract_corpus_statistics(hypotheses, [references]))
            for name, scorer in (("bleu", self._bleu), ("chrf", self._chrf))
        }

    def signature(self) -> str:
        self._bleu.corpus_score([""], [[""]])  # it learns the number of references by scoring
        return str(self._bleu.get_signature())
