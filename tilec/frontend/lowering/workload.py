"""Refuses, without building anything, a kernel that will pass the limit on operations.

A few fns that each call the next twice make millions of operations, and building even the first 100,000
takes many seconds. Of two sides that a constant may choose between, only the smaller counts here.
"""

from __future__ import annotations

from tilec.errors import CompileError
from tilec.frontend import limits, tree
from tilec.frontend.files import File
from tilec.frontend.library import BUILTINS
from tilec.frontend.lowering.prelude import prelude_file


def check_workload(kernel: tree.Kernel, file: File) -> None:
    if _Counter().definition(kernel, file) > limits.OPERATIONS:
        raise CompileError(limits.TOO_MANY_OPERATIONS, kernel.place, limits.TOO_MANY_OPERATIONS_HINT)


class _Counter:
    def __init__(self) -> None:
        self._known: dict[tree.Node, int] = {}
        self._depth = 0

    def definition(self, node: tree.Kernel | tree.Fn, file: File) -> int:
        if node not in self._known and self._depth <= limits.NESTING:
            self._known[node] = 0  # recursion is reported by lowering
            self._depth += 1
            self._known[node] = self._body(node.body, file, {p.name for p in node.parameters})
            self._depth -= 1
        return self._known.get(node, 0)

    def _body(self, body: tree.Body, file: File, hidden: set[str]) -> int:
        total = 0
        for statement in body:
            total += self._node(statement, file, hidden)
            inside = tree.walk([statement], skip=tree.Expression)
            if any(isinstance(node, tree.Return | tree.Jump) for node in inside):
                break  # the rest may never be lowered
        return total

    def _node(self, node: tree.Node, file: File, hidden: set[str]) -> int:
        def count(*nodes: tree.Node) -> int:
            return sum([self._node(child, file, hidden) for child in nodes])

        match node:
            case tree.Name() | tree.Literal() | tree.Example() | tree.Hint():
                return 0
            case tree.If():  # the condition may be a constant
                return count(node.condition) + min(
                    self._body(b, file, hidden) for b in (node.then, node.otherwise)
                )
            case tree.For() | tree.While() | tree.Grid():
                return self._body(node.body, file, hidden)
            case tree.Conditional():
                return 1 + count(node.condition) + min(count(node.then), count(node.otherwise))
            case tree.Binary(operator="and" | "or"):
                return 1 + count(node.left)
            case tree.Assign():
                hidden.update(tree.assigned_names([node]))
                return count(node.value)
            case tree.Call(callee=tree.Name(name=name)) if name not in hidden:
                return 1 + count(*tree.children(node)) + self._callee(name, node, file)
        is_operation = isinstance(node, tree.Binary | tree.Unary | tree.Call | tree.Update)
        return is_operation + count(*tree.children(node))

    def _callee(self, name: str, call: tree.Call, file: File) -> int:
        found = file.names.get(name)
        if not found and name in BUILTINS and not all(isinstance(x, tree.Literal) for x in call.arguments):
            found = prelude_file("prelude").names.get(name)
        if not found or isinstance(found.node, tree.Const):
            return 0
        return self.definition(found.node, found.file)
