MAX_RANKED = PYLLM_MAX_RANKED

cdef dict kinds = {
    "mask": PYLLM_SAMPLER_MASK,
    "bias": PYLLM_SAMPLER_BIAS,
    "penalties": PYLLM_SAMPLER_PENALTIES,
    "dry": PYLLM_SAMPLER_DRY,
    "top_n_sigma": PYLLM_SAMPLER_TOP_N_SIGMA,
    "top_k": PYLLM_SAMPLER_TOP_K,
    "typical": PYLLM_SAMPLER_TYPICAL,
    "top_p": PYLLM_SAMPLER_TOP_P,
    "min_p": PYLLM_SAMPLER_MIN_P,
    "xtc": PYLLM_SAMPLER_XTC,
    "temperature": PYLLM_SAMPLER_TEMPERATURE,
    "greedy": PYLLM_SAMPLER_GREEDY,
    "dist": PYLLM_SAMPLER_DIST,
    "mirostat": PYLLM_SAMPLER_MIROSTAT,
    "mirostat_2": PYLLM_SAMPLER_MIROSTAT_2,
    "adaptive_p": PYLLM_SAMPLER_ADAPTIVE_P,
}


@cython.final
cdef class Samplers:
    cdef readonly int32_t vocabulary_size
    cdef bytearray memory
    cdef pyllm_sampler *table
    cdef Py_ssize_t count
    cdef list arrays  # Those that the table points into.

    def __cinit__(self, int32_t vocabulary_size, descriptions, uint64_t completion=0):
        cdef tuple entries = tuple(descriptions)
        cdef pyllm_sampler *sampler
        self.vocabulary_size, self.arrays = vocabulary_size, []
        self.memory = bytearray(sizeof(pyllm_sampler) * len(entries))
        self.table = <pyllm_sampler *>PyByteArray_AS_STRING(self.memory)
        # Streams are numbered within a kind, so that adding another kind of sampler moves no random number.
        streams = list(range(PYLLM_SAMPLER_KIND_COUNT))
        for entry in entries:
            sampler = &self.table[self.count]
            sampler.kind = kinds[entry["kind"]]
            sampler.min_keep, sampler.seed = entry.get("min_keep", 0), entry.get("seed", 0)
            sampler.stream = streams[sampler.kind] + (completion << 8)
            streams[sampler.kind] += 1 << 32
            self.set_options(sampler, entry)
            self.count += 1

    cdef int set_options(self, pyllm_sampler *sampler, dict entry) except -1:
        if sampler.kind == PYLLM_SAMPLER_MASK:
            sampler.mask = <uint32_t *>self.hold(entry["mask"], np.uint32, ((self.vocabulary_size + 31) // 32,))
        elif sampler.kind == PYLLM_SAMPLER_BIAS:
            sampler.bias.count = len(entry["tokens"])
            sampler.bias.tokens = <int32_t *>self.hold(entry["tokens"], np.int32, (sampler.bias.count,))
            sampler.bias.values = <float *>self.hold(entry["values"], np.float32, (sampler.bias.count,))
        elif sampler.kind == PYLLM_SAMPLER_PENALTIES:
            sampler.penalties = entry
        elif sampler.kind == PYLLM_SAMPLER_DRY:
            sampler.dry.window, sampler.dry.allowed_length = entry["window"], entry["allowed_length"]
            sampler.dry.multiplier, sampler.dry.base = entry["multiplier"], entry["base"]
            sampler.dry.breaker_count, sampler.dry.breaker_width = shape = entry["breakers"].shape
            sampler.dry.breakers = <int32_t *>self.hold(entry["breakers"], np.int32, shape)
        elif sampler.kind == PYLLM_SAMPLER_TOP_N_SIGMA:
            sampler.sigmas = entry["sigmas"]
        elif sampler.kind == PYLLM_SAMPLER_TOP_K:
            sampler.k = entry["k"]
        elif sampler.kind in (PYLLM_SAMPLER_TYPICAL, PYLLM_SAMPLER_TOP_P, PYLLM_SAMPLER_MIN_P):
            sampler.p = entry["p"]
        elif sampler.kind == PYLLM_SAMPLER_XTC:
            sampler.xtc = entry
        elif sampler.kind == PYLLM_SAMPLER_TEMPERATURE:
            sampler.temperature = entry
        elif sampler.kind in (PYLLM_SAMPLER_MIROSTAT, PYLLM_SAMPLER_MIROSTAT_2, PYLLM_SAMPLER_ADAPTIVE_P):
            sampler.feedback = entry
        return 0

    cdef void *hold(self, array, dtype, tuple shape) except? NULL:
        if array.dtype != dtype or array.shape != shape:
            raise ArgumentError(f"expected an array of {np.dtype(dtype)} {shape}, not {array.dtype} {array.shape}")
        self.arrays.append(array)
        return address(array)


@cython.final
cdef class Chain:
    cdef public uint64_t draw
    cdef public double state
    cdef bytearray memory
    cdef int32_t length

    def __cinit__(self, history=()):
        self.memory = bytearray()
        for token in history:
            self.append(token)

    def __len__(self):
        return self.length

    @property
    def history(self):
        return np.frombuffer(self.memory, np.int32, self.length).copy()

    def accept(self, int32_t token, double state):
        self.append(token)
        self.draw += 1
        self.state = state

    def copy(self):
        cdef Chain twin = Chain()
        twin.memory, twin.length, twin.draw, twin.state = self.memory.copy(), self.length, self.draw, self.state
        return twin

    cdef int append(self, int32_t token) except -1:
        if sizeof(int32_t) * self.length == <size_t>len(self.memory):
            self.memory = self.memory + bytes(len(self.memory) + 256)  # A step may be reading the old one.
        (<int32_t *>PyByteArray_AS_STRING(self.memory))[self.length] = token
        self.length += 1
        return 0
