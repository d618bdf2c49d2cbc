"""UniDrop on the built-in translators, against a Transformer that is written out in full.

Its layers drop where fairseq's do, and at the four positions that the paper adds.
"""

import itertools
import math

import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

import torchdrop as td
from torchdrop.extend import masks
from torchdrop.tasks.translation.scratch import TRANSFORMERS, build_transformer

RESIDUAL, FEATURE, STRUCTURE, DATA, KEEP = 0.3, 0.1, 0.4, 0.35, 0.25
LAYERS, HEADS = 2, 4


def chosen(shape, p, device=None):
    """One fixed draw for each shape and rate, so that the order of draws does not matter."""
    return torch.rand(tuple(shape), generator=torch.Generator().manual_seed(sum(shape))) < p


def drop(x, p):
    return x * ~chosen(x.shape, p) / (1 - p)


def attend(block, x, memory, is_hidden):
    q, k, v = (
        drop(projected, FEATURE).unflatten(-1, (HEADS, -1)).transpose(1, 2)
        for projected in (block.q_proj(x), block.k_proj(memory), block.v_proj(memory))
    )
    scores = (q @ k.mT / math.sqrt(q.shape[-1])).masked_fill(is_hidden, -math.inf)
    return block.out_proj((drop(scores.softmax(-1), FEATURE) @ v).transpose(1, 2).flatten(2))


def run_layer(layer, x, is_hidden, memory, is_padding, norm_first):
    def add(x, norm, branch):
        if norm_first:
            return x + drop(branch(norm(x)), RESIDUAL)
        return norm(x + drop(branch(x), RESIDUAL))

    x = add(x, layer.self_attn_layer_norm, lambda h: attend(layer.self_attn, h, h, is_hidden))
    if memory is not None:
        cross = layer.encoder_attn
        x = add(x, layer.encoder_attn_layer_norm, lambda h: attend(cross, h, memory, is_padding))
    return add(x, layer.final_layer_norm, lambda h: layer.fc2(drop(layer.fc1(h).relu(), FEATURE)))


def run_stack(stack, embedded, kept, is_hidden, memory=None, is_padding=None):
    _, length, width = embedded.shape
    norm_first = hasattr(stack, "layer_norm")
    x = drop(embedded * math.sqrt(width) + stack.embed_positions.weight[:length], RESIDUAL)
    for layer in itertools.compress(stack.layers, kept):
        x = run_layer(layer, x, is_hidden, memory, is_padding, norm_first)
    return stack.layer_norm(x) if norm_first else x


def dropped_tokens(ids, special):
    is_touched = chosen((len(ids), 1), 1 - KEEP)
    dropped = is_touched & chosen(ids.shape, DATA) & ~torch.isin(ids, special)
    assert dropped.any()
    return dropped


def written_out_loss(model, source, labels, kept):
    pad, end = model.config.pad_token_id, model.config.eos_token_id
    special, table = torch.tensor([pad, end]), model.lm_head.weight
    rows = [row[~gone] for row, gone in zip(source, dropped_tokens(source, special), strict=True)]
    source = pad_sequence([*rows, source[0]], batch_first=True, padding_value=pad)[:-1]
    is_padding = source.eq(pad)[:, None, None]
    memory = run_stack(model.model.encoder, table[source], kept[:LAYERS], is_padding)

    before = torch.cat([torch.full((len(labels), 1), end), labels[:, :-1]], 1)
    gone = dropped_tokens(before, special) & (before != before[:, -1:])
    is_later = torch.ones(before.shape[1], before.shape[1], dtype=torch.bool).triu(1)
    embedded = table[before] * ~gone[..., None]
    x = run_stack(model.model.decoder, embedded, kept[LAYERS:], is_later, memory, is_padding)
    return cross_entropy((drop(x, FEATURE) @ table.T).flatten(0, 1), labels.flatten())


@pytest.mark.parametrize("name", ["scratch/transformer", "scratch/transformer-iwslt"])
def test_a_step_is_that_of_the_written_out_transformer(name, monkeypatch):
    small = TRANSFORMERS[name]._replace(width=16, layers=LAYERS, heads=HEADS, inner=24)
    monkeypatch.setitem(TRANSFORMERS, name, small)
    monkeypatch.setattr(masks, "bernoulli", chosen)
    monkeypatch.setattr(masks, "keep_mask", lambda *draw: (~chosen(*draw)).view(torch.uint8))
    monkeypatch.setattr(torch._VF, "dropout", lambda x, p, training: drop(x, p * training))
    torch.manual_seed(0)
    model, tokenizer, _ = build_transformer(name, ["a b c d e f g h i j k l"], None)
    model.set_attn_implementation("eager")
    source, labels = (torch.randint(4, len(tokenizer), (6, length)) for length in (9, 7))
    source[:, 0], source[:, -1] = tokenizer.eos_token_id, tokenizer.eos_token_id
    with torch.no_grad():
        possible = {
            kept: written_out_loss(model, source, labels, kept).item()
            for kept in itertools.product([False, True], repeat=2 * LAYERS)
        }

    method = td.UniDrop(FEATURE, structure=STRUCTURE, data=DATA, keep=KEEP)
    td.apply(model.train(), td.Dropout(RESIDUAL), method)
    seen = []
    for _ in range(50):
        loss = model(input_ids=source, attention_mask=torch.ones_like(source), labels=labels).loss
        seen.append(min(possible, key=lambda kept: abs(possible[kept] - loss.item())))
        assert loss.item() == pytest.approx(possible[seen[-1]], abs=1e-5)
    assert 1 - torch.tensor(seen).float().mean() == pytest.approx(STRUCTURE, abs=0.1)
