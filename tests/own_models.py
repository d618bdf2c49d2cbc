"""Models as users write them, with their own names."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.families import VOCAB


class Look(nn.Module):
    def __init__(self, width, fused):
        super().__init__()
        self.spread, self.gather, self.fused = (
            nn.Linear(width, 3 * width),
            nn.Linear(width, width),
            fused,
        )

    def forward(self, x):
        q, k, v = self.spread(x).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        if self.fused:
            rate = 0.1 if self.training else 0.0
            mixed = F.scaled_dot_product_attention(q, k, v, dropout_p=rate, is_causal=True)
        else:
            future = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)
            scores = (q @ k.mT * q.shape[-1] ** -0.5).masked_fill(future, -torch.inf)
            mixed = F.dropout(scores.softmax(-1), 0.1, self.training) @ v
        return F.dropout(self.gather(mixed.transpose(1, 2).flatten(2)), 0.1, self.training)


class Storey(nn.Module):
    def __init__(self, width, fused):
        super().__init__()
        self.before, self.between = nn.LayerNorm(width), nn.LayerNorm(width)
        self.look = Look(width, fused)
        self.grow, self.shrink = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        x = x + self.look(self.before(x))
        return x + self.shrink(F.dropout(F.gelu(self.grow(self.between(x))), 0.3, self.training))


class Gpt(nn.Module):
    def __init__(self, fused=False, width=16):
        super().__init__()
        self.letters, self.places = nn.Embedding(VOCAB, width), nn.Embedding(128, width)
        self.tower = nn.ModuleList(Storey(width, fused) for _ in range(3))
        self.guess = nn.Linear(width, VOCAB)

    def forward(self, idx, targets=None):
        x = self.letters(idx) + self.places(torch.arange(idx.shape[1]))
        for storey in self.tower:
            x = storey(x)
        logits = self.guess(x)
        return logits, None if targets is None else F.cross_entropy(logits.mT, targets)


class Translator(nn.Module):
    """``nn.Transformer`` as in torch's tutorial, with time on the first axis."""

    def __init__(self, dropout=0.1, batch_first=False):
        super().__init__()
        self.src_embedding, self.tgt_embedding = nn.Embedding(VOCAB, 16), nn.Embedding(VOCAB, 16)
        self.transformer = nn.Transformer(16, 2, 2, 2, 24, dropout, "gelu", batch_first=batch_first)
        self.generator = nn.Linear(16, VOCAB)

    def forward(self, src, tgt):
        return self.generator(self.transformer(self.src_embedding(src), self.tgt_embedding(tgt)))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCAB, 8)
        self.lstm = nn.LSTM(8, 16, num_layers=2, batch_first=True)
        self.out = nn.Linear(16, 3)

    def forward(self, ids):
        return self.out(self.lstm(self.embedding(ids))[0][:, -1])
