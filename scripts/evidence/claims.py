"""The papers' claims, the comparison that tests each, and its verdict."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from scripts.evidence.judging import arm_of, compared, in_points, runs
from scripts.evidence.studies import ANCHORS, TITLES, WITHOUT_TABLE
from torchdrop.report.scale import TIMES
from torchdrop.study.comparison.statistics import Difference

_VERDICTS = {"better": "**Held**", "worse": "**Failed**", "unclear": "Unclear"}
_FEW_LABELS = ("trec", "trec-noisy")


@dataclass(frozen=True)
class Gain:
    """The claim that a method scores higher than another."""

    claim: str
    study: str
    method: str
    against: str

    def outcome(self) -> tuple[str, str, str]:
        """Return the figure, its interval, and whether it is better, worse or unclear."""
        comparison = compared(self.study, self.against)
        arm = arm_of(comparison, self.method)
        return *in_points(comparison, arm), arm["verdict"]

    def row(self) -> list[str]:
        """A figure that stands in the study's own table is not repeated."""
        *figures, verdict = self.outcome()
        is_in_table = (
            type(self) is Gain
            and self.study not in WITHOUT_TABLE
            and self.against == compared(self.study)["baseline"]
        )
        shown = "" if is_in_table else f": {' '.join(figures)}"
        return [
            self.claim,
            f"[{TITLES[self.study]}](#{ANCHORS[self.study]})",
            _VERDICTS[verdict] + shown,
        ]


@dataclass(frozen=True)
class Ratio(Gain):
    """The claim that a method's time, or its shift, is at most so many times another's."""

    limit: float
    measure: str = "seconds"

    def outcome(self) -> tuple[str, str, str]:
        records = runs(self.study)
        ours, theirs = (
            np.array([(run | run["diagnostics"])[self.measure] for run in records[method]])
            for method in (self.method, self.against)
        )
        found = Difference.of(np.log(ours / theirs))
        low, ratio, high = np.exp(found.mean + found.half_width(1) * np.array([-1, 0, 1]))
        verdict = "better" if high <= self.limit else "worse" if low > self.limit else "unclear"
        return f"{ratio:.2f}{TIMES}", f"[{low:.2f}, {high:.2f}]", verdict


def _in_fine_tuning(claim: str, method: str, against: str = "Dropout") -> list[Gain]:
    return [Gain(claim, study, method, against) for study in _FEW_LABELS]


CLAIMS = {
    "moredrop": [
        *_in_fine_tuning("MoReDrop beats dropout in fine-tuning", "MoReDrop"),
        Gain("MoReDrop beats dropout in fine-tuning", "cola", "moredrop:p=0.2,alpha=1", "default"),
        *_in_fine_tuning("MoReDropL does too", "MoReDropL"),
        *_in_fine_tuning("MoReDrop beats R-Drop", "MoReDrop", "R-Drop"),
        Gain("MoReDropL improves a ResNet", "cifar10", "MoReDropL", "Untouched"),
        *(
            Gain(f"MoReDrop improves on {noise}", "cifar10", f"{noise} + MoReDrop", noise)
            for noise in ("DropPath", "DropBlock")
        ),
        *(
            Gain(f"At a rate of 0.9, it beats {name}", "rates", "moredrop:p=0.9", f"{spec}:p=0.9")
            for name, spec in (("dropout", "dropout"), ("R-Drop", "rdrop"))
        ),
        Ratio("It lessens dropout's shift", "trec", "MoReDrop", "Dropout", 1, "shift"),
        Ratio("It takes at most 2.1 times the time", "trec", "MoReDrop", "Dropout", 2.1),
        Ratio("MoReDropL takes at most 1.1 times", "cifar10", "MoReDropL", "Untouched", 1.1),
    ],
    "unidrop": [
        Gain("UniDrop improves translation", "multi30k", "UniDrop", "Dropout"),
        *(
            Gain(f"So does {part.lower()} alone", "translation", part, "Dropout")
            for part in ("Feature dropout", "Structure dropout", "Data dropout")
        ),
        Gain("UniDrop beats feature dropout alone", "translation", "UniDrop", "Feature dropout"),
        *_in_fine_tuning("UniDrop improves classification", "UniDrop"),
        *(
            Ratio("It takes at most 1.1 times the time", study, "UniDrop", "Dropout", 1.1)
            for study in ("multi30k", "trec")
        ),
    ],
    "variants": [
        Gain(f"{change} improves on UniDrop", study, method, against)
        for change, study, method, against in (
            ("Adding R-Drop", "multi30k", "UniDrop + R-Drop", "UniDrop"),
            ("Adding SimCut", "translation", "UniDrop + SimCut", "UniDrop"),
            ("Adding MoReDrop", "translation", "UniDrop + MoReDrop", "UniDrop"),
            ("LayerDrop in the decoder only", "multi30k", "UniDrop", "Default UniDrop"),
        )
    ],
}
