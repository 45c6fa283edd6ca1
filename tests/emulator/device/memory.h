// The memory of the devices, and the host's pinned memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <string>

#pragma GCC visibility push(hidden)
namespace emulator {

constexpr int MAX_DEVICES = 16;
// Bytes of this make a NaN in every format of floats, and a wild index or pointer.
constexpr int POISON = 0xFF;

constexpr size_t round_up(size_t value, size_t unit) { return (value + unit - 1) / unit * unit; }

// Address space that costs nothing until it is touched.
char *reserve(size_t bytes, int protection);
void protect(char *start, size_t bytes, int protection);

// The address space of one device. The host can only touch it between `open` and `close`.
class Arena {
  public:
    static constexpr size_t BYTES = size_t(256) << 30, PAGE = 4096;

    char *start = nullptr;
    // How many of each page's bytes can be used without asking `reach`. None, until the page has been poisoned.
    uint16_t *usable = nullptr;
    size_t bytes_in_use = 0;

    // What a driver takes for an allocation.
    static size_t cost(size_t bytes) { return round_up(bytes, bytes > 1 << 20 ? 2 << 20 : 512); }

    char *allocate(size_t bytes);
    bool release(const void *memory);

    bool spans(const void *address) const { return start && uintptr_t(address) - uintptr_t(start) < BYTES; }
    // Whether all these bytes are in one live allocation.
    bool holds(const void *address, size_t bytes) const;
    // The same, and if so they are ready for use.
    bool reach(const void *address, size_t bytes);
    std::string describe(const void *address) const;

    void open();
    void close();
    // Lets a stray access by the host go on, until `seal`. A signal handler can call this.
    void breach(const void *address);
    void seal();

  private:
    struct Allocation {
        size_t bytes;
        bool is_freed;
    };

    std::map<size_t, Allocation> allocations; // by offset
    std::deque<size_t> quarantine;
    size_t open_bytes = 0;
};

// Never destroyed, like all of the emulator's state: the backend may free things as the process exits.
extern Arena *const arenas;

// -1 if the address is no device's.
int device_of(const void *address);

char *allocate_pinned(size_t bytes);
bool release_pinned(void *memory);
bool is_pinned(const void *address, size_t bytes);
size_t pinned_bytes();

// Such as "at byte 64 of an allocation of 64 bytes on device 0".
std::string describe_address(const void *address);

} // namespace emulator
#pragma GCC visibility pop
