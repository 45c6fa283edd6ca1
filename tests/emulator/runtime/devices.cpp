// Finding and choosing devices.
#include "runtime/call.h"

using namespace emulator;

cudaError_t cudaDriverGetVersion(int *version) {
    return call(Needs::nothing, [=] { *version = settings.driver_version; });
}
cudaError_t cudaGetDeviceCount(int *count) {
    return call(Needs::driver, [=] { *count = settings.devices; });
}

cudaError_t cudaSetDevice(int device) {
    return call(Needs::driver, [=] {
        check_device(device);
        current_device = device;
    });
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int device) {
    return call(Needs::driver, [=] {
        check_device(device);
        *properties = {"Emulated GPU", int(settings.capability / 10), int(settings.capability % 10)};
    });
}

cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr attribute, int device) {
    return call(Needs::driver, [=] {
        check_device(device);
        REFUSE_UNLESS(attribute == cudaDevAttrMultiProcessorCount, cudaErrorInvalidValue,
                      "attribute %d is not emulated", attribute);
        *value = settings.multiprocessors;
    });
}
