"""Wraps a few lines of PTX into a kernel, and runs it on the simulator or on a GPU.

In a body, `%t` is the thread's index, `%s` the address of shared memory, and `%a0`, `%a1`, ... are
the addresses of the arguments. Arrays are changed in place.
"""

import ctypes
import functools
import struct
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tilec.codegen.ptxas import assemble
from tilec.simulator import Memory, Module, encode_tensor_map


@dataclass
class TensorMap:
    """A view of `storage`, and a box whose axes are in the view's order."""

    storage: np.ndarray
    box: tuple[int, ...]
    swizzle: int = 0
    view: np.ndarray | None = None
    sides: Sequence[tuple[int, int, int]] = ()  # for the im2col mode: the corners and the stride

    def fields(self, address):
        """The arguments of `encode_tensor_map`."""
        view = self.storage if self.view is None else self.view
        start = address + view.ctypes.data - self.storage.ctypes.data
        tensor = start, view.itemsize, view.shape[::-1], view.strides[::-1][1:]
        return *tensor, self.box[::-1], self.swizzle, False, self.sides[::-1]


def kernel(body, arguments, target="sm_90a", directives=""):
    parameters, loads = [], []
    for index, argument in enumerate(arguments):
        if isinstance(argument, TensorMap):
            parameters.append(f".param .align 64 .b8 argument{index}[128]")
            loads.append(f"mov.b64 %a{index}, argument{index}; cvta.param.u64 %a{index}, %a{index};")
        else:
            parameters.append(f".param .u64 argument{index}")
            loads.append(f"ld.param.u64 %a{index}, [argument{index}];")
    return f"""
        .version 8.8
        .target {target}
        .address_size 64
        .file 1 "example.tile"
        .extern .shared .align 1024 .b8 smem[];
        .visible .entry test({", ".join(parameters)}) {directives}
        {{
            .reg .pred %p<16>; .reg .b16 %h<16>; .reg .b32 %r<64>, %c<128>, %t, %s; .reg .b64 %d<16>, %a<8>;
            mov.u32 %t, %tid.x; mov.u32 %s, smem; {" ".join(loads)}
            {body}
        }}
    """


def registers(prefix, count, first=0):
    return "{" + ", ".join(f"{prefix}{first + index}" for index in range(count)) + "}"


def without(body, guard):
    """The body less the lines that end in the comment `// guard`."""
    kept = [line for line in body.splitlines() if not line.endswith(f"// {guard}")]
    assert len(kept) < len(body.splitlines()), f"no line is marked {guard!r}"
    return "\n".join(kept)


def aligned(values):
    """A copy that starts on 256 bytes, as an allocation on a GPU does."""
    values = np.asarray(values)
    room = np.empty(values.nbytes + 256, np.uint8)
    copy = room[-room.ctypes.data % 256 :][: values.nbytes].view(values.dtype).reshape(values.shape)
    copy[...] = values
    return copy


def _storage(argument):
    return argument.storage if isinstance(argument, TensorMap) else argument


def simulate(
    body, *arguments, threads=128, blocks=1, shared=0, target="sm_90a", directives="", **launch_options
):
    memory, packed, copies = Memory(), [], [aligned(_storage(argument)) for argument in arguments]
    for index, (argument, copy) in enumerate(zip(arguments, copies)):
        address = memory.map(copy.reshape(-1).view(np.uint8), f"argument{index}")
        is_map = isinstance(argument, TensorMap)
        packed.append(encode_tensor_map(*argument.fields(address)) if is_map else struct.pack("Q", address))
    module = Module(kernel(body, arguments, target, directives))
    module.launch("test", (blocks, 1, 1), threads, shared, packed, memory, **launch_options)
    for argument, copy in zip(arguments, copies):
        _storage(argument)[...] = copy


@functools.cache
def _cubin(ptx, target="sm_90a"):
    return assemble(ptx, target).cubin


def assemble_and_simulate(body, *arguments, target="sm_90a", directives="", **options):
    """Also shows that the PTX is valid."""
    _cubin(kernel(body, arguments, target, directives), target)
    simulate(body, *arguments, target=target, directives=directives, **options)


def _checked(result):
    status, *values = result
    assert int(status) == 0, status
    return values[0] if values else None


@functools.cache
def _gpu():
    from cuda.bindings import driver

    _checked(driver.cuInit(0))
    device = _checked(driver.cuDeviceGet(0))
    attribute = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR
    major = _checked(driver.cuDeviceGetAttribute(attribute, device))
    return driver, _checked(driver.cuDevicePrimaryCtxRetain(device)), major


def gpu_is_hopper():
    return _gpu()[2] == 9


def _encode_on_gpu(driver, address, element_bytes, shape, strides, box, swizzle, _, sides):
    types = driver.CUtensorMapDataType
    element = {
        1: types.CU_TENSOR_MAP_DATA_TYPE_UINT8,
        2: types.CU_TENSOR_MAP_DATA_TYPE_UINT16,
        4: types.CU_TENSOR_MAP_DATA_TYPE_FLOAT32,
        8: types.CU_TENSOR_MAP_DATA_TYPE_UINT64,
    }[element_bytes]
    encode, steps = driver.cuTensorMapEncodeTiled, [1] * len(box)
    if sides:
        lower, upper, steps = map(list, zip(*sides))
        encode, box, steps = driver.cuTensorMapEncodeIm2col, (lower, upper, *box), [1, *steps, 1]
    return _checked(
        encode(
            element,
            len(shape),
            address,
            [driver.cuuint64_t(extent) for extent in shape],
            [driver.cuuint64_t(stride) for stride in strides or (16,)],  # rank 1 still needs a pointer
            *(box if sides else [[driver.cuuint32_t(side) for side in box]]),
            [driver.cuuint32_t(step) for step in steps],
            driver.CUtensorMapInterleave(0),
            driver.CUtensorMapSwizzle((0, 32, 64, 128).index(swizzle)),
            driver.CUtensorMapL2promotion(0),
            driver.CUtensorMapFloatOOBfill(0),
        )
    )


def run_on_gpu(body, *arguments, threads=128, blocks=1, shared=0, target="sm_90a", directives=""):
    driver, context, _ = _gpu()
    _checked(driver.cuCtxSetCurrent(context))
    module = _checked(driver.cuModuleLoadData(_cubin(kernel(body, arguments, target, directives))))
    function = _checked(driver.cuModuleGetFunction(module, b"test"))
    most_shared = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    _checked(driver.cuFuncSetAttribute(function, most_shared, shared))
    copies = [aligned(_storage(argument)) for argument in arguments]
    addresses = [int(_checked(driver.cuMemAlloc(copy.nbytes))) for copy in copies]
    values, pointers = [], []
    for argument, copy, address in zip(arguments, copies, addresses):
        _checked(driver.cuMemcpyHtoD(address, copy.ctypes.data, copy.nbytes))
        if isinstance(argument, TensorMap):
            values.append(_encode_on_gpu(driver, *argument.fields(address)))
            pointers.append(values[-1].getPtr())
        else:
            values.append(ctypes.c_uint64(address))
            pointers.append(ctypes.addressof(values[-1]))
    table = np.array(pointers, np.uint64)
    _checked(driver.cuLaunchKernel(function, blocks, 1, 1, threads, 1, 1, shared, 0, table.ctypes.data, 0))
    _checked(driver.cuCtxSynchronize())
    for argument, copy, address in zip(arguments, copies, addresses):
        _checked(driver.cuMemcpyDtoH(copy.ctypes.data, address, copy.nbytes))
        _checked(driver.cuMemFree(address))
        _storage(argument)[...] = copy
    _checked(driver.cuModuleUnload(module))
