#include "device/access.h"

#include <set>

#include "device/fault.h"
#include "device/fiber.h"
#include "device/grid.h"
#include "device/image.h"
#include "device/memory.h"

#define CALLER __builtin_return_address(0)

namespace emulator {

// The margins tell an overrun from a stray pointer. The start is aligned to 16 bytes and no more.
static constexpr size_t SHARED_MARGIN = 128 << 10;
alignas(32) static char shared_window[SHARED_MARGIN + 16 + MAX_SHARED_BYTES + SHARED_MARGIN];
char *const shared_start = shared_window + SHARED_MARGIN + 16;
size_t shared_bytes;

static int running_device;
static uintptr_t arena_start;
static const uint16_t *usable;
// How much of the arena takes the quick path. While stores are being noted, none does for them.
static size_t quick_loads, quick_stores;

static bool is_noting_stores;
static auto &stored_words = *new std::set<uint32_t *>;

void begin_accesses(int device, size_t shared, bool is_corrupted) {
    Arena &arena = arenas[device];
    arena.open();
    running_device = device;
    arena_start = uintptr_t(arena.start);
    usable = arena.usable;
    shared_bytes = shared;
    is_noting_stores = is_corrupted;
    quick_loads = arena.start ? Arena::BYTES : 0;
    quick_stores = is_corrupted ? 0 : quick_loads;
}

// Words that are unlike an ordinary float are spared, so that results go wrong but indexes do not.
void end_accesses() {
    for (uint32_t *word : stored_words)
        if (float size = fabsf(__uint_as_float(*word)); size > 0x1p-20f && size < 0x1p20f)
            *word ^= 1 << 22;
    stored_words.clear();
}

static bool is_near_shared(const void *address) {
    return uintptr_t(address) - uintptr_t(shared_window) < sizeof shared_window;
}

// A table that is __device__ on a GPU is among the library's constants here, and so are a kernel's arguments.
static bool is_constant(const void *address) { return is_in_image(uintptr_t(address)) && !is_near_shared(address); }

static std::string describe(const void *address) {
    if (is_near_shared(address))
        return format("at byte %td of %zu bytes of shared memory", (const char *)address - shared_start, shared_bytes);
    if (is_on_a_stack(uintptr_t(address)))
        return "in a thread's local memory";
    return is_constant(address) ? "in a static variable" : describe_address(address);
}

[[noreturn]] static void refuse(cudaError_t error, const char *what, const void *address, size_t bytes,
                                const void *code) {
    abort_kernel(error, format("%s of %zu bytes %s", what, bytes, describe(address).c_str()), code);
}

[[gnu::always_inline]] static inline bool is_usable(const void *address, size_t bytes, size_t quick_bytes) {
    size_t offset = uintptr_t(address) - arena_start;
    return offset < quick_bytes && offset % Arena::PAGE + bytes <= usable[offset / Arena::PAGE];
}

static bool reach_global(const void *address, size_t bytes) {
    return arenas[running_device].reach(address, bytes) || is_pinned(address, bytes);
}

[[gnu::noinline]] static void check_slowly(const void *address, size_t bytes, bool is_store, const void *code) {
    if (bytes && !reach_global(address, bytes))
        refuse(cudaErrorIllegalAddress, is_store ? "a write" : "a read", address, bytes, code);
    if (is_store && is_noting_stores)
        for (uintptr_t word = round_up(uintptr_t(address), 4); word + 4 <= uintptr_t(address) + bytes; word += 4)
            stored_words.insert(reinterpret_cast<uint32_t *>(word));
}

// The host code beside the kernels is compiled with these checks too, and is told apart by its stack.
[[gnu::always_inline]] static inline void check(const void *address, size_t bytes, bool is_store) {
    uintptr_t stack = uintptr_t(__builtin_dwarf_cfa());
    if ((uintptr_t(address) ^ stack) < STACK_BYTES || !is_on_a_stack(stack))
        return;
    if (is_usable(address, bytes, is_store ? quick_stores : quick_loads) || is_shared(address, bytes))
        return;
    if (is_store || !is_constant(address))
        check_slowly(address, bytes, is_store, CALLER);
}

static void require_aligned(const char *instruction, const void *address, size_t bytes, const void *code) {
    if (uintptr_t(address) & (bytes - 1))
        refuse(cudaErrorMisalignedAddress, format("a misaligned %s", instruction).c_str(), address, bytes, code);
}

void require_shared(const char *instruction, const void *address, size_t bytes, const void *code) {
    if (!is_shared(address, bytes))
        refuse(is_near_shared(address) ? cudaErrorIllegalAddress : cudaErrorInvalidAddressSpace, instruction, address,
               bytes, code);
    require_aligned(instruction, address, bytes, code);
}

void require_global(const char *instruction, const void *address, size_t bytes, bool is_read, const void *code) {
    if (is_read && !is_usable(address, bytes, quick_loads) && !is_constant(address) && !reach_global(address, bytes)) {
        bool is_elsewhere = is_near_shared(address) || is_on_a_stack(uintptr_t(address));
        refuse(is_elsewhere ? cudaErrorInvalidAddressSpace : cudaErrorIllegalAddress, instruction, address, bytes,
               code);
    }
    require_aligned(instruction, address, bytes, code);
}

uint32_t shared_offset(const void *pointer) {
    if (!is_near_shared(pointer))
        abort_kernel(cudaErrorInvalidAddressSpace, "the shared address of something " + describe(pointer), CALLER);
    return static_cast<const char *>(pointer) - shared_start;
}

void check_atomic(const void *address) {
    if (is_on_a_stack(uintptr_t(address)))
        abort_kernel(cudaErrorInvalidAddressSpace, "an atomic operation " + describe(address), CALLER);
}

// What GCC calls under -fsanitize=kernel-address and -fsanitize=alignment. Neither's own library is linked.
extern "C" {

#define CHECKS_OF(bytes)                                                               \
    void __asan_load##bytes##_noabort(void *address) { check(address, bytes, false); } \
    void __asan_store##bytes##_noabort(void *address) { check(address, bytes, true); }

CHECKS_OF(1)
CHECKS_OF(2)
CHECKS_OF(4)
CHECKS_OF(8)
CHECKS_OF(16)

void __asan_loadN_noabort(void *address, size_t bytes) { check(address, bytes, false); }
void __asan_storeN_noabort(void *address, size_t bytes) { check(address, bytes, true); }
void __asan_handle_no_return() {}
void __asan_before_dynamic_init(const void *) {}
void __asan_after_dynamic_init() {}

struct TypeMismatch {
    const char *file;
    uint32_t line, column;
    const void *type;
    uint8_t log_alignment;
};

void __ubsan_handle_type_mismatch_v1(const TypeMismatch *mismatch, const void *address) {
    if (is_running_a_kernel())
        abort_kernel(cudaErrorMisalignedAddress,
                     format("an access that must be aligned to %d bytes is %s (%s:%u)", 1 << mismatch->log_alignment,
                            describe(address).c_str(), mismatch->file, mismatch->line));
}

void *checked_memmove(void *target, const void *source, size_t bytes) {
    check(source, bytes, false);
    check(target, bytes, true);
    return memmove(target, source, bytes);
}

void *checked_memset(void *target, int value, size_t bytes) {
    check(target, bytes, true);
    return memset(target, value, bytes);
}
}

} // namespace emulator
