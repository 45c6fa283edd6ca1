"""The GPUs that tests use: the emulator's two, or with PYLLM_TEST_GPU=1 the machine's own."""

import os

from pyllm._graph import gpu_count

ON_HARDWARE = bool(os.environ.get("PYLLM_TEST_GPU"))
GPUS = list(range(1, gpu_count() + 1))
