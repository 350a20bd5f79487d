/* Stands in for NVIDIA's driver below Triton's own launcher, and records the last launch.
 * Device 1 is an sm_80 and device 2 an sm_90. Device 0 is current, and nothing compiles for it. */

#include <stdint.h>
#include <string.h>

#include "cuda.h"

static int current;
int parameter_count, parameter_bytes[64]; /* set by the test, from the kernel's PTX */
uint64_t parameters[64], last_launch[3];

CUresult cuInit(unsigned flags) { return 0; }
CUresult cuDeviceGetCount(int *count) { return *count = 3, 0; }
CUresult cuDeviceGet(CUdevice *device, int index) { return *device = index, 0; }
CUresult cuCtxGetDevice(CUdevice *device) { return *device = current, 0; }
CUresult cuCtxGetCurrent(CUcontext *c) { return *c = (CUcontext)(intptr_t)(current + 1), 0; }
CUresult cuCtxSetCurrent(CUcontext c) { return current = (intptr_t)c - 1, 0; }
CUresult cuModuleUnload(CUmodule module) { return 0; }

CUresult cuDevicePrimaryCtxRetain(CUcontext *c, CUdevice device) {
    return *c = (CUcontext)(intptr_t)(device + 1), 0;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute name, CUdevice device) {
    *value = 48 * 1024;
    if (name == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) *value = device ? 7 + device : 0;
    if (name == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR) *value = 0;
    return 0;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    *module = (CUmodule)1;
    return memcmp(image, "\177ELF", 4) ? CUDA_ERROR_INVALID_IMAGE : 0;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    static intptr_t loaded;
    return *function = (CUfunction)++loaded, 0;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute name, CUfunction function) {
    return *value = 1024, 0;
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute name, CUdeviceptr pointer) {
    return *(CUdeviceptr *)value = pointer, 0;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction f, void **given, void **extra) {
    last_launch[0] = current;
    last_launch[1] = (uintptr_t)config->hStream;
    last_launch[2] = config->gridDimX;
    memset(parameters, 0, sizeof parameters);
    for (int i = 0; i < parameter_count; i++) memcpy(parameters + i, given[i], parameter_bytes[i]);
    return 0;
}
