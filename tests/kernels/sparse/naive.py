"""The op and both methods in float64, token by token, sharing no code with the package."""

import itertools
import math

import torch


def blocks(grid, shape):
    """Each block's tokens."""
    tokens = torch.arange(math.prod(grid)).view(grid)
    corners = itertools.product(*(range(0, length, side) for length, side in zip(grid, shape, strict=True)))
    return [tokens[t : t + shape[0], y : y + shape[1], x : x + shape[2]].flatten() for t, y, x in corners]


def attention(q, k, v, kept, grid, queries, keys):
    query_blocks, key_blocks = blocks(grid, queries), blocks(grid, keys)
    mask = torch.zeros(q.shape[0], q.shape[2], q.shape[1], q.shape[1], dtype=torch.bool)
    for sample, head, row, column in itertools.product(*map(range, kept.shape)):
        if 0 <= (block := int(kept[sample, head, row, column])) < len(key_blocks):
            mask[sample, head, query_blocks[row][:, None], key_blocks[block]] = True
    weights = (torch.einsum("bqhd,bkhd->bhqk", q, k) / q.shape[-1] ** 0.5).exp() * mask.to(q.device)
    return torch.einsum("bhqk,bkhd->bqhd", weights / weights.sum(-1, keepdim=True).clamp(min=1e-100), v)


def means(x, grid, shape):
    return torch.stack([x[:, tokens].mean(1) for tokens in blocks(grid, shape)], 2)


def vsa(q, k, v, gate, grid, top):
    tile = (4, 4, 4)
    scores = means(q, grid, tile) @ means(k, grid, tile).mT / q.shape[-1] ** 0.5
    coarse, spread = scores.softmax(-1) @ means(v, grid, tile), torch.zeros_like(q)
    for number, tokens in enumerate(blocks(grid, tile)):
        spread[:, tokens] = coarse[:, None, :, number]
    return attention(q, k, v, scores.topk(top).indices, grid, tile, tile) + gate * spread


def sla(q, k, v, weight, bias, top):
    grid, queries, keys = (q.shape[1], 1, 1), (128, 1, 1), (64, 1, 1)
    kept = (means(q, grid, queries) @ means(k - k.mean(1, keepdim=True), grid, keys).mT).topk(top).indices
    similarity = torch.einsum("bqhd,bkhd->bqhk", q.softmax(-1), k.softmax(-1))
    linear = torch.einsum("bqhk,bkhd->bqhd", similarity, v) / (1e-5 + similarity.sum(-1, keepdim=True))
    return attention(q, k, v, kept, grid, queries, keys) + linear @ weight.T + bias
