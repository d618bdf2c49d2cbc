"""LoRA on a few instructions with TRL's SFTTrainer, and the held-out loss under each method.

python examples/lora.py instruction-data.json [--method SPEC ...] [--out DIR]

The file is a JSON array of objects with an instruction, an input and an output. Needs trl and peft.
"""

import argparse
import json
import random
import tempfile
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, set_seed
from trl import SFTConfig, SFTTrainer

import torchdrop as td
from torchdrop.study import compare

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path)
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--method", action="append", help="may repeat")
parser.add_argument("--rows", type=int, default=64, help="to train on")
parser.add_argument("--held-out", type=int, default=100, help="rows to score")
parser.add_argument("--epochs", type=int, default=4)
parser.add_argument("--seeds", type=int, default=3)
parser.add_argument("--out", help="a folder for the report, from which the runs also resume")
options = parser.parse_args()

# One row for each prompt, so that none is both trained on and held out.
answers = {
    f"{row['instruction']} {row['input']}".strip() + "\nAnswer:": f" {row['output']}"
    for row in json.loads(options.data.read_bytes())
}
rows = [{"prompt": prompt, "completion": answer} for prompt, answer in answers.items()]
random.Random(0).shuffle(rows)
held_out, train = rows[: options.held_out], rows[options.held_out :][: options.rows]
tokenizer = AutoTokenizer.from_pretrained(options.model)


@torch.no_grad()
def answer_loss(model, row):
    """The mean loss over the tokens of one answer."""
    ids = tokenizer(row["prompt"] + row["completion"], return_tensors="pt").input_ids
    labels = ids.clone()
    labels[:, : len(tokenizer(row["prompt"]).input_ids)] = -100
    return model(input_ids=ids.to(model.device), labels=labels.to(model.device)).loss.item()


def train_and_score(spec, seed):
    set_seed(seed)
    model = AutoModelForCausalLM.from_pretrained(options.model)
    td.apply(model, spec)  # the one line
    with tempfile.TemporaryDirectory() as folder:
        config = SFTConfig(
            folder,
            learning_rate=2e-3,
            num_train_epochs=options.epochs,
            seed=seed,
            bf16=False,
            gradient_checkpointing=False,
            save_strategy="no",
            disable_tqdm=True,
        )
        adapter = LoraConfig(task_type="CAUSAL_LM", lora_alpha=32, target_modules="all-linear")
        data = Dataset.from_list(train)
        trainer = SFTTrainer(
            model, config, train_dataset=data, processing_class=tokenizer, peft_config=adapter
        )
        trainer.train()
    return [answer_loss(trainer.model.eval(), row) for row in held_out]


methods = options.method or ["unidrop:structure=0", "moredrop", "rdrop"]
print(compare(train_and_score, methods, options.seeds, options.out, metric="held-out loss"))
