"""Bad arguments raise PyTorch's type of exception, with the op and the shapes in the message."""

import pytest

import finegrad

from .harness import Program, assert_same

# Source, and the op and the shape that the message must name.
EXPLAINED = [
    ("x + z", "add", "[4, 5]"),
    ("x.detach().clone().add_(cube)", "add_", "[2, 3, 4]"),
    ("n.add_(0.5)", "add_", "[3, 4]"),
    ("n.exp_()", "exp_", "[3, 4]"),
    ("n.clamp_(0.5)", "clamp_", "[3, 4]"),
    ("x.add_(1)", "add_", "[3, 4]"),
    ("x[0].mul_(2)", "mul_", "[4]"),
    ("weights.expand(2, 4).add_(1)", "add_", "[2, 4]"),
    ("n.add(k, alpha=0.5)", "add", "[3, 4]"),
    ("mask - other_mask", "sub", "[3, 4]"),
    ("x - mask", "sub", "[3, 4]"),
    ("1 - mask", "sub", "[3, 4]"),
    ("n - True", "sub", "[3, 4]"),
    ("-mask", "neg", "[3, 4]"),
    ("x & y", "and", "[3, 4]"),
    ("n // 0", "floor", "[3, 4]"),
    ("n % (k - k)", "mod", "[3, 4]"),
    ("n.fmod_(0)", "fmod", "[3, 4]"),
    ("n.div(0, rounding_mode='trunc')", "div", "[3, 4]"),
    ("n ** -1", "pow", "[3, 4]"),
    ("n.pow_(-1)", "pow", "[3, 4]"),
    ("n.frac()", "frac", "[3, 4]"),
    ("n32.fill_(2**40)", "fill_", "[3, 4]"),
    ("n.masked_fill(mask, nan)", "masked_fill", "[3, 4]"),
    ("x.masked_fill(n, 0)", "masked_fill", "[3, 4]"),
    ("torch.full_like(x, 1e300)", "full_like", "[3, 4]"),
    ("torch.where(x, x, y)", "where", "[3, 4]"),
    ("torch.zeros_like(n, requires_grad=True)", "zeros_like", "[3, 4]"),
    ("x[3]", "getitem", "[3, 4]"),
    ("x[0, -5]", "getitem", "[3, 4]"),
    ("x[0, 0, 0]", "getitem", "[3, 4]"),
    ("x[i + 3]", "getitem", "[3, 4]"),
    ("x[rows + 3]", "getitem", "[3, 4]"),
    ("x[::-1]", "getitem", "[3, 4]"),
    ("x[s]", "getitem", "[3, 4]"),
    ("x[:, row_mask]", "getitem", "[3, 4]"),
    ("s[0]", "getitem", "[]"),
    ("n[0] = rows; n", "setitem", "[5]"),
    ("n[rows] = weights; n", "setitem", "[4]"),
    ("n32[0] = 2**40; n32", "setitem", "[3, 4]"),
    ("x.gather(0, grid - 3)", "gather", "[2, 4]"),
    ("x.index_select(0, rows + 3)", "index_select", "[5]"),
    ("x.index_add(0, order, z)", "index_add", "[4, 5]"),
    ("x.scatter(1, orders, n)", "scatter", "[3, 4]"),
    ("x.view(5, -1)", "view", "[3, 4]"),
    ("x.t().view(12)", "view", "[4, 3]"),
    ("x.permute(0, 0)", "permute", "[3, 4]"),
    ("x.expand(2, 4)", "expand", "[3, 4]"),
    ("x.size(2)", "size", "[3, 4]"),
    ("x.split([1, 1])", "split", "[3, 4]"),
    ("cube.t()", "t", "[2, 3, 4]"),
    ("torch.cat([x, z])", "cat", "[4, 5]"),
    ("torch.cat([s, r])", "cat", "[]"),
    ("torch.stack([x, v])", "stack", "[4]"),
    ("x.sum(2)", "sum", "[3, 4]"),
    ("x.sum((0, 0))", "sum", "[3, 4]"),
    ("n.mean()", "mean", "[3, 4]"),
    ("n.softmax(0)", "softmax", "[3, 4]"),
    ("empty.max()", "max", "[0, 4]"),
    ("empty.argmax(0)", "argmax", "[0, 4]"),
    ("x.topk(5)", "topk", "[3, 4]"),
    ("x @ y", "matmul", "[3, 4]"),
    ("x @ z.double()", "matmul", "[4, 5]"),
    ("x.mm(v)", "mm", "[4]"),
    ("x.dot(y)", "dot", "[3, 4]"),
    ("cube[:1].bmm(deck)", "bmm", "[2, 4, 5]"),
    ("torch.einsum('ij,jk', x, y)", "einsum", "[3, 4]"),
    ("torch.inverse(a * 0)", "inverse", "[4, 4]"),
    ("linalg.solve(x, w)", "solve", "[3, 4]"),
    ("linalg.cholesky(-regular)", "cholesky", "[4, 4]"),
    ("F.linear(x, z)", "linear", "[4, 5]"),
    ("F.gelu(n)", "gelu", "[3, 4]"),
    ("F.layer_norm(x, (3,))", "layer_norm", "[3, 4]"),
    ("F.embedding(rows - 3, x)", "embedding", "[5]"),
    ("F.one_hot(k, 1)", "one_hot", "[3, 4]"),
    ("F.cross_entropy(x, classes + 4)", "cross_entropy", "[3, 4]"),
    ("F.cross_entropy(x, rows)", "cross_entropy", "[5]"),
    ("F.binary_cross_entropy(p + 1, q)", "binary_cross_entropy", "[3, 4]"),
    ("x.item()", "item", "[3, 4]"),
    ("bool(x)", "bool", "[3, 4]"),
    ("float(n)", "float", "[3, 4]"),
    ("len(s)", "len", "[]"),
    ("list(s)", "iter", "[]"),
    ("range(s)", "index", "[]"),
]

# No row takes these arguments, so the message is PyTorch's own.
REFUSED = [
    "x + 'one'",
    "None * x",
    "x < None",
    "x + 2**70",
    "pow(n, 2, 3)",
    "torch.maximum(x, 1)",
    "torch.reshape(x, 4, 3)",
    "torch.tanh(1.0)",
    "x.sum(1.0)",
    "x.sum(0, 1)",
    "x.sum(0, dim=0)",
    "x.sum(dimension=0)",
    "x.view(3.0, 4)",
    "x.unsqueeze(True)",
    "x.unsqueeze()",
    "x[1.0]",
    "x['a']",
    "del x[0]; x",
    "x.no_such_method()",
    "x.shape = (4, 3); x",
    "torch.zeros(-1)",
    "torch.zeros(2, dtype='float')",
    "torch.tensor([[1], [2, 3]])",
    "torch.tensor([v, u])",
    "torch.arange(0, 3, -1)",
    "torch.cat([])",
    "F.mse_loss(x, y, reduction='most')",
    "F.dropout(x, 2.0, False)",
]


def raised_by(source):
    """finegrad's exception, once it is known to have PyTorch's type and to have changed nothing."""
    program = Program(source)
    with pytest.raises(Exception) as theirs:
        program.function(*program.arguments())
    decorated = finegrad.jit(program.function)
    for _ in range(3):
        arguments = program.arguments()
        with pytest.raises(Exception) as ours:
            decorated(*arguments)
        assert ours.type is theirs.type
        assert_same(arguments, program.arguments())
    return ours.value


@pytest.mark.parametrize(("source", "op", "shape"), EXPLAINED)
def test_the_message_names_the_op_and_the_shapes(source, op, shape):
    first_line = str(raised_by(source)).splitlines()[0]
    assert op in first_line
    assert shape in first_line


@pytest.mark.parametrize("source", REFUSED)
def test_arguments_that_no_row_takes_raise_as_in_pytorch(source):
    assert isinstance(raised_by(source), Exception)


def test_a_body_can_catch_an_error_and_go_on():
    def guarded(x, i):
        try:
            return x[i] * 2
        except IndexError:
            return x[0] * 3

    decorated = finegrad.jit(guarded)
    x, i = Program("x, i").arguments()
    for shift in [3] * 4 + [0] * 4 + [3]:
        assert_same(decorated(x, i + shift), guarded(x, i + shift))
        assert finegrad.explain(decorated).native
