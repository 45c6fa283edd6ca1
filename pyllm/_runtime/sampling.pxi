cdef dict faults = {
    PYLLM_FAULT_NAN: "the logits hold NaN",
    PYLLM_FAULT_INFINITY: "the logits hold infinity",
    PYLLM_FAULT_NO_CANDIDATES: "no token is left: the logits hold only minus infinity",
}


@cython.final
cdef class Sampling:
    cdef pyllm_sampling value
    cdef tuple pending
    # What `value` points into.
    cdef object samplers, history, scores, all_scores, candidate_tokens, candidate_logits

    def __cinit__(self, Samplers samplers not None, Chain chain=None, tuple pending=(), top=None, int32_t target=-1):
        cdef int32_t size = samplers.vocabulary_size
        self.samplers, self.pending = samplers, pending
        self.value.vocabulary_size, self.value.token = size, -1
        self.value.samplers, self.value.sampler_count = samplers.table, samplers.count
        cdef bint chooses = samplers.count and samplers.table[samplers.count - 1].kind >= PYLLM_SAMPLER_GREEDY
        if chain is not None:
            self.history = chain.memory
            self.value.history = <int32_t *>PyByteArray_AS_STRING(chain.memory)
            self.value.history_length, self.value.draw, self.value.state = chain.length, chain.draw, chain.state
            if not chooses:
                self.candidate_tokens, self.candidate_logits = np.empty(size, np.int32), np.empty(size, np.float32)
                self.value.candidate_tokens = <int32_t *>address(self.candidate_tokens)
                self.value.candidate_logits = <float *>address(self.candidate_logits)
        if top is not None:
            self.ask_for_scores(top, target, chooses or target >= 0)

    cdef int ask_for_scores(self, int32_t top, int32_t target, bint knows_token) except -1:
        if not 0 <= top <= PYLLM_MAX_RANKED:
            raise ArgumentError(f"from 0 to {PYLLM_MAX_RANKED} of the likeliest tokens can be scored, not {top}")
        self.value.score_count = 1 + top
        self.scores = bytearray((sizeof(int32_t) + sizeof(float)) * (1 + top))
        self.value.scored_tokens = <int32_t *>PyByteArray_AS_STRING(self.scores)
        self.value.scores = <float *>(self.value.scored_tokens + 1 + top)
        self.value.scored_tokens[0] = target
        if not knows_token:
            self.all_scores = np.empty(self.value.vocabulary_size, np.float32)
            self.value.all_scores = <float *>address(self.all_scores)
        return 0

    cdef int wait(self) except -1:
        for task in self.pending:
            task.wait()
        return 0

    cdef int check_fault(self) except -1:
        if self.value.fault != PYLLM_FAULT_NONE:
            raise SamplingError(faults[self.value.fault])
        return 0

    def run(self, backend, const float[::1] logits not None, const int32_t[::1] tokens=None):
        if logits.shape[0] == 0 or (tokens is not None and tokens.shape[0] != logits.shape[0]):
            raise ArgumentError("there must be at least one logit, and a token for each")
        cdef const pyllm_backend *pointer = <pyllm_backend *>unwrap(backend, "pyllm_backend")
        cdef const int32_t *listed = NULL
        cdef const float *values = &logits[0]
        if tokens is not None:
            listed = &tokens[0]
        self.wait()
        with nogil:
            status = pyllm_sample(pointer, &self.value, values, listed, logits.shape[0])
        check(status)

    @property
    def token(self):
        self.check_fault()
        return None if self.value.token < 0 else self.value.token

    @property
    def next_state(self):
        return self.value.next_state

    def candidates(self):
        self.check_fault()
        return self.candidate_tokens[: self.value.candidate_count], self.candidate_logits[: self.value.candidate_count]

    def score(self, int32_t token):
        self.check_fault()
        if not self.value.score_count:
            raise StateError("no scores were asked for")
        return self.value.scores[0] if self.all_scores is None else self.all_scores.item(token)

    def top_scores(self):
        self.check_fault()
        cdef const int32_t *tokens = self.value.scored_tokens
        return {tokens[rank]: self.value.scores[rank] for rank in range(1, self.value.score_count) if tokens[rank] >= 0}
