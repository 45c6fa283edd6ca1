/* The primitives in plain C, for any processor. This file also defines what every instruction set must supply. */
#pragma once

#include "quant/half.h"

enum { LANES = 4, VECTOR_REGISTERS = 16, DOT_TAKES_SIGNED_CODES = false };

#include "cpu/isa/types.h"

typedef int16_t shorts __attribute__((vector_size(4 * LANES)));
typedef uint16_t unsigned_shorts __attribute__((vector_size(4 * LANES)));

#define EACH_LANE(lane, count) for (int lane = 0; lane < (count); lane++)

/* Has a vector computed here and now, in a register. Left alone, compilers reorder long chains of sums and reload
 * operands, and the inner loops run out of registers. */
#if defined(__x86_64__)
#define PIN(vector) __asm__ volatile("" : "+x"(vector))
#elif defined(__aarch64__)
#define PIN(vector) __asm__ volatile("" : "+w"(vector))
#else
#define PIN(vector) __asm__ volatile("" : "+m"(vector))
#endif

/* Fused where the processor can. Either way it rounds alike wherever it is used. */
INLINE reals multiply_add(reals a, reals b, reals c) { return a * b + c; }

/* These give `b` if either is NaN. */
INLINE reals maximum(reals a, reals b) { return (reals)(((integers)a & (a > b)) | ((integers)b & ~(a > b))); }
INLINE reals minimum(reals a, reals b) { return (reals)(((integers)a & (a < b)) | ((integers)b & ~(a < b))); }
INLINE integers maximum_integers(integers a, integers b) { return (a & (a > b)) | (b & ~(a > b)); }

/* The first `count` lanes, at least one and not all. The other lanes load as zeros, and their memory is not touched. */
INLINE reals load_first(const float *source, int count) {
    reals result = {0};
    EACH_LANE(lane, count) { result[lane] = source[lane]; }
    return result;
}

INLINE void store_first(float *target, reals values, int count) {
    EACH_LANE(lane, count) { target[lane] = values[lane]; }
}

/* The 16-bit float in the low half of each word. */
INLINE reals low_half(words halves) {
    words magnitude = (halves & 0x7fff) << 13, sign = (halves & 0x8000) << 16;
    words not_finite = (words)((integers)magnitude >= 0x7c00 << 13) & 0x7f800000;
    return (reals)((words)((reals)magnitude * 0x1p112f) | not_finite | sign);
}

INLINE reals high_half(words halves) { return low_half(halves >> 16); }

INLINE reals load_halves(const void *source) {
    uint16_t halves __attribute__((vector_size(2 * LANES)));
    memcpy(&halves, source, sizeof halves);
    return low_half(__builtin_convertvector(halves, words));
}

INLINE void store_halves(uint16_t *target, reals values) {
    EACH_LANE(lane, LANES) { target[lane] = half_from_float(values[lane]); }
}

/* Stores lanes that are within -127 to 127 as bytes. */
INLINE void store_bytes(int8_t *target, integers values) {
    EACH_LANE(lane, LANES) { target[lane] = values[lane]; }
}

/* One unsigned byte into each lane. */
INLINE words load_bytes(const void *source) {
    uint8_t bytes __attribute__((vector_size(LANES)));
    memcpy(&bytes, source, sizeof bytes);
    return __builtin_convertvector(bytes, words);
}

INLINE integers load_signed_bytes(const void *source) { return (integers)(load_bytes(source) << 24) >> 24; }

INLINE integers load_shorts(const int16_t *source) { return (integers){source[0], source[1], source[2], source[3]}; }

/* Replaces each byte, which is below 16, with that entry of the table. Out of line: unrolled into every kernel, it
 * takes minutes to compile. */
static __attribute__((noinline, pure, unused)) words look_up_bytes(const uint8_t table[16], words indices) {
    uint8_t bytes[sizeof indices];
    memcpy(bytes, &indices, sizeof bytes);
    EACH_LANE(byte, 4 * LANES) { bytes[byte] = table[bytes[byte]]; }
    memcpy(&indices, bytes, sizeof bytes);
    return indices;
}

/* One byte of each word, four times. */
INLINE words repeat_byte(words bytes, int index) { return (bytes >> 8 * index & 0xff) * 0x01010101; }

/* The entries of a table that LANES words in memory name. */
INLINE words look_up_word(const uint32_t *table, const void *indices) {
    const uint32_t *lanes = indices;
    return (words){table[lanes[0]], table[lanes[1]], table[lanes[2]], table[lanes[3]]};
}

/* Loads four consecutive words from each of LANES rows. Lane r of result w is word w of row r. */
INLINE void load_transposed(const char *source, size_t row_stride, words result[4]) {
    EACH_LANE(lane, LANES) {
        words row;
        memcpy(&row, source + lane * row_stride, sizeof row);
        for (int word = 0; word < 4; word++)
            result[word][lane] = row[word];
    }
}

/* Two signed bytes of each word, widened to a pair of 16-bit numbers. */
INLINE words pair_of_bytes(words bytes, int first, int second) {
    words pair = (bytes >> 8 * first & 0xff) << 8 | bytes >> 8 * second << 24;
    return (words)((shorts)pair >> 8);
}

/* Adds to each lane the dot product of its two pairs. */
INLINE integers pair_dot(integers total, words a, words b) {
    return total + ((integers)(a << 16) >> 16) * ((integers)(b << 16) >> 16) +
           ((integers)a >> 16) * ((integers)b >> 16);
}

/* Dot products of unsigned codes with signed activations, four bytes (a quad) to a lane. Every lane
 * takes the same activations: quad number `quad`, a constant, of the eight at `run`.
 *
 * The form of a partial sum is the instruction set's own: here, two 16-bit sums. It holds dot_capacity(bits) quads of
 * such codes without overflow, a power of two. That relies on how activations are rounded (quant/format.h). */
INLINE int dot_capacity(int bits) { return 256 >> bits; }

INLINE words dot_start(words codes, const char *run, int quad) {
    words activations = splat_word(run + 4 * quad);
    shorts even = (shorts)(codes & 0x00ff00ff) * ((shorts)((unsigned_shorts)activations << 8) >> 8);
    shorts odd = (shorts)((unsigned_shorts)codes >> 8) * ((shorts)activations >> 8);
    return (words)(even + odd);
}

INLINE words dot_continue(words partial, words codes, const char *run, int quad) {
    return (words)((shorts)partial + (shorts)dot_start(codes, run, quad));
}

/* One signed byte of each word, in the form that dot_finish takes. */
INLINE words dot_scale(words bytes, int index) { return pair_of_bytes(bytes, index, index); }

/* total + partial * scale */
INLINE integers dot_finish(integers total, words partial, words scale) { return pair_dot(total, partial, scale); }

/* The number that a partial sum stands for. */
INLINE integers dot_widen(words partial) { return ((integers)(partial << 16) >> 16) + ((integers)partial >> 16); }
