"""A grid detector's loss, visiting each labelled box and the cell and anchor that it falls in."""

import math

import torch
import torch.nn.functional as F

from .workload import Workload

GRID, CLASSES = 8, 6
ANCHORS = [(0.8, 1.1), (2.1, 1.4), (2.6, 3.3)]


def overlap(w, h, anchor):
    shared = min(w, anchor[0]) * min(h, anchor[1])
    return shared / (w * h + anchor[0] * anchor[1] - shared)


def build(scale: int = 1) -> Workload:
    images = 40 * scale

    def loops(head, labels):
        occupied = torch.zeros(head.shape[:4])
        loss, seen = 0, 0
        for b, boxes in enumerate(labels):
            if boxes.numel() == 0:
                continue
            for box in boxes:
                x, y = box[1] * GRID, box[2] * GRID
                w, h = box[3].item() * GRID, box[4].item() * GRID
                column, row = int(x), int(y)
                a = max(range(len(ANCHORS)), key=lambda k: overlap(w, h, ANCHORS[k]))
                if occupied[b, a, row, column] == 1:
                    continue
                occupied[b, a, row, column] = 1
                cell = head[b][a][row][column]
                size = torch.tensor([math.log(w / ANCHORS[a][0]), math.log(h / ANCHORS[a][1])])
                loss += (cell[0].sigmoid() - (x - column)) ** 2
                loss += (cell[1].sigmoid() - (y - row)) ** 2
                loss += (2 - w * h / GRID**2) * F.smooth_l1_loss(cell[2:4], size)
                loss += F.cross_entropy(cell[5:].unsqueeze(0), box[:1].long())
                seen += 1
        return loss / max(seen, 1) + F.binary_cross_entropy_with_logits(head[..., 4], occupied)

    def inputs(seed):
        g = torch.Generator().manual_seed(seed)
        head = torch.randn(images, len(ANCHORS), GRID, GRID, 5 + CLASSES, generator=g)
        labels = []
        for count in torch.randint(0, 16, (images,), generator=g).tolist():
            kind = torch.randint(0, CLASSES, (count, 1), generator=g).float()
            centre = torch.rand(count, 2, generator=g)
            size = 0.05 + 0.4 * torch.rand(count, 2, generator=g)
            labels.append(torch.cat([kind, centre, size], dim=1))
        return head.requires_grad_(), labels

    return Workload(loops, inputs)
