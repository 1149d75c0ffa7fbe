/* A stand-in for libcuda. It is built against NVIDIA's cuda.h, so it reads our arguments as the driver does.
 * It checks what the driver checks, and hands each launch to the test. */

#include <cuda.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

struct CUctx_st {
    unsigned long long id;
    int capability, shared_bytes;
};

struct CUmod_st {
    const void *image;
    unsigned long long context;
};

struct CUfunc_st {
    CUmodule module;
    const char *name;
    unsigned shared_bytes;
};

const char *mock_name = "Mock GPU";

/* What a tensor map holds here. */
struct map {
    uint64_t address, element_bytes, rank, swizzle_bytes, shape[5], strides[4];
    uint16_t box[5], rounds_to_tf32; /* in the im2col mode, the box's two sides are followed by the strides */
    int16_t corners[3][2];
};

static __thread struct CUctx_st current; /* the same address for each context of a thread */

int mock_version = 13000, mock_modules, mock_launches, mock_marks_maps;
const char *mock_failing = ""; /* the name of a function that is to fail */
void (*mock_on_launch)(const void *image, const char *name, unsigned blocks, unsigned threads,
                       unsigned shared_bytes, int overlaps, void *stream, void **arguments);

/* An id of 0 is no context. */
void mock_enter(unsigned long long id, int capability, int shared_bytes) {
    current = (struct CUctx_st){id, capability, shared_bytes};
}

#define ENTER                                            \
    if (!current.id) return CUDA_ERROR_INVALID_CONTEXT; \
    if (!strcmp(mock_failing, __func__)) return CUDA_ERROR_OUT_OF_MEMORY
#define DEMAND(condition) \
    if (!(condition)) return CUDA_ERROR_INVALID_VALUE

CUresult cuGetErrorString(CUresult error, const char **text) {
    *text = error == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory" : "the mock refuses";
    return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int *version) { return *version = mock_version, CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(CUcontext *context) { return *context = current.id ? &current : NULL, CUDA_SUCCESS; }
CUresult cuCtxGetId(CUcontext context, unsigned long long *id) { return *id = context->id, CUDA_SUCCESS; }

CUresult cuCtxGetDevice(CUdevice *device) {
    ENTER;
    return *device = 5, CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    DEMAND(device == 5);
    switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return *value = current.capability / 10, CUDA_SUCCESS;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return *value = current.capability % 10, CUDA_SUCCESS;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return *value = 3, CUDA_SUCCESS;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return *value = current.shared_bytes, CUDA_SUCCESS;
    default: return CUDA_ERROR_INVALID_VALUE;
    }
}

CUresult cuDeviceGetName(char *name, int length, CUdevice device) {
    DEMAND(device == 5 && length >= 64);
    return strcpy(name, mock_name), CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    ENTER;
    DEMAND((uintptr_t)image % 8 == 0);
    if (!memcmp(image, "\177ELF", 4)) {
        DEMAND(mock_version >= 13000);
        if (current.capability == 87) return CUDA_ERROR_NO_BINARY_FOR_GPU;
    }
    *module = malloc(sizeof **module);
    **module = (struct CUmod_st){image, current.id};
    __atomic_fetch_add(&mock_modules, 1, __ATOMIC_SEQ_CST);
    return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module) {
    free(module);
    __atomic_fetch_sub(&mock_modules, 1, __ATOMIC_SEQ_CST);
    return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    ENTER;
    *function = malloc(sizeof **function);
    **function = (struct CUfunc_st){module, name, 48 * 1024};
    return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
    if (attribute == CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED) return CUDA_SUCCESS;
    DEMAND(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES && value <= current.shared_bytes);
    return function->shared_bytes = (unsigned)value, CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **arguments, void **extra) {
    ENTER;
    if (function->module->context != current.id) return CUDA_ERROR_INVALID_HANDLE;
    DEMAND(config->gridDimX && config->gridDimY == 1 && config->gridDimZ == 1);
    DEMAND(config->blockDimY == 1 && config->blockDimZ == 1 && !extra);
    DEMAND(config->sharedMemBytes <= function->shared_bytes && config->numAttrs <= 1);
    if (config->numAttrs) {
        DEMAND(config->attrs->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION);
        DEMAND(config->attrs->value.programmaticStreamSerializationAllowed == 1);
    }
    __atomic_fetch_add(&mock_launches, 1, __ATOMIC_SEQ_CST);
    if (mock_on_launch)
        mock_on_launch(function->module->image, function->name, config->gridDimX, config->blockDimX,
                       config->sharedMemBytes, (int)config->numAttrs, config->hStream, arguments);
    return CUDA_SUCCESS;
}

CUresult cuTensorMapEncodeTiled(CUtensorMap *encoded, CUtensorMapDataType type, cuuint32_t rank, void *address,
                                const cuuint64_t *shape, const cuuint64_t *strides, const cuuint32_t *box,
                                const cuuint32_t *steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
    static const uint64_t bytes[] = {[CU_TENSOR_MAP_DATA_TYPE_UINT8] = 1, [CU_TENSOR_MAP_DATA_TYPE_UINT16] = 2,
                                     [CU_TENSOR_MAP_DATA_TYPE_FLOAT32] = 4, [CU_TENSOR_MAP_DATA_TYPE_INT64] = 8,
                                     [CU_TENSOR_MAP_DATA_TYPE_TFLOAT32] = 4};
    static const uint64_t swizzles[] = {[CU_TENSOR_MAP_SWIZZLE_NONE] = 0, [CU_TENSOR_MAP_SWIZZLE_32B] = 32,
                                        [CU_TENSOR_MAP_SWIZZLE_64B] = 64, [CU_TENSOR_MAP_SWIZZLE_128B] = 128};
    struct map map = {(uintptr_t)address, bytes[type], rank, swizzles[swizzle], {0}, {0}, {0},
                      type == CU_TENSOR_MAP_DATA_TYPE_TFLOAT32, {{0}}};
    ENTER;
    DEMAND((uintptr_t)encoded % 64 == 0 && (uintptr_t)address % 16 == 0 && 1 <= rank && rank <= 5);
    DEMAND(interleave == CU_TENSOR_MAP_INTERLEAVE_NONE && fill == CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    DEMAND(promotion == CU_TENSOR_MAP_L2_PROMOTION_L2_128B);
    for (cuuint32_t i = 0; i < rank; i++) {
        DEMAND(shape[i] > 0 && steps[i] == 1 && (i == 0 || strides[i - 1] % 16 == 0));
        map.shape[i] = shape[i], map.box[i] = (uint16_t)box[i];
        if (i) map.strides[i - 1] = strides[i - 1];
    }
    if (mock_marks_maps) map.element_bytes |= 1 << 21; /* the second word */
    memcpy(encoded, &map, sizeof map);
    return CUDA_SUCCESS;
}

CUresult cuTensorMapEncodeIm2col(CUtensorMap *encoded, CUtensorMapDataType type, cuuint32_t rank, void *address,
                                 const cuuint64_t *shape, const cuuint64_t *strides, const int *lower, const int *upper,
                                 cuuint32_t channels, cuuint32_t pixels, const cuuint32_t *steps,
                                 CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                 CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
    const cuuint32_t ones[5] = {1, 1, 1, 1, 1}, box[5] = {channels, pixels, steps[1], steps[2], steps[3]};
    struct map map;
    CUresult result = cuTensorMapEncodeTiled(encoded, type, rank, address, shape, strides, box, ones, interleave,
                                             swizzle, promotion, fill);
    if (result) return result;
    DEMAND(rank >= 3 && steps[0] == 1 && steps[rank - 1] == 1);
    memcpy(&map, encoded, sizeof map);
    for (cuuint32_t i = 0; i < rank - 2; i++) map.corners[i][0] = (int16_t)lower[i], map.corners[i][1] = (int16_t)upper[i];
    memcpy(encoded, &map, sizeof map);
    return CUDA_SUCCESS;
}

/* For whole programs, which make their own context and memory. Nothing runs on that memory. */

CUresult cuInit(unsigned flags) { return flags ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice *device, int ordinal) { return *device = 5 + ordinal, CUDA_SUCCESS; }
CUresult cuCtxSetCurrent(CUcontext context) { return current = *context, CUDA_SUCCESS; }
CUresult cuMemAlloc(CUdeviceptr *address, size_t bytes) { return *address = (uintptr_t)calloc(1, bytes), CUDA_SUCCESS; }
CUresult cuMemcpyHtoD(CUdeviceptr to, const void *from, size_t bytes) { return memcpy((void *)to, from, bytes), CUDA_SUCCESS; }
CUresult cuMemcpyDtoH(void *to, CUdeviceptr from, size_t bytes) { return memcpy(to, (void *)from, bytes), CUDA_SUCCESS; }

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    static struct CUctx_st primary = {1, 90, 227 * 1024};
    DEMAND(device == 5);
    return *context = &primary, CUDA_SUCCESS;
}
