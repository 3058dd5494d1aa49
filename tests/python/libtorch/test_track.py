"""`libtorch::Track` on libtorch's own C++ modules."""

import ast
import threading
from collections import Counter, namedtuple
from contextlib import contextmanager

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from . import ops
from .programs import Wrapped

Record = namedtuple("Record", "name shape nbytes kind module op freed idle saves accesses")
Save = namedtuple("Save", "op module time")
Access = namedtuple("Access", "phase mode op module start end")

SHAPES = {
    "mlp": [(5, 8), (5, 4)],
    "transformer": [(7, 3, 16), (7, 3, 16)],
    "conv": [(2, 3, 8, 8), (2, 4)],
}


def parse(line):
    kind, *fields, _ = line.split("\t")
    return kind, [ast.literal_eval(x) if x[:1] in set("-0123456789[") else x for x in fields]


@contextmanager
def tracked(max_events=10**6):
    """Gives a dict, which gets the records by name when the scope ends."""
    records = {}
    ops.track(max_events)
    try:
        yield records
    finally:
        for kind, fields in map(parse, ops.stop_tracking().splitlines()):
            if kind == "tensor":
                record = records[fields[0]] = Record(*fields, [], [])
            elif kind == "save":
                record.saves.append(Save(*fields))
            else:
                record.accesses.append(Access(*fields))


def start(kind):
    """The new model's parameters, and a batch."""
    torch.manual_seed(0)
    return ops.make_model(kind), [torch.randn(shape) for shape in SHAPES[kind]]


def step(kind, updates=False):
    _, batch = start(kind)
    with tracked() as records:
        ops.train(*batch, updates)
    return records


def backward_reads(record):
    return [x for x in record.accesses if x.phase == "backward" and x.mode == "read"]


@pytest.fixture(autouse=True)
def _some_model():
    ops.make_model("mlp")


def test_p_dies_in_forward_q_is_read_by_linear2_then_relu_and_the_loss_saves_r():
    records = step("mlp")
    p, q, r = (records[name] for name in "pqr")
    assert (p.op, p.module, p.kind, p.shape, p.nbytes) == (
        "addmm",
        "linear1",
        "activation",
        [5, 16],
        320,
    )
    assert (p.saves, p.idle) == ([], -1)
    assert q.accesses[0].end <= p.freed <= r.accesses[0].start
    assert [(x.op, x.module) for x in q.saves] == [("relu", ""), ("addmm", "linear2")]
    reads = backward_reads(q)
    assert [(x.op, x.module) for x in reads] == [
        ("AddmmBackward0", "linear2"),
        ("ReluBackward0", ""),
    ]
    assert q.idle == reads[0].start - r.accesses[0].end
    assert q.freed >= reads[1].start
    assert [(x.op, x.module) for x in r.saves] == [("mse_loss", "")]


@pytest.mark.parametrize("kind", SHAPES)
def test_the_saved_set_is_what_saved_tensors_hooks_report(kind):
    saved = []
    _, batch = start(kind)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        ops.train(*batch, False)
    counts = Counter((x.untyped_storage()._cdata, x.untyped_storage().nbytes()) for x in saved)
    expected = [(nbytes, count) for (_, nbytes), count in counts.items() if nbytes > 0]
    records = step(kind).values()
    assert sorted((x.nbytes, len(x.saves)) for x in records if x.saves) == sorted(expected)
    assert all(save.op for x in records for save in x.saves)


@pytest.mark.parametrize("kind", SHAPES)
def test_gradients_are_the_same_bits_and_no_activation_outlives_the_step(kind):
    parameters, batch = start(kind)
    ops.train(*batch, False)
    again, batch = start(kind)
    with tracked() as records:
        ops.train(*batch, False)
    assert all(torch.equal(a.grad, b.grad) for a, b in zip(parameters, again))
    alive = Counter(x.kind for x in records.values() if x.freed < 0)
    assert (alive["activation"], alive["gradient"], alive["input"]) == (0, len(parameters), 2)


def test_an_op_has_its_parameters_module_or_the_one_around_its_neighbours():
    made = {(x.op, x.module) for x in step("transformer").values()}
    for layer in ("encoder.layers.0", "encoder.layers.1"):
        assert made >= {
            ("mm", f"{layer}.linear1"),
            ("relu", layer),
            ("_softmax", f"{layer}.self_attn"),
            ("native_layer_norm", f"{layer}.norm2"),
            ("MmBackward0", f"{layer}.linear2"),
        }
    assert ("mse_loss", "") in made


def test_a_write_in_place_is_an_access_to_the_same_record():
    record = step("conv")["norm:native_batch_norm#3"]
    assert record.shape == [2, 5, 6, 6]
    assert ("write", "relu_") in [(x.mode, x.op) for x in record.accesses]


def test_an_optimizers_step_has_its_own_phase():
    records = step("mlp", updates=True)
    weight = records["linear1.weight"]
    assert records["linear1.weight.grad"].kind == "gradient"
    assert (weight.kind, weight.module) == ("parameter", "linear1")
    assert [x.phase for x in weight.accesses if x.mode == "write"] == ["optimizer"]


@pytest.mark.parametrize("changed", ["operand", "result"])
def test_the_in_place_check_is_kept_even_after_the_scope(changed):
    w = torch.ones(2, requires_grad=True)
    with tracked():
        x = torch.ones(2)
        y = (x * w).exp()
    (x[0] if changed == "operand" else y).add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_result_that_its_own_node_saves_dies_without_a_backward():
    with tracked() as records:
        y = torch.ones(2, requires_grad=True).exp()
        storage = StorageWeakRef(y.untyped_storage())
        del y
        assert storage.expired()
    assert records["exp"].freed > 0


def test_the_death_of_an_older_tensor_is_seen():
    x = torch.ones(2)
    with tracked() as records:
        ops.named(x, "old")
        y = x + 1
        del x
        y = y * 2
    assert records["add"].accesses[0].end <= records["old"].freed <= records["mul"].accesses[0].end


def test_a_view_that_is_written_and_a_custom_function_find_their_saves():
    with tracked() as records:
        base = torch.ones(2, 2, requires_grad=True).clone()
        base[0].exp_()
        ops.named(base, "base")
        ops.square(base).sum().backward()
    record = records["base"]
    assert [save.op for save in record.saves] == ["exp_", "custom function"]
    readers = [x.op for x in backward_reads(record)]
    assert len(readers) == 2
    assert "Square" in readers[0]
    assert readers[1] == "CopySlices"


def test_checkpointing_and_second_derivatives_are_unchanged():
    def run():
        x = torch.linspace(0, 1, 4).requires_grad_()
        y = checkpoint(lambda: x.exp().sin(), use_reentrant=False).sum()
        (slope,) = torch.autograd.grad(y, x, create_graph=True)
        return slope, torch.autograd.grad(slope.sum(), x)

    with tracked() as records:
        got = run()
    assert_close(got, run(), rtol=0, atol=0)
    assert records["exp"].saves


def test_a_wrapped_function_is_one_op_with_its_saves():
    f, w = Wrapped(lambda x, w: (x * w).tanh()), torch.ones(2, requires_grad=True)
    with tracked() as records:
        f(torch.ones(2), w).sum().backward()
    for name in ("ones", "finegrad::call"):
        assert [save.op for save in records[name].saves] == ["finegrad::call"]
        assert [x.op for x in backward_reads(records[name])] == ["FinegradBackward"]


def test_other_threads_are_left_out():
    def work():
        torch.ones(2, requires_grad=True).exp().sum().backward()

    with tracked() as records:
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
    assert {x.kind for x in records.values()} == {"parameter"}


def test_an_op_on_a_device_has_the_times_of_that_devices_events():
    with tracked() as records:
        ops.launch(torch.device("ve:0"))
    (write,) = records["finegrad_test::launch"].accesses
    assert write.end - write.start == 10**9


def test_a_second_scope_is_refused():
    with tracked(), pytest.raises(RuntimeError, match="one scope at a time"):
        ops.track(100)


def test_past_the_cap_it_warns_and_the_program_goes_on(capfd):
    parameters, batch = start("transformer")
    with tracked(max_events=100) as records:
        ops.train(*batch, False)
    assert "cap of 100 events" in capfd.readouterr().err
    assert len(records) < 100
    assert all(x.grad is not None for x in parameters)
