"""``torchdrop train``."""

from typing import Any

import typer

from torchdrop.cli import options
from torchdrop.cli.config import overruled
from torchdrop.cli.stops import explain_stops
from torchdrop.cli.summary import print_summary
from torchdrop.study import ranks
from torchdrop.study.settings import Settings


def train(
    ctx: typer.Context,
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
    optimizer: options.Optimizer = None,
    schedule: options.Schedule = None,
    warmup: options.Warmup = None,
    weight_decay: options.WeightDecay = None,
    label_smoothing: options.LabelSmoothing = None,
    batch_tokens: options.BatchTokens = None,
    source: options.Source = None,
    target: options.Target = None,
    prefix: options.Prefix = None,
    beams: options.Beams = None,
    vocab_size: options.VocabSize = None,
    bleu_tokenize: options.BleuTokenize = None,
    augment: options.Augment = None,
    image_size: options.ImageSize = None,
    workers: options.Workers = 0,
    trust_remote_code: options.TrustRemoteCode = False,
    config: options.Config = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Train a model on your text, images or translations, with a regulariser."""
    settings = Settings(
        model=model,
        train=train,
        method=method,
        eval=_one_or_more(eval),
        test=test,
        text=tuple(text or ()),
        label=_one_or_more(label),
        task=task,
        metric=metric,
        epochs=epochs,
        max_steps=None if overruled(ctx, "max_steps", "epochs") else max_steps,
        lr=lr,
        batch_size=None if overruled(ctx, "batch_size", "batch_tokens") else batch_size,
        accumulate=accumulate,
        max_length=max_length,
        limit=limit,
        seed=seed,
        precision=precision,
        class_weight=class_weight,
        keep=keep,
        optimizer=optimizer,
        schedule=schedule,
        warmup=warmup,
        weight_decay=weight_decay,
        label_smoothing=label_smoothing,
        batch_tokens=None if overruled(ctx, "batch_tokens", "batch_size") else batch_tokens,
        source=source,
        target=target,
        prefix=prefix,
        beams=beams,
        vocab_size=vocab_size,
        bleu_tokenize=bleu_tokenize,
        augment=tuple(name.strip() for names in augment or () for name in names.split(",")),
        image_size=image_size,
        workers=workers,
        trust_remote_code=trust_remote_code,
    )
    with explain_stops(out):
        from torchdrop.cli.terminal import terminal
        from torchdrop.study.run import run

        with terminal() as reporter:
            result = run(settings, out, overwrite=overwrite, reporter=reporter)
    if ranks.is_writer():
        print_summary(result, out)


def _one_or_more(values: list[Any] | None) -> Any:
    return (values[0] if len(values) == 1 else tuple(values)) if values else None
