/* The rest of the dot products, for instruction sets whose dot_continue() adds into 32 bits. No block can fill those.
 */
#pragma once

INLINE int dot_capacity(UNUSED int bits) { return 64; }
INLINE words dot_start(words codes, const char *run, int quad) { return dot_continue((words){0}, codes, run, quad); }
INLINE words dot_scale(words bytes, int index) { return (words)((integers)(bytes << (24 - 8 * index)) >> 24); }
INLINE integers dot_finish(integers total, words partial, words scale) { return total + (integers)(partial * scale); }
INLINE integers dot_widen(words partial) { return (integers)partial; }
