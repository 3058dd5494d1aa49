"""Edits keep what survives, say where it was, and change nothing if they fail."""

import copy
import gc
import weakref

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

from finegrad import DagNet

from .networks import assert_like_loop, batch, random_net

OPTIMIZERS = ["ASGD", "Adadelta", "Adafactor", "Adagrad", "Adam", "AdamW", "Adamax", "LBFGS"]
OPTIMIZERS += ["NAdam", "RAdam", "RMSprop", "Rprop", "SGD"]


def small():
    edges = [(0, 2), (2, 3), (1, 3), (3, 4), (2, 4)]
    activation = [None, None, "relu", "sin", None]
    bias = [0, 0, 0.2, 0.3, 0.4]
    return DagNet(2, 1, edges, activation, weight=[1, 2, 3, 4, 5], bias=bias, labels="abcde")


def step(net, optimizer):
    def loss():
        optimizer.zero_grad()
        value = net(torch.linspace(0.1, 1, 8).view(4, 2)).square().sum()
        value.backward()
        return value

    return optimizer.step(loss)


def stepped(name="Adam"):
    net = small()
    options = {"momentum": 0.9} if name == "SGD" else {}
    optimizer = getattr(torch.optim, name)(net.parameters(), lr=1e-3, **options)
    step(net, optimizer)
    return net, optimizer


def test_new_edges_go_last_and_start_at_zero():
    net, x = small(), torch.rand(3, 2)
    before = net(x)
    origins = net.add_edges([(0, 4)])
    assert origins.edges.tolist() == [0, 1, 2, 3, 4, -1]
    assert origins.units.tolist() == [0, 1, 2, 3, 4]
    assert torch.equal(net(x), before)
    net.add_edges(np.array([[1, 2], [0, 3]], dtype=np.uint8), weight=[7, 8])
    assert net.weight.tolist() == [1, 2, 3, 4, 5, 0, 7, 8]


@pytest.mark.parametrize(
    "chosen",
    [
        [(3, 4), (2, 3)],
        torch.tensor([[2, 3], [3, 4], [2, 3]]),
        torch.tensor([0, 1, 0, 1, 0]).bool(),
        np.array([0, 1, 0, 1, 0], dtype=bool),
        [False, True, False, True, False],
    ],
)
def test_edges_are_removed_by_pairs_or_by_a_mask(chosen):
    net = small()
    assert net.remove_edges(chosen).edges.tolist() == [0, 2, 4]
    assert net.edges.tolist() == [[0, 2], [1, 3], [2, 4]]
    assert net.weight.tolist() == [1, 3, 5]
    assert net.n_units == 5


def test_new_units_come_before_the_outputs():
    net, x = small(), torch.rand(3, 2)
    before = net(x)
    origins = net.add_units(2, ["abs", "exp"], aggregation="max", bias=[1, 2])
    assert origins.units.tolist() == [0, 1, 2, 3, -1, -1, 4]
    assert net.edges.tolist() == [[0, 2], [2, 3], [1, 3], [3, 6], [2, 6]]
    assert net.activation[2:] == ("relu", "sin", "abs", "exp", "identity")
    assert net.bias.tolist() == pytest.approx([0, 0, 0.2, 0.3, 1, 2, 0.4])
    assert net.labels == ("a", "b", "c", "d", None, None, "e")
    assert torch.equal(net(x), before)


@pytest.mark.parametrize("chosen", [2, [2], torch.tensor([2]), torch.arange(5) == 2])
def test_a_removed_unit_takes_its_edges_with_it(chosen):
    net = small()
    origins = net.remove_units(chosen)
    assert (origins.edges.tolist(), origins.units.tolist()) == ([2, 3], [0, 1, 3, 4])
    assert net.edges.tolist() == [[1, 2], [2, 3]]
    assert net.weight.tolist() == [3, 4]
    assert (net.activation[2], net.labels) == ("sin", tuple("abde"))


def test_many_edits_in_turn_leave_a_network_that_is_right():
    net = random_net(mixed=True)
    for _ in range(4):
        net.remove_edges(torch.rand(net.n_edges) < 0.1)
        net.add_units(2, bias=0.1)
        new = net.n_units - 4
        net.add_edges([(0, new), (new, new - 1), (new - 1, net.n_units - 1)], 0.5)
        net.remove_units([5])
        assert_like_loop(net, batch(9))


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_goes_on_and_trains_the_new_edges(name):
    net, optimizer = stepped(name)
    before = copy.deepcopy(optimizer.state[net.weight])
    net.remove_edges([(1, 3)], optimizer=optimizer)
    net.add_units(optimizer=optimizer)
    net.add_edges([(0, 5), (1, 5)], optimizer=optimizer)
    for key, value in optimizer.state[net.weight].items():
        if torch.is_tensor(value) and value.dim() == 1:
            assert torch.equal(value[:4], before[key][[0, 1, 3, 4]])
    step(net, optimizer)
    assert net.weight[-2:].ne(0).all()


def regrow(net, optimizer=None):
    """The sizes end as they were, so no shape gives a mix-up away. Yields after each edit."""
    yield net.remove_edges([(0, 2)], optimizer=optimizer)
    yield net.add_units(optimizer=optimizer)
    yield net.remove_units(3, optimizer=optimizer)
    yield net.add_edges([(1, 2), (0, 3), (3, 4), (0, 4)], 0.5, optimizer=optimizer)


def move_by_hand(net, optimizer, origins):
    for parameter, old in zip((net.weight, net.bias), origins):
        state = optimizer.state[parameter]
        for key in ("exp_avg", "exp_avg_sq"):
            state[key] = torch.where(old < 0, 0, state[key][old])


def assert_steps_as_if_told(net, optimizer):
    told, its_optimizer = stepped(type(optimizer).__name__)
    list(regrow(told, its_optimizer))
    step(told, its_optimizer)
    step(net, optimizer)
    torch.testing.assert_close(net.state_dict(), told.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_that_was_not_told_follows_at_its_next_step(name):
    net, optimizer = stepped(name)
    for origins in regrow(net):
        origins.edges.zero_()
    assert_steps_as_if_told(net, optimizer)


@pytest.mark.parametrize("count", [1, 2, 4])
def test_state_that_was_moved_by_hand_is_not_moved_again(count):
    net, optimizer = stepped()
    for number, origins in enumerate(regrow(net)):
        if number < count:
            move_by_hand(net, optimizer, origins)
    assert_steps_as_if_told(net, optimizer)


def test_an_optimizer_that_is_told_late_follows_the_earlier_edits_too():
    net, optimizer = stepped()
    before = optimizer.state[net.weight]["exp_avg"]
    net.remove_edges([(0, 2)])
    net.add_edges([(1, 2)], optimizer=optimizer)
    assert optimizer.state[net.weight]["exp_avg"].tolist() == [*before[1:].tolist(), 0]


def test_edits_that_are_rolled_back_leave_the_optimizer_alone():
    (net, optimizer), (other, its_optimizer) = stepped(), stepped()
    list(regrow(net))
    net.load_state_dict(other.state_dict())
    step(net, optimizer)
    step(other, its_optimizer)
    assert torch.equal(net.weight, other.weight)


def test_an_optimizer_is_not_kept_alive():
    net, optimizer = stepped()
    list(regrow(net))
    references = [weakref.ref(optimizer), weakref.ref(net.weight)]
    del net, optimizer
    gc.collect()
    assert [reference() for reference in references] == [None, None]


@pytest.mark.parametrize("how", ["levels", "create_graph", "checkpoint", "penalty"])
def test_a_pass_from_before_an_edit_cannot_reach_the_new_edges(how):
    net, x = small(), torch.rand(3, 2, requires_grad=True)
    earlier = {
        "levels": lambda: net.bfloat16()(x.bfloat16()),
        "create_graph": lambda: torch.autograd.grad(net(x).sum(), x, create_graph=True)[0],
        "checkpoint": lambda: checkpoint(net, x, use_reentrant=False),
        "penalty": lambda: 2 * net.weight[0],
    }[how]()
    net.remove_edges([(0, 2)])
    net.add_edges([(1, 2)])
    with pytest.raises(RuntimeError, match="between a forward pass and this backward pass"):
        earlier.sum().backward()
    assert net.weight.grad is None


def test_gradients_follow_and_a_graph_that_is_still_alive_does_no_harm():
    net, x = small(), torch.rand(3, 2)
    earlier = net(x).sum()
    earlier.backward(retain_graph=True)
    gradient = net.weight.grad.clone()
    net.remove_edges([(0, 2)])
    assert torch.equal(net.weight.grad, gradient[1:])
    net(x).sum().backward()
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        earlier.backward()


def test_an_edit_without_gradients_leaves_it_trainable():
    net = small()
    with torch.inference_mode():
        net.add_edges([(0, 4)], torch.ones(1))
    assert_like_loop(net, torch.rand(3, 2))


@torch.inference_mode()
def test_a_network_made_in_inference_mode_can_be_edited_and_loaded():
    net, x = small(), torch.rand(3, 2)
    net.add_edges([(0, 4)], 2.0)
    torch.testing.assert_close(net(x), small()(x) + 2 * x[:, :1])
    net.load_state_dict(small().state_dict())
    assert torch.equal(net(x), small()(x))


@pytest.mark.parametrize(
    "edit, message",
    [
        (lambda net: net.add_edges([(0, 3), (4, 2)]), "cycle 2 -> (3 -> )?4 -> 2"),
        (lambda net: net.add_edges([(0, 2)]), r"\(0, 2\) is a duplicate"),
        (lambda net: net.add_edges([(2, 1)]), "into an input"),
        (lambda net: net.add_edges([(0, 5)]), "out of range"),
        (lambda net: net.add_edges([(0, 3)], [1.0, 2.0]), "expected one weight or 1"),
        (lambda net: net.add_edges([(0, 3)], optimizer="adam"), "expected a torch.optim"),
        (lambda net: net.remove_edges([(0, 2), (0, 3)]), r"\(0, 3\), which it does not have"),
        (lambda net: net.remove_edges([(-1, 7)]), "does not have"),
        (lambda net: net.remove_edges([0, 2]), "two integers"),
        (lambda net: net.remove_edges(torch.tensor([0, 2])), r"\[E, 2\].*net.edges\[positions\]"),
        (lambda net: net.remove_edges(torch.ones(3).bool()), r"mask of shape \[5\]"),
        (lambda net: net.add_units(-1), "expected a count from 0"),
        (lambda net: net.add_units(10**12), "expected a count from 0"),
        (lambda net: net.add_units(1, "tahn"), "known activation"),
        (lambda net: net.add_units(2, bias=[1.0]), "expected one bias or 2"),
        (lambda net: net.remove_units([2, 4]), "expected hidden units"),
        (lambda net: net.remove_units([0]), "expected hidden units"),
        (lambda net: net.remove_units([2.0]), "expected an integer"),
    ],
)
def test_a_failed_edit_changes_nothing(edit, message):
    net = small()
    before = copy.deepcopy(net.state_dict())
    with pytest.raises((TypeError, ValueError), match=message):
        edit(net)
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)
    assert net.labels == tuple("abcde")
