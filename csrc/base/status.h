/* Reporting failures. */
#pragma once

#include "pyllm.h"

enum { LONGEST_MESSAGE = 512 };

/* Records the message for pyllm_last_error(). The CUDA library calls it too. */
PYLLM_API __attribute__((format(printf, 1, 2))) void pyllm_set_error(const char *format, ...);

#define FAIL(status, ...) (pyllm_set_error(__VA_ARGS__), (status))
#define FAIL_NO_MEMORY(what) FAIL(PYLLM_OUT_OF_MEMORY, "out of memory for %s", what)

/* Returns a failure to the caller. */
#define TRY(call)                    \
    do {                             \
        pyllm_status tried = (call); \
        if (tried != PYLLM_OK)       \
            return tried;            \
    } while (0)

/* Refuses the caller's arguments unless the condition holds. */
#define REQUIRE(condition, ...)                               \
    do {                                                      \
        if (!(condition))                                     \
            return FAIL(PYLLM_INVALID_ARGUMENT, __VA_ARGS__); \
    } while (0)
