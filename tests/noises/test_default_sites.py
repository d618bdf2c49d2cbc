"""Where ``Dropout`` acts in a model that has none of its own."""

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from torch_geometric import nn as graph
from torch_geometric.data import Data

import torchdrop as td
from tests.helpers import OBJECTIVES, assert_same, record_calls, step, zero_share


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.left, self.right = nn.Linear(8, 3), nn.Linear(6, 8), nn.Linear(6, 8)


class Graph(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.first, self.second, self.head = layer(6, 32), layer(32, 32), graph.Linear(32, 3)

    def forward(self, data):
        x = self.first(data.x, data.edge_index).tanh()
        return self.head(self.second(x, data.edge_index).tanh())


def mlp():
    return nn.Sequential(
        nn.Linear(6, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 3)
    )


def convolutions(*after):
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.ReLU(), *after)


def nodes():
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(200, 6, generator=generator)
    labels = x[:, :3].argmax(1).masked_fill(torch.arange(200) >= 150, -100)
    edges = torch.randint(200, (2, 100), generator=generator)
    return {"data": Data(x=x, edge_index=edges), "labels": labels}


@pytest.mark.parametrize(
    ("build", "paths"),
    [
        (mlp, ["2", "4"]),
        (lambda: convolutions(nn.Flatten(), nn.Linear(32, 9), nn.Linear(9, 3)), ["5", "6"]),
        (lambda: convolutions(nn.Conv2d(8, 3, 1)), ["4"]),
        (lambda: nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 3)), ["1"]),
        (torchvision.models.resnet18, ["fc"]),
        (Towers, ["head"]),
        (lambda: Graph(graph.GCNConv), ["second", "head"]),
    ],
)
def test_the_sites_are_the_hidden_layers_and_inspect_shows_them(build, paths):
    model = build()
    assert "hidden units" in td.inspect(model, td.Dropout(0.3))
    assert [site.path for site in td.apply(model, td.Dropout(0.3)).sites] == paths


def test_an_mlp_trains_as_if_it_were_written_with_dropout():
    model = mlp()
    written = nn.Sequential(*model[:2], nn.Dropout(), *model[2:4], nn.Dropout(), model[4])
    batch, steps = {"input": torch.randn(16, 6), "labels": torch.arange(16) % 3}, []
    for one in (model, written):
        with td.apply(one, td.MoReDrop(0.3), loss_fn=F.cross_entropy):
            loss, grads = step(one, batch)
        steps.append((loss, list(grads.values())))
    assert_same(*steps)


@pytest.mark.parametrize("layer", [graph.GCNConv, graph.SAGEConv, graph.GraphConv])
def test_a_graph_layer_gets_dropped_features(layer):
    model = Graph(layer)
    first, second = record_calls(model.first), record_calls(model.second)
    td.apply(model, td.Dropout(0.3))
    model(nodes()["data"])
    assert zero_share([first[0][0]]) == 0
    assert zero_share([second[0][0]]) == pytest.approx(0.3, abs=0.03)


def test_a_bipartite_graph_layer_gets_both_sides_dropped_and_its_edges_whole():
    model = Graph(graph.SAGEConv)
    model.forward = lambda data: model.head(model.second((x := model.first(*data), x), data[1]))
    calls, data = record_calls(model.second), nodes()["data"]
    td.apply(model, td.Dropout(0.3))
    model((data.x, data.edge_index))
    assert [zero_share([x]) for x in calls[0][0]] == pytest.approx([0.3, 0.3], abs=0.03)


@pytest.mark.parametrize("spec", [spec for spec in OBJECTIVES if "simcut" not in spec])
def test_a_graph_model_trains_under_each_objective(spec):
    torch.manual_seed(0)
    model, batch = Graph(graph.GCNConv), nodes()
    handle = td.apply(model, spec, loss_fn=F.cross_entropy)
    optimiser, before = torch.optim.Adam(model.parameters(), 0.02), model.eval()(**batch).loss
    for seed in range(15):
        step(model.train(), batch, seed)
        optimiser.step()
    assert model.eval()(**batch).loss < 0.8 * before
    assert handle.metrics.get("regularizer", handle.metrics.get("gap")) != 0


def test_a_target_still_means_that_modules_output():
    (site,) = td.apply(mlp(), td.Dropout(0.3, target="2")).sites
    assert (site.kind, site.path) == ("dropout", "2")
