"""A stage as a PTX entry, and entries as a module."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

from xdsl.ir import Operation, SSAValue

from tilec import dtypes
from tilec.abi import plan
from tilec.codegen import (  # noqa: F401 (importing them registers their emitters)
    atomics,
    channels,
    clusters,
    control,
    elementwise,
    global_memory,
    mma,
    partial_sums,
    private_copies,
    scans,
    shared_memory,
    shuffles,
    simt,
    sorting,
    tcgen05,
    tma,
    wgmma,
    windows,
)
from tilec.codegen.emitter import Emitter
from tilec.dialects import sm, tile
from tilec.dialects.queries import ops_in, target_of

_VERSION = ".version 8.7"  # the newest that a driver for CUDA 12.8 reads
_SHARED_MEMORY = ".extern .shared .align 1024 .b8 shared_memory[];"


def _plain_text(text: str) -> str:
    """Text that cannot end a PTX string or comment."""
    return re.sub(r'[^ -~]|["\\]', "?", text)


def _declaration(argument: plan.Argument, name: str) -> str:
    if isinstance(argument, plan.TensorMap):
        return f".param .align 64 .b8 {name}[128]"
    is_short = isinstance(argument, plan.Scalar) and dtypes.BY_NAME[argument.dtype].bits < 64
    return f".param .b{32 if is_short else 64} {name}"


def _meaning(argument: plan.Argument) -> str:
    if isinstance(argument, plan.Stride):
        return f"{argument.tensor}, axis {argument.axis}"
    return str(argument.value) if isinstance(argument, plan.Scalar) else argument.tensor


class PtxModule:
    def __init__(self, target: str, comments: Sequence[str]) -> None:
        self._target, self._comments = target, comments
        self._entries: list[str] = []
        self._files: dict[str, int] = {}

    def add(
        self, name: str, stage: tile.StageOp, blocks: plan.Operand, host_name: Callable[[SSAValue], str]
    ) -> plan.Launch:
        assert stage.shared_bytes is not None, "plan-shared-memory has not run"
        out = Emitter(stage, host_name)
        tma.prefetch_tensor_maps(out)
        if stage.cluster_size > 1:
            clusters.start_cluster(out)
        out.block(stage.body.block)
        out.asm.emit("ret")
        roles = ops_in(stage, sm.RoleOp)
        threads = sum(role.threads.data for role in roles) or out.threads // stage.cluster_size
        threads *= stage.bundle_size
        lines = [f".visible .entry {name}("]
        for i, (argument, parameter) in enumerate(out.arguments.items(), 1):
            comma, meaning = "," * (i < len(out.arguments)), _plain_text(_meaning(argument))
            lines.append(f"  {_declaration(argument, parameter)}{comma}  // {meaning}")
        lines += [")", f".maxntid {threads}, 1, 1"]
        if stage.blocks_in_cluster > 1:
            lines.append(f".reqnctapercluster {stage.blocks_in_cluster}, 1, 1")
        if sharing := stage.resident or stage.occupancy:
            lines.append(f".minnctapersm {sharing.data}")
        self._entries.append("\n".join([*lines, "{", out.asm.text(self._files), "}"]))
        return plan.Launch(
            name,
            blocks,
            threads,
            stage.shared_bytes.data,
            tuple(out.arguments),
            overlaps=out.overlaps,
            cluster=stage.blocks_in_cluster,
        )

    def add_clearing(
        self, name: str, op: Operation, rows: plan.Operand, words: int, workspace: plan.Address
    ) -> plan.Launch:
        overlaps = target_of(op).has_dependent_launch
        body = partial_sums.clearing(words, "address", overlaps).text(self._files)
        self._entries.append(f".visible .entry {name}({_declaration(workspace, 'address')})\n{{\n{body}\n}}")
        return plan.Launch(name, rows, words, 0, (workspace,), overlaps=overlaps, is_stage=False)

    def text(self) -> str:
        header = [f"// {_plain_text(comment)}" for comment in self._comments]
        header += [_VERSION, f".target {self._target}", ".address_size 64", _SHARED_MEMORY]
        files = [f'.file {number} "{_plain_text(file)}"' for file, number in self._files.items()]
        return "\n\n".join(["\n".join(header + files), *self._entries]) + "\n"


def join_ptx(texts: Sequence[str]) -> str:
    """Several kernels' modules as one."""
    joined, files = list(texts[:1]), texts[0].count("\n.file ") if texts else 0
    for text in texts[1:]:
        text = re.sub(r"^\.(version|target|address_size|extern) .*\n", "", text, flags=re.MULTILINE)
        renumber = re.compile(r"^( *\.(?:file|loc)) (\d+)", re.MULTILINE)
        joined.append(renumber.sub(lambda match, first=files: f"{match[1]} {int(match[2]) + first}", text))
        files += text.count("\n.file ")
    return "\n".join(joined)
