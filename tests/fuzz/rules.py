"""The legality rules, as the source has them, and a way to run without one."""

import __future__

import ast
import inspect
import traceback
from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

from fusepass.graph.refusal import Refusal
from fusepass.graph.rewrite import legality, overwriting, replacement


class Rule(NamedTuple):
    function: object
    line: int


@contextmanager
def without(*names):
    """Compiles their functions again, with `pass` in their place."""
    rules = {RULES[name] for name in names}
    originals = {rule.function: rule.function.__code__ for rule in rules}

    class Remove(ast.NodeTransformer):
        def visit(self, node):
            is_gone = _refuses(node) and (function, node.lineno) in rules
            return ast.copy_location(ast.Pass(), node) if is_gone else self.generic_visit(node)

    try:
        for function, code in originals.items():
            tree, scope = ast.Module([Remove().visit(_definition(function))], []), {}
            exec(compile(tree, code.co_filename, "exec", __future__.annotations.compiler_flag), scope)
            function.__code__ = scope[function.__name__].__code__
        yield
    finally:
        for function, code in originals.items():
            function.__code__ = code


def _refuses(node):
    return isinstance(node, ast.Raise | ast.Expr) and ast.unparse(node).startswith(("require", "raise Refusal"))


def _definition(function):
    nodes = ast.walk(ast.parse(inspect.getsource(inspect.getmodule(function))))
    return next(node for node in nodes if isinstance(node, ast.FunctionDef) and node.name == function.__name__)


def _rules():
    for owner in (legality, overwriting, replacement.Replacement):
        for name, function in inspect.getmembers(owner, inspect.isfunction):
            if inspect.getmodule(function) is inspect.getmodule(owner):
                statements = sorted(filter(_refuses, ast.walk(_definition(function))), key=lambda node: node.lineno)
                yield from ((f"{name} {n}", Rule(function, node.lineno)) for n, node in enumerate(statements, 1))


RULES = dict(_rules())  # by their function, and their place in it


@contextmanager
def refusing():
    """Gives the names of the rules that decline something."""
    names = set()
    places = {(rule.function.__code__.co_filename, rule.line): name for name, rule in RULES.items()}

    def note(refusal, *reason):
        frames = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(inspect.currentframe()))
        names.update(filter(None, map(places.get, frames)))

    with mock.patch.object(Refusal, "__init__", note):
        yield names
