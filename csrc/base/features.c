/* Which instruction sets the processor has. */
#include "base/machine.h"

#if defined(__x86_64__)
#include <cpuid.h>

/* These built-ins also check that the operating system saves the registers. */
bool machine_has_avx2(void) {
    unsigned eax, ebx, ecx, edx;
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __get_cpuid(1, &eax, &ebx, &ecx, &edx) &&
           ecx & bit_F16C;
}

bool machine_has_avx512_vnni(void) {
    return machine_has_avx2() && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
           __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
}

bool machine_has_avx_vnni(void) {
    unsigned eax, ebx, ecx, edx;
    return machine_has_avx2() && __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && eax >> 4 & 1;
}
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>

bool machine_has_neon_dot(void) { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }
#elif defined(__aarch64__) && defined(__APPLE__)
bool machine_has_neon_dot(void) { return true; } /* every Mac with an Arm processor does */
#elif defined(__aarch64__)
bool machine_has_neon_dot(void) { return false; }
#endif
