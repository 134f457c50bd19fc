"""Architectures of PyTorch Geometric, on graphs whose nodes and edges vary in number."""

from unittest import mock

import torch
from zoo_entry import Architecture

# It scripts two classes as it is imported, and the latest torch has no TorchScript.
with mock.patch.object(torch.jit, "script", lambda code: code, create=True):
    from torch_geometric import nn as geometric

FEATURES, USERS = 8, 200


def graph(rows, length):
    nodes = rows * length
    return torch.randn(nodes, FEATURES), torch.randint(nodes, (2, 3 * nodes + length))


class Pooled(torch.nn.Module):
    """A class for each graph of a batch."""

    def __init__(self):
        super().__init__()
        self.layers = geometric.GIN(FEATURES, 16, 2, 4)

    def forward(self, x, edges, owners):
        nodes = self.layers(x, edges)
        return geometric.global_mean_pool(nodes, owners) + geometric.global_max_pool(nodes, owners)


def graphs(rows, length):
    return *graph(rows, length), torch.arange(rows).repeat_interleave(length)


def interactions(rows, length):
    return torch.randint(USERS, (2, 8 * length)), torch.randint(USERS, (2, 4 * rows))


def entry(name, build, batch=graph, task="graphs"):
    return Architecture(name, "PyTorch Geometric", task, build, batch)


ARCHITECTURES = [
    entry("GCN", lambda: geometric.GCN(FEATURES, 16, 2, 4)),
    entry("GAT", lambda: geometric.GAT(FEATURES, 16, 2, 4, heads=2)),
    entry("GraphSAGE", lambda: geometric.GraphSAGE(FEATURES, 16, 2, 4)),
    entry("EdgeCNN", lambda: geometric.EdgeCNN(FEATURES, 16, 2, 4)),
    entry("GIN", Pooled, graphs),
    entry("LightGCN", lambda: geometric.LightGCN(USERS, 8, 2), interactions, "recommender"),
]
