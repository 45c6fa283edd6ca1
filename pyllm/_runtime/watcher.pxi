cdef tuple NO_LABELS = (empty(0, INT64), empty(0, INT32))


cdef struct Native:
    pyllm_eval_callback *function
    void *user
    int64_t changes


@cython.final
cdef class NativeCallback:
    cdef Native native
    cdef object owner

    def __cinit__(self, uintptr_t function, uintptr_t user, owner):
        self.native, self.owner = Native(<pyllm_eval_callback *>function, <void *>user, 0), owner

    @staticmethod
    def of_capsule(capsule):
        if not PyCapsule_CheckExact(capsule):
            return None
        cdef const char *name = PyCapsule_GetName(capsule)
        if name == NULL or <bytes>name != b"pyllm_eval_callback":
            raise ArgumentError("a capsule for on_eval must have the name 'pyllm_eval_callback'")
        return NativeCallback(
            <uintptr_t>PyCapsule_GetPointer(capsule, name), <uintptr_t>PyCapsule_GetContext(capsule), capsule
        )

    @property
    def changes(self):
        return self.native.changes


cdef int32_t *move_axis(const pyllm_node *node, int axis, int32_t *strided, int32_t *dense, bint back) noexcept nogil:
    """Copies a row of a node to an array without gaps, or `back`. Returns where it got to in the array."""
    cdef int64_t index, count = node.layout.shape[axis] if axis < node.layout.rank else 1
    if axis == node.layout.rank or (axis == node.layout.rank - 1 and node.strides[axis] == 1):
        memcpy(strided if back else dense, dense if back else strided, count * sizeof(int32_t))
        return dense + count
    for index in range(count):
        dense = move_axis(node, axis + 1, strided + index * node.strides[axis], dense, back)
    return dense


cdef void move_rows(const pyllm_node *node, void *array, bint back) noexcept nogil:
    cdef int64_t row
    for row in range(node.rows):
        array = move_axis(node, 0, <int32_t *>node.data + row * node.row_stride, <int32_t *>array, back)


cdef object frozen(const void *data, int64_t count, dtype):
    array = empty(count, dtype)
    memcpy(address(array), data, count * dtype.itemsize)
    array.setflags(False)
    return array


@cython.final
@cython.internal
cdef class Watcher:
    """A plan's eval callback, which passes the chosen nodes on to Python or to a function in C."""

    cdef dict unasked  # For each name, the indices under which its values and its weights are shown, or None.
    cdef list wanted, labels
    cdef NativeCallback callback
    cdef Native *native
    cdef object on_eval, error

    def __cinit__(self, tuple observed, tuple weighed, NativeCallback callback):
        self.unasked, self.wanted, self.callback = {}, [], callback
        self.native = NULL if callback is None else &callback.native
        for index, name in enumerate(observed + weighed):
            self.unasked.setdefault(name, [None, None])[index >= len(observed)] = index

    cdef bint ask(self, pyllm_node *node) except -1:
        indices = self.unasked.pop(node.name.decode(), None)
        cdef bint is_wanted = indices is not None
        if is_wanted and self.native:
            with nogil:
                is_wanted = self.native.function(self.native.user, PYLLM_EVAL_ASK, node)
        if is_wanted:
            self.wanted.append(indices)
        return is_wanted

    cdef int show(self, pyllm_node *node) except -1:
        cdef list indices = self.wanted[node.number]
        cdef pyllm_rows rows = node.layout.rows
        if self.labels[<int>rows] is None:  # All of a step's tensors share them.
            self.labels[<int>rows] = frozen(node.sequences, node.rows, INT64), frozen(node.positions, node.rows, INT32)
        if indices[1] is not None:
            self.on_eval(indices[1], attention_weights(node), self.labels[<int>rows])
        if indices[0] is None:
            return 0
        shape = array_shape(&node.layout, node.rows)
        values = empty(shape, INT32 if node.layout.type == PYLLM_I32 else FLOAT32)
        move_rows(node, address(values), False)
        replacement = self.on_eval(indices[0], values, self.labels[<int>rows])
        if replacement is not None:
            move_rows(node, checked_address(replacement, &node.layout, node.rows), True)
        return 0


cdef object attention_weights(const pyllm_node *node):
    cdef int32_t width
    check(pyllm_attention_weights(node, NULL, &width))
    try:
        weights = empty((node.rows, pyllm_tensor_layout(node.tensor).shape[0], width), FLOAT32)
    except MemoryError:
        raise OutOfMemoryError(f"no memory for the weights of {node.rows} tokens by {width} positions") from None
    cdef float *data = <float *>address(weights)
    with nogil:
        status = pyllm_attention_weights(node, data, &width)
    check(status)
    return weights


cdef bool eval_hook(void *user, pyllm_eval_phase phase, pyllm_node *node) noexcept nogil:
    cdef Native *native = (<Watcher>user).native
    cdef bool goes_on
    if native and phase != PYLLM_EVAL_ASK:
        goes_on = native.function(native.user, phase, node)
        native.changes += node.changed
        return goes_on
    with gil:
        try:
            return (<Watcher>user).ask(node) if phase == PYLLM_EVAL_ASK else (<Watcher>user).show(node) == 0
        except BaseException as error:
            (<Watcher>user).error = error
            return False
