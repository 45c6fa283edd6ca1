/* What the processor and the operating system offer. */
#pragma once

#include "base/common.h"

/* Each exists only on its own architecture. */
bool machine_has_neon_dot(void);
bool machine_has_avx2(void);
bool machine_has_avx_vnni(void);
bool machine_has_avx512_vnni(void);

double monotonic_seconds(void);
