"""One small change to a program. It need not fuse afterwards, but it must stay right.

But for `SDPA_EDITS`, an edit knows no pattern. It works on the syntax tree, and on what each expression gave in eager.
"""

import ast
import copy
import itertools
from dataclasses import replace

import torch

_EXPRESSIONS = ast.Name, ast.Call, ast.BinOp, ast.Subscript, ast.Attribute
_KEYWORDS = {
    **dict.fromkeys(["add", "add_", "sub"], ("alpha=2", "alpha=-1")),
    **dict.fromkeys(["addcmul", "addcmul_"], ("value=2",)),
    **dict.fromkeys(["layer_norm"], ("eps=0.5",)),
    **dict.fromkeys(["softmax", "log_softmax", "mean", "sum"], ("dtype=torch.float16", "dtype=torch.float64")),
    **dict.fromkeys(["var", "std", "var_mean", "std_mean"], ("correction=2", "correction=0.5", "keepdim=True")),
    "div": ("rounding_mode='floor'",),
    "baddbmm": ("alpha=-1", "beta=1"),
    "pad": ("value=1.0", "mode='reflect'", "mode='replicate'", "mode='circular'"),
    "conv1d": ("stride=2", "padding=1", "dilation=3"),
    "silu": ("inplace=True",),
    "gelu": ("approximate='tanh'", "approximate='none'"),
    "dropout": ("training=True",),
    "embedding": ("padding_idx=1", "scale_grad_by_freq=True"),
    "zeros_like": ("dtype=torch.float16", "memory_format=torch.contiguous_format"),
}
_SIBLINGS = {
    "sigmoid": "tanh", "tanh": "sin", "silu": "gelu", "softmax": "log_softmax", "exp": "exp2", "amax": "amin",
    "sum": "mean", "triu": "tril", "tril": "triu", "var": "std", "mean": "sum", "add": "sub", "add_": "sub_",
    "mul": "maximum", "mul_": "add_", "new_zeros": "new_ones", "layer_norm": "rms_norm", "zeros_like": "ones_like",
    "relu": "abs", "gelu": "mish", "erf": "tanh", "rsqrt": "sqrt",
}  # fmt: skip


class Editor:
    def __init__(self, program, dice):
        self.program, self.dice, self.tree = program, dice, ast.parse(program.text)

    def done(self, **changes):
        return replace(self.program, body=ast.unparse(ast.fix_missing_locations(self.tree)), **changes)

    def find(self, kinds, wanted=lambda node: True):
        """One such node, or None."""
        nodes = [node for node in ast.walk(self.tree) if isinstance(node, kinds) and wanted(node)]
        return self.dice.one(*nodes) if nodes else None

    def put(self, old, text):
        new = ast.parse(text, mode="eval").body

        class Put(ast.NodeTransformer):
            def visit(self, node):
                return new if node is old else self.generic_visit(node)

        Put().visit(self.tree)

    def insert(self, at, text):
        self.tree.body[at:at] = ast.parse(text).body

    def later(self):
        """A place between `it` and the return."""
        return self.dice.one(*range(self.at + 1, len(self.tree.body)))

    def also_return(self, text):
        self.put(result := self.tree.body[-1].value, f"({ast.unparse(result)}, {text})")

    def name_a_tensor(self):
        """Moves an expression that gives a floating-point tensor to a line of its own, as `it`. Gives its shape."""
        node, shape = self.dice.one(*self._tensors())
        self.at = next(at for at, line in enumerate(self.tree.body) if node in ast.walk(line))
        self.put(node, "it")
        self.insert(self.at, f"it = {ast.unparse(node)}")
        return shape

    def name_the_result(self):
        """So that something can come between the site and the return."""
        if not isinstance(result := self.tree.body[-1].value, ast.Name | ast.Tuple):
            self.put(result, "result")
            self.insert(-1, f"result = {ast.unparse(result)}")

    def _tensors(self):
        tree, shapes = copy.deepcopy(self.tree), {}
        numbers = {node: number for number, node in enumerate(ast.walk(tree))}

        def note(number, value):
            if isinstance(value, torch.Tensor) and value.is_floating_point():
                shapes[number] = value.shape
            return value

        class Noting(ast.NodeTransformer):
            def visit(self, node):
                self.generic_visit(node)
                if not isinstance(node, _EXPRESSIONS) or isinstance(getattr(node, "ctx", None), ast.Store):
                    return node
                return ast.Call(ast.Name("note"), [ast.Constant(numbers[node]), node], [])

        with torch.no_grad():
            replace(self.program, body=ast.unparse(Noting().visit(tree))).function(note=note)(
                **self.program.arguments()
            )
        return [(node, shapes[number]) for number, node in enumerate(ast.walk(self.tree)) if number in shapes]

    def change_it(self, *options):
        self.insert(self.at + 1, f"it = {self.dice.one(*options)}")
        return self.done()

    def change_an_input(self, word):
        specs = self.program.inputs.split(";")
        at = self.dice.one(*range(len(specs)))
        shape, _, words = specs[at].partition("|")
        specs[at] = f"{shape.rstrip()} | {word}{words}"
        return self.done(inputs=";".join(specs))


def _called(node):
    return getattr(node.func, "attr", "")


def axis(e):
    """Any integer: an axis, a bound, a padding or a table row."""
    if node := e.find(ast.Constant, lambda node: type(node.value) is int):
        node.value = e.dice.one(node.value + 1, abs(node.value - 1), node.value + 2)
    return e.done()


def size(e):
    """An axis with one element, or none."""
    numbers = e.program.numbers()
    numbers[e.dice.one(*numbers)] = e.dice.one(1, 1, 0)
    return e.done(sizes=" ".join(f"{letter}={number}" for letter, number in numbers.items()))


def permutation(e):
    if e.dice.sometimes(3) and (call := e.find(ast.Call, lambda node: _called(node) in ("einsum", "permute"))):
        items = list(call.args[0].value) if _called(call) == "einsum" else call.args
        places = [at for at, item in enumerate(items) if not isinstance(item, str) or item.isalpha()]
        i, j = e.dice.one(*itertools.pairwise(places))
        items[i], items[j] = items[j], items[i]
        if _called(call) == "einsum":
            call.args[0].value = "".join(items)
        return e.done()
    shape = e.name_a_tensor()
    i, j = e.dice.one(*list(itertools.combinations(range(len(shape)), 2)) or [(0, 0)])
    swap = f"transpose({i}, {j})"
    return e.change_it(
        *[f"it.{swap}.reshape(it.shape)", f"it.{swap}.contiguous().{swap}", f"it.flip({j})"],
        *[f"it.narrow({j}, 0, 1).expand_as(it)", f"it.narrow({i}, 0, 1)"],
        *[f"it.{swap}"] * 3 * (len(shape) > 1 and shape[i] == shape[j]),
    )


def keyword(e):
    """Also a sibling in place of a function, and a tensor in place of a number."""
    kind = e.dice.one("keyword", "keyword", "operator", "sibling", "number")
    if kind == "operator" and (node := e.find(ast.BinOp, lambda node: isinstance(node.op, ast.Add))):
        operands = f"{ast.unparse(node.left)}, {ast.unparse(node.right)}"
        e.put(node, e.dice.one(f"torch.add({operands}, alpha=2)", f"torch.sub({operands})"))
    elif kind == "sibling" and (node := e.find(ast.Call, lambda node: _called(node) in _SIBLINGS)):
        node.func.attr = _SIBLINGS[_called(node)]
    elif kind == "number" and (node := e.find(ast.Constant, lambda node: type(node.value) is float)):
        e.put(node, f"{node.value} * number")
        return e.done(inputs=f"{e.program.inputs}; number: {e.dice.one('|', '| fraction host', '1 | fraction')}")
    elif node := e.find(ast.Call, lambda node: _called(node) in _KEYWORDS):
        (new,) = ast.parse(f"f({e.dice.one(*_KEYWORDS[_called(node)])})", mode="eval").body.keywords
        node.keywords = [*(old for old in node.keywords if old.arg != new.arg), new]
    return e.done()


def dtype(e):
    other = e.dice.one("int32", "float16", "bfloat16", "float64", "float32")
    if other != "int32" and e.dice.sometimes(3):
        return e.done(dtype=other) if other == "float64" else e.change_an_input(other)
    e.name_a_tensor()
    return e.change_it(f"it.to(torch.{other}).to(it.dtype)", f"it.to(torch.{other})")


def user(e):
    e.name_the_result()
    e.name_a_tensor()
    e.insert(e.later(), f"seen = {e.dice.one('it', 'it.neg()', 'it.clone()', 'it[None]', 'it.reshape(-1)')}")
    e.also_return(e.dice.one("seen", "seen.neg()"))
    return e.done()


def write(e):
    """To a tensor or a view of it, at any later line, or to a second input that shares an input's memory."""
    e.name_the_result()
    e.name_a_tensor()
    inputs, target = e.program.inputs, "it"
    if e.dice.sometimes(6):
        inputs, target = f"{inputs}; twin: {e.dice.one(*e.program.specs)} | twin", "twin"
    elif e.dice.sometimes(3):
        e.insert(e.at + 1, f"seen = {e.dice.one('it', 'it.clone()')}")
        e.also_return("seen")
        e.at += 1
    writes = ["{}.neg_()", "{}[..., :1].mul_(2)", "{}[:1] = 1", "with torch.no_grad(): {}.neg_()", "negate_({})"]
    # Only an input's `.data` is assigned in the graph. The usage page says what a later assignment does.
    given = [name for name in e.program.specs if f"{name} = " not in e.program.body]
    writes += ["Negating.apply({})", *[f"{name}.data = {name}.data.neg()" for name in e.dice.shuffled(given)[:1]]]
    e.insert(e.later(), e.dice.one(*writes).format(target))
    return e.done(inputs=inputs)


def in_place(e):
    """The same value, written over an operand or into another tensor."""
    methods = {ast.Add: "add_", ast.Sub: "sub_", ast.Mult: "mul_", ast.Div: "div_"}
    if e.dice.sometimes() and (node := e.find(ast.BinOp, lambda node: type(node.op) in methods)):
        e.put(node, f"({ast.unparse(node.left)}).{methods[type(node.op)]}({ast.unparse(node.right)})")
    elif node := e.find(ast.Call, lambda node: _called(node) in ("add", "mul", "addcmul", "cat", "matmul", "bmm")):
        if ast.unparse(node.func.value) != "torch":
            node.func.attr += "_"
        else:
            node.keywords.append(ast.keyword("out", ast.Name(e.dice.one(*e.program.specs))))
    return e.done()


def alias(e):
    """A second name for a tensor, or for its memory, which sees a later write to another."""
    e.name_the_result()
    e.name_a_tensor()
    e.insert(e.at + 1, f"seen = {e.dice.one('it', 'it[None]', 'it.detach()', 'it.neg()', 'it.clone()')}")
    e.insert(-1, f"{ast.unparse(e.find(ast.Name, lambda node: isinstance(node.ctx, ast.Store)))}.neg_()")
    e.also_return(e.dice.one("seen", "seen.neg()"))
    return e.done()


def detach(e):
    e.name_a_tensor()
    if e.dice.sometimes():
        return e.change_it("it.detach()")
    e.insert(e.at, f"with torch.no_grad(): {ast.unparse(e.tree.body.pop(e.at))}")
    return e.done()


def opaque(e):
    """Something whose effect the graph does not show as ATen ops."""
    kind = e.dice.one("function", "hook", "hook", "break", "branch", "subclass", "subclass", "tangents", "dual", "host")
    if kind == "subclass":
        return replace(e.change_an_input(kind), gradients="")
    if kind == "host":
        return e.change_an_input(kind)
    if kind == "dual" and "layer_norm" in e.program.body:  # Dynamo fails on it, and may leave autograd switched off
        return e.done()
    if kind == "dual":
        first, result = next(iter(e.program.specs)), ast.unparse(e.tree.body.pop().value)
        lines = [f"{first} = forward_ad.make_dual({first}.clone(), {first}.sin())", *ast.unparse(e.tree).splitlines()]
        lines += [f"result = {result}", "result = result[0] if isinstance(result, tuple) else result"]
        lines += ["return tuple(forward_ad.unpack_dual(result))"]
        return replace(e.program, body="\n    ".join(["with forward_ad.dual_level():", *lines]), gradients="", modes="")
    if kind == "tangents":
        return e.done(modes="tangents", gradients="")
    e.name_a_tensor()
    if kind == "function":
        return e.change_it("Reversed.apply(it)")
    lines = {
        "hook": "if it.requires_grad and it._base is None: it.register_hook(torch.neg)",  # torch crashes on some views
        "break": "torch._dynamo.graph_break()",
        "branch": "if it.sum() > 0: it = it.neg()",
    }
    e.insert(e.later() if kind == "hook" else e.at + 1, lines[kind])
    return e.done()


def _sdpa_call(e):
    """One call of SDPA, and the place of its line."""
    call = e.find(ast.Call, lambda node: getattr(node.func, "id", "") == "sdpa")
    return call, next(at for at, line in enumerate(e.tree.body) if call in ast.walk(line))


def sdpa_mask(e):
    """Another axis, the inverse, or booleans that are added."""
    _, at = _sdpa_call(e)
    axes = ["mask.mT", "mask.transpose(0, -3)", "mask[..., :1]", "mask[..., :1, :]", "mask[0]", "mask.flip(-1)"]
    values = ["~mask", "~mask", "mask == 0", "mask.to(q.dtype)", "mask.float()"]
    e.insert(at, f"mask = {e.dice.one(*axes, *values)}")
    return e.done()


def sdpa_write(e):
    """To the mask or the result, before or after a call."""
    _, at = _sdpa_call(e)
    writes = "mask.logical_not_()", "mask[..., 1:3] = 0", "mask[..., :1, :] = 1", "y.mul_(2)", "y[..., :1] = 1"
    e.insert(at + e.dice.one(1, 1, 0), e.dice.one(*writes))
    return e.done()


def sdpa_setting(e):
    """Also `is_causal` beside a mask, a named backend, and a checkpoint."""
    call, at = _sdpa_call(e)
    kind = e.dice.one("keyword", "keyword", "backend", "checkpoint")
    if kind == "backend":
        backends = e.dice.one("SDPBackend.MATH", "[SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]")
        e.insert(at, f"with sdpa_kernel({backends}): {ast.unparse(e.tree.body.pop(at))}")
    elif kind == "checkpoint":
        e.put(call, f"torch.utils.checkpoint.checkpoint(lambda: {ast.unparse(call)}, use_reentrant=False)")
    else:
        setting = e.dice.one("is_causal=True", "is_causal=True", "enable_gqa=True", "dropout_p=1.0", "scale=2")
        (new,) = ast.parse(f"f({setting})", mode="eval").body.keywords
        call.keywords = [*(old for old in call.keywords if old.arg != new.arg), new]
    return e.done()


SDPA_EDITS = [sdpa_mask, sdpa_write, sdpa_setting]
EDITS = [axis, size, permutation, keyword, dtype, user, write, write, in_place, alias, detach, opaque]
