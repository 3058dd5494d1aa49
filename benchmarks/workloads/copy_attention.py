"""A pointer-generator's copy step: attention mass is added to the words it points at."""

import torch

from .workload import Workload


def build(scale: int = 1) -> Workload:
    batch, steps, source, vocabulary = 8 * scale, 20, 25, 2000

    def loops(generated, words, attention, gate):
        mixed = generated * gate
        for b in range(mixed.size(0)):
            for t in range(mixed.size(1)):
                for s in range(words.size(1)):
                    mixed[b][t][words[b][s]] += (1 - gate[b][t][0]) * attention[b][t][s]
        return mixed

    def vectorised(generated, words, attention, gate):
        index = words[:, None, :].expand_as(attention)
        return (generated * gate).scatter_add_(2, index, (1 - gate) * attention)

    def inputs(seed):
        g = torch.Generator().manual_seed(seed)
        generated = torch.randn(batch, steps, vocabulary, generator=g).softmax(-1)
        words = torch.randint(0, 60, (batch, source), generator=g) * 33  # words repeat
        attention = torch.randn(batch, steps, source, generator=g).softmax(-1)
        gate = torch.rand(batch, steps, 1, generator=g)
        return generated.requires_grad_(), words, attention.requires_grad_(), gate.requires_grad_()

    return Workload(loops, inputs, vectorised=vectorised)
