"""Deep Q-learning on a grid under MoReDrop, through handle.loss.

The agent acts, and its targets come, from the dense network. Only the update sees noise.
It shows how to wire it up. It makes no comparison, and so claims no gain.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

import torchdrop as td

SIDE, GOAL, DISCOUNT = 4, 15, 0.8
MOVES = torch.tensor([[0, 1], [1, 0], [0, -1], [-1, 0]])
torch.manual_seed(0)

network = nn.Sequential(nn.Embedding(SIDE**2, 64), nn.ReLU(), nn.Dropout(0.0), nn.Linear(64, 4))
handle = td.apply(network, td.MoReDrop(p=0.05, alpha=0.5))
optimiser = torch.optim.AdamW(network.parameters(), lr=3e-3)


def move(states, actions):
    cells = torch.stack([states // SIDE, states % SIDE], dim=1) + MOVES[actions]
    return cells.clamp(0, SIDE - 1) @ torch.tensor([SIDE, 1])


def values(states):
    with torch.no_grad(), handle.dense():
        return network(states)


def td_error(states, actions, targets):
    return F.mse_loss(network(states).gather(1, actions[:, None])[:, 0], targets)


for _ in range(800):
    states = torch.randint(GOAL, (128,))
    explore = torch.rand(len(states)) < 0.5
    actions = torch.where(explore, torch.randint(4, states.shape), values(states).argmax(1))
    reached = move(states, actions)
    targets = torch.where(reached == GOAL, 1.0, DISCOUNT * values(reached).amax(1))
    loss = handle.loss(partial(td_error, states, actions, targets))
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()

states = torch.arange(GOAL)
for _ in range(2 * SIDE):
    states = torch.where(states == GOAL, states, move(states, values(states).argmax(1)))
print(f"share of starts that reach the goal: {(states == GOAL).float().mean():.3f}")
