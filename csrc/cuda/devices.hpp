// Finding GPUs, measuring them, and giving them weights.
#pragma once

#include "cuda/queue.hpp"

int count_gpus();
pyllm_gpu_description describe_gpu(int device);
void measure_ceilings(int device, double &bytes_per_second, double &operations_per_second);
char *pack_weight(queue &owner, const pyllm_weight &weight, const char *data);
