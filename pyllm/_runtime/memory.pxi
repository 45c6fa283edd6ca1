@cython.final
@cython.no_gc  # The collector must not take the backend away first.
cdef class Cache:
    cdef pyllm_cache *pointer
    cdef object backend

    def __cinit__(self, graph, int type, size_t max_bytes, backend=None):
        cdef pyllm_backend *queues = NULL
        self.backend = backend
        if backend is not None:
            queues = <pyllm_backend *>unwrap(backend, "pyllm_backend")
        check(pyllm_cache_create(
            <pyllm_graph *>unwrap(graph, "pyllm_graph"), queues, <pyllm_type>type, max_bytes, &self.pointer
        ))

    def __dealloc__(self):
        pyllm_cache_free(self.pointer)

    @property
    def used_bytes(self):
        return pyllm_cache_used_bytes(self.pointer)

    @property
    def forgets(self):
        return pyllm_cache_forgets(self.pointer)

    def trim(self):
        pyllm_cache_trim(self.pointer)

    def bytes_for(self, int32_t length):
        return pyllm_cache_bytes_for(self.pointer, length)


@cython.final
@cython.no_gc  # The collector must not take the cache away first.
cdef class Sequence:
    cdef pyllm_sequence *pointer
    cdef Cache cache, attached_cache

    def __cinit__(self, Cache cache not None, Sequence source=None):
        self.cache = cache
        if source is None:
            check(pyllm_sequence_create(cache.pointer, &self.pointer))
        elif source.cache is cache:
            check(pyllm_sequence_fork(source.pointer, &self.pointer))
            self.attached_cache = source.attached_cache
        else:
            raise ArgumentError("the source belongs to another cache")

    def __dealloc__(self):
        pyllm_sequence_free(self.pointer)

    def __len__(self):
        return pyllm_sequence_length(self.pointer)

    def clear(self):
        self.swap(Sequence(self.cache))

    def swap(self, Sequence other not None):
        check(pyllm_sequence_swap(self.pointer, other.pointer))
        self.attached_cache, other.attached_cache = other.attached_cache, self.attached_cache

    def attach(self, Sequence source not None):
        check(pyllm_sequence_attach(self.pointer, source.pointer))
        self.attached_cache = source.cache

    def can_rewind(self, int32_t length):
        return pyllm_sequence_can_rewind(self.pointer, length)

    def rewind(self, int32_t length):
        check(pyllm_sequence_rewind(self.pointer, length))
