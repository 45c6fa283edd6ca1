#include "runtime/stream.h"

#include <algorithm>

using namespace emulator;

struct CUevent_st {
    int device;
    bool is_timed;
    std::optional<Mark> mark;
};

static auto &events = *new Handles<CUevent_st>("event", counters.events);
static int64_t kernels_end[MAX_DEVICES];

static Mark end_of(const Stream &stream) {
    const Timeline &timeline = *stream.timeline;
    return {stream.timeline, timeline.done + timeline.pending.size(), std::max(timeline.clock, counters.clock)};
}

static void run_up_to(const Mark &mark) {
    for (Timeline &timeline = *mark.timeline; timeline.done < mark.position;) {
        auto work = std::move(timeline.pending.front());
        timeline.pending.pop_front();
        timeline.done++;
        if (!recorded_fault())
            work();
    }
}

static void close_arenas() {
    for (int device = 0; device < MAX_DEVICES; device++)
        arenas[device].close();
}

static void wait_on_host(const Mark &mark) {
    run_up_to(mark);
    close_arenas();
    counters.clock = std::max(counters.clock, mark.time);
}

namespace emulator {

Handles<Stream> &streams = *new Handles<Stream>("stream", counters.streams);

void enqueue(Stream &stream, Engine engine, int64_t duration, std::function<void()> work) {
    int64_t end = end_of(stream).time + duration;
    if (engine == Engine::kernels) {
        end = kernels_end[stream.device] = std::max(end, kernels_end[stream.device] + duration);
        counters.busy[stream.device] += duration;
    }
    stream.timeline->clock = end;
    stream.timeline->pending.push_back(std::move(work));
}

void finish_device(int device) {
    for (Stream *stream : streams)
        if (stream->device == device)
            wait_on_host(end_of(*stream));
}

static void spoil(Capture &capture, const char *reason) {
    capture.is_invalidated = true;
    throw Refusal{cudaErrorStreamCaptureUnsupported, reason};
}

Stream &uncaptured(cudaStream_t stream) {
    if (streams[stream].capture)
        spoil(*stream->capture, "only kernels can be captured");
    return *stream;
}

void refuse_while_capturing() {
    for (Stream *stream : streams)
        if (stream->capture && stream->capture->owner == std::this_thread::get_id())
            spoil(*stream->capture, "a thread cannot allocate, free or synchronise while it captures");
}

} // namespace emulator

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags) {
    return call(Needs::health, [=] {
        REFUSE_UNLESS(flags <= cudaStreamNonBlocking, cudaErrorInvalidValue, "unknown flags %#x", flags);
        *stream = streams.add({current_device, std::make_shared<Timeline>()});
    });
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
    return call(Needs::release, [=] {
        run_up_to(end_of(streams[stream]));
        close_arenas();
        streams.remove(stream);
    });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    return call(Needs::health, [=] {
        refuse_while_capturing();
        counters.synchronisations++;
        wait_on_host(end_of(uncaptured(stream)));
    });
}

// The wait is for the event as it was last recorded before this call, and for nothing if it never was.
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
    return call(Needs::health, [=] {
        REFUSE_UNLESS(!flags, cudaErrorInvalidValue, "the flags must be 0");
        Timeline &timeline = *uncaptured(stream).timeline;
        if (auto mark = events[event].mark) {
            timeline.pending.push_back([=] { run_up_to(*mark); });
            timeline.clock = std::max(timeline.clock, mark->time);
        }
    });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
    return call(Needs::health, [=] {
        REFUSE_UNLESS(!(flags & ~cudaEventDisableTiming), cudaErrorInvalidValue, "unknown flags %#x", flags);
        *event = events.add({current_device, !(flags & cudaEventDisableTiming)});
    });
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    return call(Needs::release, [=] { events.remove(event); });
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    return call(Needs::health, [=] {
        REFUSE_UNLESS(events[event].device == uncaptured(stream).device, cudaErrorInvalidResourceHandle,
                      "an event of device %d cannot be recorded in a stream of device %d", event->device,
                      stream->device);
        event->mark = end_of(*stream);
    });
}

cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
    return call(Needs::health, [=] {
        for (cudaEvent_t event : {start, end}) {
            REFUSE_UNLESS(events[event].is_timed && event->mark, cudaErrorInvalidResourceHandle,
                          "both events must have timing, and have been recorded");
            REFUSE_UNLESS(event->mark->timeline->done >= event->mark->position, cudaErrorNotReady,
                          "nothing has waited for the event");
        }
        REFUSE_UNLESS(start->device == end->device, cudaErrorInvalidResourceHandle, "the events are of two devices");
        *milliseconds = (end->mark->time - start->mark->time) * 1e-6;
    });
}
