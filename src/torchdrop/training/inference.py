"""Runs a model over rows without a Trainer, as is needed before it has been trained.

A Trainer that predicts marks the model as prepared. Accelerate would then leave it unwrapped in
training, with no averaging of gradients over processes and no mixed precision.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.utils.data import DataLoader
from transformers import EvalPrediction
from transformers.trainer_pt_utils import EvalLoopContainer

from torchdrop.errors import DivergedError
from torchdrop.training.setup import Setup


@torch.no_grad()
def predict_plainly(setup: Setup, rows: Any) -> EvalPrediction:
    """Return what the Trainer's prediction would hold. The model is left in eval mode."""
    task_model = setup.task_model
    model = task_model.model.to(setup.device).eval()
    outputs, labels = EvalLoopContainer(), EvalLoopContainer()
    # With a generator of its own, the loader leaves the stream of the dropout masks alone.
    for batch in DataLoader(
        rows, setup.eval_batch_size, collate_fn=task_model.collate, generator=torch.Generator()
    ):
        batch = {name: value.to(model.device) for name, value in batch.items()}
        logits = model(**batch).logits.float()
        if not logits.isfinite().all():
            raise DivergedError("The model's outputs turned", 0)
        outputs.add((task_model.generate(batch, True) if task_model.generates else logits).cpu())
        labels.add(batch["labels"].cpu())
    return EvalPrediction(outputs.get_arrays(), labels.get_arrays())
