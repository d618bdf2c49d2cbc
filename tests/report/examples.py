"""Made-up comparisons, in the form of comparison.json."""

import math
import random
import re
from collections import Counter
from statistics import mean, stdev

NUMBER = re.compile(r"(\w+)=([\d.]+)")
AWKWARD = [
    '<script>alert(1)</script> & <b id="x">',
    r"$\frac{1}{$ 50% a_b #1 ~^ {x} \input{y}",
    "[first] a|b `code` **bold** ![i](x.png)",
    "_hidden\x1b[31m\nline\u202e\udcff",
    "模型 モデル модель نموذج 🙂 é",
    "runs/" + "a-very-long-folder-name/" * 6 + "one",
    "runs/" + "a-very-long-folder-name/" * 6 + "two",
]


def comparison(methods, seeds=5, measured=True, **changes):
    rng = random.Random(0)
    arms = [_arm(method, seeds, measured, rng) for method in methods]
    for arm in arms[1:]:
        _compare(arm, arms[0])
    sizes = Counter(arm["family"] for arm in arms)
    for arm in arms:
        if sizes[arm["family"]] > 1:
            family = [other for other in arms if other["family"] == arm["family"]]
            arm["chosen"] = arm is max(family, key=lambda other: other["mean"])
    return {
        "format": 1,
        "metric": "accuracy",
        "lower_is_better": False,
        "baseline": methods[0],
        "recommended": max(arms, key=lambda arm: arm["mean"])["method"],
        "apply": "td.apply(model, td.UniDrop())",
        "reason": "It has the best mean.",
        "split": "test" if measured else None,
        "rows": 872 if measured else None,
        "seeds": list(range(seeds)),
        "confidence": 0.95,
        "comparisons": len(arms) - 1,
        "allows_for": ["seeds", "rows"] if measured else ["seeds"],
        "about": {"Model": "scratch/vit", "Train": "digits, 1,437 rows"} if measured else {},
        "notes": [],
        "failures": [],
        "per_class": None,
        "settings": {"epochs": 3, "text": ["a", "b"]} if measured else None,
        "versions": {"torch": "2.14"} if measured else None,
        "arms": arms,
    } | changes


def sweep(rates=(0.1, 0.2, 0.3), alphas=(0.5, 1)):
    return comparison(["none", *(f"moredrop:p={p},alpha={a}" for p in rates for a in alphas)])


def _arm(method, seeds, measured, rng):
    values = {name: float(number) for name, number in NUMBER.findall(method)}
    level = 0.85 + rng.gauss(0, 0.008) - 0.3 * (values.get("p", 0.25) - 0.25) ** 2
    scores = [level + rng.gauss(0, 0.004) for _ in range(seeds)]
    noise = 0 if method == "none" else rng.uniform(0.02, 0.2)
    measures = {
        "cost": 1.0 if method == "none" else rng.uniform(0.8, 2),
        "eval_mean": level + 0.004,
        "log_loss": rng.uniform(0.3, 0.5),
        "calibration_error": rng.uniform(0.01, 0.1),
        "shift": noise,
        "curves": _curves(level, noise),
    }
    return {
        "method": method,
        "scores": scores,
        "mean": mean(scores),
        "std": stdev(scores) if seeds > 1 else None,
        "verdict": "baseline",
        "family": NUMBER.sub(r"\1=*", method),
        "values": values,
        **dict.fromkeys(["difference", "interval", "advice", "chosen", "published"]),
        **(measures if measured else dict.fromkeys(measures)),
    }


def _curves(level, noise):
    steps = list(range(100, 1100, 100))
    dense = [0.05 + noise / 2 + math.exp(-step / 250) for step in steps]
    gap = [noise * (1 - math.exp(-step / 300)) for step in steps]
    return {
        "step": steps,
        "eval_score": [level - 0.3 * math.exp(-step / (150 + 500 * noise)) for step in steps],
        "eval_loss": [x + (0.3 - noise) * s / 1000 for x, s in zip(dense, steps, strict=True)],
        "dense_loss": dense,
        "sub_loss": [loss + more for loss, more in zip(dense, gap, strict=True)],
        "gap": gap,
    }


def _compare(arm, baseline):
    pairs = [ours - theirs for ours, theirs in zip(arm["scores"], baseline["scores"], strict=True)]
    arm.update(difference=mean(pairs), verdict="unclear")
    if len(pairs) > 1:
        half = 4 * stdev(pairs) / math.sqrt(len(pairs))
        arm["interval"] = [mean(pairs) - half, mean(pairs) + half]
        if half < abs(mean(pairs)):
            arm["verdict"] = "better" if mean(pairs) > 0 else "worse"
        else:
            needed = math.ceil(len(pairs) * (half / mean(pairs)) ** 2)
            arm["advice"] = f"about {needed} seeds would settle a difference of this size"
