"""The words that mark a column, a row or a cell. Names are matched as ``name_key`` reduces them."""

from __future__ import annotations

import re

from torchdrop.data import names

# Column names, in order of preference.
METHODS = ("method", "spec", "arm")
SEEDS = ("seed", "run")
SECONDS = ("seconds", "time", "time(s)", "secs", "runtime", "traintime", "trainruntime")
EVAL = ("evaluation", "eval", "validation", "valid", "val", "dev")

INDEX = re.compile(rf"{'|'.join(names.IDS)}|unnamed:\d+(\.\d+)?|level\d")
TOTAL = re.compile(r"((grand)?totals?|sum|average|mean):?")
SUMMARY = re.compile(
    rf"{TOTAL.pattern}|(avg|median|min|max|std|std?\.?dev|sd|sem?|standarddeviation|variance|count"
    r"|all|overall|diff|difference|delta)[.:]?"
)
NOT_A_SCORE = re.compile(r"notes?|comments?|remarks?|date|status|epochs?|steps?|lr|fold")
METRIC = re.compile(
    rf"({'|'.join(EVAL)}|test|train)?/?"
    r"(score|value|acc|accuracy|loss|f1(macro|micro)?|matthews|pearson|spearman|rmse|mae|bleu)"
)
FAILED = re.compile(
    r"(?i)-?nan|<?#?n/?a>?|null|none|missing|fail(ed|ure)?|error|crash(ed)?|diverged|oom|timeout"
    r"|[-\u2013\u2014]+|#(div/0|num|value|ref)!"
)
INFINITE = re.compile(r"(?i)[+\-\u2212]?(inf(inity)?|\u221e)")
