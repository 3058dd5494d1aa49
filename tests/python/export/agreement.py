"""Compares an exported module with the function that it came from."""

import torch
from torch.utils import _pytree as pytree

import finegrad


def randn(*shape, seed=0, grad=True):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=torch.float64).requires_grad_(grad)


def observe(function, args, params=()):
    """Its results, its arguments afterwards, and the gradients of a sum of its results."""
    leaves = [x for x in pytree.tree_leaves(args) if torch.is_tensor(x) and x.requires_grad]
    torch.manual_seed(7)
    result = function(*args)
    outputs = [y for y in pytree.tree_leaves(result) if torch.is_tensor(y) and y.requires_grad]
    loss = sum((y * (k + y.detach().cos())).sum() for k, y in enumerate(outputs, 1))
    sources = [*leaves, *params]
    gradients = torch.autograd.grad(loss, sources, materialize_grads=True) if outputs else ()
    return result, [x for x in pytree.tree_leaves(args) if torch.is_tensor(x)], gradients


def export_and_compare(function, make_args, params=()):
    """Exports on one draw of the arguments, and compares on two others."""
    module = finegrad.export(function, *make_args(0))
    for seed in (1, 2):
        expected = observe(function, make_args(seed), params)
        torch.testing.assert_close(observe(module, make_args(seed), params), expected)
    return module


def ops_of(module):
    """The names of its calls, less the checks of its arguments."""
    calls = [node for node in module.graph.nodes if node.op.startswith("call")]
    checks = set()
    for node in calls:
        if node.target is torch.ops.aten._assert_scalar.default:
            checks |= {node, node.args[0], node.args[0].args[0], node.next}
    return [getattr(node.target, "__name__", node.target) for node in calls if node not in checks]


def tables_of(module):
    return [table for name, table in module.named_buffers() if "table" in name]
