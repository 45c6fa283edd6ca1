/* What the processor and the operating system offer. */
#pragma once

#include "base/common.h"
#include "pyllm.h"

/* Each exists only on its own architecture. */
bool machine_has_neon_dot(void);
bool machine_has_avx2(void);
bool machine_has_avx_vnni(void);
bool machine_has_avx512_vnni(void);

double monotonic_seconds(void);
PYLLM_API int64_t pyllm_process_id(void); /* for the CUDA library */

/* As a shell would match a file's name. */
bool matches_pattern(const char *name, const char *pattern);
