"""Cuts a failing program down, a statement at a time, for as long as it fails in the same way."""

import re
from dataclasses import replace

from tests.fuzz.checking import check


def reduced(case, backend):
    symptom = check(case, backend).symptom
    progress = True
    while progress:
        progress = False
        for candidate in ({"without": ()}, {"slots": None}):
            plainer = replace(case, **candidate)
            if plainer != case and check(plainer, backend).symptom == symptom:
                case = plainer
        lines = case.source.split("\n")
        header = range(lines.index("kernel fuzzed("), lines.index("):") + 1)
        for number in reversed(range(len(lines) - 1)):
            if number in header or number >= len(lines) or not lines[number]:
                continue
            shorter = replace(case, source="\n".join(_without_statement(lines, number)))
            if check(shorter, backend).symptom == symptom:
                case, lines, progress = shorter, shorter.source.split("\n"), True
    trimmed = _without_unused_tensors(case)
    return trimmed if check(trimmed, backend).symptom == symptom else case


def _without_statement(lines, number):
    def depth(line):
        return len(line) - len(line.lstrip())

    end = number + 1
    while end < len(lines) and depth(lines[end]) > depth(lines[number]):
        end += 1
    return lines[:number] + lines[end:]


def _without_unused_tensors(case):
    for tensor in case.tensors:
        source = re.sub(rf"    (\w+ )?{tensor.name}: .*\n", "", case.source)
        declared = source[: source.index("\n):")]
        sizes_stay = all(re.search(rf"\b{name}\b", declared) for name in case.numbers)
        if sizes_stay and not re.search(rf"\b{tensor.name}\b", source):
            case = replace(case, source=source, tensors=tuple(t for t in case.tensors if t is not tensor))
    return case
