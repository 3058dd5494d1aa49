"""An actor-critic loss: one distribution object per step, and advantages kept as Python floats."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Categorical

from .workload import Workload

DISCOUNT, TRACE, CURIOSITY = 0.97, 0.9, 0.01


def build(scale: int = 1) -> Workload:
    steps, senses, choices = 250 * scale, 6, 4
    torch.manual_seed(0)
    body = nn.Sequential(nn.Linear(senses, 32), nn.Tanh())
    actor, critic = nn.Linear(32, choices), nn.Linear(32, 1)

    def loops(states, actions, rewards, done):
        memory = []
        for state, action in zip(states, actions):
            features = body(state)
            policy = Categorical(F.softmax(actor(features), dim=-1))
            memory.append((policy.log_prob(action), policy.entropy(), critic(features)))
        losses, advantage, ahead = [], 0.0, 0.0
        for t in reversed(range(len(memory))):
            log_prob, entropy, value = memory[t]
            if done[t]:
                advantage, ahead = 0.0, 0.0
            error = rewards[t].item() + DISCOUNT * ahead - value.item()
            advantage = error + DISCOUNT * TRACE * advantage
            ahead = value.item()
            fit = F.mse_loss(value, torch.tensor([advantage + ahead]))
            losses.insert(0, -log_prob * advantage - CURIOSITY * entropy + 0.5 * fit)
        return torch.stack(losses).mean()

    def vectorised(states, actions, rewards, done):
        features = body(states)
        policy, value = Categorical(logits=actor(features)), critic(features).squeeze(1)
        with torch.no_grad():
            error = rewards + DISCOUNT * F.pad(value[1:], (0, 1)) * ~done - value
            episode, clock = done.cumsum(0) - done.long(), torch.arange(len(done))
            decay = (DISCOUNT * TRACE) ** (clock - clock[:, None]).clamp(min=0)
            advantage = (decay.triu() * (episode == episode[:, None])) @ error
        fit = (value - (advantage + value.detach())) ** 2
        gain = policy.log_prob(actions) * advantage + CURIOSITY * policy.entropy()
        return (0.5 * fit - gain).mean()

    def inputs(seed):
        g = torch.Generator().manual_seed(seed)
        states = torch.randn(steps, senses, generator=g)
        actions = torch.randint(0, choices, (steps,), generator=g)
        rewards = torch.rand(steps, generator=g)
        return states, actions, rewards, torch.rand(steps, generator=g) < 0.04

    params = [*body.parameters(), *actor.parameters(), *critic.parameters()]
    return Workload(loops, inputs, params, vectorised)
