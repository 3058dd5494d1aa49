"""Cuts a program down, one edit of its syntax tree at a time, while it keeps failing."""

import ast


def names_in(node):
    return {name.id for name in ast.walk(node) if isinstance(name, ast.Name)}


def function_named(tree, name):
    return next(node for node in tree.body if getattr(node, "name", None) == name)


def drop_unused(tree):
    """Removes the arguments and classes that the program no longer names."""
    inputs, program = function_named(tree, "inputs"), function_named(tree, "program")
    used = names_in(program)
    *lines, result = inputs.body
    program.args.args = [argument for argument in program.args.args if argument.arg in used]
    result.value.elts = [ast.Name(argument.arg) for argument in program.args.args]
    inputs.body = [result]
    for line in reversed(lines):
        if line.targets[0].id in used:
            used |= names_in(line)
            inputs.body.insert(0, line)
    tree.body = [n for n in tree.body if not isinstance(n, ast.ClassDef) or n.name in used]


def simpler_statements(node):
    """Lists of statements that might stand for `node`."""
    if isinstance(node, ast.Return):
        return
    yield []
    if isinstance(node, ast.For):
        yield [ast.parse(f"{ast.unparse(node.target)} = 0").body[0], *node.body]
    elif isinstance(node, ast.If | ast.With):
        yield node.body
        yield getattr(node, "orelse", [])


def simpler_expressions(node):
    if isinstance(node, ast.BinOp):
        yield from (node.left, node.right)
    elif isinstance(node, ast.UnaryOp):
        yield node.operand
    elif isinstance(node, ast.Subscript):
        yield node.value
        if names_in(node.slice):
            yield ast.Subscript(node.value, ast.Constant(0))
    elif isinstance(node, ast.List):
        yield from (ast.List(node.elts[:i] + node.elts[i + 1 :]) for i in range(len(node.elts)))
    elif isinstance(node, ast.Call):
        yield from simpler_calls(node)


def simpler_calls(node):
    if ast.unparse(node.func) == "range" and isinstance(node.args[0], ast.Constant):
        count = node.args[0].value
        for fewer in sorted({2, 3, count // 2, count - 1} & set(range(2, count))):
            yield ast.Call(node.func, [ast.Constant(fewer)], [])
        return
    # A clone may be what keeps a write from overlapping its source.
    if isinstance(node.func, ast.Attribute) and node.func.attr != "clone":
        yield node.func.value
    for argument in node.args:
        if names_in(argument):
            yield from argument.elts if isinstance(argument, ast.List) else [argument]
    for dropped in node.keywords:
        if dropped.arg != "dtype":
            yield ast.Call(node.func, node.args, [k for k in node.keywords if k is not dropped])


def simpler_results(program):
    """Each variable as the only output."""
    result = program.body[-1]
    stored = {
        n.id
        for n in ast.walk(program)
        if isinstance(getattr(n, "ctx", None), ast.Store) and isinstance(n, ast.Name)
    }
    for name in sorted(stored, key=lambda name: (len(name), name)):
        if len(result.value.elts) > 1 or name not in names_in(result):
            yield ast.List([ast.Name(name)])


def edits(tree):
    """Triples of a parent, one of its fields and a simpler value for that, the boldest first."""
    program = function_named(tree, "program")
    nodes = [*ast.walk(program), *ast.walk(function_named(tree, "inputs"))]
    for parent in ast.walk(program):
        for field in ("body", "orelse"):
            block = getattr(parent, field, [])
            for i in reversed(range(len(block))):
                for statements in simpler_statements(block[i]):
                    yield parent, field, block[:i] + statements + block[i + 1 :]
    yield from ((program.body[-1], "value", result) for result in simpler_results(program))
    order = next(node for node in tree.body if isinstance(node, ast.Assign))
    yield order, "value", ast.Constant(1)
    for parent in nodes:
        for field, child in ast.iter_fields(parent):
            if not isinstance(child, list):
                yield from ((parent, field, node) for node in simpler_expressions(child))
                continue
            for i, item in enumerate(child):
                for node in simpler_expressions(item):
                    yield parent, field, [*child[:i], node, *child[i + 1 :]]


def candidates(source):
    tree = ast.parse(source)
    for parent, field, simpler in edits(tree):
        original = getattr(parent, field)
        setattr(parent, field, simpler)
        edited = ast.unparse(tree)
        setattr(parent, field, original)
        yield edited


def tidied(source):
    """None if the edit that made `source` broke its form."""
    try:
        tree = ast.parse(source)
        drop_unused(tree)
    except (SyntaxError, AttributeError):
        return None
    return ast.unparse(tree)


def shrink(source, fails):
    """A program for which `fails` holds, and of which no single edit does."""
    tried = {source, None}
    position, progressed = 0, False
    while True:
        # After a success the search goes on from the same place, since earlier edits just failed.
        for i, edited in enumerate(candidates(source)):
            if i < position or (candidate := tidied(edited)) in tried:
                continue
            tried.add(candidate)
            if fails(candidate):
                source, position, progressed = candidate, i, True
                break
        else:
            if not progressed:
                return source
            position, progressed = 0, False
