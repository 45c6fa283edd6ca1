#include "base/gpu.h"

#include <dlfcn.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/status.h"

const struct gpu_interface *gpu;
static char why_not_loaded[LONGEST_MESSAGE];

static void load(void) {
    char beside[PATH_MAX] = "";
    const char *path = getenv("PYLLM_CUDA_LIBRARY"), *slash;
    Dl_info own;
    if (!path || !*path) {
        if (dladdr(why_not_loaded, &own) && (slash = strrchr(own.dli_fname, '/')))
            snprintf(beside, sizeof beside, "%.*s/libpyllm_cuda.so", (int)(slash - own.dli_fname), own.dli_fname);
        if (access(path = beside, F_OK)) {
            strcpy(why_not_loaded, "pyllm was built without CUDA; `pyllm doctor` says why");
            return;
        }
    }
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL), *entry;
    if (library && (entry = dlsym(library, "pyllm_cuda_interface")))
        gpu = ((gpu_entry *)entry)();
    else
        snprintf(why_not_loaded, sizeof why_not_loaded, "pyllm's CUDA library cannot be loaded: %s", dlerror());
}

pyllm_status pyllm_gpu_count(int *count) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    if (!gpu)
        return FAIL(PYLLM_DEVICE_ERROR, "%s", why_not_loaded);
    TRY(gpu->count(count));
    *count = smaller(*count, PYLLM_MAX_DEVICES - 1);
    return PYLLM_OK;
}

pyllm_status check_device(int device) {
    REQUIRE(device >= 0 && device < PYLLM_MAX_DEVICES, "devices are numbered from 0 to %d, not %d",
            PYLLM_MAX_DEVICES - 1, device);
    return PYLLM_OK;
}

static pyllm_status check_gpu(int device) {
    int count;
    REQUIRE(device > PYLLM_CPU, "device %d is not a GPU", device);
    TRY(pyllm_gpu_count(&count));
    if (device > count)
        return FAIL(PYLLM_DEVICE_ERROR, "there is no cuda:%d: the last GPU is cuda:%d", device - 1, count - 1);
    return PYLLM_OK;
}

pyllm_status pyllm_gpu_describe(int device, pyllm_gpu_description *description) {
    TRY(check_gpu(device));
    return gpu->describe(device, description);
}

pyllm_status pyllm_gpu_ceilings(int device, double *bytes_per_second, double *operations_per_second) {
    TRY(check_gpu(device));
    return gpu->ceilings(device, bytes_per_second, operations_per_second);
}

pyllm_status open_queue(struct queues *queues, int device) {
    if (queues->on[device])
        return PYLLM_OK;
    TRY(check_gpu(device));
    return gpu->open(device, &queues->on[device]);
}

void close_queues(struct queues *queues) {
    EACH_GPU(device) {
        if (queues->on[device])
            gpu->close(queues->on[device]);
    }
}
