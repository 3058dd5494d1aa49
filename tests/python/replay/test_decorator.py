"""What `jit` accepts, and how what it returns binds, copies and dies."""

import copy
import gc
import inspect
import io
import pickle
import threading
import weakref

import pytest
import torch
from replay_helpers import assert_matches, leaf, modes, warmed, wave
from torch import nn

from finegrad import explain, jit


@jit
def named(x, gain=2.0):
    """Doubles."""
    return x * gain


class Cell(nn.Module):
    def __init__(self, size=4):
        super().__init__()
        self.linear = nn.Linear(size, size)
        self.register_buffer("shift", torch.ones(size))

    def forward(self, x):
        return self.linear(x).tanh() + self.shift + self.training


class DecoratedCell(Cell):
    @jit
    def forward(self, x):
        return super().forward(x)


def test_the_first_call_is_eager_the_second_recorded_and_the_third_replayed():
    assert modes(jit(wave), [(leaf(),) for _ in range(4)]) == "eerr"


def test_replay_false_is_always_eager_and_native():
    f = jit(replay=False)(wave)
    assert modes(f, [(leaf(),) for _ in range(4)]) == "eeee"
    assert explain(f).native
    assert "replay=False" in explain(f).reason


def test_a_function_keeps_its_name_docstring_and_signature():
    assert (named.__name__, named.__doc__) == ("named", "Doubles.")
    assert str(inspect.signature(named)) == "(x, gain=2.0)"


def test_a_keyword_may_be_called_self():
    assert jit(lambda self: self * 2)(self=torch.ones(())) == 2


@pytest.mark.parametrize("target", [3, Cell])
def test_what_is_not_a_function_is_refused(target):
    with pytest.raises(TypeError, match="expected a function, a method or a module"):
        jit(target)


@pytest.mark.parametrize("function", [torch.sin, nn.functional.relu, Cell().forward, jit(wave)])
def test_any_callable_replays(function):
    assert_matches(warmed(jit(function)), function, leaf())


def test_static_and_class_methods_work_in_either_order():
    class Tools:
        gain = 3.0
        inner_static = staticmethod(jit(lambda x: x * 2))
        outer_static = jit(staticmethod(lambda x: x * 2))
        inner_class = classmethod(jit(lambda cls, x: x * cls.gain))
        outer_class = jit(classmethod(lambda cls, x: x * cls.gain))

    for owner in (Tools, Tools()):
        methods = owner.inner_static, owner.outer_static, owner.inner_class, owner.outer_class
        assert [method(torch.ones(())) for method in methods] == [2, 2, 3, 3]


def test_each_instance_has_its_own_plans_and_account():
    cells = [DecoratedCell(size) for size in range(1, 41)]
    for _ in range(3):
        for size, cell in enumerate(cells, 1):
            cell(leaf(size))
    cells[0](leaf((2, 1)))
    assert [explain(cell).mode for cell in cells] == ["eager"] + ["replay"] * 39


def test_a_method_works_on_an_instance_without_weak_references():
    class Slotted:
        __slots__ = ("gain",)

        @jit
        def scale(self, x):
            return x * self.gain

    box = Slotted()
    box.gain = 2.0
    assert_matches(warmed(box.scale), lambda x: x * 2, leaf())


def test_plans_keep_neither_an_instance_nor_its_tensors_alive():
    cell, x = warmed(DecoratedCell()), leaf()
    cell(x)
    references = [weakref.ref(item) for item in (cell, cell.linear.weight, x)]
    del cell, x
    assert [reference() for reference in references] == [None] * 3


def test_a_class_that_a_plan_pins_is_collected():
    class Local:
        step = staticmethod(jit(lambda x, owner: x * owner.gain))
        gain = 2.0

    warmed(Local.step, lambda owner=Local: (leaf(), owner))
    reference = weakref.ref(Local)
    del Local
    gc.collect()
    assert reference() is None


def test_a_decorated_module_shares_all_with_the_original():
    cell = Cell()
    decorated = warmed(jit(cell))
    assert isinstance(decorated, Cell)
    assert list(decorated.state_dict()) == list(cell.state_dict())
    decorated.load_state_dict(Cell().state_dict())
    decorated.eval()
    assert not cell.training
    assert_matches(decorated, cell, leaf())
    with pytest.raises(TypeError, match="expected what finegrad.jit returned"):
        explain(cell)


def test_a_decorated_module_replays_inside_another():
    cell = Cell()
    outer = warmed(jit(nn.Sequential(jit(cell), DecoratedCell())))
    cell.eval()
    assert_matches(outer, lambda x: Cell.forward(outer[1], cell(x)), leaf())


def through_torch_save(module):
    stream = io.BytesIO()
    torch.save(module, stream)
    stream.seek(0)
    return torch.load(stream, weights_only=False)


def with_decorated_attribute():
    cell = Cell()
    cell.forward = jit(cell.forward)
    return cell


@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_torch_save])
@pytest.mark.parametrize("make", [lambda: jit(Cell()), DecoratedCell, with_decorated_attribute])
def test_a_copy_of_a_module_is_decorated_and_has_its_own_weights(make, duplicate):
    original = warmed(make())
    other = duplicate(original)
    with torch.no_grad():
        other.linear.weight.zero_()
    assert original.linear.weight.any()
    assert modes(other, [(leaf(),) for _ in range(3)]).endswith("r")
    assert_matches(other, lambda x: Cell.forward(other, x), leaf())


def test_a_function_pickles_by_its_name_or_by_what_it_wraps():
    assert pickle.loads(pickle.dumps(named)) is named
    restored = pickle.loads(pickle.dumps(jit(wave, replay=False)))
    assert_matches(restored, wave, leaf())
    assert "replay=False" in explain(restored).reason


def test_the_environment_can_disable_every_decorator(monkeypatch):
    monkeypatch.setenv("FINEGRAD_DISABLE", "1")
    f = jit(lambda x: type(x * 2) is torch.Tensor, replay=True)
    assert f(leaf())
    assert "FINEGRAD_DISABLE" in explain(f).reason


def test_a_recursive_function_replays_as_a_whole():
    @jit
    def total(x):
        return x[0] if len(x) == 1 else total(x[1:]) * 2 + x[0]

    assert_matches(warmed(total), lambda x: x @ torch.tensor([1.0, 2.0, 4.0, 8.0]), leaf())


def test_threads_record_replay_and_evict_at_once():
    cell = Cell(3)
    plain = lambda x: wave(x) * cell(x[:3])
    f, failures = jit(plain), []

    def work(offset):
        try:
            for step in range(120):
                assert_matches(f, plain, leaf(3 + (offset + step // 3) % 40))
        except Exception as error:
            failures.append(error)

    threads = [threading.Thread(target=work, args=(10 * i,)) for i in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not failures
    assert explain(f).replays > 0
