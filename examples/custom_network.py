"""Your own network and training loop around two of the layers, on a `HeteroData`."""

import torch
from torch_geometric.transforms import ToUndirected

from pyg_kgrec import load_dataset
from pyg_kgrec.data import split_interactions
from pyg_kgrec.nn import HeteroKGConv, KGINConv, LightKGConv

if __name__ == "__main__":
    torch.manual_seed(0)
    split = split_interactions(load_dataset("demo"))
    interactions = split["user", "interacts", "item"]
    data = ToUndirected()(split)  # The layers add no inverse edges.

    # Only entities have parameters: items get their vectors from the KG, and users from items.
    entity_table = torch.nn.Parameter(torch.randn(data["entity"].num_nodes, 32))
    num_relations = len(data.edge_types)
    convs = torch.nn.ModuleList(
        HeteroKGConv(conv, data.metadata())
        for conv in (KGINConv(32, num_relations), LightKGConv(num_relations))
    )

    def compute_scores() -> torch.Tensor:
        x_dict = {name: torch.zeros(data[name].num_nodes, 32) for name in ("user", "item")}
        x_dict["entity"] = entity_table
        for conv in convs:
            out_dict = conv(x_dict, data.edge_index_dict)
            x_dict = {name: x + out_dict[name] for name, x in x_dict.items()}
        return x_dict["user"] @ x_dict["item"].t()

    optimizer = torch.optim.Adam([entity_table, *convs.parameters()], lr=0.05)
    users, items = interactions.edge_index
    for _ in range(20):
        optimizer.zero_grad()
        loss = -compute_scores().log_softmax(1)[users, items].mean()
        loss.backward()
        optimizer.step()

    scores = compute_scores().detach()
    scores[users, items] = -torch.inf
    test_users, test_items = interactions.test_edge_index
    hits = scores.topk(30).indices[test_users] == test_items.unsqueeze(1)
    print(f"Test recall@30: {hits.any(1).float().mean():.3f}")
