/* ---- Choosing a variant and running its plan ----
 * A plan runs twice: first to check all of it and to measure its temps, and only then to launch. */

typedef struct {
    int64_t low, high, divisor;
    bool is_exact; /* no higher power of 2, up to 16, may divide it */
} tilec_size_class;

typedef struct {
    const tilec_binary *binary;
    void (*plan)(tilec_call *call);
} tilec_code;

typedef struct {
    tilec_size_class sizes[TILEC_MOST_SIZES];
    tilec_layout layouts[TILEC_MOST_TENSORS];
    const char *gpu; /* of a tuning record, which serves only that GPU, and no better aligned call; or NULL */
    tilec_code (*pick)(const int64_t *sizes);
    tilec_code spare; /* if there is one, it needs no workspace */
} tilec_variant;

typedef struct {
    int tensor_count, size_count, variant_count;
    const char *size_names[TILEC_MOST_SIZES];
    const tilec_variant *variants;
} tilec_kernel;

static void tilec_check_size(tilec_call *call, const char *name, int64_t size) {
    if (size < 0) tilec_fail(call, TILEC_ERROR_ARGUMENT, "the size %s cannot be negative: %lld", name, (long long)size);
}

static void tilec_require(tilec_call *call, bool holds, const char *message) {
    if (!holds) tilec_fail(call, TILEC_ERROR_REQUIREMENT, "%s", message);
}

/* The trips of a loop run one after another, so they share one piece of memory. */
static void tilec_temp(tilec_call *call, int number, int64_t element_bytes, int rank, const int64_t *shape) {
    int64_t bytes = tilec_lay_out(call, &call->tensors[number], "temp", element_bytes, rank, shape, TILEC_TEMP_ROWS);
    call->temps[number].bytes = tilec_max(call->temps[number].bytes, bytes);
}

/* The next launch uses a temp. One that overlaps the launch before waits before any access. */
static void tilec_use(tilec_call *call, int number, int64_t blocks) {
    if (blocks <= 0) return;
    call->temps[number].last = call->launches + 1;
    if (!call->temps[number].first) call->temps[number].first = call->launches + 1;
}

/* The next position of `range(start, stop, step)`, which cannot wrap. */
static int64_t tilec_next(int64_t position, int64_t stop, int64_t step) {
    return step > 0 && (uint64_t)stop - (uint64_t)position > (uint64_t)step ? position + step : stop;
}

static bool tilec_launches(tilec_call *call, int64_t blocks) {
    if (blocks > INT32_MAX)
        tilec_fail(call, TILEC_ERROR_ARGUMENT, "these sizes need %lld blocks, more than a GPU launches", (long long)blocks);
    call->launches += blocks > 0;
    return blocks > 0 && call->functions && !call->status;
}

/* If not, and the variant is no tuning record's, the call has failed and says why. */
static bool tilec_takes_sizes(tilec_call *call, const tilec_kernel *kernel, const tilec_variant *variant,
                              const tilec_context *context) {
    if (variant->gpu && strcmp(variant->gpu, context->gpu)) return false;
    for (int i = 0; i < kernel->size_count; i++) {
        tilec_size_class known = variant->sizes[i];
        int64_t size = call->sizes[i];
        if (size < known.low || size > known.high)
            tilec_fail(call, TILEC_ERROR_NO_VARIANT, "%s is %lld, but must be from %lld to %lld", kernel->size_names[i],
                       (long long)size, (long long)known.low, (long long)known.high);
        if (known.is_exact && known.divisor < 16 && size % (2 * known.divisor) == 0) return false;
        if (size % known.divisor)
            tilec_fail(call, TILEC_ERROR_NO_VARIANT, "%s is %lld, but must be a multiple of %lld",
                       kernel->size_names[i], (long long)size, (long long)known.divisor);
    }
    return !call->status;
}

static bool tilec_takes_tensors(tilec_call *call, const tilec_kernel *kernel, const tilec_variant *variant) {
    for (int i = 0; i < kernel->tensor_count; i++) {
        tilec_check_layout(call, &call->tensors[i], variant->layouts[i]);
        if (variant->gpu && !call->status && tilec_has_a_better_layout(&call->tensors[i], variant->layouts[i])) return false;
    }
    return !call->status;
}

/* The lowest offset that is clear of the placed temps whose lives meet this one's. */
static int64_t tilec_free_offset(tilec_call *call, const tilec_temp_memory *temp, const bool *is_placed) {
    int64_t offset = 0;
    for (int i = 0; i < TILEC_MOST_TENSORS && !call->status; i++) {
        const tilec_temp_memory *other = &call->temps[i];
        if (!is_placed[i] || other->last < temp->first || temp->last < other->first) continue;
        int64_t end = tilec_plus(call, other->offset, tilec_round_up(other->bytes, 256));
        if (offset < end && other->offset < tilec_plus(call, offset, temp->bytes)) offset = end, i = -1;
    }
    return offset;
}

/* Checks the plan, and gives each temp its place from `workspace` on, the largest first. Gives all their bytes. */
static int64_t tilec_measure(tilec_call *call, const tilec_kernel *kernel, tilec_code code, uint64_t workspace) {
    bool is_placed[TILEC_MOST_TENSORS] = {false};
    int64_t end = 0;
    memset(call->temps, 0, sizeof call->temps);
    call->launches = 0;
    code.plan(call);
    while (!call->status) {
        tilec_temp_memory *temp = NULL;
        for (int i = kernel->tensor_count; i < TILEC_MOST_TENSORS; i++)
            if (call->temps[i].first && !is_placed[i] && (!temp || call->temps[i].bytes > temp->bytes)) temp = &call->temps[i];
        if (!temp) break;
        temp->offset = tilec_free_offset(call, temp, is_placed);
        is_placed[temp - call->temps] = true;
        call->tensors[temp - call->temps].address = workspace + (uint64_t)temp->offset;
        end = tilec_max(end, tilec_plus(call, temp->offset, tilec_round_up(temp->bytes, 256)));
    }
    return end;
}

/* Addresses and strides choose among the variants too, so this is the most that any for these sizes needs. */
static tilec_status tilec_size_workspace(tilec_call *call, const tilec_kernel *kernel, size_t *bytes) {
    const tilec_context *context;
    int64_t most = -1;
    if (!bytes) tilec_fail(call, TILEC_ERROR_ARGUMENT, "`workspace_bytes` is NULL");
    if (!(context = tilec_current_context(call)) || !bytes) return call->status;
    for (const tilec_variant *variant = kernel->variants; variant < kernel->variants + kernel->variant_count; variant++) {
        call->status = TILEC_SUCCESS;
        if (!tilec_takes_sizes(call, kernel, variant, context)) continue;
        int64_t needed = tilec_measure(call, kernel, variant->pick(call->sizes), 0);
        if (call->status && most < 0) return call->status;
        if (!call->status) most = tilec_max(most, needed);
    }
    if (most >= 0) *bytes = (size_t)most, call->status = TILEC_SUCCESS;
    return tilec_end(call);
}

static tilec_status tilec_run(tilec_call *call, const tilec_kernel *kernel, void *workspace, size_t workspace_bytes,
                              struct CUstream_st *stream) {
    const tilec_variant *variant = kernel->variants, *end = variant + kernel->variant_count;
    tilec_tensor temps = {"workspace", (uint64_t)(uintptr_t)workspace, 1, 1, true, {0}, {1}};
    tilec_code code = {NULL, NULL};
    tilec_context *context;
    bool lacks_room = false;
    for (int i = 0; i < kernel->tensor_count; i++)
        if (call->tensors[i].is_written) tilec_check_apart(call, &call->tensors[i], kernel->tensor_count);
    if (!(context = tilec_current_context(call))) return call->status;
    /* The first that takes the call. If none does, the last is the most general, and its reason stays. */
    for (; variant < end; variant++) {
        call->status = TILEC_SUCCESS;
        if (!tilec_takes_sizes(call, kernel, variant, context) || !tilec_takes_tensors(call, kernel, variant)) continue;
        temps.shape[0] = tilec_measure(call, kernel, code = variant->pick(call->sizes), temps.address);
        lacks_room = temps.shape[0] && (!workspace || temps.address % 16 || workspace_bytes < (uint64_t)temps.shape[0]);
        if (!lacks_room || !variant->gpu) break; /* tuning never makes a call need a workspace */
    }
    if (variant == end || call->status) return call->status;
    if (lacks_room && variant->spare.plan)
        temps.shape[0] = tilec_measure(call, kernel, code = variant->spare, 0);
    else if (lacks_room)
        tilec_fail(call, TILEC_ERROR_WORKSPACE, "the workspace needs %lld bytes aligned to 16, but has %zu at %p",
                   (long long)temps.shape[0], workspace_bytes, workspace);
    tilec_check_apart(call, &temps, kernel->tensor_count);
    for (int i = 0; i < kernel->tensor_count; i++) tilec_normalize(&call->tensors[i], variant->layouts[i]);
    call->functions = tilec_functions(call, context, code.binary);
    call->stream = stream;
    if (!call->status) code.plan(call);
    return tilec_end(call);
}

static tilec_status tilec_load_all(const tilec_binary *const *binaries) {
    tilec_call call;
    tilec_context *context;
    tilec_begin(&call, NULL);
    context = tilec_current_context(&call);
    for (int i = 0; context && i < TILEC_BINARIES; i++) tilec_functions(&call, context, binaries[i]);
    return tilec_end(&call);
}
