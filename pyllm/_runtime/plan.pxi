@cython.final
@cython.internal
cdef class Integers:
    """A copy in C. NumPy would take far longer, because a step leaves none of its code in the processor's caches."""

    cdef bytearray memory
    cdef int32_t *values
    cdef Py_ssize_t size
    cdef int64_t total

    def __cinit__(self, items):
        cdef tuple numbers = tuple(items)
        self.memory = bytearray(sizeof(int32_t) * len(numbers))
        self.values = <int32_t *>PyByteArray_AS_STRING(self.memory)
        for number in numbers:
            self.values[self.size] = number
            self.total += self.values[self.size]
            self.size += 1


@cython.final
@cython.internal
cdef class Port:
    """The type and shape of a tensor that passes between NumPy and a plan."""

    cdef pyllm_tensor *tensor
    cdef pyllm_rows rows
    cdef tuple row_shape
    cdef object dtype

    def __cinit__(self, tensor):
        self.tensor = <pyllm_tensor *>unwrap(tensor, "pyllm_tensor")
        cdef const pyllm_layout *layout = pyllm_tensor_layout(self.tensor)
        self.rows = layout.rows
        self.row_shape = tuple([layout.shape[axis] for axis in range(layout.rank)])
        self.dtype = np.dtype(np.int32 if layout.type == PYLLM_I32 else np.float32)

    cdef tuple shape(self, int64_t tokens, int64_t outputs):
        if self.rows == PYLLM_ROWS_NONE:
            return self.row_shape
        return (tokens if self.rows == PYLLM_ROWS_TOKENS else outputs, *self.row_shape)

    cdef void *checked_address(self, array, int64_t tokens, int64_t outputs, int flags=0) except? NULL:
        shape = self.shape(tokens, outputs)
        if not isinstance(array, np.ndarray) or array.dtype != self.dtype or array.shape != shape:
            found = f"{array.dtype} {array.shape}" if isinstance(array, np.ndarray) else type(array).__name__
            raise ArgumentError(f"expected an array of {self.dtype} {shape}, not {found}")
        if not array.flags.c_contiguous or (flags & PyBUF_WRITABLE and not array.flags.writeable):
            raise ArgumentError("an array must be contiguous, and writable if it is an output")
        return address(array, flags)


@cython.final
@cython.internal
cdef class Call:
    """What the hooks share during one step."""

    cdef list observed
    cdef tuple samplings
    cdef object on_eval, error

    cdef int show(self, int index, void *data, int64_t rows) except -1:
        cdef Port port = self.observed[index]
        values = np.empty(port.shape(rows, rows), port.dtype)
        cdef size_t size = values.nbytes
        memcpy(address(values), data, size)
        replacement = self.on_eval(index, values)
        if replacement is not None:
            memcpy(data, port.checked_address(replacement, rows, rows), size)
        return 0


cdef bool on_eval_hook(void *user, int index, void *data, int64_t rows) noexcept with gil:
    try:
        (<Call>user).show(index, data, rows)
    except BaseException as error:
        (<Call>user).error = error
    return (<Call>user).error is None


cdef bool sampling_hook(void *user) noexcept with gil:
    try:
        for sampling in (<Call>user).samplings:
            (<Sampling>sampling).wait()
    except BaseException as error:
        (<Call>user).error = error
    return (<Call>user).error is None


cdef bool signal_hook(void *user) noexcept with gil:
    try:
        PyErr_CheckSignals()
    except BaseException as error:
        (<Call>user).error = error
    return (<Call>user).error is None


@cython.final
@cython.no_gc  # The collector must not take the graph or the backend away first.
cdef class Plan:
    cdef pyllm_plan *pointer
    cdef object graph, backend
    cdef list inputs, outputs, observed
    cdef bint running

    def __cinit__(self, graph, backend, outputs, int32_t max_tokens, observed=(), bint fuse=True, int32_t max_outputs=0):
        self.graph, self.backend = graph, backend
        self.inputs = [Port(tensor) for tensor in graph.inputs]
        self.outputs = [Port(tensor) for tensor in outputs]
        self.observed = [Port(tensor) for tensor in observed]

        table = bytearray(sizeof(void *) * (len(self.outputs) + len(self.observed)))
        cdef pyllm_tensor **tensors = <pyllm_tensor **>PyByteArray_AS_STRING(table)
        for index, port in enumerate(self.outputs + self.observed):
            tensors[index] = (<Port>port).tensor
        cdef pyllm_plan_options options = pyllm_plan_options(
            max_tokens, tensors, len(self.outputs), tensors + len(self.outputs), len(self.observed), not fuse, max_outputs
        )
        check(pyllm_plan_create(
            <pyllm_graph *>unwrap(graph, "pyllm_graph"),
            <pyllm_backend *>unwrap(backend, "pyllm_backend"),
            &options,
            &self.pointer,
        ))

    def __dealloc__(self):
        pyllm_plan_free(self.pointer)

    @property
    def split_count(self):
        return pyllm_plan_split_count(self.pointer)

    @property
    def stage_count(self):
        return pyllm_plan_stage_count(self.pointer)

    @property
    def buffer_bytes(self):
        return pyllm_plan_buffer_bytes(self.pointer)

    def run(
        self,
        sequences,
        token_counts,
        inputs,
        output_rows=(),
        on_eval=None,
        outputs=None,
        samplings=(),
        more_follows=False,
        marks=(),
    ):
        # These copies keep everything alive while the GIL is released.
        cdef tuple members = tuple(sequences), sources = tuple(inputs), jobs = tuple(samplings)
        cdef Integers counts = Integers(token_counts), rows = Integers(output_rows), marked = Integers(marks)
        cdef int64_t token_count = counts.total, row_count = rows.size
        if outputs is None:
            outputs = [np.empty((<Port>port).shape(token_count, row_count), (<Port>port).dtype) for port in self.outputs]
        cdef list results = list(outputs)
        if (counts.size, len(sources), len(results)) != (len(members), len(self.inputs), len(self.outputs)):
            raise ArgumentError("a step needs a count for each sequence, and an array for each input and output")
        if jobs and len(jobs) != row_count:
            raise ArgumentError("a step that samples needs a sampling for each output row")

        table = bytearray(sizeof(void *) * (len(members) + len(sources) + len(results) + len(jobs)))
        cdef void **pointers = <void **>PyByteArray_AS_STRING(table)
        cdef void **input_pointers = pointers + len(members)
        cdef void **output_pointers = input_pointers + len(sources)
        cdef void **sampling_pointers = NULL
        if jobs:
            sampling_pointers = output_pointers + len(results)
        cdef Py_ssize_t index
        for index in range(len(members)):
            pointers[index] = (<Sequence?>members[index]).pointer
        for index in range(len(sources)):
            input_pointers[index] = (<Port>self.inputs[index]).checked_address(sources[index], token_count, row_count)
        for index in range(len(results)):
            output_pointers[index] = (<Port>self.outputs[index]).checked_address(
                results[index], token_count, row_count, PyBUF_WRITABLE
            )
        for index in range(len(jobs)):
            sampling_pointers[index] = &(<Sampling?>jobs[index]).value
        cdef pyllm_batch batch = pyllm_batch(
            len(members),
            <pyllm_sequence **>pointers,
            counts.values,
            row_count,
            rows.values,
            <const void **>input_pointers,
            output_pointers,
            <pyllm_sampling **>sampling_pointers,
            more_follows,
            marked.size,
            marked.values,
        )
        self.run_batch(&batch, on_eval, jobs)
        return results

    cdef int run_batch(self, const pyllm_batch *batch, on_eval, tuple samplings) except -1:
        cdef Call call = Call()
        call.observed, call.on_eval, call.samplings = self.observed, on_eval, samplings
        cdef pyllm_hooks hooks = pyllm_hooks(NULL, signal_hook, NULL, <void *>call)
        if on_eval is not None:
            hooks.on_eval = on_eval_hook
        for sampling in samplings:
            if (<Sampling>sampling).pending:
                hooks.before_sampling = sampling_hook

        if self.running:
            raise StateError("the plan is already running")
        self.running = True
        with nogil:
            status = pyllm_plan_run(self.pointer, batch, &hooks)
        self.running = False
        if call.error is not None:
            raise call.error
        return check(status)
