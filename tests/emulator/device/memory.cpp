#include "device/memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <system_error>

#include "device/fault.h"

namespace emulator {

// Between allocations, so that an overrun does not land in the next one. No system's pages are larger.
static constexpr size_t GAP = 64 << 10;
// Protecting memory takes time for each page, and happens twice for each synchronisation.
static constexpr size_t HUGE_PAGE = 2 << 20;
// The addresses of the latest freed allocations are not reused, so that a stale pointer is caught.
static constexpr size_t QUARANTINE_COUNT = 16, LARGEST_QUARANTINED = 1 << 30;

Arena *const arenas = new Arena[MAX_DEVICES];
static auto &pinned = *new std::map<uintptr_t, size_t>;

static char *try_to_reserve(size_t bytes, int protection) {
    void *start = mmap(nullptr, bytes, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return start == MAP_FAILED ? nullptr : static_cast<char *>(start);
}

char *reserve(size_t bytes, int protection) {
    if (char *start = try_to_reserve(bytes, protection))
        return start;
    throw std::system_error(errno, std::generic_category(), "the emulator cannot reserve address space");
}

void protect(char *start, size_t bytes, int protection) {
    if (mprotect(start, bytes, protection))
        throw std::system_error(errno, std::generic_category(), "the emulator cannot protect memory");
}

char *Arena::allocate(size_t bytes) {
    if (!start) {
        usable = reinterpret_cast<uint16_t *>(reserve(BYTES / PAGE * sizeof *usable, PROT_READ | PROT_WRITE));
        start = reinterpret_cast<char *>(round_up(uintptr_t(reserve(BYTES + HUGE_PAGE, PROT_NONE)), HUGE_PAGE));
        madvise(start, BYTES, MADV_HUGEPAGE);
        catch_signals();
    }
    size_t offset = GAP;
    for (auto &[taken, allocation] : allocations) {
        if (offset + bytes + GAP <= taken)
            break;
        offset = taken + round_up(allocation.bytes, GAP) + GAP;
    }
    if (offset + bytes + GAP > BYTES)
        return nullptr;
    allocations[offset] = {bytes, false};
    bytes_in_use += cost(bytes);
    return start + offset;
}

bool Arena::release(const void *memory) {
    auto found = allocations.find(static_cast<const char *>(memory) - start);
    if (found == allocations.end() || found->second.is_freed)
        return false;
    size_t offset = found->first, bytes = found->second.bytes;
    found->second.is_freed = true;
    bytes_in_use -= cost(bytes);
    std::fill_n(usable + offset / PAGE, round_up(bytes, PAGE) / PAGE, 0);
    if (size_t first = round_up(offset, HUGE_PAGE), end = (offset + bytes) / HUGE_PAGE * HUGE_PAGE; first < end)
        madvise(start + first, end - first, MADV_DONTNEED);

    if (bytes > LARGEST_QUARANTINED)
        allocations.erase(found);
    else
        quarantine.push_back(offset);
    if (quarantine.size() > QUARANTINE_COUNT) {
        allocations.erase(quarantine.front());
        quarantine.pop_front();
    }
    return true;
}

bool Arena::holds(const void *address, size_t bytes) const {
    size_t offset = uintptr_t(address) - uintptr_t(start);
    auto next = allocations.upper_bound(offset);
    if (next == allocations.begin())
        return false;
    auto &[first, allocation] = *std::prev(next);
    return !allocation.is_freed && bytes <= allocation.bytes && offset - first <= allocation.bytes - bytes;
}

bool Arena::reach(const void *address, size_t bytes) {
    if (!holds(address, bytes))
        return false;
    open();
    size_t offset = static_cast<const char *>(address) - start;
    auto &[first, allocation] = *std::prev(allocations.upper_bound(offset));
    for (size_t page = offset / PAGE; page * PAGE < offset + bytes; page++) {
        if (!usable[page]) {
            usable[page] = std::min(PAGE, first + allocation.bytes - page * PAGE);
            memset(start + page * PAGE, POISON, usable[page]);
        }
    }
    return true;
}

std::string Arena::describe(const void *address) const {
    size_t offset = static_cast<const char *>(address) - start;
    auto next = allocations.upper_bound(offset + GAP / 2);
    if (next == allocations.begin())
        return "in no allocation";
    auto &[first, allocation] = *std::prev(next);
    return format("at byte %td of %s allocation of %zu bytes", ptrdiff_t(offset - first),
                  allocation.is_freed ? "a freed" : "an", allocation.bytes);
}

void Arena::open() {
    if (open_bytes || allocations.empty())
        return;
    auto &[offset, last] = *allocations.rbegin();
    open_bytes = round_up(offset + last.bytes, HUGE_PAGE);
    protect(start, open_bytes, PROT_READ | PROT_WRITE);
}

void Arena::close() {
    if (open_bytes)
        protect(start, open_bytes, PROT_NONE);
    open_bytes = 0;
}

void Arena::breach(const void *address) {
    protect(start + (static_cast<const char *>(address) - start) / GAP * GAP, GAP, PROT_READ | PROT_WRITE);
}

void Arena::seal() {
    if (start)
        protect(start, BYTES, PROT_NONE);
}

int device_of(const void *address) {
    for (int device = 0; device < MAX_DEVICES; device++)
        if (arenas[device].spans(address))
            return device;
    return -1;
}

char *allocate_pinned(size_t bytes) {
    char *memory = try_to_reserve(bytes, PROT_READ | PROT_WRITE);
    if (memory) {
        // Only the start, so that a large buffer stays as cheap as the part of it that is used.
        memset(memory, POISON, std::min(bytes, GAP));
        pinned[uintptr_t(memory)] = bytes;
    }
    return memory;
}

bool release_pinned(void *memory) {
    auto found = pinned.extract(uintptr_t(memory));
    if (found)
        munmap(memory, found.mapped());
    return bool(found);
}

bool is_pinned(const void *address, size_t bytes) {
    auto next = pinned.upper_bound(uintptr_t(address));
    if (next == pinned.begin())
        return false;
    auto [first, size] = *std::prev(next);
    return bytes <= size && uintptr_t(address) - first <= size - bytes;
}

size_t pinned_bytes() {
    size_t total = 0;
    for (auto [first, bytes] : pinned)
        total += bytes;
    return total;
}

std::string describe_address(const void *address) {
    if (int device = device_of(address); device >= 0)
        return arenas[device].describe(address) + format(" on device %d", device);
    if (is_pinned(address, 1)) {
        auto [first, bytes] = *std::prev(pinned.upper_bound(uintptr_t(address)));
        return format("at byte %zu of %zu bytes of pinned memory", uintptr_t(address) - first, bytes);
    }
    return format("at %p, which is neither a device's memory nor pinned", address);
}

} // namespace emulator
