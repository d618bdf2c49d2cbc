"""A linear model on TF-IDF features: the classical baseline that ``fit`` shows beside its own."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.kernel_ridge import KernelRidge

from torchdrop.data.corpus import Corpus
from torchdrop.tasks.common.labelled.heads import Head

_MOST_ROWS, _MOST_FEATURES = 4000, 50_000
_TERMS = (
    {"ngram_range": (1, 2), "token_pattern": r"\w+|[^\w\s]"},
    {"analyzer": "char_wb", "ngram_range": (2, 5)},
)


def tfidf_answers(corpus: Corpus, head: Head) -> dict[str, Any]:
    """Fit least squares on the words and character n-grams of ``train``, and answer ``eval``."""
    train, held = corpus.splits["train"], corpus.splits["eval"]
    train = train.select(range(0, len(train), -(-len(train) // _MOST_ROWS)))
    texts = [[" ".join(cells) for cells in split.inputs] for split in (train, held)]
    vectorizers = [
        TfidfVectorizer(sublinear_tf=True, max_features=_MOST_FEATURES, **terms).fit(texts[0])
        for terms in _TERMS
    ]
    known, new = (sparse.hstack([v.transform(t) for v in vectorizers]).tocsr() for t in texts)
    targets, labels = (np.array(head.encode(split.targets)) for split in (train, held))
    if corpus.classes is not None:  # as -1 and 1, so that the outputs have the sign of logits
        targets = 2 * (np.eye(len(corpus.classes))[targets] if targets.ndim == 1 else targets) - 1
    # In the dual form, many classes cost no more than one.
    mean = targets.mean(0)
    outputs = KernelRidge(alpha=0.5).fit(known, targets - mean).predict(new) + mean
    predicted, truth = head.answers(outputs, labels)
    return {"predicted": predicted, "truth": truth}
