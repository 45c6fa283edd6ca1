// Finding and choosing devices.
#include "device/access.h"
#include "runtime/call.h"

using namespace emulator;

static bool is_peer_enabled[MAX_DEVICES][MAX_DEVICES];

cudaError_t cudaDriverGetVersion(int *version) {
    return call(Needs::nothing, [=] { *version = settings.driver_version; });
}
cudaError_t cudaRuntimeGetVersion(int *version) {
    return call(Needs::nothing, [=] { *version = CUDART_VERSION; });
}
cudaError_t cudaGetDeviceCount(int *count) {
    return call(Needs::driver, [=] { *count = settings.devices; });
}
cudaError_t cudaGetDevice(int *device) {
    return call(Needs::driver, [=] { *device = current_device; });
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
        *properties = {"Emulated GPU"};
        properties->uuid.bytes[15] = device + 1;
        properties->totalGlobalMem = settings.memory[device];
        properties->sharedMemPerBlock = DEFAULT_SHARED_BYTES;
        properties->sharedMemPerBlockOptin = MAX_SHARED_BYTES;
        properties->major = settings.capability / 10;
        properties->minor = settings.capability % 10;
        properties->multiProcessorCount = settings.multiprocessors;
    });
}

static int attribute_value(cudaDeviceAttr attribute) {
    switch (attribute) {
    case cudaDevAttrMultiProcessorCount: return settings.multiprocessors;
    case cudaDevAttrComputeCapabilityMajor: return settings.capability / 10;
    case cudaDevAttrComputeCapabilityMinor: return settings.capability % 10;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return MAX_SHARED_BYTES;
    }
    throw Refusal{cudaErrorInvalidValue, format("attribute %d is not emulated", attribute)};
}

cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr attribute, int device) {
    return call(Needs::driver, [=] {
        check_device(device);
        *value = attribute_value(attribute);
    });
}

cudaError_t cudaDeviceCanAccessPeer(int *can, int device, int peer) {
    return call(Needs::driver, [=] {
        check_device(device);
        check_device(peer);
        *can = settings.peer_access && device != peer;
    });
}

// Kernels still cannot touch the peer's memory, because they must also work on machines without peer access.
cudaError_t cudaDeviceEnablePeerAccess(int peer, unsigned flags) {
    return call(Needs::health, [=] {
        check_device(peer);
        REFUSE_UNLESS(!flags, cudaErrorInvalidValue, "the flags must be 0");
        REFUSE_UNLESS(peer != current_device, cudaErrorInvalidDevice, "device %d is not its own peer", peer);
        if (!settings.peer_access)
            throw Refusal{cudaErrorPeerAccessUnsupported, ""};
        if (std::exchange(is_peer_enabled[current_device][peer], true))
            throw Refusal{cudaErrorPeerAccessAlreadyEnabled, ""};
    });
}
