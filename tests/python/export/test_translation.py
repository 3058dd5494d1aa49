"""An exported module has its function's values and gradients, in few and ordinary ops."""

import copy
import functools
import runpy
import subprocess
import sys

import pytest
import torch

import finegrad

from . import programs
from .agreement import export_and_compare, observe, ops_of, randn, tables_of


@functools.cache
def exported(name):
    return export_and_compare(*programs.ALL[name])


@pytest.mark.parametrize("name", programs.ALL)
def test_a_module_agrees_with_its_function_and_runs_on_another_device(name):
    module, (function, make_args) = exported(name), programs.ALL[name]
    assert isinstance(module, torch.fx.GraphModule)
    if name == "lazy_numbers":  # a Python number is among its results
        return
    on_meta = [x.detach().to("meta").requires_grad_(x.requires_grad) for x in make_args(0)]
    got, expected = observe(module, on_meta), observe(function, make_args(0))
    torch.testing.assert_close(got, expected, check_device=False)
    assert all(gradient.is_meta for gradient in got[2])


@pytest.mark.parametrize("name", programs.REGULAR)
def test_regular_patterns_need_no_table_and_have_second_derivatives(name):
    module = exported(name)
    assert tables_of(module) == []
    assert list(module.children()) == []
    assert name == "recurrence" or len(ops_of(module)) <= 20
    assert torch.autograd.gradgradcheck(module, programs.ALL[name][1](3), fast_mode=True)


@pytest.mark.parametrize("name", ["dots", "scalar_products", "weighted_sums"])
def test_a_loop_of_summed_products_is_one_matrix_product(name):
    assert [op for op in ops_of(exported(name)) if op != "reshape"] == ["matmul"]


def test_separate_tensors_are_stacked_at_once():
    assert ops_of(exported("recurrence")).count("stack") == 1
    module = finegrad.export(lambda xs: torch.stack([x.sin() for x in xs]), list(randn(8, 3)))
    assert ops_of(module).count("stack") == 1


def test_equal_elements_share_the_gradient_of_a_median():
    def medians(m):
        return torch.stack([row.median() for row in m])

    export_and_compare(medians, lambda seed: [randn(6, 5, seed=seed).round()])


def test_an_op_that_finegrad_lacks_runs_once_for_all_turns():
    assert ops_of(exported("convolutions")).count("conv_transpose2d") == 1


def test_the_code_has_each_source_line_and_plain_subscripts():
    code = exported("stencil").code
    line = "out[i, j] = u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1] - 4 * u[i, j]"
    number = programs.stencil.__code__.co_firstlineno + 5
    assert f"# programs.py:{number}  {line}\n" in code
    assert " = u[:10, 1:13]" in code


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", ["stencil", "lookups", "convolutions", "straight_through"])
@pytest.mark.parametrize("copied", [lambda module: module, copy.deepcopy])
def test_a_module_runs_under_torch_compile(name, copied):
    function, make_args = programs.ALL[name]
    torch.compiler.reset()
    compiled = torch.compile(copied(exported(name)), backend="eager")
    torch.testing.assert_close(observe(compiled, make_args(3)), observe(function, make_args(3)))


LOAD_WITHOUT_FINEGRAD = """
import sys, torch
sys.modules["finegrad"] = None
for name, (module, args, expected) in torch.load(sys.argv[1], weights_only=False).items():
    torch.manual_seed(7)
    result = module(*args)
    first = result[0] if isinstance(result, tuple) else result
    got = result, torch.autograd.grad(first.square().sum(), args[0])
    torch.testing.assert_close(got, expected, msg=lambda text: f"{name}: {text}")
    print(name)
"""


def test_a_saved_module_runs_where_finegrad_cannot_be_imported(tmp_path):
    cases = {}
    for name, (function, make_args) in programs.ALL.items():
        args = make_args(4)
        torch.manual_seed(7)
        result = function(*args)
        first = result[0] if isinstance(result, tuple) else result
        gradient = torch.autograd.grad(first.square().sum(), args[0])
        cases[name] = exported(name), args, (result, gradient)
    torch.save(cases, tmp_path / "modules.pt")
    command = [sys.executable, "-I", "-c", LOAD_WITHOUT_FINEGRAD, "modules.pt"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.split() == list(cases), done.stderr


@pytest.mark.filterwarnings("ignore:Was not able to save")
@pytest.mark.parametrize("name", ["triangle", "surrogate_in_a_recurrence"])
def test_a_module_can_be_written_out_as_source(name, tmp_path):
    function, make_args = programs.ALL[name]
    exported(name).to_folder(tmp_path, "Loop")
    module = runpy.run_path(tmp_path / "module.py")["Loop"]()
    torch.testing.assert_close(observe(module, make_args(3)), observe(function, make_args(3)))


def test_a_lane_that_no_gradient_reaches_leaves_no_nan():
    def positive_logs(x):
        logs = [v.log() for v in x]
        return sum(log for log in logs if log > 0)

    x = torch.tensor([2.0, 0.0, 3.0], requires_grad=True)
    finegrad.export(positive_logs, x)(x).backward()
    torch.testing.assert_close(x.grad, torch.tensor([1 / 2, 0, 1 / 3]))


def test_an_unused_result_of_a_module_with_its_own_backward_leaves_no_nan():
    def both(x):
        y = programs.ClipGradient.apply(x * 1)
        return y * 0.25, y.sqrt()

    x = torch.zeros(3, requires_grad=True)
    finegrad.export(both, x)(x)[0].sum().backward()
    assert x.grad.tolist() == [0.25] * 3


def test_a_module_with_its_own_backward_refuses_second_derivatives():
    x = randn(9)
    with pytest.raises(RuntimeError, match="without create_graph"):
        torch.autograd.grad(exported("straight_through")(x).sum(), x, create_graph=True)
