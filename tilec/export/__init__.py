"""Kernels as a C header and source that need only the CUDA driver. The names in `__all__` are public.

The C that all files share lies beside this one, and is copied into each.
"""

from __future__ import annotations

import hashlib
import importlib.resources
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tilec.abi import plan
from tilec.abi.signature import Constant, identifier
from tilec.api.kernel import Kernel
from tilec.errors import ArgumentError, CompileError
from tilec.export import text
from tilec.export.kernels import ExportedKernel
from tilec.export.tuned import tuned_variants
from tilec.export.variants import compile_variants
from tilec.hardware.targets import target_named

__all__ = ["CFiles", "Export", "export_c"]

FORMAT_VERSION = 1  # of the functions' names and parameters, and of common.h, which states it too
_RUNTIME = ("call.c", "numbers.c", "tensors.c", "driver.c", "dispatch.c")
_GUIDE = """\
Each kernel has three functions, for any thread that has a current CUDA context:
  ..._launch          enqueues it on `stream`, for row-major tensors in the context's memory
  ..._launch_strided  the same, with each tensor's strides in elements; NULL means row-major
  ..._workspace       gives the bytes of scratch memory on the GPU that a launch of these sizes needs
Calls that may run at once need a workspace each. Link with -lcuda -lm -pthread."""


@dataclass(frozen=True)
class Export:
    """A kernel, with the target, the pipeline and the tuning records that `using` gave it."""

    kernel: Kernel
    numbers: Mapping[str, Constant] = field(default_factory=dict)  # as for `Kernel.compile`
    sizes: Sequence[Mapping[str, Constant]] = ()  # each gets a variant of its own, ahead of the others
    fallbacks: bool = True  # whether other sizes and layouts get variants too


class CFiles(NamedTuple):
    header: str
    source: str


def export_c(name: str, exports: Sequence[Export | Kernel]) -> CFiles:
    """The texts of `name.h` and `name.c`. Their functions' names start with `name`."""
    if not re.fullmatch(r"\w[\w .+-]*", name):
        raise ArgumentError(f"C files cannot be named {name!r}", hint="use letters, digits, `_`, `-` and `.`")
    if not exports:
        raise ArgumentError("there is no kernel to export")
    prefix = identifier(re.sub(r"[ .+-]", "_", name))
    prefix = f"kernels_{prefix}" if prefix[0].isdigit() or prefix.lower().startswith("tilec") else prefix
    kernels = [_compiled(prefix, each if isinstance(each, Export) else Export(each)) for each in exports]
    if len({kernel.name for kernel in kernels}) < len(kernels):
        raise CompileError("two of the kernels have the same name in C", hint="export them to separate files")
    target, *others = sorted({binary.target for kernel in kernels for binary in kernel.binaries})
    if others:
        raise ArgumentError(f"one file cannot hold code for both {target} and {others[0]}")
    declarations = "\n\n".join(kernel.declarations() for kernel in kernels)
    stamp = f"TILEC_{prefix}_STAMP", f"0x{hashlib.sha256(declarations.encode()).hexdigest()[:8]}u"
    title = f"Exported by tilec for {target}, in format {FORMAT_VERSION}. Do not edit."
    return CFiles(
        _header(title, prefix, stamp, declarations), _source(title, name, prefix, stamp, target, kernels)
    )


def _compiled(prefix: str, export: Export) -> ExportedKernel:
    kernel = export.kernel.using(check=False)
    declaration = kernel.declaration
    with kernel.kernel_cache.quoting_source():
        usual = kernel.classify((), export.numbers)  # each variant serves its whole class of sizes
        instance = usual.instance
        stated = []
        for sizes in export.sizes:
            for name in sizes.keys() & {*declaration.constants, *declaration.tunables}:
                raise ArgumentError(
                    f"`{name}` is fixed at compile time, so all variants share it", hint="use -D"
                )
            stated.append(kernel.classify((), {**export.numbers, **sizes}))
        served = [
            *tuned_variants(kernel, export.numbers),
            *compile_variants([*stated, usual], export.fallbacks),
        ]
        own = identifier(kernel.name)
        return ExportedKernel(prefix if own == prefix else f"{prefix}_{own}", declaration, instance, served)


def _shared(file: str) -> str:
    return (importlib.resources.files(__name__) / file).read_text(encoding="utf-8").rstrip()


def _header(title: str, prefix: str, stamp: tuple[str, str], declarations: str) -> str:
    parts = [
        text.comment([title, "", _GUIDE]),
        f"#ifndef {stamp[0]}\n#define {' '.join(stamp)}",
        "#include <stdbool.h>\n#include <stddef.h>\n#include <stdint.h>",
        _shared("common.h"),
        '#ifdef __cplusplus\nextern "C" {\n#endif',
        declarations,
        "/* Loads all the code into the current context. Without this, a launch loads what it needs. */\n"
        f"tilec_status {prefix}_load(void);",
        f"/* A status in a few words. */\nconst char *{prefix}_status_string(tilec_status status);",
        "/* Why this thread's last call here failed; empty if it did not. It lasts until the next. */\n"
        f"const char *{prefix}_last_error(void);",
        "#ifdef __cplusplus\n}\n#endif",
        "#endif\n",
    ]
    return "\n\n".join(parts)


def _source(
    title: str, name: str, prefix: str, stamp: tuple[str, str], target: str, kernels: list[ExportedKernel]
) -> str:
    compiled = [each for kernel in kernels for each in kernel.binaries]
    plans = [each for kernel in kernels for each in kernel.plans]
    (major, minor), runs_on_later = target_named(target).capability, target_named(target).is_portable
    facts = {
        "TARGET": text.string(target),
        "CAPABILITY": 10 * major + minor,
        "RUNS_ON_LATER": int(runs_on_later),
        # A file asks the driver only for what it uses.
        "IS_TUNED": int(any(each.gpu is not None for kernel in kernels for each in kernel.served)),
        "USES_IM2COL": int(any(each.uses_im2col for each in plans)),
        "TEMP_ROWS": plan.TEMP_ROW_ALIGNMENT,
        "BINARIES": len(compiled),
        "MOST_TENSORS": max(1, *(len(each.tensors) for each in plans)),
        "MOST_SIZES": max(1, *(len(kernel.size_names) for kernel in kernels)),
        "MOST_ENTRIES": max(1, *(len(each.entries) for each in plans)),
        "MOST_ARGUMENTS": max([1, *(len(launch.arguments) for c in compiled for launch in c.launches)]),
    }
    parts = [
        text.comment([title]),
        f'#include "{name}.h"',
        f'#if {stamp[0]} != {stamp[1]}\n#error "the header is of another export than this file"\n#endif',
        "\n".join(f"#define TILEC_{fact} {value}" for fact, value in facts.items()),
        *map(_shared, _RUNTIME),
        "/* ---- Machine code ---- */",
    ]
    for number, (binary, writer) in enumerate(zip(compiled, plans)):
        parts.append(text.words(f"tilec_cubin{number}", binary.cubin))
        parts.append(text.words(f"tilec_ptx{number}", binary.ptx.encode()))
        entries = text.braced(
            (
                text.braced([text.string(e), n, int(e in writer.large_clusters)])
                for e, n in writer.entries.items()
            ),
            "{NULL, 0, 0}",
        )
        images = f"tilec_cubin{number}", f"tilec_ptx{number}"
        fields = text.braced([number, *images, len(writer.entries), entries])
        parts.append(f"static const tilec_binary tilec_binary{number} = {fields};")
    for i, kernel in enumerate(kernels):
        parts.append(kernel.definitions(sum(len(earlier.binaries) for earlier in kernels[:i])))
    binaries = text.braced(f"&tilec_binary{number}" for number in range(len(compiled)))
    load = [f"static const tilec_binary *const binaries[] = {binaries};", "return tilec_load_all(binaries);"]
    parts += [
        "\n".join(text.block(f"tilec_status {prefix}_load(void)", load)),
        f"const char *{prefix}_status_string(tilec_status status) {{ return tilec_meaning(status); }}",
        f"const char *{prefix}_last_error(void) {{ return tilec_message; }}\n",
    ]
    return "\n\n".join(parts)
