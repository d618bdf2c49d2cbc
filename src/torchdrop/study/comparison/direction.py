"""Infers from a metric's name whether lower or higher is better."""

from __future__ import annotations

import re

_HIGHER = re.compile(
    r"acc(uracy)?|f|auc|auroc|m?ap|bleu|chrf|rouge.*|recall|precision|m?iou|dice|reward|return"
    r"|matthews|mcc|pearson|spearman|ndcg|mrr|reduction|gain"
)
_LOWER = re.compile(
    r".*loss(es)?|err(or)?s?|r?msl?e|mae|s?mape|nll|perplexity|ppl|[wcte]er|ece|fid|brier"
    r"|(cross)?entropy|x?ce|xent|bp[cbd]|regret"
)


def direction(metric: str, lower_is_better: bool | None) -> tuple[bool, list[str]]:
    """Return whether lower is better, and a note if that is only a guess."""
    if lower_is_better is not None:
        return lower_is_better, []
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", metric)]
    if metric.lower() == "score" or any(map(_HIGHER.fullmatch, words)):
        return False, []
    if any(map(_LOWER.fullmatch, words)):
        return True, []
    return False, [f"A higher {metric} is taken as better. If it is not, say that lower is better."]
