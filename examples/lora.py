"""LoRA fine-tuning of a causal language model under UniDrop and MoReDrop. Needs peft.

python examples/lora.py [MODEL]

It shows how to wire it up. It makes no comparison, and so claims no gain.
"""

import sys

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import torchdrop as td

name = sys.argv[1] if len(sys.argv) > 1 else "distilbert/distilgpt2"
torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(name)
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token


def batch_of(numbers):
    texts = [f"Ticket {n} is closed. Next up: ticket {n + 1}." for n in numbers]
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    return {**batch, "labels": batch.input_ids.masked_fill(batch.attention_mask == 0, -100)}


def held_out_loss():
    with torch.no_grad():
        return model.eval()(**batch_of(range(80, 84))).loss.item()


config = LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=32, target_modules="all-linear")
model = get_peft_model(AutoModelForCausalLM.from_pretrained(name), config)
td.apply(model, td.UniDrop(), td.MoReDrop())
optimiser = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=2e-3)

before = held_out_loss()
model.train()
for start in range(0, 24, 3):
    loss = model(**batch_of(range(start, start + 3))).loss
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()

after = held_out_loss()
print(f"held-out loss went from {before:.2f} to {after:.2f}")
print(f"share of the loss removed: {1 - after / before:.3f}")
