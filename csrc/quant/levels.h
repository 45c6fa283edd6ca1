/* The codes of formats whose four bits do not count in even steps: constants of GGUF (the ggml authors), and of the OCP
 * Microscaling formats. */
#pragma once

#include "base/common.h"

/* The four bits are a float, and a code is twice its value, plus 12. */
TABLE uint8_t FP4_CODES[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

TABLE uint8_t IQ4_CODES[16] = {1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241};

/* Three bits are the rank of a magnitude in a codebook's entry, and the fourth is a sign. In IQ1, the ranks stand for
 * -1, 0 and 1, and the sign is that of an eighth that is added. */
TABLE uint8_t IQ1_CODES[16] = {2, 10, 18, 0, 0, 0, 0, 0, 0, 8, 16};
TABLE uint8_t IQ2_CODES[16] = {51, 68, 86, 0, 0, 0, 0, 0, 35, 18, 0};
TABLE uint8_t IQ3_XXS_CODES[16] = {33, 37, 41, 45, 49, 53, 57, 62, 29, 25, 21, 17, 13, 9, 5, 0};
TABLE uint8_t IQ3_S_CODES[16] = {16, 18, 20, 22, 24, 26, 28, 30, 14, 12, 10, 8, 6, 4, 2, 0};
