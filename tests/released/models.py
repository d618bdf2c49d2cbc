"""The models inside the stored pickles, and what is measured on them.

The pickles refer to these classes by name. Add to this file, but do not move or change a class.
"""

import torch
import torch.nn.functional as F
from torch import nn

WORDS, CLASSES = 12, 3


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, 4)
        layer = nn.TransformerEncoderLayer(4, 2, 6, dropout=0.0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.classifier = nn.Linear(4, CLASSES)

    def forward(self, ids):
        return self.classifier(self.encoder(self.embedding(ids)).mean(1))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(2, 2, 3, padding=1), nn.BatchNorm2d(2)

    def forward(self, x):
        return x + self.norm(self.conv(x))


class Image(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(1, 2, 3, padding=1)
        self.blocks = nn.Sequential(Block(), Block())
        self.classifier = nn.Linear(2, CLASSES)

    def forward(self, x):
        return self.classifier(self.blocks(self.stem(x)).relu().mean((2, 3)))


class Patches(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches = nn.Conv2d(1, 4, 2, stride=2)
        layer = nn.TransformerEncoderLayer(4, 2, 6, dropout=0.0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.classifier = nn.Linear(4, CLASSES)

    def forward(self, x):
        return self.classifier(self.encoder(self.patches(x).flatten(2).transpose(1, 2)).mean(1))


class HalfLabelled(nn.Sequential):
    """An MLP, whose batch has no label in every second row."""

    def __init__(self):
        super().__init__(*mlp())


def mlp(dropout=0.0):
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Dropout(dropout), nn.Linear(8, CLASSES))


def batch_for(model):
    """Return inputs and labels that do not depend on torch's random numbers."""
    waves, labels = torch.arange(6 * 64.0).sin(), torch.arange(6) % CLASSES
    if isinstance(model, Text):
        return (torch.arange(30) * 7 % WORDS).reshape(6, 5), labels
    if isinstance(model, Image | Patches):
        return waves.reshape(6, 1, 8, 8), labels
    if isinstance(model, HalfLabelled):
        labels[1::2] = -100
    return waves[:24].reshape(6, 4), labels


def train_step(model, has_loss_fn, seed):
    """Take one step of SGD, and return its loss."""
    x, labels = batch_for(model)
    torch.manual_seed(seed)
    model.train()
    loss = model(x, labels=labels).loss if has_loss_fn else F.cross_entropy(model(x), labels)
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    model.zero_grad()
    return loss.item()


def logits(model):
    with torch.no_grad():
        return model.eval()(batch_for(model)[0]).flatten().tolist()


def sites(listed):
    return [[site.method, site.kind, site.path, round(site.rate, 9)] for site in listed]


# Name: the model, the spec, and whether it is given a loss_fn.
PICKLES = {
    "noises": (mlp, "dropout:p=0.3+dropconnect", False),
    "none": (lambda: mlp(0.5), "none", False),
    "default": (mlp, "default", True),
    "unidrop": (Text, "unidrop+dropout:p=[0:0.1,1:0.5]", False),
    "drophead": (Text, "drophead:p=0.3+rdrop", True),
    "moredrop": (mlp, "moredrop:p=0.3", True),
    "single_pass": (mlp, "moredrop:p=0.3,single_pass=true", True),
    "moredropl": (mlp, "moredropl:p=0.3", True),
    "worstcasedrop": (mlp, "worstcasedrop:p=0.3", True),
    "fraternal": (mlp, "fraternal:p=0.3", True),
    "droppath": (Image, "droppath:p=0.3+dropblock:p=0.2,block_size=3", False),
    "cutout": (Image, "cutout+spatialdropout+eld", True),
}
LATER_PICKLES = {
    "mixout": (mlp, "mixout:p=0.5", False),
    "consistency": (HalfLabelled, "consistency:p=0.3,align=true", True),
    "patchdropout": (Patches, "patchdropout:p=0.5", False),
    "simcut": (Text, "simcut:p=0.3", True),
}
