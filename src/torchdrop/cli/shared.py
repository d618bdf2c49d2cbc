"""The flags that ``train`` and ``compare`` share, which reach each as one ``Settings``."""

from collections.abc import Callable
from functools import wraps
from inspect import Parameter, Signature, signature
from typing import Any

import typer

from torchdrop.cli import options
from torchdrop.cli.config import overruled
from torchdrop.settings import Settings


def with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Give ``command(ctx, settings, ...)`` the shared flags, around its own."""
    shared = list(signature(_settings).parameters.values())
    own = list(signature(command).parameters.values())[2:]

    @wraps(command)
    def flagged(**values: Any) -> None:
        settings = _settings(**{flag.name: values[flag.name] for flag in shared})
        command(values["ctx"], settings, **{flag.name: values[flag.name] for flag in own})

    flags = [f.replace(kind=Parameter.KEYWORD_ONLY) for f in (*shared[:5], *own, *shared[5:])]
    flagged.__signature__ = Signature(flags)  # type: ignore[attr-defined]
    flagged.__annotations__ = {flag.name: flag.annotation for flag in flags}
    return flagged


def _settings(
    ctx: typer.Context,
    model: options.Model,
    train: options.Train,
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
    split_seed: options.SplitSeed = None,
    eval_every: options.EvalEvery = None,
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
    preset: options.Preset = None,
) -> Settings:
    return Settings(
        model=model,
        train=train,
        method="default",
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
        split_seed=split_seed,
        eval_every=eval_every,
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


def _one_or_more(values: list[Any] | None) -> Any:
    return (values[0] if len(values) == 1 else tuple(values)) if values else None
