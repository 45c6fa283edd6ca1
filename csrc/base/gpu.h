/* What the core asks of a GPU. The library that does it is loaded on demand, so that the core needs no driver. */
#pragma once

#include "base/common.h"
#include "pyllm.h"

struct kernel;
struct stage;
struct step;

/* Work for one GPU, which happens in order but later. Closing a queue frees all that it allocated. */
struct queue;
/* The stages of one plan on one GPU. */
struct program;

/* Rows in the host's memory. On a GPU, rows have no gaps. */
struct host_rows {
    char *data;
    size_t bytes, stride;
    int64_t count;
};

/* What a block of a GPU's threads may keep of the row that it works on. */
enum { GPU_SCRATCH_BYTES = 40 << 10 };

struct gpu_interface {
    pyllm_status (*count)(int *count);
    pyllm_status (*describe)(int device, pyllm_gpu_description *description);
    pyllm_status (*ceilings)(int device, double *bytes_per_second, double *operations_per_second);

    pyllm_status (*open)(int device, struct queue **queue);
    void (*close)(struct queue *queue);
    /* `purpose` and `advice` are for the message if it fails. */
    pyllm_status (*allocate)(struct queue *queue, size_t bytes, const char *purpose, const char *advice, char **memory);
    void (*release)(struct queue *queue, char *memory);

    /* The source of an upload can be reused at once. The target of a download is written by `finish`. A copy between
     * two queues comes in the order of both. */
    pyllm_status (*upload)(struct queue *queue, char *target, struct host_rows source);
    pyllm_status (*download)(struct queue *queue, struct host_rows target, const char *source);
    pyllm_status (*copy)(struct queue *to, char *target, struct queue *from, const char *source, size_t bytes);
    /* Waits for all the work so far, and reports what went wrong in it. */
    pyllm_status (*finish)(struct queue *queue);

    pyllm_status (*pack)(struct queue *queue, const pyllm_weight *weight, const char *data, char **packed);

    size_t (*workspace_bytes)(const struct kernel *kernel, int64_t max_rows);
    /* Takes those of a plan's stages that are on the queue's device. Their tensors must have their final addresses. */
    pyllm_status (*compile)(struct queue *queue, const struct stage *stages, int count, struct program **program);
    void (*discard)(struct program *program);
    pyllm_status (*begin_step)(struct program *program, const struct step *step);
    /* A stage that samples has to be run alone. */
    pyllm_status (*run)(struct program *program, int first_stage, int end_stage, const struct step *step);
};

/* The library, which is built together with the core, exports a function of this type as "pyllm_cuda_interface". */
typedef const struct gpu_interface *gpu_entry(void);

/* Not NULL once any queue is open. */
extern const struct gpu_interface *gpu;

/* The queues of a backend, by device. Each is opened when it is first asked for. */
struct queues {
    struct queue *on[PYLLM_MAX_DEVICES];
};

pyllm_status open_queue(struct queues *queues, int device);
void close_queues(struct queues *queues);

/* That there can be such a device, whether or not this machine has it. */
pyllm_status check_device(int device);

/* What an allocation costs: the driver gives a large one whole pages of 2 MB. */
INLINE size_t gpu_allocation_bytes(size_t bytes) { return round_up(bytes, bytes > 1 << 20 ? 2 << 20 : 512); }

#define EACH_DEVICE(device) for (int device = PYLLM_CPU; device < PYLLM_MAX_DEVICES; device++)
#define EACH_GPU(device) for (int device = PYLLM_CPU + 1; device < PYLLM_MAX_DEVICES; device++)
