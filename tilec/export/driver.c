/* ---- The CUDA driver. Its interface is stable, so these few declarations stand in for cuda.h. ---- */

typedef struct {
    int id;
    union { int allowed; uint64_t room[8]; } value;
} tilec_launch_attribute;

typedef struct {
    unsigned grid[3], block[3], shared_bytes;
    struct CUstream_st *stream;
    tilec_launch_attribute *attributes;
    unsigned attribute_count;
} tilec_launch_config;

enum {
    TILEC_CU_MULTIPROCESSORS = 16, TILEC_CU_MAJOR = 75, TILEC_CU_MINOR = 76, TILEC_CU_SHARED_BYTES = 97,
    TILEC_CU_DYNAMIC_SHARED_BYTES = 8, TILEC_CU_OVERLAPPING_LAUNCH = 6, TILEC_CU_PROMOTE_128_BYTES = 2,
    TILEC_CU_LARGE_CLUSTERS = 14, TILEC_CU_NO_BINARY_FOR_GPU = 209
};

#ifdef __cplusplus
extern "C" {
#endif
int cuGetErrorString(int result, const char **text);
int cuDriverGetVersion(int *version);
int cuCtxGetCurrent(void **context);
int cuCtxGetId(void *context, unsigned long long *id);
int cuCtxGetDevice(int *device);
int cuDeviceGetAttribute(int *value, int attribute, int device);
int cuDeviceGetName(char *name, int length, int device);
int cuModuleLoadData(void **module, const void *image);
int cuModuleUnload(void *module);
int cuModuleGetFunction(void **function, void *module, const char *name);
int cuFuncSetAttribute(void *function, int attribute, int value);
int cuLaunchKernelEx(const tilec_launch_config *config, void *function, void **arguments, void **extra);
int cuTensorMapEncodeTiled(void *map, int type, uint32_t rank, void *address, const uint64_t *shape,
                           const uint64_t *strides, const uint32_t *box, const uint32_t *steps, int interleave,
                           int swizzle, int promotion, int fill);
int cuTensorMapEncodeIm2col(void *map, int type, uint32_t rank, void *address, const uint64_t *shape,
                            const uint64_t *strides, const int *lower, const int *upper, uint32_t channels,
                            uint32_t pixels, const uint32_t *steps, int interleave, int swizzle, int promotion,
                            int fill);
#ifdef __cplusplus
}
#endif

static void tilec_check(tilec_call *call, int result, const char *doing) {
    const char *text = NULL;
    if (!result) return;
    cuGetErrorString(result, &text);
    tilec_fail(call, TILEC_ERROR_DRIVER, "%s failed: %s (CUresult %d)", doing, text ? text : "unknown error", result);
}

typedef struct {
    const char *name;
    int shared_bytes, has_large_cluster;
} tilec_entry;

typedef struct {
    int number; /* among the file's binaries */
    const uint64_t *cubin;
    const uint64_t *ptx; /* for the GPUs and drivers that cannot load the cubin */
    int entry_count;
    tilec_entry entries[TILEC_MOST_ENTRIES];
} tilec_binary;

/* What is known of one context. Code stays loaded while its context lives: a graph may still launch it. */
typedef struct tilec_context {
    unsigned long long id; /* unlike a context's address, never used again */
    int driver_version, major, minor, multiprocessors, shared_bytes;
    char gpu[256]; /* its name, in a file with tuning records */
    bool is_loaded[TILEC_BINARIES];
    void *functions[TILEC_BINARIES][TILEC_MOST_ENTRIES];
    struct tilec_context *next;
} tilec_context;

static tilec_context *tilec_contexts;
static pthread_mutex_t tilec_lock = PTHREAD_MUTEX_INITIALIZER;

static tilec_context *tilec_new_context(tilec_call *call, unsigned long long id) {
    tilec_context *context = (tilec_context *)calloc(1, sizeof *context);
    const char *doing = "asking about the GPU";
    int device = 0, version = 0, capability;
    if (!context) {
        tilec_fail(call, TILEC_ERROR_DRIVER, "the host is out of memory");
        return NULL;
    }
    tilec_check(call, cuDriverGetVersion(&version), doing);
    tilec_check(call, cuCtxGetDevice(&device), doing);
    tilec_check(call, cuDeviceGetAttribute(&context->major, TILEC_CU_MAJOR, device), doing);
    tilec_check(call, cuDeviceGetAttribute(&context->minor, TILEC_CU_MINOR, device), doing);
    tilec_check(call, cuDeviceGetAttribute(&context->multiprocessors, TILEC_CU_MULTIPROCESSORS, device), doing);
    tilec_check(call, cuDeviceGetAttribute(&context->shared_bytes, TILEC_CU_SHARED_BYTES, device), doing);
#if TILEC_IS_TUNED
    tilec_check(call, cuDeviceGetName(context->gpu, sizeof context->gpu - 1, device), doing);
#endif
    capability = 10 * context->major + context->minor;
    if (capability < TILEC_CAPABILITY || (capability > TILEC_CAPABILITY && !TILEC_RUNS_ON_LATER))
        tilec_fail(call, TILEC_ERROR_WRONG_GPU, "a GPU of compute capability %d.%d cannot run code for %s",
                   context->major, context->minor, TILEC_TARGET);
    if (version < 12080)
        tilec_fail(call, TILEC_ERROR_WRONG_GPU, "the driver supports CUDA %d.%d, but this code needs 12.8",
                   version / 1000, version % 1000 / 10);
    if (call->status) {
        free(context);
        return NULL;
    }
    context->id = id, context->driver_version = version, context->next = tilec_contexts;
    return tilec_contexts = context;
}

/* The calling thread's; NULL after a failure. */
static tilec_context *tilec_current_context(tilec_call *call) {
    tilec_context *context;
    void *handle = NULL;
    unsigned long long id = 0;
    if (call->status) return NULL;
    if (cuCtxGetCurrent(&handle) || !handle)
        tilec_fail(call, TILEC_ERROR_NO_CONTEXT, "this thread has no context: call cudaSetDevice or cuCtxSetCurrent");
    else
        tilec_check(call, cuCtxGetId(handle, &id), "identifying the context");
    if (call->status) return NULL;
    pthread_mutex_lock(&tilec_lock);
    for (context = tilec_contexts; context && context->id != id;) context = context->next;
    if (!context) context = tilec_new_context(call, id);
    pthread_mutex_unlock(&tilec_lock);
    if (context) call->major = context->major, call->multiprocessors = context->multiprocessors;
    return context;
}

static void tilec_load_module(tilec_call *call, tilec_context *context, const tilec_binary *binary) {
    void *module = NULL, **functions = context->functions[binary->number];
    int result = TILEC_CU_NO_BINARY_FOR_GPU;
    /* Machine code needs a driver for CUDA 13, and suits only its own generation, and not all of that. */
    if (context->driver_version >= 13000 && context->major == TILEC_CAPABILITY / 10)
        result = cuModuleLoadData(&module, binary->cubin);
    if (result == TILEC_CU_NO_BINARY_FOR_GPU) result = cuModuleLoadData(&module, binary->ptx);
    tilec_check(call, result, "loading the kernel");
    if (call->status) return;
    for (int i = 0; i < binary->entry_count && !call->status; i++) {
        tilec_entry entry = binary->entries[i];
        if (entry.shared_bytes > context->shared_bytes)
            tilec_fail(call, TILEC_ERROR_WRONG_GPU, "%s needs %d bytes of shared memory, but the GPU gives a block %d",
                       entry.name, entry.shared_bytes, context->shared_bytes);
        tilec_check(call, cuModuleGetFunction(&functions[i], module, entry.name), "finding the kernel");
        if (call->status) break;
        tilec_check(call, cuFuncSetAttribute(functions[i], TILEC_CU_DYNAMIC_SHARED_BYTES, entry.shared_bytes),
                    "reserving shared memory");
        if (entry.has_large_cluster && !call->status)
            tilec_check(call, cuFuncSetAttribute(functions[i], TILEC_CU_LARGE_CLUSTERS, 1), "allowing large clusters");
    }
    if (call->status) cuModuleUnload(module);
    context->is_loaded[binary->number] = !call->status;
}

static void *const *tilec_functions(tilec_call *call, tilec_context *context, const tilec_binary *binary) {
    pthread_mutex_lock(&tilec_lock);
    if (!call->status && !context->is_loaded[binary->number]) tilec_load_module(call, context, binary);
    pthread_mutex_unlock(&tilec_lock);
    return context->functions[binary->number];
}

/* One argument of a launch: a tensor map, or a little-endian word in its first bytes. */
typedef struct {
    uint64_t words[16];
} tilec_argument;

static tilec_argument tilec_word(uint64_t bits) {
    tilec_argument argument = {{bits}};
    return argument;
}

/* Of the im2col mode's bounding box: `count` places along an axis, `stride` apart, from `lower` on. */
typedef struct {
    int64_t count;
    int stride, lower;
} tilec_side;

/* A tensor map that fills with zeros. Everything is innermost first, and the axis -1 has one element. */
typedef struct {
    uint32_t rank;
    int axes[5];
    uint32_t box[5];
    int swizzle_bytes, rounds_to_tf32;
    int reach; /* 0 but for the im2col mode: how far a corner may be from an axis's end */
    tilec_side sides[3];
} tilec_tiling;

static tilec_argument tilec_map(tilec_call *call, const tilec_tensor *tensor, tilec_tiling tiling) {
    uint32_t steps[5] = {1, 1, 1, 1, 1};
    int lower[3] = {0}, upper[3] = {0}, result;
    void *address = (void *)(uintptr_t)tensor->address;
    tilec_argument map __attribute__((aligned(128))) = {{0}};
    uint64_t shape[5] = {0}, strides[5] = {0}, span = (uint64_t)tensor->element_bytes;
    /* A plain copy moves bits, so only the size of the type matters. A reduction adds floats of 4 bytes. */
    static const int types[] = {0, 0, 1, 0, 7, 0, 0, 0, 5};
    int type = tiling.rounds_to_tf32 ? 11 : types[tensor->element_bytes];
    int swizzle = tiling.swizzle_bytes == 128 ? 3 : tiling.swizzle_bytes / 32;
    if (tilec_is_empty(tensor)) return map; /* an empty temp: no map can describe it, and none is used */
    for (uint32_t i = 0; i < tiling.rank; i++) {
        int axis = tiling.axes[i];
        int64_t length = axis < 0 ? 1 : tensor->shape[axis];
        if (tiling.reach && 0 < i && i < tiling.rank - 1) {
            tilec_side side = tiling.sides[i - 1];
            int64_t last = side.lower + side.stride * (side.count - 1);
            /* The upper corner counts from the axis's end, so the map leaves out what no tap reaches. */
            length = tilec_min(length, last + 1 + tiling.reach);
            lower[i - 1] = side.lower, upper[i - 1] = (int)(last + 1 - length), steps[i] = (uint32_t)side.stride;
        }
        shape[i] = (uint64_t)length;
        if (i) strides[i - 1] = axis < 0 ? 16 : (uint64_t)tensor->strides[axis];
        span += (shape[i] - 1) * (i ? strides[i - 1] : (uint64_t)tensor->element_bytes);
    }
#if TILEC_USES_IM2COL
    if (tiling.reach)
        result = cuTensorMapEncodeIm2col(&map, type, tiling.rank, address, shape, strides, lower, upper, tiling.box[0],
                                         tiling.box[1], steps, 0, swizzle, TILEC_CU_PROMOTE_128_BYTES, 0);
    else
#endif
        result = cuTensorMapEncodeTiled(&map, type, tiling.rank, address, shape, strides, tiling.box, steps, 0, swizzle,
                                        TILEC_CU_PROMOTE_128_BYTES, 0);
    tilec_check(call, result, "encoding a tensor map");
    /* For 10.x, drivers up to 13.1 set a bit under which TMA sporadically faults on a small tensor. */
    if (call->major == 10 && span < 128 * 1024) map.words[1] &= ~((uint64_t)1 << 21);
    return map;
}

typedef struct {
    int entry;
    unsigned threads, shared_bytes;
    bool overlaps; /* it may start before the launch before has ended, and waits for that by itself */
    int argument_count;
} tilec_launch;

static void tilec_enqueue(tilec_call *call, tilec_launch launch, int64_t blocks, tilec_argument *arguments) {
    void *pointers[TILEC_MOST_ARGUMENTS] = {NULL};
    tilec_launch_attribute overlap;
    tilec_launch_config config = {
        {(unsigned)blocks, 1, 1}, {launch.threads, 1, 1}, launch.shared_bytes, call->stream, &overlap, launch.overlaps};
    if (call->status) return;
    memset(&overlap, 0, sizeof overlap);
    overlap.id = TILEC_CU_OVERLAPPING_LAUNCH, overlap.value.allowed = 1;
    for (int i = 0; i < launch.argument_count; i++) pointers[i] = &arguments[i];
    tilec_check(call, cuLaunchKernelEx(&config, call->functions[launch.entry], pointers, NULL), "launching the kernel");
}
