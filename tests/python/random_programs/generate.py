"""Turns a seed into the source of a program."""

import ast
import inspect
import re
import textwrap

from . import views
from .functions import FUNCTIONS
from .scope import INT64, Scope
from .statements import MOST_LINES, let, statement

TEMPLATE = """
import torch

ORDER = {order}
{functions}
def inputs(draw):
{inputs}
    return [{arguments}]

def program({arguments}):
{body}
    return [{outputs}]
"""


# Makes a program the middle of a nested call that branches before and after it.
AS_REGION = """
straight = program

def branching(turns, *arguments):
    if turns[0]:
        arguments = scaled(arguments, 0.5, 1)
    elif COPIES:
        arguments = scaled(arguments, 1, 1)
    outputs = straight(*arguments)
    return [x + x for x in outputs] if turns[1] else [x * 1 for x in outputs]

nested = branching

def scaled(arguments, factor, every):
    return [
        x * factor if torch.is_tensor(x) and x.is_floating_point() and i % every == 0 else x
        for i, x in enumerate(arguments)
    ]

def program(*arguments):
    turns = torch.tensor([[1, 1], [1, 0], [1, 1], [0, 1], [1, 1], [1, 1], [1, 0]])
    calls = [nested(t, *scaled(arguments, 1 - i / 16, 2)) for i, t in enumerate(turns)]
    return [torch.stack(parts) for parts in zip(*calls)]
"""


def choose_outputs(scope):
    """Most results that nothing read, some that were read, and views of those and of arguments."""
    share = scope.pick([0.0, 0.2, 0.7])
    results = [v for v in scope.variables if v.name not in scope.arguments]
    chosen = [v for v in results[:-1] if scope.chance(share if v.read else 0.85)][-6:]
    outputs = [v.name for v in [*chosen, results[-1]]]
    while scope.chance(0.25):
        variable = scope.pick([*chosen, results[-1], scope.pick(scope.variables)])
        if variable.memory.expanded:
            continue  # A known difference: if it requires grad, its views are those of a copy.
        shape = tuple(scope.random.randint(1, n) for n in variable.shape if scope.chance(0.7))
        part = views.spell(scope, views.locate(scope, variable, shape), lasting=True)
        outputs.append(scope.pick({part: 4, variable.name: 1, f"{variable.name}.detach()": 1}))
    return outputs


def generate(seed):
    scope = Scope(seed)
    for _ in range(scope.random.randint(1, 5)):
        if len(scope.lines) < MOST_LINES:
            statement(scope)
    if not any(v.dtype != INT64 and v.name not in scope.arguments for v in scope.variables):
        let(scope)
    outputs = choose_outputs(scope)

    body = "\n".join(scope.lines)
    used = set(re.findall(r"\w+", " ".join([body, *outputs])))
    arguments = [name for name in scope.arguments if name in used]
    # An alias is defined by the argument before it.
    used |= {word for line in scope.input_lines for word in re.findall(r"= (\w+)", line)}
    inputs = [line for line in scope.input_lines if line.split()[0] in used]
    source = TEMPLATE.format(
        order=scope.pick({1: 6, 2: 1}),
        functions="".join(inspect.getsource(f) for f in FUNCTIONS if f.__name__ in used),
        inputs=textwrap.indent("\n".join(inputs), "    "),
        arguments=", ".join(arguments),
        body=textwrap.indent(body, "    "),
        outputs=", ".join(outputs),
    )
    return ast.unparse(ast.parse(source))


def generate_region(seed):
    # A region that writes to an input has no paths, so half of them work on copies.
    return f"{generate(seed)}\nCOPIES = {seed % 2 == 0}\n{AS_REGION}"
