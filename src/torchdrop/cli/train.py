"""``torchdrop train``."""

from pathlib import Path
from typing import Any

from torchdrop.cli import options
from torchdrop.cli.stops import explain_stops
from torchdrop.study.settings import Settings


def train(
    model: options.Model,
    train: options.Train,
    method: options.Method,
    out: options.Out,
    eval: options.Eval = None,
    test: options.Test = None,
    text: options.Text = None,
    label: options.Label = None,
    task: options.Task = None,
    metric: options.Metric = None,
    epochs: options.Epochs = None,
    max_steps: options.MaxSteps = None,
    lr: options.Lr = None,
    batch_size: options.BatchSize = None,
    accumulate: options.Accumulate = 1,
    max_length: options.MaxLength = None,
    limit: options.Limit = None,
    seed: options.Seed = 0,
    precision: options.Precision = "auto",
    class_weight: options.ClassWeight = None,
    keep: options.Keep = "last",
    config: options.Config = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Train a model on your text or images, with a regulariser."""
    settings = Settings(
        model=model,
        train=train,
        method=method,
        eval=eval,
        test=test,
        text=tuple(text or ()),
        label=label,
        task=task,
        metric=metric,
        epochs=epochs,
        max_steps=max_steps,
        lr=lr,
        batch_size=batch_size,
        accumulate=accumulate,
        max_length=max_length,
        limit=limit,
        seed=seed,
        precision=precision,
        class_weight=class_weight,
        keep=keep,
    )
    with explain_stops(out):
        from torchdrop.cli.terminal import terminal
        from torchdrop.study.run import run

        with terminal() as reporter:
            result = run(settings, out, overwrite=overwrite, reporter=reporter)
    _print_summary(result, out)


def _print_summary(result: dict[str, Any], out: Path) -> None:
    print()
    for split, scores in (("Eval", result["metrics"]), ("Test", result["test_metrics"])):
        if scores:
            names = sorted(scores, key=lambda name: name != result["metric"])
            shown = ("undefined" if scores[n] is None else f"{scores[n]:.4f}" for n in names)
            print(f"{split:<9}", ", ".join(map(" ".join, zip(names, shown, strict=True))))
    if result["settings"]["keep"] == "best":
        print(
            f"{'Kept':<9} step {result['kept_step']:,} of {result['steps']:,}, "
            "chosen on eval, which flatters the eval score"
        )
    print(f"{'Time':<9} {result['seconds']:,.0f} s")
    print(f"{'Saved':<9} {out}")
