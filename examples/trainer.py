"""A stock transformers Trainer, unchanged but for the one td.apply line.

python examples/trainer.py [SPEC]
"""

import sys
import tempfile

import torch
from sklearn.datasets import load_digits
from transformers import Trainer, TrainingArguments, ViTConfig, ViTForImageClassification, set_seed

import torchdrop as td

spec = sys.argv[1] if len(sys.argv) > 1 else "unidrop+moredrop"
set_seed(0)

digits = load_digits()
images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 8 - 1
rows = [{"pixel_values": x, "labels": int(y)} for x, y in zip(images, digits.target, strict=True)]
train, held_out = rows[:1400], rows[1400:]

config = ViTConfig(
    image_size=8,
    patch_size=4,
    num_channels=1,
    hidden_size=48,
    num_hidden_layers=2,
    num_attention_heads=4,
    intermediate_size=96,
    hidden_dropout_prob=0.1,
    num_labels=10,
)
model = ViTForImageClassification(config)

td.apply(model, spec)  # the one line

with tempfile.TemporaryDirectory() as folder:
    args = TrainingArguments(
        folder,
        num_train_epochs=5,
        per_device_train_batch_size=32,
        learning_rate=3e-3,
        save_strategy="no",
        disable_tqdm=True,
    )
    trainer = Trainer(model, args, train_dataset=train)
    trainer.train()
    predicted = trainer.predict(held_out)

print(f"accuracy: {(predicted.predictions.argmax(-1) == predicted.label_ids).mean():.3f}")
