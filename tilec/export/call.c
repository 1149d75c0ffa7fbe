/* ---- One call, and how it fails ---- */

#include <math.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* A plan is generated: it may leave a helper or a value unused, or compare what cannot differ. */
#pragma GCC diagnostic ignored "-Wunused-function"
#pragma GCC diagnostic ignored "-Wunused-but-set-variable"
#pragma GCC diagnostic ignored "-Wtautological-compare"
#pragma GCC diagnostic ignored "-Wtype-limits"

#define TILEC_MOST_AXES 8

typedef struct {
    const char *name;
    uint64_t address; /* of the element at position 0 */
    int rank;
    int64_t element_bytes;
    bool is_written;
    int64_t shape[TILEC_MOST_AXES];
    int64_t strides[TILEC_MOST_AXES]; /* in bytes */
} tilec_tensor;

typedef struct {
    int64_t bytes, offset;
    int64_t first, last; /* the launches that use it, counted from 1; 0 if none does */
} tilec_temp_memory;

/* The first failure stays in `status`. Every later step is then harmless, so none needs a test after it. */
typedef struct {
    tilec_status status;
    tilec_tensor tensors[TILEC_MOST_TENSORS]; /* the parameters, then the temps */
    tilec_temp_memory temps[TILEC_MOST_TENSORS];
    int64_t launches; /* so far */
    int64_t sizes[TILEC_MOST_SIZES]; /* those that choose the variant */
    const void *numbers;             /* all sizes and scalars, for the plan */
    int major;                       /* of the GPU's compute capability */
    int64_t multiprocessors;
    struct CUstream_st *stream;
    void *const *functions; /* NULL while a plan is only checked and measured */
} tilec_call;

static __thread char tilec_message[1024];

__attribute__((format(printf, 3, 4))) static void
tilec_fail(tilec_call *call, tilec_status status, const char *format, ...) {
    va_list values;
    if (call->status) return;
    call->status = status;
    va_start(values, format);
    vsnprintf(tilec_message, sizeof tilec_message, format, values);
    va_end(values);
}

static void tilec_begin(tilec_call *call, const void *numbers) {
    memset(call, 0, sizeof *call);
    call->numbers = numbers;
}

static tilec_status tilec_end(const tilec_call *call) {
    if (!call->status) tilec_message[0] = 0;
    return call->status;
}

static const char *tilec_meaning(tilec_status status) {
    switch (status) {
    case TILEC_SUCCESS: return "success";
    case TILEC_ERROR_ARGUMENT: return "an argument is invalid";
    case TILEC_ERROR_REQUIREMENT: return "a requirement of the kernel does not hold";
    case TILEC_ERROR_OVERLAP: return "written memory overlaps";
    case TILEC_ERROR_NO_VARIANT: return "no exported variant takes these arguments";
    case TILEC_ERROR_WORKSPACE: return "the workspace is too small or misaligned";
    case TILEC_ERROR_NO_CONTEXT: return "the thread has no current CUDA context";
    case TILEC_ERROR_WRONG_GPU: return "the GPU or its driver cannot run this code";
    case TILEC_ERROR_DRIVER: return "the CUDA driver failed";
    }
    return "not a status of tilec";
}
