"""ComplEx embeddings of the KG (Trouillon et al., 2016), trained with PyG's class."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.nn import ComplEx

NUM_EPOCHS = 50
MAX_STEPS_PER_EPOCH = 8  # Larger KGs get larger batches, so the cost stays linear.
MIN_BATCH_SIZE = 4096
LEARNING_RATE = 0.02
WEIGHT_DECAY = 1e-6


def compute_complex_embeddings(
    triples: Tensor, num_nodes: int, channels: int, generator: torch.Generator
) -> Tensor:
    """Return [num_nodes, channels] real and imaginary parts, and 0 for a node without a triple."""
    device, num_triples = triples.device, triples.size(1)
    embeddings = torch.zeros(num_nodes, channels, device=device)
    if num_triples == 0:
        return embeddings
    nodes, (heads, tails) = triples[::2].unique(return_inverse=True)
    batch_size = max(math.ceil(num_triples / MAX_STEPS_PER_EPOCH), MIN_BATCH_SIZE)
    seed = int(torch.randint(2**62, (), generator=generator, device=generator.device))
    cuda_indices = [device.index] if device.type == "cuda" else []
    # PyG initialises and draws negatives from the global generators.
    with torch.random.fork_rng(cuda_indices, device_type="cuda"), torch.enable_grad():
        torch.default_generator.manual_seed(seed)
        for index in cuda_indices:
            torch.cuda.default_generators[index].manual_seed(seed)
        model = ComplEx(nodes.numel(), int(triples[1].max()) + 1, math.ceil(channels / 2))
        optimizer = torch.optim.Adam(
            model.to(device).parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True
        )
        for _ in range(NUM_EPOCHS):
            for batch in torch.randperm(num_triples, device=device).split(batch_size):
                model.loss(heads[batch], triples[1, batch], tails[batch]).backward()
                optimizer.step()
                optimizer.zero_grad()
    parts = torch.cat([model.node_emb.weight, model.node_emb_im.weight], dim=1).detach()
    return embeddings.index_copy_(0, nodes, F.normalize(parts[:, :channels]))
