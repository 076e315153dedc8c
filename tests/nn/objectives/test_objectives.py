import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from pyg_kgrec.data import split_interactions
from pyg_kgrec.nn import CollaborativeGraph, LightKG
from pyg_kgrec.nn.dropout import TableDropout
from pyg_kgrec.nn.models import linear_propagation
from pyg_kgrec.nn.models.base import Shard
from pyg_kgrec.nn.objectives import contrastive, masked_softmax
from pyg_kgrec.nn.objectives.bpr import BprSampler
from pyg_kgrec.nn.objectives.masked_softmax import MaskedSoftmax
from pyg_kgrec.training.presets import resolve_hyperparameters
from tests.graphs import DEVICES, create_dense_matrix, create_random_data, create_random_graph


def draw_factors(graph, generator):
    shapes = [(graph.sizes.num_users, 4), (graph.sizes.num_items, 4), (graph.sizes.num_items,)]
    return [
        torch.randn(s, generator=generator, device=graph.device).requires_grad_() for s in shapes
    ]


def compute_dense_softmax_loss(graph, factors, mask, exponent=0.0):
    user, item, bias = factors
    shape = (graph.sizes.num_users, graph.sizes.num_items)
    visible = create_dense_matrix(graph.interactions[:, mask == 1], shape).bool()
    hidden = create_dense_matrix(graph.interactions[:, mask == 0], shape).float()
    weight = hidden * graph.history_length.clamp(min=1).pow(-exponent).unsqueeze(1)
    log_probability = (user @ item.t() + bias).masked_fill(visible, -1e9).log_softmax(1)
    return -(weight * log_probability).sum() / weight.sum()


@pytest.mark.parametrize("device", DEVICES)
@given(
    st.integers(0, 999),
    st.sampled_from([20, 90, 900]),
    st.sampled_from([0, 0.5]),
    st.integers(1, 3),
)
def test_masked_softmax_equals_the_dense_loss(device, seed, num_rows, exponent, shard_count):
    graph = create_random_graph(device, num_users=70, num_rows=num_rows, seed=seed)
    generator = torch.Generator(device).manual_seed(seed)
    factors = draw_factors(graph, generator)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(masked_softmax, "CHUNK_LOGITS", {"cpu": 1, "cuda": 1})
        softmax = MaskedSoftmax(graph, num_rows // 4, graph.sizes.num_items, exponent)
    batch = next(softmax.sample_batches(generator))
    shards = [Shard(index, shard_count) for index in range(shard_count)]
    actual = sum(softmax.compute_loss(*factors, batch, shard) for shard in shards)
    expected = compute_dense_softmax_loss(graph, factors, batch[0], exponent)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(loss, factors) for loss in (actual, expected)))


@pytest.mark.parametrize("device", DEVICES)
def test_sampled_softmax_estimates_the_full_one(device):
    graph = create_random_graph(device, num_users=60, num_items=301, num_rows=6000)
    generator = torch.Generator(device).manual_seed(0)
    factors = [0.5 * factor for factor in draw_factors(graph, generator)]
    softmax = MaskedSoftmax(graph, 500, num_negatives=80)
    batches = list(softmax.sample_batches(generator))
    errors = [
        softmax.compute_loss(*factors, batch, Shard())
        - compute_dense_softmax_loss(graph, factors, batch[0])
        for batch in batches
    ]
    assert softmax.num_blocks > 1
    assert abs(sum(errors) / len(errors)) < 0.03
    assert torch.equal(sum(1 - batch[0] for batch in batches), graph.interaction_weight)


@pytest.mark.parametrize("protocol", ["transductive", "new-items"])
def test_negatives_are_exactly_the_training_items_outside_the_kept_history(protocol):
    split = split_interactions(create_random_data(num_rows=150), protocol, train_ratio=0.4)
    graph = CollaborativeGraph.from_hetero_data(split)
    ((users, _, negatives),) = BprSampler(graph, 10**6, 400)(torch.Generator().manual_seed(0))
    shape = (graph.sizes.num_users, graph.sizes.num_items)
    pairs = torch.stack([users.repeat_interleave(400), negatives.flatten()])
    expected = (1 - create_dense_matrix(graph.interactions, shape)) * graph.flat.training_item_mask
    assert torch.equal(create_dense_matrix(pairs, shape)[users], expected[users])


def test_bpr_batches_count_negatives_and_skip_users_with_every_item():
    graph = create_random_graph(num_users=40, num_items=3, num_rows=120)
    batches = list(BprSampler(graph, 25, 10)(torch.Generator()))
    assert batches[0][2].shape == (2, 10)
    expected_users = graph.interactions[0][graph.history_length[graph.interactions[0]] < 3]
    assert torch.equal(torch.cat([batch[0] for batch in batches]).sort().values, expected_users)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("max_table_bytes", [0, 2**20])
@pytest.mark.parametrize("max_edge_share", [0, 100])
def test_paper_loss_equals_the_published_equations(
    device, max_table_bytes, max_edge_share, monkeypatch
):
    monkeypatch.setattr(linear_propagation, "MAX_BATCH_EDGE_SHARE", max_edge_share)
    monkeypatch.setattr(contrastive, "MAX_TABLE_BYTES", max_table_bytes)
    monkeypatch.setattr(contrastive, "CPU_CHUNK_ROWS", 4)
    graph = create_random_graph(device)
    sizes, edge_index = graph.sizes, graph.edge_index
    overrides = {"beta_u": 1e-4, "beta_i": 1e-3, "dropout": 0.0, "num_negatives": 3}
    model = LightKG(sizes, **resolve_hyperparameters(LightKG, "paper", "lastfm", overrides)).to(
        device
    )
    (phase,) = model.get_training_phases(graph)
    batch = next(iter(phase.sample_batches(torch.Generator(device))))

    adjacency = create_dense_matrix(edge_index, (sizes.num_nodes,) * 2).float()
    scale = adjacency.sum(1).rsqrt().nan_to_num(posinf=0)
    norm = scale.outer(scale)
    scalars = model.conv.weight[graph.edge_type]
    layer = norm * torch.zeros_like(norm).index_put(tuple(edge_index.flip(0)), scalars, True)
    x = model.embedding
    output = (x + layer @ x + layer @ layer @ x) / 3
    users, positives = (
        batch[0].repeat_interleave(3),
        batch[1].repeat_interleave(3) + sizes.num_users,
    )
    negatives = batch[2].flatten() + sizes.num_users
    bpr = -F.logsigmoid((output[users] * (output[positives] - output[negatives])).sum(1)).mean()
    adjacency[:, sizes.get_node_slice("entity")] = 0
    similarity = (adjacency @ adjacency.t() + adjacency) * norm
    terms = (1 - norm) * ((1 - similarity) * (F.normalize(x) @ F.normalize(x).t()) / 0.6).exp()
    expected = (
        bpr + 1e-4 * terms[users][:, users].sum() + 1e-3 * terms[positives][:, negatives].sum()
    )

    actual = phase.compute_loss(batch, Shard())
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)
    gradients = (torch.autograd.grad(loss, (x, model.conv.weight)) for loss in (actual, expected))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-5)


def test_table_dropout_draws_a_new_unbiased_mask_in_training_only():
    dropout, x = TableDropout(0.25), torch.ones(500, 64)
    first, second = dropout(x), dropout(x)
    assert (first == 0).float().mean() == pytest.approx(0.25, abs=0.01)
    assert first.mean() == pytest.approx(1, abs=0.02)
    assert ((first == 0) & (second == 0)).float().mean() == pytest.approx(0.25**2, abs=0.01)
    assert dropout.eval()(x) is x
