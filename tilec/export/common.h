#if defined(TILEC_EXPORT_VERSION) && TILEC_EXPORT_VERSION != 1
#error "this header and an earlier one were exported in different formats: export both with one tilec"
#endif

/* What all exported files of one version share. */
#ifndef TILEC_EXPORT_VERSION
#define TILEC_EXPORT_VERSION 1

/* After any error but TILEC_ERROR_DRIVER, nothing has been launched. */
typedef enum tilec_status {
    TILEC_SUCCESS = 0,
    TILEC_ERROR_ARGUMENT = 1,    /* a negative size, a null or misaligned pointer, a scalar out of range */
    TILEC_ERROR_REQUIREMENT = 2, /* a `require` of the kernel does not hold */
    TILEC_ERROR_OVERLAP = 3,     /* a written tensor or the workspace may overlap itself or another */
    TILEC_ERROR_NO_VARIANT = 4,  /* no variant in the file takes these sizes, strides and addresses */
    TILEC_ERROR_WORKSPACE = 5,   /* the workspace is too small, or not aligned to 16 bytes */
    TILEC_ERROR_NO_CONTEXT = 6,  /* the calling thread has no current CUDA context */
    TILEC_ERROR_WRONG_GPU = 7,   /* the context's GPU, or its driver, cannot run this code */
    TILEC_ERROR_DRIVER = 8       /* a call of the driver failed, or the host is out of memory */
} tilec_status;

struct CUstream_st; /* CUstream and cudaStream_t both point to this */

#endif
