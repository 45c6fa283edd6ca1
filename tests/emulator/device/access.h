// What the running kernel may touch. The compiler has each of its loads and stores checked here, to the byte.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/kernels/ptx.cuh"

#pragma GCC visibility push(hidden)
namespace emulator {

// The least that any device from sm_80 to sm_120 allows.
constexpr size_t MAX_SHARED_BYTES = 99 << 10;
// Unless a kernel is given leave to have more.
constexpr size_t DEFAULT_SHARED_BYTES = 48 << 10;

extern size_t shared_bytes;

inline bool is_shared(const void *address, size_t bytes) {
    size_t offset = uintptr_t(address) - uintptr_t(shared_start);
    return offset < shared_bytes && bytes <= shared_bytes - offset;
}

// If the kernel `is_corrupted`, the floats that it stored are changed at its end.
void begin_accesses(int device, size_t shared, bool is_corrupted);
void end_accesses();

// For instructions that work in one address space, on as many bytes as they are aligned to. `code` is where they are.
void require_shared(const char *instruction, const void *address, size_t bytes, const void *code);
void require_global(const char *instruction, const void *address, size_t bytes, bool is_read, const void *code);

} // namespace emulator
#pragma GCC visibility pop
