"""PTX text to entries. Only the form is checked here; the decoder judges each instruction."""

from __future__ import annotations

import re

from tilec.errors import ExecutionError, Place
from tilec.simulator.architectures import Architecture
from tilec.simulator.syntax import Address, Entry, Instruction, Operand, Variable

_NAME = r"[A-Za-z_$%][\w$]*"
_STRING = r'"(?:[^"\\\n]|\\.)*"'
_COMMENT_OR_STRING = re.compile(rf"{_STRING}|//[^\n]*|/\*.*?\*/", re.DOTALL)
_FILE = re.compile(rf"\.file\s+(\d+)\s+({_STRING})")
_STATEMENT = re.compile(
    rf"""\s*(?:
        (?P<ignored>\.(?:version|address_size|file)\b[^\n]*|\.section\b[^}}]*\}}|\.pragma\b[^;]*;)
      | \.target\s+(?P<target>\w+)[^\n]*
      | \.loc\s+(?P<loc>\d+\s+\d+\s+\d+)(?:,[^\n]*)?
      | (?P<entry>(?:\.visible\s+|\.weak\s+)?\.entry\s+(?P<name>{_NAME})\s*
            (?:\((?P<parameters>[^)]*)\))?(?P<directives>[^{{]*)\{{)
      | (?P<brace>[{{}}])
      | (?P<label>{_NAME})\s*:(?!:)
      | (?P<declaration>\.[^;]*);
      | (?P<instruction>[@a-z][^;]*);
    )""",
    re.VERBOSE,
)
_INSTRUCTION = re.compile(rf"(?:@(!?{_NAME})\s+)?([a-z][\w.:]*)(.*)", re.DOTALL)
_OPERAND = re.compile(r"(\[[^\]]*\]|\{[^}]*\}|[^,\[\]{}]+)(?:,|$)")
_ADDRESS = re.compile(r"\[([^+\-,]+)(?:\+?(-?\w+))?(?:,\{([^}]*)\})?\]")
_VARIABLE = re.compile(rf"(?:\.align\s+(\d+)\s+)?\.[a-z]+(\d+)\s+(?:\.[^\n]*\s)?({_NAME})\s*(?:\[(\d*)\])?")
_REGISTERS = re.compile(r"\.reg\s+\.(pred|(?:[busf]|bf)(\d+)(x2)?)\s+(.*)", re.DOTALL)
_SHARED = re.compile(r"(?:\.extern\s+|\.visible\s+)?\.shared\s+(.*)", re.DOTALL)
_DIRECTIVES = {
    "maxntid",
    "reqntid",
    "minnctapersm",
    "maxnreg",
    "reqnctapercluster",
    "explicitcluster",
    "maxclusterrank",
}


def parse(ptx: str) -> dict[str, Entry]:
    return _Parser(ptx).parse()


def _blank_comment(match: re.Match[str]) -> str:
    text = match.group()
    return text if text.startswith('"') else " " + "\n" * text.count("\n")


class _Parser:
    def __init__(self, ptx: str) -> None:
        self.text = _COMMENT_OR_STRING.sub(_blank_comment, ptx).rstrip()
        self.files = {int(number): _unquote(name) for number, name in _FILE.findall(self.text)}
        self.entries: dict[str, Entry] = {}
        self.module_shared: list[Variable] = []
        self.target = ""
        self.entry: Entry | None = None
        self.depth = 0
        self.place: Place | None = None
        self.line = 1

    def parse(self) -> dict[str, Entry]:
        position = counted = 0
        while position < len(self.text):
            match = _STATEMENT.match(self.text, position)
            if match is None or match.lastgroup is None:
                rest = self.text[position:].lstrip()
                self.line = self.text.count("\n", 0, len(self.text) - len(rest)) + 1
                raise self._unreadable(rest.splitlines()[0])
            start = match.start(match.lastgroup)
            self.line += self.text.count("\n", counted, start)
            counted, position = start, match.end()
            self._statement(match.lastgroup, match)
        if self.entry is not None:
            raise ExecutionError(f"the PTX ends inside the entry `{self.entry.name}`")
        return self.entries

    def _unreadable(self, text: str) -> ExecutionError:
        return ExecutionError(f"the simulator cannot read PTX line {self.line}: `{text.strip()}`", self.place)

    def _statement(self, kind: str, match: re.Match[str]) -> None:
        text = match.group(kind)
        if kind == "ignored":
            return
        if kind == "target":
            self.target = text
        elif kind == "loc":
            file, line, column = map(int, text.split())
            known = file in self.files and line > 0
            self.place = Place(self.files[file], line, max(column, 1)) if known else None
        elif kind == "entry":
            self._open_entry(match)
        elif kind == "declaration":
            self._declaration(text)
        elif self.entry is None:
            raise self._unreadable(text)
        elif kind == "instruction":
            self.entry.instructions.append(self._instruction(text))
        elif kind == "label":
            if text in self.entry.labels:
                raise ExecutionError(f"PTX line {self.line} defines the label `{text}` again", self.place)
            self.entry.labels[text] = len(self.entry.instructions)
        else:
            self.depth += 1 if text == "{" else -1
            if self.depth == 0:
                self.entry = None

    def _open_entry(self, match: re.Match[str]) -> None:
        declared = [text.strip() for text in (match["parameters"] or "").split(",") if text.strip()]
        parameters = [self._variable(text.removeprefix(".param")) for text in declared]
        directives = {}
        for name, numbers in re.findall(r"\.(\w+)([^.]*)", match["directives"]):
            if name not in _DIRECTIVES:
                raise self._unreadable(f".{name}")
            directives[name] = tuple(int(number) for number in re.findall(r"\d+", numbers))
        architecture = Architecture(self.target)
        self.entry = Entry(match["name"], architecture, parameters, list(self.module_shared), directives)
        self.entries[self.entry.name] = self.entry
        self.depth = 1
        self.place = None

    def _variable(self, text: str) -> Variable:
        match = _VARIABLE.fullmatch(text.strip())
        if match is None:
            raise self._unreadable(text)
        alignment, bits, name, length = match.groups()
        element = int(bits) // 8
        count = 1 if length is None else int(length or 0)
        return Variable(name, element * count, int(alignment or element))

    def _declaration(self, text: str) -> None:
        if shared := _SHARED.fullmatch(text):
            scope = self.entry.shared if self.entry else self.module_shared
            scope.append(self._variable(shared[1]))
            return
        registers = _REGISTERS.fullmatch(text)
        if registers is None or self.entry is None:
            raise self._unreadable(text)
        bits = int(registers[2] or 1) * (2 if registers[3] else 1)
        for declared in registers[4].split(","):
            prefix, _, count = declared.strip().removesuffix(">").partition("<")
            names = [f"{prefix}{index}" for index in range(int(count))] if count else [prefix]
            self.entry.register_bits.update(dict.fromkeys(names, bits))

    def _instruction(self, text: str) -> Instruction:
        match = _INSTRUCTION.fullmatch(text)
        if match is None:
            raise self._unreadable(text)
        guard, name, rest = match.groups()
        opcode, *modifiers = name.split(".")
        rest = "".join(rest.split())
        pieces = _OPERAND.findall(rest)
        if ",".join(pieces) != rest:
            raise self._unreadable(text)
        try:
            operands = tuple(_operand(piece) for piece in pieces)
        except ValueError:
            raise self._unreadable(text) from None
        return Instruction(opcode, tuple(modifiers), operands, guard, text, self.line, self.place)


def _operand(text: str) -> Operand:
    if text.startswith("{"):
        return tuple(text[1:-1].split(","))
    if not text.startswith("["):
        return text
    match = _ADDRESS.fullmatch(text)
    if match is None:
        raise ValueError(text)
    base, offset, coordinates = match.groups()
    return Address(base, int(offset or "0", 0), tuple(coordinates.split(",")) if coordinates else ())


def _unquote(string: str) -> str:
    return re.sub(r"\\(.)", r"\1", string[1:-1])
