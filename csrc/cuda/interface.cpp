// The library's one entry point. No exception passes from here into the core.
#include <atomic>

#include "cuda/devices.hpp"
#include "cuda/program.hpp"
#include "cuda/weights.hpp"

namespace {

std::atomic<int64_t> starter; // the process that started the driver, if any did

// The driver's state does not survive a fork, and a child must not even free what it inherited.
bool is_forked() { return starter && starter != pyllm_process_id(); }

template <typename Action> pyllm_status attempt(Action act) noexcept {
    if (is_forked())
        return FAIL(PYLLM_DEVICE_ERROR, "CUDA cannot be used in a fork of a process that had used it; "
                                        "start workers with multiprocessing's \"spawn\" method");
    try {
        act();
        return PYLLM_OK;
    } catch (const Failure &failure) {
        return FAIL(failure.status, "%s", failure.message.c_str());
    } catch (const std::bad_alloc &) {
        return FAIL_NO_MEMORY("describing work to a GPU");
    } catch (const std::exception &error) {
        return FAIL(PYLLM_DEVICE_ERROR, "the CUDA library failed: %s", error.what());
    }
}

template <typename Action> pyllm_status attempt_on(queue *owner, Action act) noexcept {
    return attempt([&] {
        std::lock_guard lock(owner->mutex);
        owner->make_current();
        act();
    });
}

pyllm_status count(int *result) {
    return attempt([&] {
        *result = count_gpus();
        starter = pyllm_process_id();
    });
}

pyllm_status describe(int device, pyllm_gpu_description *result) {
    return attempt([&] { *result = describe_gpu(device); });
}

pyllm_status ceilings(int device, double *bytes, double *operations) {
    return attempt([&] { measure_ceilings(device, *bytes, *operations); });
}

pyllm_status open(int device, queue **result) {
    return attempt([&] { *result = new queue(device); });
}

void close_queue(queue *owner) {
    if (!is_forked())
        delete owner;
}

pyllm_status allocate(queue *owner, size_t bytes, const char *purpose, const char *advice, char **result) {
    return attempt_on(owner, [&] { *result = owner->allocate(bytes, purpose, advice); });
}

void release(queue *owner, char *memory) {
    if (is_forked())
        return;
    std::lock_guard lock(owner->mutex);
    owner->release(memory);
}

pyllm_status upload(queue *owner, char *target, host_rows source) {
    return attempt_on(owner, [&] { owner->upload(target, source); });
}

pyllm_status download(queue *owner, host_rows target, const char *source) {
    return attempt_on(owner, [&] { owner->download(target, source); });
}

pyllm_status copy(queue *to, char *target, queue *from, const char *source, size_t bytes) {
    if (to == from)
        return attempt_on(to, [&] { to->copy(target, *to, source, bytes); });
    return attempt([&] {
        std::scoped_lock lock(to->mutex, from->mutex);
        to->copy(target, *from, source, bytes);
    });
}

pyllm_status finish(queue *owner) {
    return attempt([&] {
        std::lock_guard lock(owner->mutex);
        owner->finish();
    });
}

pyllm_status pack(queue *owner, const pyllm_weight *weight, const char *data, char **result) {
    return attempt_on(owner, [&] { *result = pack_weight(*owner, *weight, data); });
}

pyllm_status compile(queue *owner, const stage *stages, int stage_count, program **result) {
    return attempt_on(owner, [&] { *result = new program(*owner, stages, stage_count); });
}

void discard(program *compiled) {
    if (is_forked())
        return;
    std::lock_guard lock(compiled->owner.mutex);
    delete compiled;
}

pyllm_status begin_step(program *compiled, const step *host) {
    return attempt_on(&compiled->owner, [&] { compiled->begin_step(*host); });
}

pyllm_status run(program *compiled, int first_stage, int end_stage, const step *host) {
    return attempt_on(&compiled->owner, [&] { compiled->run(first_stage, end_stage, *host); });
}

const gpu_interface INTERFACE = {count,           describe, ceilings, open,       close_queue, allocate,
                                 release,         upload,   download, copy,       finish,      pack,
                                 workspace_bytes, compile,  discard,  begin_step, run};

} // namespace

extern "C" PYLLM_API const gpu_interface *pyllm_cuda_interface() { return &INTERFACE; }
