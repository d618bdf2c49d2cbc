"""One run, from settings to a finished run folder. The cheapest checks come first."""

from __future__ import annotations

from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torchdrop.data.corpus import Corpus
from torchdrop.errors import DivergedError
from torchdrop.plugins import load_plugins
from torchdrop.settings import Settings
from torchdrop.tasks.registry import task_of
from torchdrop.training import distributed
from torchdrop.training.folder import RunFolder
from torchdrop.training.identity import (
    asks_for_another,
    differences,
    identity,
    left_to_the_run,
    resumed,
)
from torchdrop.training.inputs import describe_data, divide, read, resolve_metric
from torchdrop.training.reporter import Reporter
from torchdrop.training.unlabelled import check_method, uses_unlabelled

if TYPE_CHECKING:
    from torchdrop.training.session import Training, TrainingResult
    from torchdrop.training.setup import Setup


def run(
    settings: Settings,
    out: Path,
    *,
    overwrite: bool = False,
    reporter: Reporter | None = None,
    whole: Corpus | None = None,
    save_model: bool = True,
    pause: float | None = None,
) -> dict[str, Any]:
    """Train, or resume an unfinished run of the same settings and data.

    Under a launcher every process calls this, and only the first reports and writes.

    Args:
        out: The run folder.
        overwrite: Whether to replace a finished run, or an unfinished one of other settings.
        whole: What ``read`` returns for these settings, if the caller has it already.
        pause: The fewest seconds between two checkpoints. The default suits the model's size.

    Returns:
        The content of ``result.json``.

    Raises:
        TorchdropError: If the input is bad, or the run diverges.
    """
    reporter = reporter if reporter and distributed.is_writer() else Reporter()
    folder = RunFolder(out, overwrite)
    with distributed.process_group(), ExitStack() as held:
        with distributed.fail_together():
            if distributed.is_writer():
                held.enter_context(folder.claim())
        with distributed.fail_together():
            left, whole = left_to_the_run(settings, {}), whole or read(settings)
            settings, setup, loggers = _prepare_or_resume(settings, whole, folder, reporter)

        from torchdrop.training.session import Training

        with distributed.fail_together():
            training = Training(setup, reporter)
        with distributed.fail_together():
            if distributed.is_writer() and (
                note := folder.start(identity(settings, setup.corpus) | left)
            ):
                reporter.note(note)
        with distributed.fail_together():
            folder.check_shared()
        trained = _fit(training, folder, pause, loggers)

        from torchdrop.training.result import publish, result_of

        result = result_of(setup, trained, settings, whole)
        return (
            publish(folder, setup, trained, result, save_model)
            if distributed.is_writer()
            else dict(result)
        )


def _prepare_or_resume(
    given: Settings, whole: Corpus, folder: RunFolder, reporter: Reporter
) -> tuple[Settings, Setup, list[Any]]:
    """Prepare with the choices of the folder's unfinished run, unless it is to be replaced."""
    stored = folder.unfinished()
    kept = resumed(given, stored, whole, guess=not folder.overwrite)
    if not folder.overwrite or kept == given:
        return _prepare(kept, whole, folder.path, reporter)
    if not asks_for_another(kept, stored, divide(whole, kept)):
        settings, setup, loggers = _prepare(kept, whole, folder.path, reporter)
        if not differences(stored, identity(settings, setup.corpus)):
            return settings, setup, loggers
    return _prepare(given, whole, folder.path, reporter)


def _prepare(
    settings: Settings, whole: Corpus, out: Path, reporter: Reporter
) -> tuple[Settings, Setup, list[Any]]:
    """Check the input. Return the full settings, what the run trains with, and its loggers."""
    corpus = divide(whole, settings)
    describe_data(settings, corpus, reporter)
    settings = resolve_metric(settings, corpus)
    load_plugins(settings.plugin)
    check_method(settings)

    # Importing transformers takes seconds, which a typing mistake should not wait for.
    from torchdrop.training.loggers import make_loggers
    from torchdrop.training.setup import set_up

    loggers = make_loggers(settings.report_to, out)
    setup = set_up(settings, corpus, reporter)
    return settings.with_training(setup.settings), setup, loggers


def _fit(
    training: Training, folder: RunFolder, pause: float | None, loggers: list[Any]
) -> TrainingResult:
    try:
        describe_training(training.setup, training.reporter, len(training.handle.sites))
        if training.strength is not None:
            training.reporter.fact("Strength", f"{training.strength:.3g} times the method's rates")
        return training.fit(folder.checkpoints, pause, loggers)
    except DivergedError as error:
        if not distributed.is_writer():
            raise distributed.EchoedError(str(error)) from None
        folder.discard_checkpoints()  # the run is not worth resuming
        raise


def describe_training(setup: Setup, reporter: Reporter, sites: int = 0) -> None:
    """Report the model, the method with the number of ``sites`` where it acts, and the schedule."""
    settings, parameters = setup.settings, setup.task_model.model.num_parameters()
    reporter.fact("Model", f"{settings.model}, {parameters:,} parameters")
    if setup.probe is not None:
        more = ", unlabelled rows included" if setup.probe.head.used_unlabelled else ""
        reporter.fact("Head", f"a probe, fitted on the frozen model's features{more}")
    reporter.fact("Method", settings.method + (f", at {sites:,} sites" if sites else ""))
    size = (settings.batch_tokens or setup.batch_size) * settings.accumulate * distributed.count()
    update = f"up to {size:,} tokens" if settings.batch_tokens else f"{size} rows"
    if setup.unlabelled is not None and uses_unlabelled(settings.method):
        update += " and twice as many unlabelled"
    reporter.fact(
        "Training",
        f"{setup.steps:,} steps of {update} "
        f"({setup.steps / setup.steps_per_epoch:.3g} epochs), lr {settings.lr:g}, "
        f"{setup.device}, {settings.precision}"
        + (f", {distributed.count()} processes" if distributed.count() > 1 else ""),
    )
    for topic, text in task_of(setup.corpus).describe_settings(settings).items():
        reporter.fact(topic, text)
