// Kernels that the emulator's tests launch by name. They are ordinary CUDA, and all have one signature.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

// Where `option` is called `is_faulty`, it chooses between a planted mistake and its correct twin.
using Kernel = void (*)(uint32_t *output, const uint32_t *input, int option);

bool enlist(const char *name, Kernel kernel);

#define ENLIST(kernel) [[maybe_unused]] static const bool kernel##_is_enlisted = enlist(#kernel, kernel)
