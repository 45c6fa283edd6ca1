@cython.final
cdef class Sampler:
    cdef pyllm_sampler *pointer
    cdef int32_t vocabulary_size

    def __cinit__(self, int32_t vocabulary_size):
        self.vocabulary_size = vocabulary_size
        check(pyllm_sampler_create(vocabulary_size, &self.pointer))

    def __dealloc__(self):
        pyllm_sampler_free(self.pointer)

    def choose(
        self,
        const float[::1] logits not None,
        float temperature,
        int32_t top_k,
        float top_p,
        float min_p,
        uint64_t seed,
        uint64_t draw,
    ):
        if logits.shape[0] != self.vocabulary_size:
            raise ArgumentError(f"expected {self.vocabulary_size} logits, not {logits.shape[0]}")
        cdef pyllm_sampling settings = pyllm_sampling(top_k, top_p, min_p, temperature, seed)
        cdef int32_t token
        check(pyllm_sample(self.pointer, &settings, &logits[0], draw, &token))
        return token
