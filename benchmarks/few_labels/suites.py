"""The questions that the benchmark asks."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Suite:
    sets: tuple[str, ...]
    contenders: tuple[str, ...]
    """The table shows the first one's lead over each of the others."""
    budget: int
    """In seconds."""


FEW_SHOT_SETS = (
    *("banking77-5", "hwu64-5", "trec-32", "sst5-40"),
    *("ag_news-16", "cr-32", "subj-16", "sst2-100"),
)
PEERS = ("frozen", "tfidf", "setfit")
SUITES = {
    "peers": Suite(FEW_SHOT_SETS, ("fit", "released", *PEERS), 300),
    "whole": Suite(("hint3", "nlupp", "sib200_de"), ("fit", "released", *PEERS), 300),
    "copies": Suite(FEW_SHOT_SETS, ("fit-copies",), 300),
    "unlabelled": Suite(
        ("banking77-5", "hwu64-5"), ("fit-unlabelled", "fit-unlabelled-no-noise"), 600
    ),
    "tasks": Suite(("tiny_imagenet10", "wnut17", "stsb", "multi30k"), ("fit", "released"), 180),
}
