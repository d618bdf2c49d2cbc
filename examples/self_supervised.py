"""Contrastive learning on digits under MoReDrop, through handle.loss.

It shows how to wire it up. It makes no comparison, and so claims no gain.
"""

from functools import partial

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from sklearn.neighbors import KNeighborsClassifier
from torch import nn

import torchdrop as td

torch.manual_seed(0)
digits = load_digits()
images = torch.tensor(digits.data, dtype=torch.float32) / 16

encoder = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Dropout(0.0), nn.Linear(256, 64))
model = nn.ModuleDict({"encoder": encoder, "projector": nn.Linear(64, 32)})
handle = td.apply(model, td.MoReDrop(p=0.2))
optimiser = torch.optim.AdamW(model.parameters(), lr=2e-3)


def augment(batch):
    return batch * (torch.rand_like(batch) > 0.2) + 0.2 * torch.randn_like(batch)


def contrastive_loss(first, second):
    a, b = (F.normalize(model.projector(model.encoder(view))) for view in (first, second))
    return F.cross_entropy(a @ b.T / 0.3, torch.arange(len(a)))


for epoch in range(15):
    for rows in torch.randperm(1400).split(128):
        # Drawn outside handle.loss, so that both passes see the same views and the gap
        # measures dropout alone.
        views = augment(images[rows]), augment(images[rows])
        loss = handle.loss(partial(contrastive_loss, *views))
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    print(f"epoch {epoch}: loss {handle.metrics['loss']:.3f}, gap {handle.metrics['gap']:.3f}")

model.eval()
with torch.no_grad():
    features = model.encoder(images)
neighbours = KNeighborsClassifier().fit(features[:1400], digits.target[:1400])
print(f"accuracy: {neighbours.score(features[1400:], digits.target[1400:]):.3f}")
