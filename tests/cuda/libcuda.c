/* Stands in for a CUDA 12.8 driver below Triton's own launcher, and records the last launch.
 * A context is its device's index plus 1. Device 0 is current. */

#include <stdint.h>
#include <string.h>

#include "cuda.h"

static int stack[8];
int depth;
int parameter_count, parameter_bytes[64]; /* set by the test, from the kernel's PTX */
uint64_t parameters[64], last_launch[4];

CUresult cuDriverGetVersion(int *version) { return *version = 12080, 0; }
CUresult cuDeviceGet(CUdevice *device, int index) { return *device = index, 0; }
CUresult cuCtxGetCurrent(CUcontext *c) { return *c = (CUcontext)(intptr_t)(stack[depth] + 1), 0; }
CUresult cuCtxPushCurrent(CUcontext c) { return stack[++depth] = (intptr_t)c - 1, 0; }
CUresult cuCtxPopCurrent(CUcontext *c) { return cuCtxGetCurrent(c), depth--, 0; }
CUresult cuModuleUnload(CUmodule module) { return 0; }

CUresult cuDevicePrimaryCtxRetain(CUcontext *c, CUdevice device) {
    return *c = (CUcontext)(intptr_t)(device + 1), 0;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute name, CUdevice device) {
    return *value = 48 * 1024, 0;
}

/* CUDA 12's ptxas writes ELF ABI version 7 for these GPUs, and CUDA 13's version 8. */
CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    *module = (CUmodule)1;
    int loadable = !memcmp(image, "\177ELF", 4) && ((const char *)image)[8] == 7;
    return loadable ? 0 : CUDA_ERROR_INVALID_IMAGE;
}

/* A function's handle is new, and ends in the device that it was loaded onto. */
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    static intptr_t loaded;
    return *function = (CUfunction)(++loaded * 8 + stack[depth]), 0;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute name, CUfunction function) {
    return *value = 1024, 0;
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute name, CUdeviceptr pointer) {
    return *(CUdeviceptr *)value = pointer, 0;
}

CUresult cuGetErrorString(CUresult code, const char **text) { return *text = "refused", 0; }

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction f, void **given, void **extra) {
    if ((intptr_t)f % 8 != stack[depth]) return CUDA_ERROR_INVALID_HANDLE;
    last_launch[0] = stack[depth];
    last_launch[1] = (uintptr_t)config->hStream;
    last_launch[2] = config->gridDimX;
    last_launch[3] = config->blockDimX;
    memset(parameters, 0, sizeof parameters);
    for (int i = 0; i < parameter_count; i++) memcpy(parameters + i, given[i], parameter_bytes[i]);
    return 0;
}
