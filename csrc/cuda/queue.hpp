// A stream on one GPU, with its memory and its transfers.
#pragma once

#include <cstring>
#include <memory>
#include <mutex>
#include <unordered_set>
#include <vector>

#include "cuda/core.hpp"

// Pinned memory that transfers pass through, so that they need not wait. It is all reused once the stream is idle.
class Staging {
  public:
    char *take(size_t bytes);
    void reuse();
    size_t taken() const;

  private:
    struct Unpin {
        void operator()(char *memory) const { tolerate(cudaFreeHost(memory)); }
    };
    struct Chunk {
        std::unique_ptr<char, Unpin> memory;
        size_t bytes, used;
    };
    std::vector<Chunk> chunks;
};

struct queue {
    explicit queue(int number);
    ~queue();

    // Python's collector can free a plan or a cache on any thread, even during a step.
    std::mutex mutex;
    const int device;

    // The calls below need this first.
    void make_current() const { check(cudaSetDevice(device - 1), "select a GPU"); }

    // For launching kernels.
    Target target();

    char *allocate(size_t bytes, const char *purpose, const char *advice);
    void release(char *memory);

    void upload(char *target, host_rows source);
    void download(host_rows target, const char *source);
    void copy(char *target, queue &from, const char *source, size_t bytes);
    void finish();

    Alarm alarm_for(const pyllm_tensor *node);

  private:
    struct Delivery {
        host_rows target;
        const char *staged;
    };

    Stream stream;
    Event event;
    int multiprocessors = 0;
    bool is_busy = false;
    std::unordered_set<char *> allocations;
    Staging staging;
    std::vector<Delivery> deliveries;
    int *alarm_flag = nullptr;
    std::vector<std::string> alarms; // by number, from 1

    void follow(queue &other);
};

// Device memory that is given back with its owner.
class Buffer {
  public:
    Buffer(queue &on, const char *what_for) : owner(on), purpose(what_for) {}
    Buffer(const Buffer &) = delete;
    Buffer &operator=(const Buffer &) = delete;
    ~Buffer() { owner.release(memory); }

    // If it has to grow, it moves and loses its contents.
    char *reserve(size_t bytes);

  private:
    queue &owner;
    const char *purpose;
    char *memory = nullptr;
    size_t capacity = 0;
};

// Arrays that are laid end to end on the host, to go to a GPU in one copy.
class Parcel {
  public:
    void clear() { bytes.clear(); }
    size_t size() const { return bytes.size(); }

    // Returns where they are in the parcel. With null `items`, they are zeros.
    template <typename Item> size_t add(const Item *items, size_t count) {
        size_t offset = round_up(bytes.size(), 16);
        bytes.resize(offset + count * sizeof(Item));
        if (items && count)
            memcpy(&bytes[offset], items, count * sizeof(Item));
        return offset;
    }

    template <typename Item> Item &at(size_t offset) { return reinterpret_cast<Item &>(bytes[offset]); }

    void send(queue &through, char *target) { through.upload(target, {bytes.data(), bytes.size(), 0, 1}); }

  private:
    std::vector<char> bytes;
};
