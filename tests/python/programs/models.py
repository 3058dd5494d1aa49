"""Loops of kinds that the benchmark lacks, written as a user of PyTorch writes them."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Categorical, MultivariateNormal

import finegrad


@dataclass
class Particle:
    position: torch.Tensor
    velocity: torch.Tensor


class Particles(nn.Module):
    def __init__(self):
        super().__init__()
        self.stiffness = nn.Parameter(torch.tensor(2.0))
        self.drag = nn.Parameter(torch.tensor(0.1))

    def batch(self):
        return 0.3 * torch.rand(4, 2), torch.randn(4, 2)

    def forward(self, positions, velocities):
        particles = [Particle(*state) for state in zip(positions, velocities)]
        for _ in range(5):
            forces = [torch.tensor([0.0, -9.8]) - self.drag * p.velocity for p in particles]
            for i, p in enumerate(particles):
                for j, q in enumerate(particles[:i]):
                    gap = p.position - q.position
                    push = self.stiffness * F.relu(0.4 - gap.norm()) * F.normalize(gap, dim=0)
                    forces[i], forces[j] = forces[i] + push, forces[j] - push
            for p, force in zip(particles, forces):
                p.velocity = p.velocity + 0.05 * force + 0.01 * torch.randn_like(p.velocity)
                p.position = p.position + 0.05 * p.velocity
                p.velocity = torch.where(p.position < 0, -0.9 * p.velocity, p.velocity)
        return torch.stack([p.position for p in particles]).square().mean()


class HiddenMarkov(nn.Module):
    def __init__(self):
        super().__init__()
        self.start = nn.Parameter(torch.randn(3))
        self.moves = nn.Parameter(torch.randn(3, 3))
        self.means = nn.Parameter(torch.randn(3, 2))
        self.spreads = nn.Parameter(torch.zeros(3, 2))

    def batch(self):
        return (torch.randn(2, 6, 2),)

    def forward(self, sequences):
        moves = self.moves.log_softmax(-1)
        emission = MultivariateNormal(self.means, torch.diag_embed(self.spreads.exp()))
        total = 0
        for first, *rest in sequences:
            alpha = Categorical(logits=self.start).logits + emission.log_prob(first)
            for x in rest:
                arrivals = [torch.logsumexp(alpha + moves[:, j], 0) for j in range(3)]
                alpha = torch.stack(arrivals) + emission.log_prob(x)
            total = total - alpha.logsumexp(0)
        return total


def march(eye, direction, centres, radii):
    depth = torch.tensor(0.0)
    for _ in range(4):
        distance = ((eye + depth * direction - centres).norm(dim=1) - radii).min()
        if distance < 0.05 or depth > 6:
            break
        depth = depth + distance
    return torch.exp(-0.3 * depth)


class RayMarcher(nn.Module):
    def __init__(self):
        super().__init__()
        self.centres = nn.Parameter(torch.tensor([[0.0, 0.0, 3.0], [1.0, 0.5, 4.0]]))
        self.radii = nn.Parameter(torch.tensor([1.0, 0.7]))
        self.march = march

    def batch(self):
        return 0.3 * torch.randn(3), torch.rand(5, 5)

    def forward(self, eye, target):
        image = torch.zeros(5, 5)
        for i in range(5):
            for j in range(5):
                direction = F.normalize(torch.tensor([j / 4 - 0.5, i / 4 - 0.5, 1.0]), dim=0)
                image[i, j] = self.march(eye, direction, self.centres, self.radii)
        return F.mse_loss(image, target)


def with_rays_as_regions(model):
    model.march = finegrad.jit(march)
    return model


class SortedBeams(nn.Module):
    """The expected error of the beams, which are Python tuples in a sorted list."""

    def __init__(self):
        super().__init__()
        self.embed, self.cell, self.score = nn.Embedding(6, 4), nn.GRUCell(4, 4), nn.Linear(4, 6)

    def batch(self):
        return 3 * torch.randn(4), torch.randint(6, (4,))

    def forward(self, state, gold):
        beams = [(torch.tensor(0.0), [0], state)]
        for _ in gold:
            candidates = []
            for total, words, before in beams:
                after = self.cell(self.embed(torch.tensor(words[-1])), before)
                for score, word in zip(*self.score(after).log_softmax(-1).topk(3)):
                    candidates.append((total + score, [*words, word.item()], after))
            beams = sorted(candidates, key=lambda beam: -beam[0].item())[:3]
        errors = torch.stack(
            [(torch.tensor(words[1:]) - gold).abs().sum() for _, words, _ in beams]
        )
        return (torch.stack([beam[0] for beam in beams]).softmax(0) * errors).sum()


class StackedBeams(SortedBeams):
    """The same search, with the beams in tensors."""

    def forward(self, state, gold):
        states, totals, words = state[None], torch.zeros(1), torch.zeros(1, 1, dtype=torch.long)
        for _ in gold:
            states = self.cell(self.embed(words[:, -1]), states)
            totals, best = (totals[:, None] + self.score(states).log_softmax(-1)).view(-1).topk(3)
            states = states[best // 6]
            words = torch.cat([words[best // 6], best[:, None] % 6], 1)
        return (totals.softmax(0) * (words[:, 1:] - gold).abs().sum(1)).sum()


class Automaton(nn.Module):
    def __init__(self):
        super().__init__()
        self.perceive = nn.Conv2d(2, 6, 3, groups=2)
        self.rule = nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Dropout(0.1), nn.Linear(8, 2))

    def batch(self):
        return torch.randn(2, 4, 4), torch.randn(4, 4)

    def forward(self, grid, target):
        for _ in range(3):
            seen = self.perceive(F.pad(grid, (1, 1, 1, 1), mode="circular"))
            grid = grid.clone()
            for i in range(4):
                for j in range(4):
                    grid[:, i, j] += self.rule(seen[:, i, j]) * (torch.rand(()) < 0.5)
            grid = grid * (F.max_pool2d(grid[1:], 3, 1, 1) > 0.1)
        return F.mse_loss(grid[0], target)
