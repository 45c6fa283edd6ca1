/* What the processor and the operating system offer. */
#pragma once

#include "base/common.h"

bool machine_has_avx2(void);
bool machine_has_avx512_vnni(void);

double monotonic_seconds(void);
