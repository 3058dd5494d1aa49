"""A linear-chain CRF's negative log-likelihood, one word and one candidate tag at a time."""

import torch
from torch import nn

from .workload import Workload

TAGS, FEATURES = 9, 16


def stable_total(scores):
    peak = scores[scores.argmax().item()]
    return peak + (scores - peak).exp().sum().log()


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.emit = nn.Linear(FEATURES, TAGS)
        self.opening = nn.Parameter(torch.randn(TAGS))
        self.moves = nn.Parameter(torch.randn(TAGS, TAGS))  # [from, to]

    def forward(self, words, gold):
        emission = self.emit(words[0])
        reach = self.opening + emission
        path = reach[gold[0]]
        for t in range(1, len(words)):
            emission = self.emit(words[t])
            column = []
            for tag in range(TAGS):
                column.append(stable_total(reach + self.moves[:, tag] + emission[tag]).view(1))
            reach = torch.cat(column)
            path = path + self.moves[gold[t - 1], gold[t]] + emission[gold[t]]
        return stable_total(reach) - path


def build(scale: int = 1) -> Workload:
    batch, length = 6 * scale, 20
    torch.manual_seed(0)
    tagger = Tagger()

    def loops(sentences, tags):
        return torch.stack([tagger(words, gold) for words, gold in zip(sentences, tags)])

    def vectorised(sentences, tags):
        emission = tagger.emit(sentences)
        reach = tagger.opening + emission[:, 0]
        for step in emission[:, 1:].unbind(1):
            reach = (reach[:, :, None] + tagger.moves).logsumexp(1) + step
        path = emission.gather(2, tags[..., None]).sum((1, 2)) + tagger.opening[tags[:, 0]]
        return reach.logsumexp(1) - path - tagger.moves[tags[:, :-1], tags[:, 1:]].sum(1)

    def inputs(seed):
        g = torch.Generator().manual_seed(seed)
        sentences = torch.randn(batch, length, FEATURES, generator=g)
        return sentences.requires_grad_(), torch.randint(0, TAGS, (batch, length), generator=g)

    return Workload(loops, inputs, list(tagger.parameters()), vectorised)
