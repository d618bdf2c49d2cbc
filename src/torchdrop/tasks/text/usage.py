"""Writes the code with which a model card runs a text model."""

from __future__ import annotations

import inspect
from typing import Any

from torchdrop.tasks.text.batches import TextBatches, join

_USAGE = '''\
{imports}import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

folder = {folder!r}
tokenizer = AutoTokenizer.from_pretrained(folder{trust})
model = AutoModelForSequenceClassification.from_pretrained(folder{trust})
{helpers}

@torch.no_grad()
def predict(inputs):
    """Take a list of {inputs}."""
    texts = {texts}
    batch = tokenizer(
        texts, truncation=True, padding=True, return_attention_mask=True, return_tensors="pt"
    )
    logits = model({arguments}).logits
    {answer}
'''
_LOWER_CASE = """\
backend = tokenizer.backend_tokenizer
steps = [normalizers.Lowercase(), backend.normalizer]
backend.normalizer = normalizers.Sequence([step for step in steps if step is not None])
"""


def usage(batches: TextBatches, columns: int, config: Any, **fields: str) -> str:
    """Return the code. ``fields`` fills in ``folder``, ``trust`` and ``answer``."""
    prefix = f"{batches.prefix!r} + " if batches.prefix else ""
    imports, helpers, arguments = "", "", "**batch"
    if getattr(config, "lower_case", False):
        imports, helpers = "from tokenizers import normalizers\n", _LOWER_CASE
    if batches.joined:
        imports = f"from typing import Any, Sequence\n\n{imports}"
        helpers += f"\n\n{inspect.getsource(join)}"
        texts = f"[{prefix}join(tokenizer, {batches.prefix!r}, row) for row in inputs]"
    elif batches.apart:
        texts = f"[{prefix}text for pair in inputs for text in pair]"
        arguments = "batch.input_ids.unflatten(0, (-1, 2)), "
        arguments += "batch.attention_mask.unflatten(0, (-1, 2))"
    elif columns == 2:
        texts = f"[({prefix}first, {prefix}second) for first, second in inputs]"
    else:
        texts = f"[{prefix}text for text in inputs]" if prefix else "list(inputs)"
    return _USAGE.format(
        imports=imports,
        helpers=helpers,
        inputs="texts" if columns == 1 else f"rows, of {columns} texts each",
        texts=texts,
        arguments=arguments,
        **fields,
    )
