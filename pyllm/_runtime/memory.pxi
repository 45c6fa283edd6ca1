@cython.final
@cython.no_gc  # The collector must not take the backend away first.
cdef class Cache:
    cdef pyllm_cache *pointer
    cdef object backend

    def __cinit__(self, graph, type, size_t max_bytes, backend=None):
        cdef pyllm_backend *queues = NULL
        self.backend = backend
        if backend is not None:
            queues = <pyllm_backend *>unwrap(backend, "pyllm_backend")
        cdef pyllm_cache_type types
        types.keys, types.values = type if isinstance(type, tuple) else (type, type)
        check(pyllm_cache_create(<pyllm_graph *>unwrap(graph, "pyllm_graph"), queues, types, max_bytes, &self.pointer))

    def __dealloc__(self):
        pyllm_cache_free(self.pointer)

    @property
    def used_bytes(self):
        return pyllm_cache_used_bytes(self.pointer)

    @property
    def forgets(self):
        return pyllm_cache_forgets(self.pointer)

    @property
    def has_windows(self):
        return pyllm_cache_has_windows(self.pointer)

    def bytes_of(self, sequences):
        cdef tuple members = tuple(sequences)
        table = bytearray(sizeof(void *) * len(members))
        cdef pyllm_sequence **pointers = <pyllm_sequence **>PyByteArray_AS_STRING(table)
        for index, member in enumerate(members):
            pointers[index] = (<Sequence?>member).pointer
        return pyllm_sequences_bytes(pointers, len(members))

    def trim(self):
        pyllm_cache_trim(self.pointer)

    def bytes_for(self, int32_t length):
        return pyllm_cache_bytes_for(self.pointer, length)


@cython.final
@cython.internal
cdef class Stream:
    """Passes pieces between the core and a function, as copies, since the function might keep them."""

    cdef object function, error

    cdef int conclude(self, pyllm_status status) except -1:
        if self.error is not None:
            raise self.error
        return check(status)


cdef bool write_hook(void *user, void *data, size_t size) noexcept with gil:
    try:
        (<Stream>user).function((<char *>data)[:size])
    except BaseException as error:
        (<Stream>user).error = error
    return (<Stream>user).error is None


cdef bool read_hook(void *user, void *data, size_t size) noexcept with gil:
    cdef bytes piece
    try:
        piece = (<Stream>user).function(size)
        if <size_t>len(piece) != size:
            raise ArgumentError("the keys and values end too soon")
        memcpy(data, <char *>piece, size)
    except BaseException as error:
        (<Stream>user).error = error
    return (<Stream>user).error is None


@cython.final
@cython.no_gc  # The collector must not take the cache away first.
cdef class Sequence:
    cdef pyllm_sequence *pointer
    cdef Cache cache, attached_cache

    def __cinit__(self, Cache cache not None, Sequence source=None, length=None):
        self.cache = cache
        if source is None:
            check(pyllm_sequence_create(cache.pointer, &self.pointer))
        elif source.cache is cache:
            check(pyllm_sequence_fork(source.pointer, len(source) if length is None else length, &self.pointer))
            self.attached_cache = source.attached_cache
        else:
            raise ArgumentError("the source belongs to another cache")

    def __dealloc__(self):
        pyllm_sequence_free(self.pointer)

    def __len__(self):
        return pyllm_sequence_length(self.pointer)

    def clear(self):
        # It undoes calls that ran out of memory, so it must work without any.
        check(pyllm_sequence_rewind(self.pointer, 0))
        if self.attached_cache is not None:
            try:
                self.swap(Sequence(self.cache))
            except MemoryError:
                pass  # The source then goes with this object.

    def swap(self, Sequence other not None):
        check(pyllm_sequence_swap(self.pointer, other.pointer))
        self.attached_cache, other.attached_cache = other.attached_cache, self.attached_cache

    def attach(self, Sequence source not None):
        check(pyllm_sequence_attach(self.pointer, source.pointer))
        self.attached_cache = source.cache

    def attached(self):
        cdef const pyllm_sequence *source = pyllm_sequence_source(self.pointer)
        cdef pyllm_sequence *fork
        if source == NULL:
            return None
        cdef Sequence copy = Sequence(self.attached_cache)
        check(pyllm_sequence_fork(source, pyllm_sequence_length(source), &fork))
        pyllm_sequence_free(copy.pointer)
        copy.pointer = fork
        return copy

    def can_rewind(self, int32_t length):
        return pyllm_sequence_can_rewind(self.pointer, length)

    def rewind(self, int32_t length):
        check(pyllm_sequence_rewind(self.pointer, length))

    def shift(self, graph, int32_t start, int32_t count):
        cdef const pyllm_graph *pointer = <pyllm_graph *>unwrap(graph, "pyllm_graph")
        with nogil:
            status = pyllm_sequence_shift(self.pointer, pointer, start, count)
        check(status)

    def save(self, graph, write):
        cdef const pyllm_graph *pointer = <pyllm_graph *>unwrap(graph, "pyllm_graph")
        cdef Stream stream = Stream()
        stream.function = write
        with nogil:
            status = pyllm_sequence_save(self.pointer, pointer, write_hook, <void *>stream)
        stream.conclude(status)

    def restore(self, graph, int32_t length, read):
        cdef const pyllm_graph *pointer = <pyllm_graph *>unwrap(graph, "pyllm_graph")
        cdef Stream stream = Stream()
        stream.function = read
        with nogil:
            status = pyllm_sequence_restore(self.pointer, pointer, length, read_hook, <void *>stream)
        stream.conclude(status)
