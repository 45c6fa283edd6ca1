// Stands in for the CUDA toolkit's header, so that kernels and their host code compile unchanged for the CPU.
#pragma once

#include "emulator/intrinsics.h"
#include "emulator/language.h"
#include "emulator/runtime_api.h"
