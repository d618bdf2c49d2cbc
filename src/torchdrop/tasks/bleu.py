"""BLEU and chrF, by sacreBLEU."""

from __future__ import annotations

from torchdrop.errors import TorchdropError

_TOKENIZERS = {"zh": "zh", "ja": "char", "ko": "char", "th": "char"}


class Bleu:
    def __init__(self, target: str, tokenize: str | None) -> None:
        try:
            from sacrebleu.metrics import BLEU, CHRF
        except ImportError:
            raise TorchdropError(
                "Translation is scored by sacreBLEU: pip install 'torchdrop[translation]'."
            ) from None
        self.tokenize = tokenize or _TOKENIZERS.get(target.replace("-", "_").split("_")[0], "13a")
        # `force` only silences a warning about text that is tokenised already, as IWSLT14's is.
        self._bleu, self._chrf = BLEU(tokenize=self.tokenize, force=True), CHRF()

    def score(self, hypotheses: list[str], references: list[str]) -> dict[str, float | None]:
        return {
            "bleu": self._bleu.corpus_score(hypotheses, [references]).score,
            "chrf": self._chrf.corpus_score(hypotheses, [references]).score,
        }

    def signature(self) -> str:
        self._bleu.corpus_score([""], [[""]])  # it learns the number of references by scoring
        return str(self._bleu.get_signature())
