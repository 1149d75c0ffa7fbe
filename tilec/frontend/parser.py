"""Tokens to a syntax tree, by grammar.lark."""

from __future__ import annotations

import ast
import functools
import warnings
from importlib import resources
from typing import Any, NamedTuple, cast

import lark

from tilec.abi.signature import Access
from tilec.errors import CompileError, Place
from tilec.frontend import limits, tree
from tilec.frontend.lexer import Token, tokenize
from tilec.frontend.syntax_errors import explain_unexpected
from tilec.frontend.tree import Body, Expression

_NAMED_LITERALS = {"True": True, "False": False, "None": None, "...": ...}
_ITEM = "$item"  # the variable of a loop that unpacks its items
_IDENTITIES = {"is": "==", "is not": "!="}


def parse(text: str, file: str) -> list[tree.Definition | tree.Import]:
    tokens = tokenize(text, file)
    parser, terminals = _parser()
    state = parser.parse_interactive()
    result: Any = None
    for position, token in enumerate(tokens):
        try:
            fed = _Terminal(terminals.get(token.kind, token.kind), token.text, token.place)
            result = state.feed_token(cast(lark.Token, fed))
        except lark.UnexpectedToken as error:
            kinds = {name: kind for kind, name in terminals.items()}
            expected = {kinds.get(name, name) for name in error.expected}
            raise explain_unexpected(tokens, position, expected) from None
    return result


class _Terminal(NamedTuple):
    """A Token with its kind as lark names it."""

    type: str
    text: str
    place: Place


@functools.cache
def _parser() -> tuple[lark.Lark, dict[str, str]]:
    """The parser, and lark's name for each keyword and symbol."""
    grammar = resources.files("tilec.frontend").joinpath("grammar.lark").read_text(encoding="utf-8")
    parser = lark.Lark(grammar, parser="lalr", lexer="basic", transformer=_TreeBuilder())
    return parser, {terminal.pattern.value: terminal.name for terminal in parser.terminals}


def _check_distinct(names: list[Any], what: str) -> None:
    seen: set[str] = set()
    for node in names:
        if node.name in seen:
            raise CompileError(f"there are two {what} named `{node.name}`", node.place)
        seen.add(node.name)


def _with_values(items: tuple[tree.FnParameter, ...], what: str) -> list[tree.Binding]:
    bindings = []
    for item in items:
        if item.default is None:
            raise CompileError(f"{what} `{item.name}` needs a value", item.place, f"write `{item.name} = …`")
        bindings.append(tree.Binding(item.place, item.name, item.default))
    return bindings


def _check_target(target: Expression) -> None:
    if isinstance(target, tree.Tuple):
        for item in target.items:
            _check_target(item)
    elif not isinstance(target, tree.Name | tree.Subscript):
        raise CompileError("only a name or a tensor's elements can be assigned to", target.place)


def _split_type(annotation: Expression) -> tuple[Expression, list[Expression] | None]:
    if not isinstance(annotation, tree.Subscript):
        return annotation, None
    if len(annotation.indices) > limits.RANK:
        message = f"a tensor of rank {len(annotation.indices)}; the limit is rank {limits.RANK}"
        raise CompileError(message, annotation.place)
    return annotation.base, annotation.indices


@lark.v_args(inline=True)
class _TreeBuilder(lark.Transformer):
    def start(self, *items: Any) -> list[tree.Definition | tree.Import]:
        flat = [node for item in items for node in (item if isinstance(item, list) else [item])]
        definitions: list[Any] = [node for node in flat if not isinstance(node, tree.Literal)]
        _check_distinct(definitions, "definitions")
        return definitions

    def block(self, *items: tree.Node) -> list[tree.Node]:
        return list(items)

    parameters = fn_parameters = grid_axes = items = no_else = block

    def kernel(
        self, name: Token, constants: list[tree.Binding], parameters: list[tree.Parameter], body: Body
    ) -> tree.Kernel:
        _check_distinct([*constants, *parameters], "parameters")
        return tree.Kernel(name.place, name.text, constants, parameters, body)

    def constants(self, *items: tree.FnParameter) -> list[tree.Binding]:
        return _with_values(items, "the compile-time parameter")

    def parameter(
        self, word: Token | None, name: Token, annotation: Expression, default: Expression | None
    ) -> tree.Parameter:
        element, shape = _split_type(annotation)
        if word is not None and word.text not in ("out", "inout"):
            hint = "a parameter is `x: T[N]`, `out y: T[N]` or `inout y: T[N]`"
            raise CompileError(f"expected `out` or `inout`, not `{word.text}`", word.place, hint)
        access = cast(Access, word.text if word else "in")
        if shape is None and access != "in":
            hint = f"a tensor of one element has the type `f32[]`, and is written as `{name.text}[()] = …`"
            raise CompileError(f"a scalar cannot be `{access}`", name.place, hint)
        node = tree.Parameter(name.place, name.text, access, element, shape, default)
        if isinstance(default, tree.Literal) and default.value is None and not node.is_optional:
            raise CompileError("only a tensor that is read, not written, can be optional", default.place)
        if shape is not None and default is not None and access != "out" and not node.is_optional:
            hint = "an input that may be left out has the default `None`"
            raise CompileError("only an `out` tensor can be filled with a value", default.place, hint)
        return node

    def fn(self, name: Token, parameters: list[tree.FnParameter], body: Body) -> tree.Fn:
        _check_distinct(parameters, "parameters")
        return tree.Fn(name.place, name.text, parameters, body)

    def default(self, name: Token, value: Expression | None) -> tree.FnParameter:
        return tree.FnParameter(name.place, name.text, value)

    def const(self, name: Token, value: Expression) -> tree.Const:
        return tree.Const(name.place, name.text, value)

    def module(self, *parts: Token) -> str:
        return "".join(part.text for part in parts)

    def import_from(self, module: str, *names: tuple[Token, Token]) -> list[tree.Import]:
        return [tree.Import(name.place, alias.text, module, name.text) for name, alias in names]

    def imported(self, name: Token, alias: Token | None) -> tuple[Token, Token]:
        return name, alias or name

    def grid(self, word: Token, axes: list[tree.Binding], _: Token, body: Body) -> tree.Grid:
        _check_distinct(axes, "axes")
        return tree.Grid(word.place, axes, body)

    def binding(self, name: Token, value: Expression) -> tree.Binding:
        return tree.Binding(name.place, name.text, value)

    keyword = binding

    def for_loop(
        self, word: Token, target: Expression, _in: Token, sequence: Expression, _: Token, body: Body
    ) -> tree.For:
        if isinstance(target, tree.Name):
            return tree.For(word.place, tree.Binding(target.place, target.name, sequence), body)
        unpack = tree.Assign(target.place, [target], tree.Name(target.place, _ITEM))
        return tree.For(word.place, tree.Binding(target.place, _ITEM, sequence), [unpack, *body])

    def while_loop(self, word: Token, condition: Expression, _: Token, body: Body) -> tree.While:
        return tree.While(word.place, condition, body)

    def if_else(self, word: Token, condition: Expression, _: Token, then: Body, otherwise: Body) -> tree.If:
        return tree.If(word.place, condition, then, otherwise)

    def else_block(self, _word: Token, _: Token, body: Body) -> Body:
        return body

    def elif_block(self, word: Token, condition: Expression, _: Token, then: Body, otherwise: Body) -> Body:
        return [tree.If(word.place, condition, then, otherwise)]

    def evaluate(self, value: Expression) -> tree.Evaluate:
        return tree.Evaluate(value.place, value)

    def assign(self, *parts: Expression) -> tree.Assign:
        for target in parts[:-1]:
            _check_target(target)
        return tree.Assign(parts[0].place, list(parts[:-1]), parts[-1])

    def update(self, target: Expression, operator: Token, value: Expression) -> tree.Update:
        if not isinstance(target, tree.Name | tree.Subscript):
            raise CompileError(f"`{operator.text}` needs a name or a tensor's elements", target.place)
        return tree.Update(operator.place, operator.text[:-1], target, value)

    def temp(self, name: Token, annotation: Expression, fill: Expression | None) -> tree.Temp:
        element, shape = _split_type(annotation)
        if shape is None:
            hint = f"write `temp {name.text}: f32[M, N]`, or `f32[]` for one element"
            raise CompileError("a `temp` is a tensor, and needs a shape", annotation.place, hint)
        return tree.Temp(name.place, name.text, element, shape, fill)

    def tune(self, name: Token, default: Expression, choices: Expression) -> tree.Tune:
        return tree.Tune(name.place, name.text, default, choices)

    def example(self, *items: tree.FnParameter) -> tree.Example:
        return tree.Example(items[0].place, _with_values(items, "the example's"))

    def hint(self, *items: tree.FnParameter) -> tree.Hint:
        return tree.Hint(items[0].place, _with_values(items, "the hint"))

    def check(self, word: Token, condition: Expression, message: Expression | None) -> tree.Check:
        return tree.Check(word.place, word.text, condition, message)

    def jump(self, word: Token) -> tree.Jump:
        return tree.Jump(word.place, word.text)

    def return_value(self, word: Token, value: Expression | None) -> tree.Return:
        return tree.Return(word.place, value)

    def bare_tuple(self, *items: Expression) -> tree.Tuple:
        return tree.Tuple(items[0].place, list(items))

    def conditional(
        self, then: Expression, word: Token, condition: Expression, _: Token, otherwise: Expression
    ) -> tree.Conditional:
        return tree.Conditional(word.place, condition, then, otherwise)

    def binary(self, left: Expression, operator: Token, right: Expression) -> tree.Binary:
        return tree.Binary(operator.place, operator.text, left, right)

    def unary(self, operator: Token, operand: Expression) -> tree.Unary:
        return tree.Unary(operator.place, operator.text, operand)

    def identity(self, *words: Token) -> Token:
        return Token("is", " ".join(word.text for word in words), words[0].place)

    def comparison(self, *parts: Any) -> tree.Comparison:
        operators, operands = parts[1::2], list(parts[::2])
        for operator, *sides in zip(operators, operands, operands[1:]):
            has_none = any(isinstance(side, tree.Literal) and side.value is None for side in sides)
            if operator.text in _IDENTITIES and not has_none:
                raise CompileError("`is` only tests for `None`", operator.place, "compare with `==`")
        symbols = [_IDENTITIES.get(x.text) or x.text for x in operators]
        return tree.Comparison(parts[1].place, symbols, operands)

    def call(self, callee: Expression, *arguments: Expression | tree.Binding) -> tree.Call:
        positional = [item for item in arguments if isinstance(item, Expression)]
        keywords = [item for item in arguments if isinstance(item, tree.Binding)]
        if keywords and positional and arguments.index(keywords[0]) < len(positional):
            raise CompileError("an argument without a name follows one with a name", positional[-1].place)
        _check_distinct(keywords, "arguments")
        return tree.Call(callee.place, callee, positional, keywords)

    def subscript(self, base: Expression, *indices: Expression) -> tree.Subscript:
        return tree.Subscript(base.place, base, list(indices))

    def attribute(self, base: Expression, name: Token) -> tree.Attribute:
        return tree.Attribute(name.place, base, name.text)

    def slice(
        self, low: Expression | None, colon: Token, high: Expression | None, step: Expression | None
    ) -> tree.Slice:
        return tree.Slice(colon.place, low, high, step)

    def name(self, token: Token) -> tree.Name:
        return tree.Name(token.place, token.text)

    def number(self, token: Token) -> tree.Literal:
        text = token.text
        too_big = CompileError(f"a constant of more than {limits.CONSTANT_BITS} bits, the limit", token.place)
        is_integer = text.replace("_", "").isdigit() or text[:2].lower() in ("0x", "0o", "0b")
        if is_integer and len(text) > 4 * limits.CONSTANT_BITS:
            raise too_big
        try:
            value = int(text, 0) if is_integer else float(text)
        except ValueError:
            hint = "numbers are written as in Python, with no suffix: 10, 0xFF, 1.5, 1e-5"
            raise CompileError(f"`{text}` is not a number", token.place, hint) from None
        if isinstance(value, int) and value.bit_length() > limits.CONSTANT_BITS:
            raise too_big
        if value == float("inf"):
            raise CompileError(f"{text} does not fit any type", token.place, "for infinity, write `inf`")
        return tree.Literal(token.place, value)

    def string(self, *tokens: Token) -> tree.Literal:
        try:
            with warnings.catch_warnings(action="ignore"):  # an unknown escape stays as it is
                text = "".join(ast.literal_eval(token.text) for token in tokens)
            text.encode()
        except (SyntaxError, ValueError):
            raise CompileError("this string has an invalid escape or character", tokens[0].place) from None
        return tree.Literal(tokens[0].place, text)

    def named_literal(self, token: Token) -> tree.Literal:
        return tree.Literal(token.place, _NAMED_LITERALS[token.text])

    def parenthesized(self, _open: Token, inner: Expression, _close: Token) -> Expression:
        return inner

    def sequence(self, opener: Token, *rest: Any) -> tree.Tuple:
        is_list = opener.text == "["
        return tree.Tuple(opener.place, rest[0] if is_list else [], is_list)
