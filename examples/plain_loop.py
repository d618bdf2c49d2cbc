"""A plain PyTorch loop, on a model that returns only logits."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

import torchdrop as td

torch.manual_seed(0)
digits = load_digits()
x, y = torch.tensor(digits.data, dtype=torch.float32) / 16, torch.tensor(digits.target)

model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Dropout(0.1), nn.Linear(256, 10))
handle = td.apply(model, td.MoReDrop(p=0.3), loss_fn=F.cross_entropy)
optimiser = torch.optim.AdamW(model.parameters(), lr=3e-3)

for epoch in range(10):
    for rows in torch.randperm(1400).split(64):
        loss = model(x[rows], labels=y[rows]).loss
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    print(f"epoch {epoch}:", ", ".join(f"{k} {v:.3f}" for k, v in handle.metrics.items()))

model.eval()
with torch.no_grad():
    print(f"accuracy: {(model(x[1400:]).argmax(-1) == y[1400:]).float().mean():.3f}")
