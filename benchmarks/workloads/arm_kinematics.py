"""Marker errors along a jointed arm, with every 4x4 transform assembled from scalars."""

import torch

from .workload import Workload

AXES = "zyzyxyx"
PLANE = {"x": (1, 2), "y": (2, 0), "z": (0, 1)}


def build(scale: int = 1) -> Workload:
    frames = 60 * scale

    def loops(angles, bones, markers):
        errors = []
        for f in range(angles.shape[0]):
            pose = torch.eye(4)
            for j, axis in enumerate(AXES):
                u, v = PLANE[axis]
                joint = torch.eye(4)
                joint[u, u] = torch.cos(angles[f, j])
                joint[u, v] = -torch.sin(angles[f, j])
                joint[v, u] = torch.sin(angles[f, j])
                joint[v, v] = torch.cos(angles[f, j])
                joint[:3, 3] = bones[j]
                pose = torch.mm(pose, joint)
                errors.append(torch.norm(pose[:3, 3] - markers[f, j]))
        return torch.stack(errors).reshape(-1, len(AXES))

    cosine, sine = torch.zeros(2, len(AXES), 3, 3)
    for j, axis in enumerate(AXES):
        u, v = PLANE[axis]
        cosine[j, u, u] = cosine[j, v, v] = sine[j, v, u] = 1
        sine[j, u, v] = -1

    def vectorised(angles, bones, markers):
        a = angles[..., None, None]
        turns = torch.eye(3) - cosine + cosine * a.cos() + sine * a.sin()
        facing, reaches = torch.eye(3).expand(len(a), 3, 3), []
        for turn, bone in zip(turns.unbind(1), bones):
            reaches.append(facing @ bone)
            facing = facing @ turn
        return (torch.stack(reaches, dim=1).cumsum(1) - markers).norm(dim=-1)

    def inputs(seed):
        g = torch.Generator().manual_seed(seed)
        angles = torch.randn(frames, len(AXES), generator=g)
        bones = 0.3 * torch.randn(len(AXES), 3, generator=g)
        markers = torch.randn(frames, len(AXES), 3, generator=g)
        return angles.requires_grad_(), bones.requires_grad_(), markers

    return Workload(loops, inputs, vectorised=vectorised)
