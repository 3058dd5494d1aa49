"""The log names the lines that finegrad would speed up, and the function to decorate."""

import inspect

import torch
from torch import nn
from track_models import defining, only, transformer

import finegrad


def slow_lines(function, *inputs, steps=1):
    with finegrad.track() as log:
        for _ in range(steps):
            function(*inputs).sum().backward()
    return log.slow_lines


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def cell(h, x):
    return torch.tanh(h + x)


def recurrence(x):
    h = torch.zeros(4)
    for row in x.unbind():
        h = cell(h, row)
    return h


def test_a_line_of_many_tiny_ops_is_named_with_the_function_that_loops_over_it():
    line = only(slow_lines(recurrence, leaf(100, 4), steps=2))
    assert (line.file, line.line) == (__file__, cell.__code__.co_firstlineno + 1)
    assert (line.code, line.tiny_ops) == ("return torch.tanh(h + x)", 400)
    assert 0 < line.share <= 1
    start = recurrence.__code__.co_firstlineno
    assert line.advice == f"decorate recurrence ({__file__}:{start}) with @finegrad.jit"


def test_the_outermost_loop_is_the_one_to_decorate():
    def batch(x):
        return sum([recurrence(sample) for sample in x])

    assert only(slow_lines(batch, leaf(3, 40, 4))).function == "batch"


def test_a_loop_is_named_although_its_line_spends_longer_outside_it():
    def total(x, wide):
        return sum(x.exp() for _ in range(40)) + (wide @ wide).sum()

    assert only(slow_lines(total, leaf(3), leaf(500, 500))).function == "total"


def test_scalar_reads_are_counted_in_each_form():
    def branchy(x):
        total = x.sum()
        rows = x.detach().unbind()
        count = 0
        while count < 10:
            total = total + rows[count].item() + float(rows[count]) + bool(rows[count])
            count += 1
        return total

    line = only(line for line in slow_lines(branchy, leaf(10)) if line.scalar_reads)
    assert (line.scalar_reads, line.function) == (30, "branchy")


def test_indexing_a_large_tensor_is_blamed_for_the_zeros_of_its_backward():
    def rows(x):
        total = 0
        for i in range(10):
            part = x[i]
            picked = x[torch.tensor([i])]
            total = total + (part * picked).sum()
        return total

    lines = slow_lines(rows, leaf(20, 5000))
    assert {(line.code, line.zero_fills, line.tiny_ops) for line in lines} == {
        ("part = x[i]", 10, 0),
        ("picked = x[torch.tensor([i])]", 10, 0),
    }


def test_recursion_counts_as_a_loop():
    def tree(x, depth):
        if depth == 0:
            return x
        return cell(tree(x, depth - 1), tree(x, depth - 1))

    assert only(slow_lines(tree, leaf(3), 6)).function == "tree"


def test_a_method_is_named_with_its_class():
    class Rnn(nn.Module):
        def forward(self, x):
            for _ in range(50):
                x = x.sin()
            return x

    assert only(slow_lines(Rnn(), leaf(3))).function.split(".")[-1] == "forward"


def test_a_loop_at_the_top_level_must_first_be_moved_into_a_function():
    source = "x = x + 1\nfor _ in range(50):\n    x = x.sin()\n"
    names = {"x": leaf(3)}
    with finegrad.track() as log:
        exec(compile(source, "script.py", "exec"), names)
    line = only(log.slow_lines)
    assert (line.file, line.line, line.function) == ("script.py", 3, "")
    assert line.advice.startswith("move the code at script.py:2 into a function")


def test_the_training_loop_is_not_blamed():
    model, x, _ = defining()
    with finegrad.track(model) as log:
        for _ in range(40):
            loss = model(x[:2]).sum()
            loss.backward()
            loss.item()
    assert log.slow_lines == []


def test_vectorised_code_and_loops_of_large_ops_are_not_named():
    def wide(x):
        for _ in range(40):
            x = x.sin()
        return x

    assert slow_lines(*transformer()) == []
    assert slow_lines(wide, leaf(100, 100)) == []


def test_once_decorated_a_loop_is_no_longer_named():
    assert slow_lines(finegrad.jit(recurrence), leaf(100, 4), steps=4) == []


def test_lines_are_sorted_by_their_share():
    def two(x):
        for i in range(400):
            x = x.sin().cos()
            if i % 10 == 0:
                x = x.exp()
        return x

    lines = slow_lines(two, leaf(3))
    assert [line.share for line in lines] == sorted((line.share for line in lines), reverse=True)
    assert len(lines) == 2 and sum(line.share for line in lines) <= 1
    assert all(line.code in inspect.getsource(two) for line in lines)
