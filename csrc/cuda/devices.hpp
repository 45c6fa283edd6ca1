// Finding GPUs, and what they can do.
#pragma once

#include "cuda/queue.hpp"

int count_gpus();
pyllm_gpu_description describe_gpu(int device);
void measure_ceilings(int device, double &bytes_per_second, double &operations_per_second);
