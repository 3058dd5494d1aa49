"""A float64 Kalman filter's likelihood for a track whose missing readings are marked by NaN."""

import torch

from .workload import Workload


def build(scale: int = 1) -> Workload:
    steps, dtype = 400 * scale, torch.float64

    def loops(readings, motion, sensor, log_jitter, log_noise):
        mean = torch.zeros(4, 1, dtype=dtype)
        spread = torch.eye(4, dtype=dtype)
        scores = []
        for reading in readings:
            mean = motion @ mean
            spread = motion @ spread @ motion.T + torch.diag(log_jitter.exp())
            if torch.isnan(reading).any():
                continue
            miss = reading.unsqueeze(-1) - sensor @ mean
            expected = sensor @ spread @ sensor.T + torch.diag(log_noise.exp())
            gain = torch.linalg.solve(expected, sensor @ spread).T
            mean = mean + gain @ miss
            spread = (torch.eye(4, dtype=dtype) - gain @ sensor) @ spread
            distance = miss.T @ torch.inverse(expected) @ miss
            scores.append(distance.squeeze() + torch.logdet(expected))
        return 0.5 * torch.stack(scores).mean()

    def inputs(seed):
        g = torch.Generator().manual_seed(seed)

        def noise(*shape):
            return torch.randn(*shape, generator=g, dtype=dtype)

        readings = noise(steps, 2)
        readings[torch.rand(steps, generator=g) < 0.15] = float("nan")
        motion = 0.8 * torch.eye(4) + 0.2 * torch.diag(torch.ones(2), 2) + 0.02 * noise(4, 4)
        learned = motion, torch.eye(2, 4) + 0.1 * noise(2, 4), 0.2 * noise(4) - 2, 0.2 * noise(2)
        return readings, *(t.requires_grad_() for t in learned)

    return Workload(loops, inputs)
