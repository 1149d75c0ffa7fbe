"""Builds exported C, and calls it: on the mock driver with the simulator as its GPU, or on a real one."""

import contextlib
import ctypes
import dataclasses
import enum
import functools
import shutil
import struct
import subprocess
from ctypes import POINTER, c_char_p, c_float, c_int, c_int64, c_size_t, c_uint, c_uint64, c_void_p
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest

import tilec.export
from tilec import simulator
from tilec.abi import plan
from tilec.abi.plan import MapShape
from tilec.abi.signature import TensorParameter, identifier
from tilec.codegen.ptxas import find_ptxas
from tilec.export import Export, export_c
from tilec.runtime import driver
from tilec.runtime.launch.schedule import Pending, make_schedule

HERE = Path(__file__).parent
STRICT = ["-Wall", "-Wextra", "-Werror", "-pedantic"]
MULTIPROCESSORS = 3  # the mock's
ON_LAUNCH = ctypes.CFUNCTYPE(
    None, c_void_p, c_char_p, c_uint, c_uint, c_uint, c_int, c_void_p, POINTER(c_void_p)
)

# As the header has them, and must for as long as its version is 1.
Status = enum.IntEnum(
    "Status", "SUCCESS ARGUMENT REQUIREMENT OVERLAP NO_VARIANT WORKSPACE NO_CONTEXT WRONG_GPU DRIVER", start=0
)


def run_tool(*words, folder):
    if not shutil.which(words[0]):
        pytest.skip(f"needs {words[0]}")
    done = subprocess.run(list(map(str, words)), cwd=folder, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr[-4000:]


def cuda_include():
    """The assembler's wheel brings cuda.h along, and so does a toolkit."""
    folders = (Path(find_ptxas()).parent.parent / "include", Path("/usr/local/cuda/include"))
    return next(folder for folder in folders if (folder / "cuda.h").exists())


def build_mock(folder, *flags):
    run_tool(
        "gcc", "-fPIC", *STRICT, "-isystem", cuda_include(), HERE / "mock_driver.c", *flags, folder=folder
    )


def write_files(folder, name, exports):
    for suffix, text in zip((".h", ".c"), export_c(name, exports)):
        (folder / (name + suffix)).write_text(text, encoding="utf-8")


class Seen(NamedTuple):
    compiled: plan.Compiled
    is_ptx: bool
    launch: tuple  # name, blocks, threads, shared bytes, whether it overlaps
    stream: int
    arguments: list  # bytes, or a tensor map's address and shape


class Exported:
    """A file named `lib`, of kernels that are all named otherwise."""

    def __init__(self, folder, *exports, real=False):
        self.exports = {
            e.kernel.name: e for e in (e if isinstance(e, Export) else Export(e) for e in exports)
        }
        self.signatures = {
            n: e.kernel.specialize((), e.numbers)[0].signature for n, e in self.exports.items()
        }
        self.real, self.seen, self.simulates = real, [], True
        with mock.patch("tilec.export._source", wraps=tilec.export._source) as source:
            write_files(folder, "lib", list(self.exports.values()))
        self.binaries = [binary for kernel in source.call_args.args[-1] for binary in kernel.binaries]
        if not real:
            build_mock(folder, "-c")
        # The mock goes inside the library, where nothing else in this process can take it for the driver.
        link = ["-l:libcuda.so.1"] if real else ["mock_driver.o", "-Wl,-Bsymbolic"]
        flags = ["-std=c99", *STRICT, "-O1", "-shared", "-fPIC", "-Wl,--no-undefined", "-o", "lib.so"]
        run_tool("gcc", *flags, "lib.c", *link, "-lm", "-pthread", folder=folder)
        self.c = ctypes.CDLL(str(folder / "lib.so"))
        self.c.lib_last_error.restype = self.c.lib_status_string.restype = c_char_p
        if not real:
            self._callback = ON_LAUNCH(self._on_launch)
            c_void_p.in_dll(self.c, "mock_on_launch").value = ctypes.cast(self._callback, c_void_p).value
            self.enter(1)

    def enter(self, context, capability=90, shared_bytes=227 * 1024):
        self.c.mock_enter(c_uint64(context), capability, shared_bytes)

    def mock(self, name, type=c_int):
        return type.in_dll(self.c, f"mock_{name}")

    @property
    def error(self):
        return self.c.lib_last_error().decode()

    def call(self, name, values, workspace=(0, 0), stream=0):
        """`values` has each number, and each tensor's address and strides. Gives the status."""
        signature, arguments = self.signatures[name], []
        for parameter in signature.parameters:
            if isinstance(parameter, TensorParameter):
                address, strides = values[parameter.name]
                arguments += [
                    c_void_p(address),
                    None if strides is None else (c_int64 * len(strides))(*strides),
                ]
            else:
                arguments.append(_number(values[parameter.name], parameter.dtype))
        arguments += [c_int64(values[size]) for size in signature.sizes]
        self.seen, self._failures = [], []
        function = self.c[f"lib_{identifier(name)}_launch_strided"]
        status = Status(
            function(*arguments, c_void_p(workspace[0]), c_size_t(workspace[1]), c_void_p(stream))
        )
        for failure in self._failures:
            raise failure
        assert bool(self.error) == bool(status)
        return status

    def workspace(self, name, values):
        signature, size = self.signatures[name], c_size_t()
        scalars = [p for p in signature.parameters if not isinstance(p, TensorParameter)]
        numbers = [
            *(_number(values[p.name], p.dtype) for p in scalars),
            *(c_int64(values[s]) for s in signature.sizes),
        ]
        with driver.device().activated() if self.real else contextlib.nullcontext():
            status = self.c[f"lib_{identifier(name)}_workspace"](*numbers, ctypes.byref(size))
        return Status(status), size.value

    def run(self, name, /, with_workspace=True, **named):
        """Runs on NumPy arrays, outputs too. The mock's launches must be those that Python would make."""
        export = self.exports[name]
        _, _, binding = export.kernel._bind((), {**export.numbers, **named})
        arrays = {key: value for key, value in named.items() if isinstance(value, np.ndarray)}
        with contextlib.ExitStack() as stack:
            self.memory = simulator.Memory()
            if self.real:
                stack.enter_context(driver.device().activated())
            status, size = self.workspace(name, binding.values)
            assert status == Status.SUCCESS, self.error
            owners = {id(_owner(array)): _owner(array) for array in arrays.values()}
            homes = {key: self._placed(owner, stack) for key, owner in owners.items()}
            addresses = {
                key: homes[id(_owner(a))] + a.ctypes.data - _owner(a).ctypes.data for key, a in arrays.items()
            }
            tensors = {
                key: (addresses[key], [s // a.itemsize for s in a.strides]) for key, a in arrays.items()
            }
            workspace = self._placed(aligned(np.full(size, 0xFF, np.uint8)), stack), size
            workspace = workspace if with_workspace else (0, 0)
            status = self.call(name, {**binding.values, **named, **tensors}, workspace)
            assert status == Status.SUCCESS, self.error
        if self.seen:
            self._compare_with_python(binding, addresses, workspace[0])

    def _placed(self, array, stack):
        data = array.reshape(-1).view(np.uint8)
        if not self.real:
            return self.memory.map(data, "memory")
        device, lead = driver.device(), data.ctypes.data % 16
        address = stack.enter_context(device.allocated(lead + data.size)) + lead
        device.upload(address, data)
        stack.callback(lambda: np.copyto(data, device.download(address, data.size)))
        return address

    def _compare_with_python(self, binding, addresses, workspace):
        schedule = make_schedule(self.seen[0].compiled, binding, MULTIPROCESSORS)
        expected = schedule.launches
        addresses = addresses | {name: workspace + offset for name, (offset, _) in schedule.temps.items()}
        assert len(self.seen) == len(expected)
        for seen, ready in zip(self.seen, expected):
            launch = ready.launch
            assert seen.launch == (
                launch.name,
                ready.blocks,
                launch.threads,
                launch.shared_bytes,
                launch.overlaps,
            )
            for kind, got, wanted in zip(launch.arguments, seen.arguments, ready.arguments, strict=True):
                if isinstance(wanted, Pending):
                    address, shape = got if wanted.map else (int.from_bytes(got, "little"), None)
                    assert shape == wanted.map
                    assert address == addresses[wanted.tensor]
                elif not _is_never_used(kind, binding):
                    assert got == wanted, kind

    def _on_launch(self, *arguments):
        try:
            self._launch(*arguments)
        except BaseException as failure:  # it cannot cross the C frames
            self._failures.append(failure)

    def _launch(self, image, name, blocks, threads, shared_bytes, overlaps, stream, table):
        is_ptx = ctypes.string_at(image, 4) != b"\x7fELF"
        compiled = next(
            c for c in self.binaries if _holds(image, c.ptx.encode() + b"\0" if is_ptx else c.cubin)
        )
        declared = next(launch for launch in compiled.launches if launch.name == name.decode())
        arguments = [_argument(kind, table[i]) for i, kind in enumerate(declared.arguments)]
        launch = (name.decode(), blocks, threads, shared_bytes, bool(overlaps))
        self.seen.append(Seen(compiled, is_ptx, launch, stream or 0, arguments))
        if self.simulates:
            packed = [x if isinstance(x, bytes) else _simulated_map(*x) for x in arguments]
            _parsed(compiled.ptx).launch(
                launch[0], (blocks, 1, 1), threads, shared_bytes, packed, self.memory
            )


_parsed = functools.cache(simulator.Module)


def aligned(array, offset=0):
    """A copy whose address is `offset` bytes past a multiple of 256."""
    spare = np.empty(array.nbytes + 512, np.uint8)
    copy = spare[-spare.ctypes.data % 256 + offset :][: array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def _is_never_used(argument, binding):
    """The stride of an axis that nothing steps along."""
    if not isinstance(argument, plan.Stride) or argument.tensor not in binding.arrays:
        return False
    shape = binding.arrays[argument.tensor].strided.shape
    return 0 in shape or shape[argument.axis] == 1


def _owner(array):
    return array if array.base is None else array.base


def _holds(address, image):
    """The head, which has the sizes, goes first: nothing beyond the image may be read."""
    return ctypes.string_at(address, 64) == image[:64] and ctypes.string_at(address, len(image)) == image


def _number(value, dtype):
    is_narrow_float = dtype.is_float and dtype is not dtype.wide
    return c_float(value) if is_narrow_float else np.ctypeslib.as_ctypes_type(dtype.numpy)(value)


def _argument(kind, pointer):
    if not isinstance(kind, plan.TensorMap):
        is_short = isinstance(kind, plan.Scalar) and not kind.dtype.endswith("64")
        return ctypes.string_at(pointer, 4 if is_short else 8)
    encoded = ctypes.string_at(pointer, 128)
    address, element_bytes, rank, swizzle, *rest = struct.unpack_from("13Q6H6h", encoded)
    box, rounds, corners = tuple(rest[9 : 9 + rank]), bool(rest[14]), rest[15:]
    box, sides = (box[:2], tuple(zip(corners[::2], corners[1::2], box[2:]))) if kind.sides else (box, ())
    lengths = tuple(rest[:rank]), tuple(rest[5 : 4 + rank]), box
    return (address, MapShape(element_bytes, *lengths, swizzle, rounds, sides)) if rank else encoded


def _simulated_map(address, map):
    return simulator.encode_tensor_map(address, *dataclasses.astuple(map))
