"""Infers from a metric's name whether lower or higher is better."""

from __future__ import annotations

import re

from torchdrop.errors import TorchdropError

_HIGHER = re.compile(
    r"acc(uracy)?|f|auc|auroc|m?ap|bleu|chrf|rouge.*|recall|precision|m?iou|dice|reward|return"
    r"|matthews|mcc|pearson|spearman|ndcg|mrr|reduction|gain|likelihood"
)
_LOWER = re.compile(
    r".*loss(es)?|err(or)?s?|r?msl?e|mae|s?mape|nll|perplexity|ppl|[wcte]er|ece|fid|brier"
    r"|(cross)?entropy|x?ce|xent|bp[cbd]|regret"
)
_TURNING = re.compile(
    r"neg(ative)?|minus|inv(erse)?|free|drop|(de|in)crease|improvement|degradation|delta|change"
    r"|diff(erence)?|gap"
)
"""Words that may turn a direction round, as in accuracy_drop."""
_SUBTRACTS = re.compile(r"\s*(1\s*)?[-/]")


def direction(metric: str, lower_is_better: bool | None) -> tuple[bool, list[str]]:
    """Return whether lower is better, and a note if that is only a guess.

    Raises:
        TorchdropError: If the name points both ways.
    """
    if lower_is_better is not None:
        return lower_is_better, []
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", metric)]
    known = [word for word in words if _HIGHER.fullmatch(word) or _LOWER.fullmatch(word)]
    if not known:
        note = f"A higher {metric} is taken as better. If it is not, say that lower is better."
        return False, [] if metric.lower() == "score" else [note]
    lower = [not _HIGHER.fullmatch(word) for word in known]
    # In dice_loss and error_reduction, the last word says what kind of number it is.
    is_clear = len(set(lower)) == 1 or lower[-1] or known[-1] in ("reduction", "gain")
    if not is_clear or _SUBTRACTS.match(metric) or any(map(_TURNING.fullmatch, words)):
        raise TorchdropError(
            f"It is not clear whether a lower or a higher {metric!r} is better. Pass "
            "--lower-is-better or --higher-is-better, or lower_is_better= in Python."
        )
    return lower[-1], []
