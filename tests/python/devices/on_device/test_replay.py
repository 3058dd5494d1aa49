"""A replay on the device moves nothing, and is otherwise like one on the CPU."""

import threading

import pytest
import torch
from torch import nn

import finegrad

from .helpers import CALLS, assert_agrees, leaves, observe, warmed, wave


def pick(x, index):
    return torch.stack([x[index[i]] * i for i in range(len(index))])


def branch(x):
    return wave(x) if x[0] > 0 else -wave(x)


def test_a_replay_and_its_backward_pass_never_wait(device, device_executor, waits):
    function = warmed(wave, leaves(device, (9, 3)))
    with waits() as seen:
        observe(function, leaves(device, (9, 3)), 0)
    assert seen == []


def test_checks_and_indices_wait_once_in_all(device, device_executor, waits):
    def arguments():
        return torch.rand(5, device=device, requires_grad=True), torch.randint(
            5, (9,), device=device
        )

    function = assert_agrees(lambda x, i: branch(pick(x, i) + 1), arguments, device_executor)
    with waits() as seen:
        observe(function, arguments, 0)
    assert len(seen) == 1


@pytest.mark.parametrize("replay", [False, None])
def test_the_host_takes_arguments_and_parameters_in_one_transfer(device, waits, replay):
    cell = nn.GRUCell(2, 2).to(device)

    def run(steps, h):
        for step in steps:
            h = cell(step, h)
        return h

    function = finegrad.jit(run, replay=replay)
    for _ in range(3):
        steps, h = leaves(device, (30, 2), 2)()
        with waits() as seen:
            function(steps, h)
    assert len(seen) == 1
    assert "on the host, with one transfer each way" in str(finegrad.explain(function))


def test_a_scalar_chain_chooses_the_host_and_says_why(device):
    def chain(x):
        h = x[0]
        for t in range(len(x)):
            h = (h * x[t]).tanh()
        return h

    function = assert_agrees(chain, leaves(device, 200), "host")
    assert "too small for the device" in finegrad.explain(function).executor_reason


@pytest.mark.parametrize(("opt_in", "expected"), [("", "module"), ("1", "kernels")])
def test_wide_work_chooses_the_device_and_kernels_are_opt_in(device, monkeypatch, opt_in, expected):
    monkeypatch.setenv("FINEGRAD_KERNELS", opt_in)
    assert_agrees(wave, leaves(device, (64, 2048)), expected)


def test_a_few_large_ops_are_left_to_pytorch(device):
    function = finegrad.jit(lambda x: x.exp())
    for _ in range(2):
        function(torch.ones(1 << 21, device=device))
    assert "faster on their device" in finegrad.explain(function).reason


@pytest.mark.parametrize("name", ["FINEGRAD_PLACE", "FINEGRAD_KERNELS"])
def test_a_bad_setting_is_named(device, monkeypatch, name):
    monkeypatch.setenv(name, "false")
    with pytest.raises(ValueError, match=f"{name}: expected .* or nothing, got 'false'"):
        warmed(wave, leaves(device, 3))


def test_pytorch_is_never_given_indices_that_a_check_was_to_keep_from_it(device, device_executor):
    """CUDA would answer them with an assertion, from which a process does not recover."""

    def unguarded(x, index):
        return torch.nn.functional.multi_margin_loss(wave(x).expand(len(index), -1), index)

    def guarded(x, index):
        return unguarded(x, index) if (index < len(x)).all() else x

    def arguments():
        return torch.randn(9, device=device), torch.randint(9, (4,), device=device)

    assert_agrees(unguarded, arguments, device_executor)
    function = assert_agrees(guarded, arguments, "host")
    assert "takes integers after a check" in finegrad.explain(function).executor_reason


def test_a_failed_check_changes_nothing_and_the_body_runs(device, executor):
    def count(x, total):
        total += 1
        return branch(x)

    function, total = finegrad.jit(count), torch.zeros((), device=device)
    for sign in [1, 1, 1, 1, -1, 1]:
        x = sign * torch.rand(4, device=device)
        torch.testing.assert_close(function(x, total), branch(x))
    assert total.item() == 6


def test_an_index_out_of_range_raises_at_the_users_line(device, executor):
    def arguments():
        return torch.rand(5, device=device), torch.randint(-5, 5, (9,), device=device)

    function = assert_agrees(pick, arguments, executor)
    x, index = arguments()
    index[4] = 1 << 40
    with pytest.raises(IndexError, match="out of bounds") as raised:
        function(x, index)
    assert any(entry.name == "pick" for entry in raised.traceback)


def test_an_op_that_raises_for_some_values_does_not_cost_the_plan(device, executor):
    def solve(a):
        return torch.linalg.solve(a, a[0].exp())

    function = assert_agrees(solve, lambda: [torch.eye(3, device=device) * 2], executor)
    with pytest.raises(torch.linalg.LinAlgError):
        function(torch.zeros(3, 3, device=device))
    function(torch.eye(3, device=device))
    assert finegrad.explain(function).executor == executor


def test_numbers_that_leave_tensors_come_back(device, executor):
    assert_agrees(lambda x: (x.argmax().item() + 1, wave(x)), leaves(device, 50), calls=12)


def test_writes_to_arguments_have_their_history(device, executor):
    def update(state, gain):
        before = state.clone()
        for i in range(len(state)):
            state[i] = before[i] * gain[i]
        return before.exp()

    def on_a_column(function):
        def run(x, gain):
            whole = x * 1
            return whole, function(whole[:, 1], gain)

        return run

    function = finegrad.jit(update)
    for seed in range(CALLS):
        runs = (
            observe(on_a_column(f), leaves(device, (3, 2), 3), seed) for f in (function, update)
        )
        torch.testing.assert_close(*runs)
    assert finegrad.explain(function).executor == executor


def test_a_buffer_may_be_written_again_before_the_backward_pass(device, executor):
    def advance(x, state):
        y = x * state
        state += 1
        return y

    function, state = finegrad.jit(advance), torch.zeros(3, device=device)
    (x,) = leaves(device, 3)()
    for start in range(0, 8, 2):
        results = [function(x, state) for _ in range(2)]
        gradients = [torch.autograd.grad(y.sum(), x)[0][0].item() for y in results]
        assert gradients == [start, start + 1]


def test_a_saved_argument_that_changes_is_noticed(device, executor):
    function = warmed(wave, leaves(device, 4))
    (x,) = leaves(device, 4)()
    y = function(x)
    with torch.no_grad():
        x += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_second_derivatives_and_inner_results_have_their_gradients(device, executor):
    def both(x):
        features = wave(x)
        return features, (features**2).sum()

    def derivatives(function, x):
        features, loss = function(x)
        inner = torch.autograd.grad(loss, features, retain_graph=True)
        (first,) = torch.autograd.grad(loss, x, create_graph=True)
        return inner, first, torch.autograd.grad(first.sum() + loss, x)

    function = assert_agrees(both, leaves(device, 4), executor)
    (x,) = leaves(device, 4)()
    torch.testing.assert_close(derivatives(function, x), derivatives(both, x))


def test_jacobians_hooks_and_repeated_passes(device, executor):
    function = warmed(wave, leaves(device, 4))
    (x,) = leaves(device, 4)()

    def everything(f):
        y = f(x)
        y.register_hook(lambda gradient: gradient * 3)
        rows = torch.autograd.grad(y, x, torch.eye(4, device=device), True, is_grads_batched=True)
        twice = [torch.autograd.grad(y.sum(), x, retain_graph=True)[0].add_(1) for _ in range(2)]
        with torch.no_grad():
            return rows, twice, f(x), torch.autograd.functional.hessian(lambda z: f(z).sum(), x)

    torch.testing.assert_close(everything(function), everything(wave))


def test_state_on_a_module_stays_on_the_device(device, executor):
    class Smoother(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros((), dtype=torch.int32, device=device))
            self.level = torch.zeros(2, 3, device=device).t()

        def forward(self, x):
            self.calls += 1
            self.level = self.level / 2 + x.detach()
            return wave(x * self.level) / self.calls, x > 0

    ours, theirs = finegrad.jit(Smoother()), Smoother()
    for _ in range(CALLS + 2):
        (x,) = leaves(device, (3, 2))()
        found, expected = (
            [*(y := m(x)), *torch.autograd.grad(y[0].sum(), x), m.level, m.calls]
            for m in (ours, theirs)
        )
        torch.testing.assert_close(found, expected)
    assert finegrad.explain(ours).executor == executor


def test_a_custom_backward_follows_its_state(device, executor):
    class Scaled(torch.autograd.Function):
        gain = 2

        @staticmethod
        def forward(ctx, x):
            return x.round()

        @staticmethod
        def backward(ctx, grad):
            return grad * torch.full((), Scaled.gain, device=grad.device)

    def rounded(x):
        return torch.stack([Scaled.apply(row) for row in x])

    function = assert_agrees(rounded, leaves(device, (4, 3)), executor, calls=CALLS + 1)
    Scaled.gain = 5
    (x,) = leaves(device, (4, 3))()
    assert torch.autograd.grad(function(x).sum(), x)[0].unique().tolist() == [5]


def test_a_backward_pass_under_autocast_keeps_its_precision(device, device_executor):
    def square(a):
        return torch.stack([row @ a for row in a])

    function, (a,) = warmed(square, leaves(device, (9, 9))), leaves(device, (9, 9))()
    result = function(a).sum()
    with torch.autocast(device.type, torch.bfloat16):
        found = torch.autograd.grad(result, a)
    torch.testing.assert_close(found, torch.autograd.grad(square(a).sum(), a))


def test_a_module_trains(device, executor):
    class Unrolled(nn.Linear):
        def forward(self, x):
            return torch.stack([torch.tanh(x @ w + b) for w, b in zip(self.weight, self.bias)], 1)

    def train(decorate):
        torch.manual_seed(0)
        model = decorate(Unrolled(3, 4).to(device))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(8):
            optimizer.zero_grad()
            model(torch.randn(5, 3, device=device)).square().mean().backward()
            optimizer.step()
        return list(model.parameters())

    torch.testing.assert_close(train(finegrad.jit), train(lambda model: model))


def test_threads_share_a_plan(device, executor):
    function, errors = warmed(wave, leaves(device, 6)), []

    def work():
        for _ in range(10):
            (x,) = leaves(device, 6)()
            ours, theirs = (torch.autograd.grad(f(x).sum(), x)[0] for f in (function, wave))
            errors.append((ours - theirs).abs().max().item())

    threads = [threading.Thread(target=work) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(errors) == 30
    assert max(errors) < 1e-5
