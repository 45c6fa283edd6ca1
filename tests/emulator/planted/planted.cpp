#include "planted.h"

#include <map>
#include <string>

static std::map<std::string, Kernel> &kernels() {
    static std::map<std::string, Kernel> by_name;
    return by_name;
}

bool enlist(const char *name, Kernel kernel) { return kernels().emplace(name, kernel).second; }

template <int BYTES> struct Argument {
    char bytes[BYTES];
};

template <int BYTES> static __global__ void take(const __grid_constant__ Argument<BYTES>) {}

#pragma GCC visibility push(default)
extern "C" {

Kernel planted_kernel(const char *name) { return kernels()[name]; }

cudaError_t planted_launch(const cudaLaunchConfig_t *config, Kernel kernel, uint32_t *output, const uint32_t *input,
                           int option) {
    return cudaLaunchKernelEx(config, kernel, output, input, option);
}

cudaError_t planted_launch_with_large_argument(const cudaLaunchConfig_t *config, bool is_faulty) {
    return is_faulty ? cudaLaunchKernelEx(config, take<4097>, Argument<4097>{})
                     : cudaLaunchKernelEx(config, take<4096>, Argument<4096>{});
}
}
#pragma GCC visibility pop
