#include "cuda/queue.hpp"

#include <algorithm>
#include <utility>

// Steps that do not wait for the GPU could otherwise pin memory without end.
constexpr size_t MOST_STAGED_BYTES = 128 << 20;

static size_t power_of_two_from(size_t bytes) {
    size_t power = 1;
    while (power < bytes)
        power *= 2;
    return power;
}

static std::string megabytes(size_t bytes) { return std::to_string(divide_up(bytes, 1000000)) + " MB"; }

char *Staging::take(size_t bytes) {
    bytes = round_up(bytes, CACHE_LINE);
    auto chunk =
        std::find_if(chunks.begin(), chunks.end(), [&](const Chunk &each) { return each.bytes - each.used >= bytes; });
    if (chunk == chunks.end()) {
        size_t size = power_of_two_from(larger(bytes, 1 << 20));
        void *memory;
        check(cudaMallocHost(&memory, size), ("pin " + megabytes(size) + " of the host's memory").c_str());
        chunk = chunks.insert(chunk, Chunk{std::unique_ptr<char, Unpin>(static_cast<char *>(memory)), size, 0});
    }
    return chunk->memory.get() + std::exchange(chunk->used, chunk->used + bytes);
}

void Staging::reuse() {
    auto is_oversized = [](const Chunk &chunk) { return chunk.bytes > MOST_STAGED_BYTES && !chunk.used; };
    chunks.erase(std::remove_if(chunks.begin(), chunks.end(), is_oversized), chunks.end());
    for (Chunk &chunk : chunks)
        chunk.used = 0;
}

size_t Staging::taken() const {
    size_t bytes = 0;
    for (const Chunk &chunk : chunks)
        bytes += chunk.used;
    return bytes;
}

queue::queue(int number) : device(number) {
    make_current();
    check(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, device - 1), "describe a GPU");
    check(cudaStreamCreateWithFlags(&stream.handle, cudaStreamNonBlocking), "create a stream");
    check(cudaEventCreateWithFlags(&event.handle, cudaEventDisableTiming), "create an event");
}

queue::~queue() {
    tolerate(cudaSetDevice(device - 1));
    tolerate(cudaStreamSynchronize(stream));
    for (char *memory : allocations)
        tolerate(cudaFree(memory));
}

Target queue::target() {
    is_busy = true;
    return {stream, multiprocessors};
}

char *queue::allocate(size_t bytes, const char *purpose, const char *advice) {
    make_current();
    void *memory;
    cudaError_t error = cudaMalloc(&memory, bytes);
    if (error == cudaErrorMemoryAllocation) {
        tolerate(error);
        size_t free, total;
        check(cudaMemGetInfo(&free, &total), "measure free memory");
        throw Failure{PYLLM_OUT_OF_MEMORY, "cuda:" + std::to_string(device - 1) +
                                               " is out of memory: " + megabytes(bytes) + " are needed for " + purpose +
                                               ", and " + std::to_string(free / 1000000) + " of its " +
                                               megabytes(total) + " are free; " + advice};
    }
    check(error, "allocate memory");
    return *allocations.insert(static_cast<char *>(memory)).first;
}

void queue::release(char *memory) {
    if (!allocations.erase(memory))
        return;
    tolerate(cudaSetDevice(device - 1));
    if (is_busy)
        tolerate(cudaStreamSynchronize(stream));
    tolerate(cudaFree(memory));
}

void queue::upload(char *target, host_rows source) {
    size_t bytes = source.count * source.bytes;
    if (bytes == 0)
        return;
    if (staging.taken() > MOST_STAGED_BYTES)
        finish();
    is_busy = true;
    char *staged = staging.take(bytes);
    for (int64_t row = 0; row < source.count; row++)
        memcpy(staged + row * source.bytes, source.data + row * source.stride, source.bytes);
    check(cudaMemcpyAsync(target, staged, bytes, cudaMemcpyHostToDevice, stream), "copy to a GPU");
}

void queue::download(host_rows target, const char *source) {
    is_busy = true;
    char *staged = staging.take(target.count * target.bytes);
    check(cudaMemcpyAsync(staged, source, target.count * target.bytes, cudaMemcpyDeviceToHost, stream),
          "copy from a GPU");
    deliveries.push_back({target, staged});
}

// Makes this queue's later work wait for the other's earlier work.
void queue::follow(queue &other) {
    other.make_current();
    check(cudaEventRecord(other.event, other.stream), "record an event");
    make_current();
    check(cudaStreamWaitEvent(stream, other.event, 0), "wait for an event");
    is_busy = true;
}

void queue::copy(char *target, queue &from, const char *source, size_t bytes) {
    if (&from == this)
        return check(cudaMemcpyAsync(target, source, bytes, cudaMemcpyDeviceToDevice, this->target().stream),
                     "copy within a GPU");
    follow(from);
    check(cudaMemcpyPeerAsync(target, device - 1, source, from.device - 1, bytes, stream), "copy between GPUs");
    from.follow(*this);
}

void queue::finish() {
    if (!is_busy)
        return;
    // Whatever fails below, the targets of these may be gone by the next call.
    struct Forget {
        std::vector<Delivery> &all;
        ~Forget() { all.clear(); }
    } forget{deliveries};
    make_current();
    int alarm = 0;
    if (alarm_flag)
        download({reinterpret_cast<char *>(&alarm), sizeof alarm, 0, 1}, reinterpret_cast<char *>(alarm_flag));
    check(cudaStreamSynchronize(stream), "finish its work");
    for (const auto &[rows, staged] : deliveries)
        for (int64_t row = 0; row < rows.count; row++)
            memcpy(rows.data + row * rows.stride, staged + row * rows.bytes, rows.bytes);
    staging.reuse();
    is_busy = false;
    if (alarm) {
        check(cudaMemsetAsync(alarm_flag, 0, sizeof alarm, stream), "clear memory");
        throw Failure{PYLLM_INVALID_ARGUMENT, alarms.at(alarm - 1)};
    }
}

Alarm queue::alarm_for(const pyllm_tensor *node) {
    if (!alarm_flag) {
        char *memory = allocate(sizeof(int), "a flag", "put fewer layers on it");
        check(cudaMemsetAsync(memory, 0, sizeof(int), stream), "clear memory");
        alarm_flag = reinterpret_cast<int *>(memory);
    }
    std::string message = pyllm_describe_bad_index(node).text;
    auto known = std::find(alarms.begin(), alarms.end(), message);
    if (known == alarms.end())
        known = alarms.insert(known, message);
    return {alarm_flag, int(known - alarms.begin()) + 1};
}

char *Buffer::reserve(size_t bytes) {
    if (bytes > capacity) {
        owner.release(std::exchange(memory, nullptr));
        capacity = 0;
        size_t grown = power_of_two_from(larger(bytes, 4096));
        memory = owner.allocate(grown, purpose, "lower batch_size, or put fewer layers on it");
        capacity = grown;
    }
    return memory;
}
