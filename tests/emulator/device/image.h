// What this library can find out about its own code.
#pragma once

#include <cstdint>
#include <string>

#pragma GCC visibility push(hidden)
// The linker puts these around the library in memory.
extern "C" const char __ehdr_start[], _end[];

namespace emulator {

inline bool is_in_image(uintptr_t address) { return address >= uintptr_t(__ehdr_start) && address < uintptr_t(_end); }

// As addr2line takes it.
inline uintptr_t image_offset(const void *code) { return uintptr_t(code) - uintptr_t(__ehdr_start); }

std::string function_name(const void *entry);

// The most threads that a kernel's __launch_bounds__ allow, or 0 if it has none.
unsigned launch_bound(const void *entry);

} // namespace emulator
#pragma GCC visibility pop
