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
    cdef const pyllm_layout *layout

    def __cinit__(self, tensor):
        self.tensor = <pyllm_tensor *>unwrap(tensor, "pyllm_tensor")
        self.layout = pyllm_tensor_layout(self.tensor)

    cdef int64_t rows(self, int64_t tokens, int64_t outputs) noexcept:
        return tokens if self.layout.rows == PYLLM_ROWS_TOKENS else outputs

    cdef object new_array(self, int64_t tokens, int64_t outputs):
        shape = array_shape(self.layout, self.rows(tokens, outputs))
        return empty(shape, INT32 if self.layout.type == PYLLM_I32 else FLOAT32)

    cdef void *checked_address(self, array, int64_t tokens, int64_t outputs, int flags=0) except? NULL:
        return checked_address(array, self.layout, self.rows(tokens, outputs), flags)


@cython.final
@cython.internal
cdef class Call:
    """What the hooks share during one step."""

    cdef tuple samplings
    cdef object error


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
    cdef list inputs, outputs
    cdef Watcher watcher
    cdef bint running

    def __cinit__(
        self,
        graph,
        backend,
        outputs,
        int32_t max_tokens,
        observed=(),
        bint fuse=True,
        int32_t max_outputs=0,
        weighed=(),
        NativeCallback native=None,
        bint timed=False,
    ):
        self.graph, self.backend = graph, backend
        self.inputs = [Port(tensor) for tensor in graph.inputs]
        self.outputs = [Port(tensor) for tensor in outputs]
        self.watcher = Watcher(tuple(observed), tuple(weighed), native)

        table = bytearray(sizeof(void *) * len(self.outputs))
        cdef pyllm_tensor **tensors = <pyllm_tensor **>PyByteArray_AS_STRING(table)
        for index, port in enumerate(self.outputs):
            tensors[index] = (<Port>port).tensor
        cdef pyllm_plan_options options = pyllm_plan_options(
            max_tokens, tensors, len(self.outputs), max_outputs, NULL, <void *>self.watcher, not fuse, timed
        )
        if self.watcher.unasked:
            options.on_eval = eval_hook
        check(pyllm_plan_create(
            <pyllm_graph *>unwrap(graph, "pyllm_graph"),
            <pyllm_backend *>unwrap(backend, "pyllm_backend"),
            &options,
            &self.pointer,
        ))
        if self.watcher.error is not None:
            raise self.watcher.error
        for name in self.watcher.unasked:
            raise ArgumentError(f"plan: no tensor is named {name!r}")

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

    def stages(self, int32_t sequences, int32_t length, int32_t tokens, int32_t outputs, cache_type):
        cdef pyllm_step_size step = pyllm_step_size(
            sequences, length, tokens, outputs, pyllm_cache_type(cache_type[0], cache_type[1])
        )
        stages = []
        for number in range(self.stage_count):
            stage = pyllm_plan_stage(self.pointer, number)
            ops = [describe(pyllm_plan_tensor(self.pointer, number, op), &step) for op in range(stage.tensor_count)]
            stages.append((stage.device, stage.is_chain, stage.start, stage.end, ops))
        return stages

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
        numbers=None,
    ):
        # These copies keep everything alive while the GIL is released.
        cdef tuple members = tuple(sequences), sources = tuple(inputs), jobs = tuple(samplings)
        cdef Integers counts = Integers(token_counts), rows = Integers(output_rows), marked = Integers(marks)
        cdef int64_t token_count = counts.total, row_count = rows.size
        if outputs is None:
            outputs = [(<Port>port).new_array(token_count, row_count) for port in self.outputs]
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
        cdef bytearray labels = bytearray(sizeof(int64_t) * len(members))
        cdef int64_t *sequence_numbers = <int64_t *>PyByteArray_AS_STRING(labels)
        for index in range(len(members)):
            sequence_numbers[index] = index if numbers is None else numbers[index]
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
            sequence_numbers,
            on_eval is None,
        )
        self.run_batch(&batch, on_eval, jobs)
        return results

    cdef int run_batch(self, const pyllm_batch *batch, on_eval, tuple samplings) except -1:
        cdef Call call = Call()
        call.samplings = samplings
        cdef pyllm_hooks hooks = pyllm_hooks(signal_hook, NULL, <void *>call)
        for sampling in samplings:
            if (<Sampling>sampling).pending:
                hooks.before_sampling = sampling_hook

        if self.running:
            raise StateError("the plan is already running")
        self.running = True
        self.watcher.on_eval, self.watcher.labels = on_eval, [NO_LABELS, None, None]
        with nogil:
            status = pyllm_plan_run(self.pointer, batch, &hooks)
        error = call.error if self.watcher.error is None else self.watcher.error
        self.watcher.on_eval = self.watcher.error = None
        self.running = False
        if error is not None:
            raise error
        return check(status)


cdef tuple describe(const pyllm_tensor *tensor, const pyllm_step_size *step):
    cdef const char *name = pyllm_tensor_name(tensor)
    cdef pyllm_cost cost = pyllm_tensor_cost(tensor, step)
    op = pyllm_op_name(pyllm_tensor_op(tensor)).decode()
    first_type = pyllm_type_name(pyllm_tensor_layout(pyllm_tensor_input(tensor, 0)).type).decode()
    return op, name.decode() if name else None, first_type, sum(cost.operations), cost.bytes
