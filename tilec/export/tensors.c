/* ---- Tensors: where their elements lie, and whether two may meet ---- */

static bool tilec_is_empty(const tilec_tensor *tensor) {
    for (int axis = 0; axis < tensor->rank; axis++)
        if (tensor->shape[axis] == 0) return true;
    return false;
}

/* Starts a row-major tensor, each row rounded up to `row_alignment` bytes. Gives all its bytes. */
static int64_t tilec_lay_out(tilec_call *call, tilec_tensor *tensor, const char *name, int64_t element_bytes,
                             int rank, const int64_t *shape, int64_t row_alignment) {
    int64_t bytes = element_bytes;
    tensor->name = name, tensor->element_bytes = element_bytes, tensor->rank = rank;
    for (int axis = rank - 1; axis >= 0; axis--) {
        if (shape[axis] < 0)
            tilec_fail(call, TILEC_ERROR_ARGUMENT, "these sizes give axis %d of `%s` the length %lld", axis,
                       name, (long long)shape[axis]);
        tensor->shape[axis] = shape[axis], tensor->strides[axis] = bytes;
        bytes = tilec_round_up(tilec_times(call, bytes, shape[axis]), row_alignment);
    }
    return tilec_round_up(bytes, row_alignment);
}

/* Gives a parameter its memory. `strides` count elements; NULL leaves it row-major. */
static void tilec_place(tilec_call *call, int number, const void *data, const int64_t *strides, bool is_written) {
    tilec_tensor *tensor = &call->tensors[number];
    int64_t reach = 0;
    tensor->address = (uint64_t)(uintptr_t)data, tensor->is_written = is_written;
    if (tilec_is_empty(tensor)) return;
    if (!data) tilec_fail(call, TILEC_ERROR_ARGUMENT, "`%s` is NULL", tensor->name);
    if (tensor->address % (uint64_t)tensor->element_bytes)
        tilec_fail(call, TILEC_ERROR_ARGUMENT, "`%s` is not aligned to its elements", tensor->name);
    for (int axis = 0; strides && axis < tensor->rank; axis++) {
        if (tensor->shape[axis] <= 1) continue;
        tensor->strides[axis] = tilec_times(call, strides[axis], tensor->element_bytes);
        reach = tilec_plus(call, reach, tilec_times(call, llabs(tensor->strides[axis]), tensor->shape[axis]));
    }
}

typedef struct {
    int64_t low, bytes; /* `low` is relative to the tensor's address */
} tilec_span;

/* The bytes that a tensor reaches by the axes whose strides are no multiple of `period`; by all, for 0. */
static tilec_span tilec_span_of(const tilec_tensor *tensor, int64_t period) {
    tilec_span span = {0, tensor->element_bytes};
    for (int axis = 0; axis < tensor->rank; axis++) {
        int64_t reach = (tensor->shape[axis] - 1) * tensor->strides[axis];
        if (period && tensor->strides[axis] % period == 0) continue;
        span.low += tilec_min(reach, 0), span.bytes += llabs(reach);
    }
    return span;
}

/* Whether the spans are apart, on a line or on a circle of `period` bytes. */
static bool tilec_are_apart(const tilec_tensor *a, const tilec_tensor *b, int64_t period) {
    tilec_span first = tilec_span_of(a, period), second = tilec_span_of(b, period);
    int64_t gap = (int64_t)(b->address + (uint64_t)second.low - a->address - (uint64_t)first.low);
    if (!period) return gap >= first.bytes || gap <= -second.bytes;
    gap = tilec_mod(gap, period);
    return gap >= first.bytes && period - gap >= second.bytes;
}

/* Errs towards yes. Tensors that interleave, such as the columns of one matrix, are apart around a stride. */
static bool tilec_may_overlap(const tilec_tensor *a, const tilec_tensor *b) {
    if (tilec_is_empty(a) || tilec_is_empty(b) || tilec_are_apart(a, b, 0)) return false;
    for (int axis = 0; axis < a->rank; axis++)
        if (tilec_are_apart(a, b, llabs(a->strides[axis]))) return false;
    for (int axis = 0; axis < b->rank; axis++)
        if (tilec_are_apart(a, b, llabs(b->strides[axis]))) return false;
    return true;
}

/* Errs towards yes: each axis must step over all that the axes of shorter strides reach. */
static bool tilec_may_overlap_itself(const tilec_tensor *tensor) {
    if (tilec_is_empty(tensor)) return false;
    for (int axis = 0; axis < tensor->rank; axis++) {
        int64_t stride = llabs(tensor->strides[axis]), inner = tensor->element_bytes;
        for (int other = 0; other < tensor->rank; other++)
            if (other != axis && llabs(tensor->strides[other]) <= stride)
                inner += (tensor->shape[other] - 1) * llabs(tensor->strides[other]);
        if (tensor->shape[axis] > 1 && stride < inner) return true;
    }
    return false;
}

static void tilec_check_apart(tilec_call *call, const tilec_tensor *written, int parameters) {
    if (call->status) return;
    if (tilec_may_overlap_itself(written))
        tilec_fail(call, TILEC_ERROR_OVERLAP, "`%s` is written, but may overlap itself", written->name);
    for (const tilec_tensor *other = call->tensors; other < call->tensors + parameters; other++)
        if (other != written && tilec_may_overlap(written, other))
            tilec_fail(call, TILEC_ERROR_OVERLAP, "`%s` is written, but may overlap `%s`", written->name,
                       other->name);
}

/* What a variant assumes of a tensor. */
typedef struct {
    int unit_axis; /* has the stride of one element; -1 for none */
    int alignment; /* divides the address and the other strides */
    bool is_mappable;
} tilec_layout;

/* Gives each axis that is never stepped along the stride that the layout likes best. */
static void tilec_normalize(tilec_tensor *tensor, tilec_layout layout) {
    bool is_empty = tilec_is_empty(tensor);
    int64_t beyond = tilec_round_up(is_empty ? 1 : tilec_span_of(tensor, 0).bytes, 16);
    for (int axis = 0; axis < tensor->rank; axis++)
        if (is_empty || tensor->shape[axis] == 1)
            tensor->strides[axis] =
                axis == layout.unit_axis ? tensor->element_bytes : tilec_min(beyond, INT64_C(1) << 39);
}

static void tilec_check_layout(tilec_call *call, const tilec_tensor *given, tilec_layout layout) {
    tilec_tensor tensor = *given;
    bool is_aligned = tilec_is_empty(given) || tensor.address % (uint64_t)layout.alignment == 0;
    bool is_mappable = true;
    tilec_normalize(&tensor, layout);
    for (int axis = 0; axis < tensor.rank; axis++) {
        int64_t length = tensor.shape[axis], stride = tensor.strides[axis];
        if (axis != layout.unit_axis)
            is_aligned &= stride % layout.alignment == 0;
        else if (stride != tensor.element_bytes)
            tilec_fail(call, TILEC_ERROR_NO_VARIANT, "axis %d of `%s` must have the stride 1", axis, tensor.name);
        is_mappable &= 0 < length && length < INT64_C(1) << 31 && 0 < stride && stride < INT64_C(1) << 40;
    }
    if (!is_aligned)
        tilec_fail(call, TILEC_ERROR_NO_VARIANT, "the address and the rows of `%s` must be aligned to %d bytes",
                   tensor.name, layout.alignment);
    if (layout.is_mappable && !is_mappable)
        tilec_fail(call, TILEC_ERROR_NO_VARIANT,
                   "`%s` must have lengths from 1 to 2^31 - 1, and strides from 1 to 2^40 - 1 bytes", tensor.name);
}

/* Whether a tensor that has this layout also has one with a contiguous axis, or with more alignment. */
static bool tilec_has_a_better_layout(const tilec_tensor *tensor, tilec_layout layout) {
    uint64_t bits = tensor->address;
    for (int axis = 0; axis < tensor->rank; axis++) {
        if (layout.unit_axis < 0 && (tensor->shape[axis] == 1 || tensor->strides[axis] == tensor->element_bytes)) return true;
        if (axis != layout.unit_axis && tensor->shape[axis] > 1) bits |= (uint64_t)tensor->strides[axis];
    }
    return layout.alignment < 16 && bits % (2 * (uint64_t)layout.alignment) == 0;
}
