"""A stand-in for libcuda, with the simulator as its GPU.

The real cuda-bindings loads it, so the types and the order of our arguments are tested too. Once installed it
cannot be taken out of a process.
"""

import ctypes
import re
import subprocess
import threading
import traceback
from ctypes import POINTER, c_char_p, c_float, c_int, c_size_t, c_uint, c_uint64, c_void_p

import numpy as np

import tilec
from tilec import simulator

INVALID_VALUE, OUT_OF_MEMORY, INVALID_CONTEXT, NO_BINARY, ILLEGAL_ADDRESS, UNKNOWN = 1, 2, 201, 209, 700, 999
MEMORY_BYTES = 1 << 26
MAP_ELEMENT_BYTES = {0: 1, 1: 2, 5: 8, 7: 4, 11: 4}  # by CUtensorMapDataType
FIRST_CONTEXT = 0x1000  # GPU 0's primary one; a context's last hexadecimal digit is its GPU
BAD_PTX_VERSION, SMALL_MAP_BIT = 222, 1 << 21

# The bindings ask this one function for all the others. It has nothing newer than our oldest driver has.
SHIM = """
void *(*lookup)(const char *);
int cuGetProcAddress_v2(const char *name, void **found, int version, unsigned long long flags, int *status) {
    *found = version <= 12080 ? lookup(name) : 0;
    if (status) *status = *found == 0;
    return 0;
}
"""
WORDS, INTS, LONGS, POINTERS = POINTER(c_uint), POINTER(c_int), POINTER(c_uint64), POINTER(c_void_p)


def exported(*types, needs_context=False):
    def mark(method):
        method.prototype, method.needs_context = ctypes.CFUNCTYPE(c_int, *types), needs_context
        return method

    return mark


class FakeDriver:
    def __init__(self, folder):
        library = folder / "libcuda.so.1"
        compiler = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-xc", "-", "-o", library]
        subprocess.run(compiler, input=SHIM, text=True, check=True)
        self.callbacks = {
            name.encode(): method.prototype(self.guarded(getattr(self, name)))
            for name, method in vars(FakeDriver).items()
            if hasattr(method, "prototype")
        }
        self.lookup = ctypes.CFUNCTYPE(c_void_p, c_char_p)(
            lambda name: ctypes.cast(self.callbacks.get(name), c_void_p).value
        )
        self.library = ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
        c_void_p.in_dll(self.library, "lookup").value = ctypes.cast(self.lookup, c_void_p).value
        self.lock = threading.RLock()
        self.threads = threading.local()
        self.error_text = ctypes.create_string_buffer(b"the fake driver refuses")
        self.reset()

    def reset(self):
        self.capabilities, self.version, self.shared_limit = [(9, 0), (9, 0)], 13000, 227 * 1024
        self.memory, self.allocations, self.largest_cluster = simulator.Memory(), {}, 16
        self.ptx_of_cubin, self.modules, self.functions, self.cubins_loaded = {}, [], [], 0
        self.calls, self.launches, self.tensor_maps = [], [], []
        self.context_ids, self.last_arguments, self.gpu_of_memory, self.marks_maps = {}, [], 0, False
        self.fault, self.recorded_on, self.described_by = None, {}, {}
        # A graph's launches are not run again: they only move the clock, by `cost` milliseconds each.
        self.cost, self.clock, self.handles, self.capture = lambda function, threads: 1.0, 0.0, {}, None

    def new_handle(self, handle, value=None):
        handle[0] = max(self.handles, default=0x100) + 1
        self.handles[handle[0]] = value

    @property
    def contexts(self):
        return vars(self.threads).setdefault("stack", [])

    def guarded(self, method):
        def call(*arguments):
            with self.lock:
                self.calls.append(method.__name__)
                if method.needs_context and not self.contexts:
                    return INVALID_CONTEXT
                try:
                    return method(*arguments) or 0
                except Exception:  # it cannot cross the C boundary
                    traceback.print_exc()
                    return UNKNOWN

        return call

    def allocate(self, size):
        spare = np.full(size + 256, 0xFF, np.uint8)
        buffer = spare[-spare.ctypes.data % 256 :][:size]
        address = self.memory.map(buffer, f"allocation {len(self.allocations)}")
        self.allocations[address] = buffer
        return address

    @exported(c_uint)
    def cuInit(self, flags):
        assert flags == 0

    @exported(c_int, POINTERS)
    def cuGetErrorString(self, status, text):
        text[0] = ctypes.addressof(self.error_text)

    @exported(INTS)
    def cuDriverGetVersion(self, version):
        version[0] = self.version

    @exported(INTS)
    def cuDeviceGetCount(self, count):
        count[0] = len(self.capabilities)

    @exported(INTS, c_int)
    def cuDeviceGet(self, device, ordinal):
        device[0] = ordinal

    @exported(c_void_p, c_int, c_int)
    def cuDeviceGetName(self, name, length, device):
        ctypes.memmove(name, b"Fake GPU\0junk", 13)

    @exported(INTS, c_int, c_int)
    def cuDeviceGetAttribute(self, value, attribute, device):
        major, minor = self.capabilities[device]
        speeds = {13: 1_000_000, 36: 2_000_000, 37: 1024, 38: 1 << 14}  # clocks, bus width and L2
        value[0] = {16: 2, 75: major, 76: minor, 97: self.shared_limit, **speeds}[attribute]

    @exported(POINTERS, c_int)
    def cuDevicePrimaryCtxRetain(self, context, device):
        context[0] = FIRST_CONTEXT + device

    @exported(POINTERS)
    def cuCtxGetCurrent(self, context):
        context[0] = self.contexts[-1] if self.contexts else None

    @exported(INTS, needs_context=True)
    def cuCtxGetDevice(self, device):
        device[0] = self.contexts[-1] % 16

    @exported(c_void_p, LONGS)
    def cuCtxGetId(self, context, number):
        number[0] = self.context_ids.get(context, context)

    @exported(c_void_p)
    def cuCtxPushCurrent(self, context):
        self.contexts.append(context)

    @exported(POINTERS, needs_context=True)
    def cuCtxPopCurrent(self, context):
        context[0] = self.contexts.pop()

    @exported(POINTERS, c_void_p, needs_context=True)
    def cuModuleLoadData(self, module, image):
        if ctypes.string_at(image, 4) == b"\x7fELF":
            # The header, which holds the sizes, goes first: nothing beyond the image may be read.
            (ptx,) = (
                ptx
                for cubin, ptx in self.ptx_of_cubin.items()
                if ctypes.string_at(image, 64) == cubin[:64] and ctypes.string_at(image, len(cubin)) == cubin
            )
            major, minor = self.capabilities[self.contexts[-1] % 16]
            assert self.version >= 13000
            if f".target sm_{major}" not in ptx or (major, minor) == (8, 7):
                return NO_BINARY
            self.cubins_loaded += 1
        else:
            ptx = ctypes.string_at(image).decode()
            if float(re.search(r"^\.version (.*)", ptx, re.MULTILINE)[1]) > 8.7:  # as with CUDA 12.8
                return BAD_PTX_VERSION
        self.modules.append((ptx, self.contexts[-1]))
        module[0] = len(self.modules)

    @exported(POINTERS, c_void_p, c_char_p, needs_context=True)
    def cuModuleGetFunction(self, function, module, name):
        ptx, context = self.modules[module - 1]
        parameters = re.search(rf"\.entry {re.escape(name.decode())}\s*\((.*?)\)", ptx, re.DOTALL)[1]
        found = re.findall(r"\.[busf](\d+)\b[^,\[]*(?:\[(\d+)\])?", re.sub("//.*", "", parameters))
        sizes = [int(bits) // 8 * int(count or 1) for bits, count in found]
        self.functions.append({"ptx": ptx, "name": name.decode(), "sizes": sizes, "context": context})
        function[0] = len(self.functions)

    @exported(c_void_p, c_int, c_int)
    def cuFuncSetAttribute(self, function, attribute, value):
        if attribute == 14:  # allows clusters of more than 8 blocks
            return
        assert attribute == 8 and value <= self.shared_limit
        self.functions[function - 1]["shared"] = value

    @exported(WORDS, c_void_p, WORDS, needs_context=True)
    def cuOccupancyMaxActiveClusters(self, count, handle, config):
        count[0] = self.largest_cluster // config[0]

    def launch(self, handle, x, y, z, threads, rows, layers, shared, stream, table, extra):
        function = self.functions[handle - 1]
        assert (rows, layers, extra) == (1, 1, None) and function["context"] == self.contexts[-1]
        if shared > function.get("shared", 48 * 1024) or x == 0:
            return INVALID_VALUE
        if self.capture is not None:
            self.capture.append(self.cost(function, threads))
            return 0
        self.clock += self.cost(function, threads)
        self.launches.append((function["name"], stream or 0, self.contexts[-1] - FIRST_CONTEXT))
        arguments = [ctypes.string_at(table[i], size) for i, size in enumerate(function["sizes"])]
        self.last_arguments = arguments
        try:
            module = simulator.Module(function["ptx"])
            module.launch(function["name"], (x, y, z), threads, shared, arguments, self.memory)
        except tilec.ExecutionError as error:
            print(error)
            self.fault = error  # as on a GPU, it shows only later

    @exported(WORDS, c_void_p, POINTERS, c_void_p, needs_context=True)
    def cuLaunchKernelEx(self, config, handle, table, extra):
        stream, attributes = ctypes.cast(config, POINTERS)[4:6]
        if config[12]:
            kind, _, allowed = ctypes.cast(attributes, WORDS)[:3]
            assert (config[12], kind, allowed) == (1, 6, 1)  # one attribute: a programmatic dependent launch
            assert "griddepcontrol.wait" in self.functions[handle - 1]["ptx"]
        return self.launch(handle, *config[:7], stream, table, extra)

    @exported(c_void_p, needs_context=True)
    def cuStreamSynchronize(self, stream):
        return ILLEGAL_ADDRESS if self.fault else 0

    @exported(needs_context=True)
    def cuCtxSynchronize(self):
        return ILLEGAL_ADDRESS if self.fault else 0

    @exported(POINTERS, c_uint, needs_context=True)
    def cuStreamCreate(self, handle, flags):
        self.new_handle(handle)

    @exported(c_void_p, needs_context=True)
    def cuStreamDestroy(self, handle):
        del self.handles[handle]

    cuEventCreate = cuStreamCreate
    cuEventDestroy = cuGraphDestroy = cuGraphExecDestroy = cuStreamDestroy
    cuEventSynchronize = cuStreamSynchronize

    @exported(c_void_p, c_void_p, needs_context=True)
    def cuEventRecord(self, event, stream):
        assert self.capture is None
        self.handles[event], self.recorded_on[event] = self.clock, stream or 0

    @exported(c_void_p, c_void_p, c_uint, needs_context=True)
    def cuStreamWaitEvent(self, stream, event, flags):
        self.launches.append(("wait", stream or 0, self.recorded_on[event]))

    @exported(c_void_p, INTS, needs_context=True)
    def cuStreamIsCapturing(self, stream, status):
        status[0] = self.capture is not None

    @exported(INTS)
    def cuThreadExchangeStreamCaptureMode(self, mode):
        mode[0], self.threads.capture_mode = getattr(self.threads, "capture_mode", 0), mode[0]

    @exported(c_char_p, POINTERS, c_int, c_uint64, INTS)
    def cuGetProcAddress(self, name, found, version, flags, status):
        if version > self.version:
            return INVALID_VALUE
        found[0], status[0] = self.lookup(name), 0

    @exported(INTS, c_int, c_uint64)
    def cuPointerGetAttribute(self, value, attribute, address):
        assert attribute == 9  # the device's ordinal
        value[0] = self.gpu_of_memory

    @exported(POINTER(c_float), c_void_p, c_void_p, needs_context=True)
    def cuEventElapsedTime(self, milliseconds, start, end):
        milliseconds[0] = self.handles[end] - self.handles[start]

    @exported(c_void_p, c_int, needs_context=True)
    def cuStreamBeginCapture(self, stream, mode):
        assert self.capture is None and stream in self.handles
        self.capture = []

    @exported(c_void_p, POINTERS, needs_context=True)
    def cuStreamEndCapture(self, stream, graph):
        self.new_handle(graph, sum(self.capture))
        self.capture = None

    @exported(POINTERS, c_void_p, c_uint64, needs_context=True)
    def cuGraphInstantiateWithFlags(self, executable, graph, flags):
        self.new_handle(executable, self.handles[graph])

    @exported(c_void_p, c_void_p, needs_context=True)
    def cuGraphLaunch(self, executable, stream):
        self.clock += self.handles[executable]

    @exported(c_uint64, c_uint64, c_size_t, c_void_p, needs_context=True)
    def cuMemcpyDtoDAsync(self, target, source, size, stream):
        bytes = self.memory.nearest(source).span(source, size, False)
        self.memory.nearest(target).span(target, size, True)[...] = bytes

    @exported(LONGS, c_size_t, needs_context=True)
    def cuMemAlloc(self, address, size):
        if not 0 < size < MEMORY_BYTES:
            return OUT_OF_MEMORY if size else INVALID_VALUE
        address[0] = self.allocate(size)

    @exported(c_uint64, needs_context=True)
    def cuMemFree(self, address):
        del self.allocations[address]

    @exported(LONGS, c_size_t, c_void_p, needs_context=True)
    def cuMemAllocAsync(self, address, size, stream):
        return self.cuMemAlloc(address, size)

    @exported(c_uint64, c_void_p, needs_context=True)
    def cuMemFreeAsync(self, address, stream):
        self.cuMemFree(address)

    @exported(c_uint64, c_void_p, c_size_t, needs_context=True)
    def cuMemcpyHtoD(self, device, host, size):
        ctypes.memmove(self.memory.nearest(device).span(device, size, True).ctypes.data, host, size)

    @exported(c_uint64, ctypes.c_ubyte, c_size_t, c_void_p, needs_context=True)
    def cuMemsetD8Async(self, device, byte, size, stream):
        self.memory.nearest(device).span(device, size, True)[...] = byte

    @exported(c_void_p, c_uint64, c_size_t, needs_context=True)
    def cuMemcpyDtoH(self, host, device, size):
        ctypes.memmove(host, self.memory.nearest(device).span(device, size, False).ctypes.data, size)

    @exported(c_void_p, c_int, c_uint, c_uint64, LONGS, LONGS, WORDS, WORDS, *[c_int] * 4, needs_context=True)
    def cuTensorMapEncodeTiled(
        self, encoded, kind, rank, address, shape, strides, box, steps, interleave, swizzle, promotion, fill
    ):
        assert strides and steps[:rank] == [1] * rank and (interleave, promotion, fill) == (0, 2, 0)
        size = MAP_ELEMENT_BYTES[kind]
        described = size, shape[:rank], strides[: rank - 1], box[:rank], (0, 32, 64, 128)[swizzle]
        self.tensor_maps.append(described)
        self.write_map(encoded, address, (*described, kind == 11))

    @exported(
        *(c_void_p, c_int, c_uint, c_uint64, LONGS, LONGS, INTS, INTS, c_uint, c_uint, WORDS, *[c_int] * 4),
        needs_context=True,
    )
    def cuTensorMapEncodeIm2col(self, encoded, kind, rank, address, shape, strides, lower, upper, *rest):
        channels, pixels, steps, interleave, swizzle, promotion, fill = rest
        assert (steps[0], steps[rank - 1], interleave, promotion, fill) == (1, 1, 0, 2, 0)
        tensor = MAP_ELEMENT_BYTES[kind], shape[:rank], strides[: rank - 1]
        sides = [(lower[i], upper[i], steps[i + 1]) for i in range(rank - 2)]
        self.write_map(
            encoded, address, (*tensor, (channels, pixels), (0, 32, 64, 128)[swizzle], kind == 11, sides)
        )

    @exported(c_void_p, c_uint64, needs_context=True)
    def cuTensorMapReplaceAddress(self, encoded, address):
        assert encoded % 64 == 0
        self.write_map(encoded, address, self.described_by[ctypes.string_at(encoded + 16, 112)])

    def write_map(self, encoded, address, described):
        contents = simulator.encode_tensor_map(address, *described)
        self.described_by[contents[16:]] = described
        ctypes.memmove(encoded, contents, 128)
        if self.marks_maps:  # the simulator can then no longer use them
            c_uint64.from_address(encoded + 8).value |= SMALL_MAP_BIT
