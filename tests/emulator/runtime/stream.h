// Streams do their work as late as they can: only when something waits for it. A missing wait so gives a wrong result.
//
// They also keep a simulated clock, in nanoseconds, by which work starts as early as it can. That shows what overlaps.
#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <thread>
#include <vector>

#include "device/grid.h"
#include "runtime/call.h"

namespace emulator {

using Launches = std::vector<Launch>;

struct Timeline {
    std::deque<std::function<void()>> pending;
    uint64_t done = 0;
    int64_t clock = 0;
};

// All that was in a stream at some moment. It can outlive the stream.
struct Mark {
    std::shared_ptr<Timeline> timeline;
    uint64_t position;
    int64_t time;
};

struct Capture {
    std::thread::id owner;
    bool is_invalidated;
    Launches launches;
};

} // namespace emulator

struct CUstream_st {
    int device;
    std::shared_ptr<emulator::Timeline> timeline;
    std::optional<emulator::Capture> capture;
};

namespace emulator {

using Stream = CUstream_st;

extern Handles<Stream> &streams;

// A device runs one kernel at a time, but any number of copies beside it.
enum class Engine { kernels, copies };

void enqueue(Stream &stream, Engine engine, int64_t duration, std::function<void()> work);
void finish_device(int device);

// For what cannot be captured, and for what a thread cannot do at all while it captures. Both spoil the capture.
Stream &uncaptured(cudaStream_t stream);
void refuse_while_capturing();

} // namespace emulator
