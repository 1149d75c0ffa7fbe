/* A softmax from C, with no Python and no CUDA runtime:
 *
 *     tilec compile examples/softmax.tile --emit c -o softmax.c
 *     cc -I. -I/usr/local/cuda/include examples/export/main.c softmax.c -lcuda -lm -pthread
 */

#include <cuda.h>
#include <stdio.h>

#include "softmax.h"

enum { ROWS = 2, COLUMNS = 3 };

int main(void) {
    float rows[ROWS][COLUMNS] = {{1, 2, 3}, {5, 5, 5}};
    CUdevice device;
    CUcontext context;
    CUdeviceptr x, y;
    tilec_status status;

    if (cuInit(0) || cuDeviceGet(&device, 0) || cuDevicePrimaryCtxRetain(&context, device) ||
        cuCtxSetCurrent(context) || cuMemAlloc(&x, sizeof rows) || cuMemAlloc(&y, sizeof rows) ||
        cuMemcpyHtoD(x, rows, sizeof rows)) {
        fputs("cannot set up the GPU\n", stderr);
        return 1;
    }
    /* The header says that this kernel needs no workspace. The last NULL is the default stream. */
    status = softmax_launch((const void *)x, (void *)y, ROWS, COLUMNS, NULL, 0, NULL);
    if (status != TILEC_SUCCESS) {
        fprintf(stderr, "%s: %s\n", softmax_status_string(status), softmax_last_error());
        return 1;
    }
    if (cuMemcpyDtoH(rows, y, sizeof rows)) {
        fputs("cannot fetch the result\n", stderr);
        return 1;
    }
    for (int i = 0; i < ROWS; i++) printf("%.3f %.3f %.3f\n", rows[i][0], rows[i][1], rows[i][2]);
    return 0;
}
