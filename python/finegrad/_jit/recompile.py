"""Recompiles a function so that `1 if c else -1`, `int(x)` and `float(x)` can give lazy numbers."""

from __future__ import annotations

import ast
import linecache
import re
import warnings
from collections.abc import Iterator
from types import CodeType, ModuleType

# A constant of the new code, which the extension module then takes the place of.
_MARK = "\0finegrad"
# In the order of CPython's own numbers for them.
_RELATIONS = (ast.Lt, ast.LtE, ast.Eq, ast.NotEq, ast.Gt, ast.GtE)
# Spares most functions the parsing of their file.
_LIKELY = re.compile(r"\b(else[\s\\(+-]*[\d.]|(int|float)\s*\()")


def _literal_type(node: ast.expr) -> type | None:
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, (ast.UAdd, ast.USub)):
        node = node.operand
    kind = type(node.value) if isinstance(node, ast.Constant) else None
    return kind if kind in (int, float) else None


def _native_call(name: str, arguments: list[ast.expr], place: ast.expr) -> ast.expr:
    function = ast.Attribute(ast.Constant(_MARK), name, ast.Load())
    call = ast.Call(function, arguments, [])
    for part in (call, function, function.value):
        part.lineno = part.end_lineno = place.lineno
        part.col_offset = part.end_col_offset = place.col_offset
    return call


class _Rewriter(ast.NodeTransformer):
    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        self.generic_visit(node)
        test, yes, no = node.test, node.body, node.orelse
        while isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
            test, yes, no = test.operand, no, yes
        # As a value, such a condition would have the truth of a part asked twice.
        in_parts = isinstance(test, (ast.BoolOp, ast.IfExp)) or (
            isinstance(test, ast.Compare) and len(test.ops) > 1
        )
        if in_parts or _literal_type(yes) is None or _literal_type(yes) is not _literal_type(no):
            return node
        if isinstance(test, ast.Compare) and type(test.ops[0]) in _RELATIONS:
            relation = ast.copy_location(ast.Constant(_RELATIONS.index(type(test.ops[0]))), test)
            test = _native_call("relate", [test.left, test.comparators[0], relation], test)
        return _native_call("choose", [test, yes, no], node.test)

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        converts = isinstance(node.func, ast.Name) and node.func.id in ("int", "float")
        if not converts or node.keywords or len(node.args) != 1:
            return node
        if isinstance(node.args[0], (ast.Constant, ast.Starred)):
            return node
        return _native_call("convert", [node.func, node.args[0]], node)


def _family(code: CodeType) -> Iterator[CodeType]:
    """`code` and all the code that it defines."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _family(constant)


def _compiled(module: ast.Module, file: str) -> list[CodeType]:
    return list(_family(compile(module, file, "exec", dont_inherit=True)))


def _linked(code: CodeType, native: ModuleType) -> CodeType:
    def link(constant: object) -> object:
        if isinstance(constant, CodeType):
            return _linked(constant, native)
        return native if type(constant) is str and constant == _MARK else constant

    return code.replace(co_consts=tuple(map(link, code.co_consts)))


def _lines(code: CodeType) -> list[int]:
    return [line for part in _family(code) for _, _, line in part.co_lines() if line]


def with_lazy_numbers(code: CodeType, native: ModuleType) -> list[tuple[CodeType, CodeType]]:
    """Each code object of the new function with its original, the function's own first.

    Empty if it has nothing to rewrite, or if its source does not compile to `code`.
    """
    source, lines = linecache.getlines(code.co_filename), _lines(code)
    if not lines or not _LIKELY.search("".join(source[min(lines) - 1 : max(lines) + 1])):
        return []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            module = ast.parse("".join(source))
            # Imports bear on how calls are compiled. Other definitions only take time.
            module.body = [
                node
                for node in module.body
                if not isinstance(node, (ast.FunctionDef, ast.ClassDef))
                or min(n.lineno for n in [node, *node.decorator_list])
                <= max(lines)
                <= (node.end_lineno or 0)
            ]
            before = _compiled(module, code.co_filename)
            after = _compiled(_Rewriter().visit(module), code.co_filename)
        except (SyntaxError, ValueError):
            return []
    for old, new in zip(before, after, strict=False):
        if old == code and _lines(old) == lines and new != old and len(before) == len(after):
            return list(zip(_family(_linked(new, native)), _family(code), strict=True))
    return []
