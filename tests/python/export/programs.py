"""Loops to export, each with a function from a seed to its arguments."""

import torch
import torch.nn.functional as F

from .agreement import randn

REGULAR, IRREGULAR, BY_PYTORCH, STOPPING = {}, {}, {}, {}


def indices(seed, size, *shape):
    return torch.randint(-size, size, shape, generator=torch.Generator().manual_seed(seed))


def takes(group, *kinds):
    """A kind is a shape, or a function from a seed to an argument."""

    def make(seed):
        return tuple(
            kind(seed + 10 * i) if callable(kind) else randn(*kind, seed=seed + 10 * i)
            for i, kind in enumerate(kinds)
        )

    def register(function):
        group[function.__name__] = function, make
        return function

    return register


@takes(REGULAR, (6, 9), (9, 7))
def dots(a, b):
    out = torch.zeros(6, 7, dtype=a.dtype)
    for i in range(6):
        for j in range(7):
            out[i, j] = a[i] @ b[:, j]
    return out


@takes(REGULAR, (40,), (5,))
def windows(x, kernel):
    return torch.stack([(x[i : i + 5] * kernel).sum() for i in range(0, 36, 2)])


@takes(REGULAR, (12, 14))
def stencil(u):
    out = u.clone()
    for i in range(1, 11):
        for j in range(1, 13):
            out[i, j] = u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1] - 4 * u[i, j]
    return out


@takes(REGULAR, (30,))
def ring(x):
    return torch.stack([x[(i + 1) % 30] - x[i - 1] for i in range(30)])


@takes(REGULAR, (9, 9))
def diagonals(m):
    return torch.stack([m[i, i] * m[i, 8 - i] * i for i in range(9)])


@takes(REGULAR, (20, 6))
def overlap_add(frames):
    out = torch.zeros(44, dtype=frames.dtype)
    for t in range(20):
        out[2 * t : 2 * t + 6] += frames[t]
    return out


@takes(REGULAR, (11, 3), (13, 3))
def distances(a, b):
    return torch.stack([torch.stack([(p - q).norm() for q in b]) for p in a])


@takes(REGULAR, (10, 4, 3), (7, 4))
def recurrence(xs, w):
    h, states = torch.zeros(4, 4, dtype=w.dtype), []
    for x in xs:
        h = torch.tanh(torch.cat([h, x], 1) @ w)
        states.append(h)
    return torch.stack(states), h.sum()


@takes(REGULAR, (5, 3, 4), (5, 4, 2))
def summed_products(a, b):
    return sum(a[i] @ b[i] for i in range(5))


@takes(REGULAR, (12, 3))
def all_pairs(x):
    return torch.stack([torch.stack([(p - q).square().sum() for q in x]) for p in x])


@takes(REGULAR, (9, 9))
def symmetric_part(m):
    return torch.stack([m[i, j] + m[j, i] for i in range(9) for j in range(9)])


@takes(REGULAR, (12, 12))
def torus(u):
    return torch.stack([u[(i + 1) % 12, j] * u[i, j - 1] for i in range(12) for j in range(12)])


@takes(REGULAR, (6, 16), (16, 7))
def scalar_products(a, b):
    out = torch.zeros(6, 7, dtype=a.dtype)
    for i in range(6):
        for j in range(7):
            for k in range(16):
                out[i, j] += a[i, k] * b[k, j]
    return out


@takes(REGULAR, (3, 4, 16), (3, 16, 2, 5))
def weighted_sums(weights, values):
    return torch.stack(
        [sum(w * v for w, v in zip(row, vs)) for ws, vs in zip(weights, values) for row in ws]
    )


@takes(IRREGULAR, (8, 8))
def triangle(m):
    return torch.stack([sum(m[i, j] * m[j, i] for j in range(i + 1)) for i in range(8)])


@takes(IRREGULAR, (10, 4), lambda seed: indices(seed, 10, 25))
def lookups(table, words):
    return torch.stack([table[word] * table[int(word), 0] for word in words])


@takes(IRREGULAR, (25, 3), lambda seed: indices(seed, 6, 25))
def last_store_stays(rows, slots):
    out = torch.ones(6, 3, dtype=rows.dtype)
    for row, slot in zip(rows, slots):
        out[slot] = row.sin()
    return out


@takes(IRREGULAR, (5, 6), lambda seed: indices(seed, 5, 9, 2))
def two_indices(m, pairs):
    return torch.stack([m[i, j] for i, j in pairs])


@takes(IRREGULAR, (12,))
def lazy_numbers(x):
    return torch.stack([v * (2 if v > 0 else -1) + v.item() for v in x]), x[0].item()


@takes(IRREGULAR, (6, 7))
def orderings(m):
    rows = [
        (r.sort(descending=True)[0], r.topk(2)[0], r.topk(3, largest=False)[0], r.cummax(0)[0])
        + (r.cummin(0)[0], r.cumsum(0), r.cumprod(0), r.max(0)[0][None], r[r.argmin()][None])
        + (r.sort()[0], r.softmax(0), torch.lgamma(r * r + 1), r.prod()[None])
        for r in m
    ]
    return torch.stack([torch.cat(row) for row in rows])


@takes(IRREGULAR, (4, 3, 3))
def factorisations(ms):
    results = []
    for m in ms:
        a = m @ m.T + torch.eye(3, dtype=m.dtype)
        parts = torch.linalg.solve(a, m), a.inverse(), torch.linalg.cholesky(a)
        results.append(sum(parts) * a.det() * a.logdet())
    return torch.stack(results)


@takes(IRREGULAR, (3, 4, 5))
def masks(ms):
    return torch.stack([m[m >= m.flatten().sort()[0][-3]] for m in ms])


@takes(IRREGULAR, (300, 200))
def long_reductions(m):
    return m.sum() + m.amax() + m.softmax(1).std() + F.layer_norm(m, (200,))[0, 0]


@takes(IRREGULAR, (5, 4), (4,))
def activations(m, slope):
    return torch.stack(
        [
            F.elu(r) + F.leaky_relu(r) + F.gelu(r) + F.silu(r) + F.softplus(r) + F.logsigmoid(r)
            + F.huber_loss(r, slope) + torch.div(r, slope, rounding_mode="floor") + (r * 0).norm()
            + F.prelu(r[None], slope)[0] + 2**r + r % 0.3 + torch.where(0 < r, 1.5, r)
            for r in m
        ]
    )  # fmt: skip


@takes(BY_PYTORCH, (6, 2, 5, 5), (2, 1, 3, 3))
def convolutions(images, kernel):
    return torch.stack([F.conv_transpose2d(image, kernel).relu() for image in images])


@takes(BY_PYTORCH, (6, 4))
def special_functions(m):
    return torch.stack([torch.special.i0e(r) + r.erfinv().nan_to_num().detach() for r in m / 9])


@takes(BY_PYTORCH, (4, 3, 3))
def several_results(ms):
    return torch.stack([torch.linalg.eigh(m + m.T).eigenvalues * m.median() for m in ms])


@takes(BY_PYTORCH, (5, 4))
def random_numbers(m):
    return torch.stack([F.dropout(r, 0.3) + torch.randn(4, dtype=r.dtype) for r in m])


@takes(BY_PYTORCH, (3, 8))
def complex_numbers(m):
    return torch.stack([torch.fft.rfft(r).abs() for r in m])


class ClipGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return grad.clamp(-0.5, 0.5)


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return (x > 0).to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return grad / (1 + x.abs()) ** 2


@takes(STOPPING, (9, 3))
def backward_that_is_not_linear(m):
    return torch.stack([ClipGradient.apply(r * r).exp() for r in m])


@takes(STOPPING, (9, 3), (3, 3))
def surrogate_in_a_recurrence(xs, w):
    v, spikes = xs[0] * 0, []
    for x in xs:
        spikes.append(Spike.apply(v + x @ w))
        v = 0.5 * v + x - spikes[-1]
    return torch.stack(spikes), v


@takes(STOPPING, (9,))
def straight_through(x):
    return torch.stack([v + (v.round() - v).detach() for v in x]) * x


@takes(STOPPING, (9,))
def write_without_gradients(x):
    y = x * 2
    with torch.no_grad():
        y[:4] = y[:4].clamp(-0.1, 0.1)
    return y * y


@takes(STOPPING, (9,))
def copied_into_a_new_tensor(x):
    return x * torch.tensor([v * v for v in x], dtype=x.dtype) + x.data


@takes(STOPPING, (9,))
def inner_gradient(x):
    (slope,) = torch.autograd.grad((x**3).sum(), x)
    return slope * x


@takes(STOPPING, (4, 2, 5, 5), (2, 1, 3, 3))
def pytorchs_op_before_a_custom_backward(images, kernel):
    return torch.stack([Spike.apply(F.conv_transpose2d(image, kernel)) for image in images])


ALL = REGULAR | IRREGULAR | BY_PYTORCH | STOPPING
