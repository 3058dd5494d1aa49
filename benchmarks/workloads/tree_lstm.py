"""A child-sum Tree-LSTM that recurses over a different parse tree for every sentence."""

import random
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import nn

from .workload import Workload

WORDS, WIDTH, LABELS = 200, 24, 5


@dataclass
class Node:
    word: int
    label: int
    children: list = field(default_factory=list)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(WORDS, WIDTH)
        self.gates = nn.Linear(2 * WIDTH, 3 * WIDTH)
        self.forget = nn.Linear(2 * WIDTH, WIDTH)
        self.classify = nn.Linear(WIDTH, LABELS)

    def forward(self, node, losses):
        x = self.embed(torch.tensor([node.word]))
        below = [self(child, losses) for child in node.children]
        pooled = sum(h for h, _ in below) if below else x.new_zeros(1, WIDTH)
        write, show, fresh = self.gates(torch.cat([x, pooled], dim=1)).chunk(3, dim=1)
        memory = torch.sigmoid(write) * torch.tanh(fresh)
        for h, c in below:
            memory = memory + torch.sigmoid(self.forget(torch.cat([x, h], dim=1))) * c
        hidden = torch.sigmoid(show) * torch.tanh(memory)
        losses.append(F.cross_entropy(self.classify(hidden), torch.LongTensor([node.label])))
        return hidden, memory


def build(scale: int = 1) -> Workload:
    torch.manual_seed(0)
    encoder = Encoder()

    def loops(trees):
        per_tree = []
        for root in trees:
            losses = []
            encoder(root, losses)
            per_tree.append(sum(losses) / len(losses))
        return torch.stack(per_tree)

    def inputs(seed):
        rng = random.Random(seed)
        trees = []
        for _ in range(20 * scale):
            size = rng.randint(8, 30)
            nodes = [Node(rng.randrange(WORDS), rng.randrange(LABELS)) for _ in range(size)]
            for k in range(1, size):
                nodes[rng.randrange(max(0, k - 5), k)].children.append(nodes[k])
            trees.append(nodes[0])
        return (trees,)

    return Workload(loops, inputs, list(encoder.parameters()))
