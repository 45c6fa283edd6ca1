// Takes a weight to a GPU, into the layout of quant/segment.h.
#pragma once

#include "cuda/queue.hpp"

char *pack_weight(queue &owner, const pyllm_weight &weight, const char *data);
