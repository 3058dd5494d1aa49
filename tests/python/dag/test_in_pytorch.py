"""A DagNet is an ordinary module to autograd, its transforms, optimizers and files."""

import copy
import io
import pickle

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils import parametrize, prune
from torch.utils.checkpoint import checkpoint

from finegrad import DagNet

from .networks import assert_like_loop, batch, by_edges, random_net, with_gradients


def functional(net):
    return lambda x, w, b: torch.func.functional_call(net, {"weight": w, "bias": b}, (x,))


def penalty(run, x):
    """The network is applied twice, so that its input depends on its weights."""
    y = run(torch.cat([run(x), x[..., :1]], -1))
    (slope,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
    return slope.square().sum()


@pytest.mark.parametrize("mixed", [False, True])
def test_gradients_of_the_first_and_second_order_pass_their_checks(mixed):
    net = random_net(3, 12, mixed=mixed)
    leaves = batch(2), net.weight, net.bias
    options = {"check_batched_grad": True, "fast_mode": True}
    assert torch.autograd.gradcheck(functional(net), leaves, check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(functional(net), leaves, **options)


def test_a_gradient_penalty():
    net, x = random_net(mixed=True), batch(5)
    leaves = x, net.weight, net.bias
    expected = with_gradients(penalty(lambda x: by_edges(net, x), x), *leaves)
    torch.testing.assert_close(with_gradients(penalty(net, x), *leaves), expected)


def test_a_recorded_gradient_of_weights_that_the_input_depends_on():
    net, x = random_net(), batch(5)
    found, expected = (
        torch.autograd.grad(run(x * net.weight[0]).sum(), net.weight, create_graph=True)
        for run in (net, lambda x: by_edges(net, x))
    )
    torch.testing.assert_close(found, expected)


def test_transforms():
    net, x = random_net(mixed=True), batch(5).detach()
    expected = torch.stack([torch.autograd.functional.jacobian(net, row) for row in x])
    for jacobian in (torch.func.jacrev, torch.func.jacfwd):
        torch.testing.assert_close(torch.vmap(jacobian(net))(x), expected)
    vectorised = torch.autograd.functional.jacobian(net, x[0], vectorize=True)
    torch.testing.assert_close(vectorised, expected[0])
    with torch.no_grad(), forward_ad.dual_level():
        dual = net(forward_ad.make_dual(x, torch.ones_like(x)))
        torch.testing.assert_close(forward_ad.unpack_dual(dual).tangent, expected.sum(-1))


@pytest.mark.filterwarnings("ignore", "error:Dynamo does not know")
@pytest.mark.parametrize("how", ["trace", "export", "compile"])
def test_tracers_see_what_it_computes(how):
    net, example = random_net(), batch(5).detach()
    if how == "trace":
        traced = torch.jit.trace(net, example)
    elif how == "export":
        sizes = ({0: torch.export.Dim("batch")},)
        traced = torch.export.export(net, (example,), dynamic_shapes=sizes).module()
    else:
        traced = torch.compile(net, backend="eager")
    x = batch(7, seed=5)
    torch.testing.assert_close(with_gradients(traced(x), x), with_gradients(by_edges(net, x), x))
    assert_like_loop(net, x, lambda x: net(x.view(*[1] * 8, 7, 4)).view(7, 3))


def test_modes_without_gradients():
    net, x = random_net(), batch(5)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            result = net(x)
        assert not result.requires_grad
        assert torch.equal(result, net(x))


def test_checkpoints():
    net = random_net()
    for reentrant in (False, True):
        x = batch(5)
        checkpoint(net, x, use_reentrant=reentrant).sum().backward()
        torch.testing.assert_close(x.grad, torch.autograd.grad(by_edges(net, x).sum(), x)[0])


def test_autocast_leaves_it_in_its_own_dtype():
    net, x = random_net(dtype=torch.float32), torch.randn(5, 4)
    with torch.autocast("cpu"):
        assert torch.equal(net(x.bfloat16()), net(x.bfloat16().float()))
        assert net(x).dtype == torch.float32


def test_other_dtypes_and_devices():
    net, x = random_net(), batch(5)
    half = copy.deepcopy(net).bfloat16()
    torch.testing.assert_close(half(x.bfloat16()).double(), net(x), rtol=0.1, atol=0.05)
    result = copy.deepcopy(net).to("meta")(x.to("meta"))
    assert (result.device.type, result.shape) == ("meta", (5, 3))


def test_a_result_can_be_changed_in_place_but_a_saved_weight_cannot():
    net, x = random_net(), batch(5)
    expected = with_gradients(by_edges(net, x).relu(), x)
    torch.testing.assert_close(with_gradients(net(x).relu_(), x), expected)
    result = net(x)
    with torch.no_grad():
        net.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        result.sum().backward()


def test_computed_weights():
    net = random_net()
    prune.l1_unstructured(net, "weight", 0.5)
    parametrize.register_parametrization(net, "bias", nn.Tanh())
    x = batch(5)
    torch.testing.assert_close(net(x), by_edges(net, x))
    with pytest.raises(TypeError, match="Remove its parametrization or pruning"):
        net.add_units()


class Doubled(DagNet):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize("how", ["pruned", "hooked", "subclass"])
def test_a_population_computes_what_calling_its_members_does(how):
    net, x = (Doubled if how == "subclass" else DagNet)(2, 1, [(0, 2), (1, 2)]), torch.ones(3, 2)
    if how == "pruned":
        prune.l1_unstructured(net, "weight", 1)
        net.weight_orig.data.mul_(2)
    elif how == "hooked":
        net.register_forward_hook(lambda module, arguments, result: result + 1)
    plain = DagNet(2, 1, [(1, 2)])
    assert torch.equal(DagNet.population([plain, net], x), torch.stack([plain(x), net(x)]))


def test_it_learns_xor():
    torch.manual_seed(0)
    net = DagNet(2, 1, [(i, j) for j in range(2, 7) for i in range(j)])
    x, y = torch.tensor([[0.0, 0], [0, 1], [1, 0], [1, 1]]), torch.tensor([[0.0], [1], [1], [0]])
    optimizer = torch.optim.Adam(net.parameters(), 0.05)
    for _ in range(200):
        optimizer.zero_grad()
        (net(x) - y).square().mean().backward()
        optimizer.step()
    torch.testing.assert_close(net(x), y, atol=0.02, rtol=0)


def through_torch_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def through_safetensors(state):
    return safetensors.torch.load(safetensors.torch.save(state))


@pytest.mark.parametrize("carry", [through_torch_file, through_safetensors])
def test_the_state_dict_carries_the_wiring(carry):
    saved = nn.Sequential(nn.Identity(), random_net(mixed=True))
    loaded = nn.Sequential(nn.Identity(), DagNet(4, 3, [], dtype=torch.float64))
    weight = loaded[1].weight
    loaded.load_state_dict(carry(saved.state_dict()))
    assert loaded[1].weight is weight
    assert torch.equal(loaded[1].edges, saved[1].edges)
    assert torch.equal(loaded(batch(5)), saved(batch(5)))
    assert_like_loop(loaded[1], batch(5))


def test_a_wiring_loaded_in_inference_mode_can_be_trained():
    net, state = random_net(1, 10), random_net().state_dict()
    with torch.inference_mode():
        net.load_state_dict(state)
    assert_like_loop(net, batch(5))


def test_a_network_made_on_the_meta_device_takes_a_state():
    saved = random_net()
    edges = saved.edges.numpy()[1:]
    with torch.device("meta"):
        net = DagNet(4, 3, edges)
    net.load_state_dict(saved.state_dict(), assign=True)
    assert torch.equal(net(batch(5)), saved(batch(5)))


def test_the_stored_numbers_of_functions_stay_as_they_are():
    net = DagNet(
        1, 3, [], [None, "tanh", "inv", "neat_log"], aggregation=["sum", "mean", "max", "median"]
    )
    assert net.state_dict()["wiring_functions"].tolist() == [[0, 0], [1, 1], [17, 3], [25, 6]]
    assert net.state_dict()["wiring_sizes"].tolist() == [1, 1, 3]


@pytest.mark.parametrize(
    "name, value, message",
    [
        ("wiring_sizes", torch.tensor([2, 4, 3, 0]), "got format 2. Load it with the newer"),
        ("wiring_sizes", torch.tensor([1, 4]), "The state is damaged"),
        ("wiring_sizes", torch.tensor([1, 3, 3]), "4 inputs and 3 outputs, got one of 3 and 3"),
        ("wiring_edges", torch.tensor([[5, 6], [6, 5]]), "cycle 5 -> 6 -> 5"),
        ("wiring_edges", torch.tensor([[0, 99]]), "out of range"),
        ("wiring_edges", torch.zeros(3, 2), "expected int64"),
        ("wiring_edges", [[0, 5]], "expected a tensor"),
        ("wiring_functions", torch.full((24, 2), 99), "number of an activation"),
        ("wiring_response", torch.ones(3), r"expected float64 \[24\]"),
        ("wiring_response", None, '"wiring_response" of a DagNet\'s wiring is missing'),
        ("weight", torch.ones(2), "expected a weight of shape"),
        ("bias", None, "expected a bias of shape"),
    ],
)
def test_a_damaged_state_is_refused_and_changes_nothing(name, value, message):
    net, state = random_net(1, 10), random_net().state_dict() | {name: value}
    before = net(batch(3))
    with pytest.raises(RuntimeError, match=message):
        net.load_state_dict({key: value for key, value in state.items() if value is not None})
    assert torch.equal(net(batch(3)), before)


def test_a_functional_call_takes_a_state_dict_of_the_same_wiring_only():
    net, x = DagNet(2, 1, [(0, 2)]), torch.ones(2)
    state = DagNet(2, 1, [(0, 2)], weight=3.0).state_dict()
    assert torch.func.functional_call(net, state, x).item() == 3
    with pytest.raises(ValueError, match="expected its own wiring_edges"):
        torch.func.functional_call(net, DagNet(2, 1, [(1, 2)]).state_dict(), x)


def test_parameters_alone_load_only_if_not_strict():
    net = random_net()
    state = {"weight": torch.zeros(net.n_edges), "bias": torch.ones(net.n_units)}
    with pytest.raises(RuntimeError, match='Missing key.*"wiring_edges"'):
        net.load_state_dict(state)
    net.load_state_dict(state, strict=False)
    assert net(batch(1)).tolist() == [[1, 1, 1]]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda net: pickle.loads(pickle.dumps(net))])
def test_a_copy_is_independent(duplicate):
    net = random_net(mixed=True)
    other, before = duplicate(net), net(batch(3))
    assert torch.equal(other(batch(3)), before)
    other.remove_edges(other.edges)
    assert torch.equal(net(batch(3)), before)


def test_it_prints_its_sizes():
    net = DagNet(2, 1, [(0, 2), (2, 3)])
    assert repr(net) == "DagNet(n_inputs=2, n_outputs=1, n_units=4, n_edges=2)"
