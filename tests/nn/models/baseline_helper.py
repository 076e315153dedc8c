import torch

from pyg_kgrec.data.flatten import FlatGraph
from pyg_kgrec.nn import CollaborativeGraph, GraphSizes

NUM_USERS, NUM_ITEMS, NUM_SCORED_NODES = 4, 5, 9


def create_graph():
    """Return a graph with a user attribute, entity chains, a self-loop and an isolated entity."""
    interactions = [(0, 4), (0, 5), (0, 6), (1, 5), (1, 7), (2, 4), (2, 8)]
    triples = [(4, 1, 9), (5, 1, 9), (5, 2, 9), (5, 2, 10), (6, 1, 7), (9, 2, 11), (11, 1, 12)]
    triples += [(7, 2, 7), (1, 2, 10), (13, 1, 12)]
    head, relation, tail = torch.tensor([(u, 0, i) for u, i in interactions] + triples).t()
    sizes = GraphSizes(NUM_USERS, NUM_ITEMS, num_entities=6, num_relations=3)
    return CollaborativeGraph(FlatGraph.from_edges(sizes, torch.stack([head, tail]), relation))


def create_model(model_class, graph, **hyperparameters):
    """Return a float64 model in evaluation mode, with parameters of order 1."""
    model = model_class(graph.sizes, **{"embedding_dim": 6, "dropout": 0.0, **hyperparameters})
    generator = torch.Generator().manual_seed(0)
    for parameter in model.double().parameters():
        parameter.data.uniform_(-1, 1, generator=generator)
    return model.eval()


def mask_graph(graph):
    """Return a view without 3 interactions, among them all of user 2's."""
    return graph.mask_interactions(torch.tensor([1.0, 0, 1, 1, 1, 0, 0]))
