/* TensorFlow operations: sums and gathers between the workers of one host, and a weight's update.
 *
 * All workers map one region, and run the same operations in the same order. An operation moves its
 * values in pieces, and each piece has two barriers. The invariants:
 *
 * - A worker writes its header and its slot only before the first barrier of a piece, and the
 *   others read them only between the two.
 * - The totals are written between the two, and read before the first barrier of the next piece.
 * - Each value is added up by one worker, in the order of the ranks, so all get the same bits.
 *
 * It uses TensorFlow's C interface alone, and is handed that, so it links to no release of it.
 */

#define _POSIX_C_SOURCE 200809L
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>
#include <time.h>

enum { SLOT_BYTES = 1 << 20, LINE_BYTES = 64, MOST_DIMS = 32 };
static const double SPIN_S = 0.002, LONGEST_NAP_S = 0.002;

/* A cache line each, so that one worker's writes do not slow another's polling. */
typedef struct {
    _Alignas(LINE_BYTES) _Atomic int64_t arrivals;
    int64_t rows;
    int64_t width; /* what all workers must agree on */
} Header;

/* One worker's view. kernel.py has the same fields. */
typedef struct {
    Header *headers; /* followed by a slot for each worker, and one for the totals */
    int64_t rank, workers;
    double waited_s;
    _Atomic int64_t is_interrupted; /* set by another thread */
} Group;

int64_t tfos_region_bytes(int64_t workers) {
    return workers * (int64_t)sizeof(Header) + (workers + 1) * SLOT_BYTES;
}

static char *slot_of(const Group *group, int64_t rank) {
    return (char *)(group->headers + group->workers) + rank * SLOT_BYTES;
}

static int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

/* An empty tensor has no address, which memcpy may not be given. */
static void copy(char *to, int64_t to_at, const char *from, int64_t from_at, int64_t bytes) {
    if (bytes > 0) memcpy(to + to_at, from + from_at, (size_t)bytes);
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

/* False once interrupted. A dead peer needs no other check: the controller sees it. */
static bool barrier(Group *group) {
    if (atomic_load(&group->is_interrupted)) return false;
    int64_t turn = atomic_fetch_add(&group->headers[group->rank].arrivals, 1) + 1;
    double began = now();
    for (int64_t peer = 0; peer < group->workers; peer++) {
        while (atomic_load(&group->headers[peer].arrivals) < turn) {
            if (atomic_load(&group->is_interrupted)) return false;
            double waited = now() - began;
            if (waited < SPIN_S) {
                sched_yield(); /* hands over the core, if the peer shares it */
            } else {
                double nap = waited / 20 < LONGEST_NAP_S ? waited / 20 : LONGEST_NAP_S;
                nanosleep(&(struct timespec){.tv_nsec = (long)(nap * 1e9)}, NULL);
            }
        }
    }
    group->waited_s += now() - began;
    return true;
}

/* For what the workers pass each other in Python, between two operations. That times its own wait. */
void tfos_barrier(Group *group) {
    barrier(&(Group){.headers = group->headers, .rank = group->rank, .workers = group->workers});
}

/* The first barrier of an operation. Where the widths differ, it gives false on all. */
static bool agree(Group *group, int64_t rows, int64_t width) {
    group->headers[group->rank].rows = rows;
    group->headers[group->rank].width = width;
    if (!barrier(group)) return false;
    for (int64_t peer = 0; peer < group->workers; peer++) {
        if (group->headers[peer].width != width) {
            barrier(group);
            return false;
        }
    }
    return true;
}

/* `total` may be `one`. */
#define DEFINE_ADD(name, Number)                                                       \
    static void name(void *total, const void *one, const void *other, int64_t bytes) { \
        Number *c = total;                                                             \
        const Number *a = one, *b = other;                                             \
        int64_t count = bytes / (int64_t)sizeof(Number);                               \
        if (c == a) {                                                                  \
            for (int64_t n = 0; n < count; n++) c[n] += b[n];                          \
        } else {                                                                       \
            for (int64_t n = 0; n < count; n++) c[n] = a[n] + b[n];                    \
        }                                                                              \
    }
DEFINE_ADD(add_floats, float)
DEFINE_ADD(add_doubles, double)
typedef void Add(void *, const void *, const void *, int64_t);

/* `out` may be `in`. */
static bool sum(Group *group, const char *in, char *out, int64_t bytes, Add *add) {
    char *own = slot_of(group, group->rank), *totals = slot_of(group, group->workers);
    int64_t at = 0;
    do {
        int64_t size = least(bytes - at, SLOT_BYTES);
        int64_t lines = (size + LINE_BYTES - 1) / LINE_BYTES;
        int64_t start = least(size, lines * group->rank / group->workers * LINE_BYTES);
        int64_t end = least(size, lines * (group->rank + 1) / group->workers * LINE_BYTES);
        copy(own, 0, in, at, start);
        copy(own, end, in, at + end, size - end);
        if (!agree(group, 0, 2 * bytes + (add == add_doubles))) return false;
        const char *so_far = NULL;
        for (int64_t peer = 0; peer < group->workers && start < end; peer++) {
            const char *part = (peer == group->rank ? in + at : slot_of(group, peer)) + start;
            if (so_far) add(totals + start, so_far, part, end - start);
            so_far = so_far ? totals + start : part;
        }
        if (!barrier(group)) return false;
        copy(out, at, totals, 0, size);
        at += size;
    } while (at < bytes);
    return true;
}

/* After `agree`, with the first piece in the slot. `out` is null if there is no room for it. */
static bool gather(Group *group, const char *in, char *out, int64_t rows, int64_t row_bytes) {
    int64_t at = 0, longest = 0;
    for (;;) {
        int64_t before = 0;
        for (int64_t peer = 0; peer < group->workers; peer++) {
            int64_t bytes = group->headers[peer].rows * row_bytes;
            if (out) copy(out, before + at, slot_of(group, peer), 0, least(bytes - at, SLOT_BYTES));
            before += bytes;
            longest = bytes > longest ? bytes : longest;
        }
        if (!barrier(group)) return false;
        if ((at += SLOT_BYTES) >= longest) return true;
        copy(slot_of(group, group->rank), 0, in, at, least(rows * row_bytes - at, SLOT_BYTES));
        if (!barrier(group)) return false;
    }
}

/* One weight's update. kernel.py has the same fields, and the embeddings' loops.c the function. */
typedef struct {
    void (*function)(const void *, float, int64_t, float *const *, const float *, int64_t, int64_t);
    const void *rule;
    int64_t offset, count; /* of its gradient, in the bucket */
    int64_t threads;
} Update;

enum { MOST_PARTS = 3, MOST_THREADS = 64, VALUES_PER_THREAD = 1 << 18 };
typedef struct {
    const Update *update;
    float rate;
    int64_t steps_before;
    float *parts[MOST_PARTS];
    const float *gradient;
    int64_t start, end;
} Span;

static void *update_span(void *given) {
    Span *s = given;
    s->update->function(s->update->rule, s->rate, s->steps_before, s->parts, s->gradient, s->start,
                        s->end);
    return NULL;
}

/* Each value moves by itself, so the number of threads changes no bit. */
static void update_in_spans(Span whole) {
    int64_t count = least(least(whole.update->threads, MOST_THREADS), whole.end / VALUES_PER_THREAD);
    Span spans[MOST_THREADS];
    pthread_t threads[MOST_THREADS];
    int64_t started = 0;
    for (int64_t size = count ? whole.end / count : 0; started < count - 1; started++) {
        spans[started] = whole, spans[started].end = whole.start + size;
        if (pthread_create(&threads[started], NULL, update_span, &spans[started])) break;
        whole.start += size;
    }
    update_span(&whole);
    while (started) pthread_join(threads[--started], NULL);
}

/* TensorFlow. Its objects are all opaque. */

enum { TF_FLOAT = 1, TF_DOUBLE = 2, TF_INVALID_ARGUMENT = 3 };
typedef void Compute(void *, void *);
typedef void InferShape(void *, void *);
typedef void Copy(void *, void *, void *);

#define INTERFACE(X)                                                                          \
    X(void *, AllocateOutput, void *, int, int, const int64_t *, int, size_t, void *)         \
    X(size_t, DataTypeSize, int)                                                              \
    X(void, DeleteStatus, void *)                                                             \
    X(void, DeleteTensor, void *)                                                             \
    X(int64_t, Dim, const void *, int)                                                        \
    X(void *, ForwardInputOrAllocateOutput, void *, const int *, int, int, const int64_t *,   \
      int, int *, void *)                                                                     \
    X(int, GetCode, const void *)                                                             \
    X(void, GetInput, void *, int, void **, void *)                                           \
    X(void, GetInputTensorFromVariable, void *, int, bool, bool, bool, Copy *, void **,       \
      void *)                                                                                 \
    X(void, MaybeLockVariableInputMutexesInOrder, void *, bool, bool, const int *, size_t,    \
      Copy *, void **, void *)                                                                \
    X(const char *, Message, const void *)                                                    \
    X(void *, NewKernelBuilder, const char *, const char *, void *, Compute *, void *)        \
    X(void *, NewOpDefinitionBuilder, const char *)                                           \
    X(void *, NewStatus, void)                                                                \
    X(int, NumDims, const void *)                                                             \
    X(int, NumInputs, void *)                                                                 \
    X(void, OpDefinitionBuilderAddAttr, void *, const char *)                                 \
    X(void, OpDefinitionBuilderAddInput, void *, const char *)                                \
    X(void, OpDefinitionBuilderAddOutput, void *, const char *)                               \
    X(void, OpDefinitionBuilderSetIsStateful, void *, bool)                                   \
    X(void, OpDefinitionBuilderSetShapeInferenceFunction, void *, InferShape *)               \
    X(void, OpKernelContext_Failure, void *, void *)                                          \
    X(void, RegisterKernelBuilder, const char *, void *, void *)                              \
    X(void, RegisterOpDefinition, void *, void *)                                             \
    X(void, ReleaseVariableInputLockHolder, void *)                                           \
    X(void, SetStatus, void *, int, const char *)                                             \
    X(void, ShapeInferenceContextSetUnknownShape, void *, void *)                             \
    X(size_t, TensorByteSize, const void *)                                                   \
    X(void *, TensorData, const void *)                                                       \
    X(int, TensorType, const void *)

#define DECLARE(Result, name, ...) static Result (*TF_##name)(__VA_ARGS__);
INTERFACE(DECLARE)

enum { MOST_INPUTS = 4 };

/* A tensor's values stay valid while the operation runs, also once its handle is deleted. */
typedef struct {
    void *context, *status;
    void *inputs[MOST_INPUTS];
} Call;

static void *address_in(void *tensor) { return (void *)(intptr_t)*(int64_t *)TF_TensorData(tensor); }

static const char *why_not(const Group *group) {
    /* The controller knows that word, and looks for the cause elsewhere. */
    return atomic_load(&group->is_interrupted) ? "PeerLost: the attempt was interrupted"
                                               : "the workers exchange tensors of different shapes";
}

static const char *exchange(Call *call, bool sums) {
    void *values = call->inputs[0], *result;
    Group *group = address_in(call->inputs[1]);
    int type = TF_TensorType(values), rank = TF_NumDims(values);
    if (rank < 1 || rank > MOST_DIMS) return "an exchanged tensor must have 1 to 32 dimensions";
    int64_t dims[MOST_DIMS], row_bytes = (int64_t)TF_DataTypeSize(type);
    for (int n = 0; n < rank; n++) {
        dims[n] = TF_Dim(values, n);
        row_bytes *= n ? dims[n] : 1;
    }
    const char *in = TF_TensorData(values);
    int64_t rows = dims[0];
    bool is_agreed = true;
    if (sums) {
        /* Where nothing else holds the values, the total takes their place. */
        TF_DeleteTensor(values), call->inputs[0] = NULL;
        result = TF_ForwardInputOrAllocateOutput(call->context, &(int){0}, 1, 0, dims, rank,
                                                 &(int){0}, call->status);
        Add *add = type == TF_DOUBLE ? add_doubles : add_floats;
        if (result) is_agreed = sum(group, in, TF_TensorData(result), rows * row_bytes, add);
    } else {
        copy(slot_of(group, group->rank), 0, in, 0, least(rows * row_bytes, SLOT_BYTES));
        /* Negative, so that it is never mistaken for a sum's. */
        if (!agree(group, rows, -1 - row_bytes)) return why_not(group);
        dims[0] = 0;
        for (int64_t peer = 0; peer < group->workers; peer++) dims[0] += group->headers[peer].rows;
        size_t bytes = (size_t)(dims[0] * row_bytes);
        result = TF_AllocateOutput(call->context, 0, type, dims, rank, bytes, call->status);
        is_agreed = gather(group, in, result ? TF_TensorData(result) : NULL, rows, row_bytes);
    }
    TF_DeleteTensor(result);
    return is_agreed ? NULL : why_not(group);
}

static const char *call_sum(Call *call) { return exchange(call, true); }
static const char *call_gather(Call *call) { return exchange(call, false); }

/* TensorFlow asks for this where an earlier read of a variable is still in use. */
static void copy_tensor(void *context, void *from, void *to) {
    (void)context;
    copy(TF_TensorData(to), 0, TF_TensorData(from), 0, (int64_t)TF_TensorByteSize(from));
    TF_DeleteTensor(from), TF_DeleteTensor(to);
}

static int64_t floats_in(void *tensor) {
    return TF_TensorType(tensor) == TF_FLOAT ? (int64_t)(TF_TensorByteSize(tensor) / 4) : -1;
}

static const char *call_update(Call *call) {
    const Update *update = address_in(call->inputs[1]);
    int count = TF_NumInputs(call->context) - MOST_INPUTS;
    bool fits = count <= MOST_PARTS && update->offset + update->count <= floats_in(call->inputs[0]);
    if (!fits) return "a gradient does not fit its weight";
    const int places[MOST_PARTS] = {MOST_INPUTS, MOST_INPUTS + 1, MOST_INPUTS + 2};
    void *locks = NULL;
    TF_MaybeLockVariableInputMutexesInOrder(call->context, true, false, places, (size_t)count,
                                            copy_tensor, &locks, call->status);
    Span whole = {update, *(float *)TF_TensorData(call->inputs[2]),
                  *(int64_t *)TF_TensorData(call->inputs[3]), .end = update->count};
    for (int n = 0; n < count && fits && !TF_GetCode(call->status); n++) {
        void *part = NULL;
        TF_GetInputTensorFromVariable(call->context, places[n], true, false, false, copy_tensor,
                                      &part, call->status);
        fits = part && floats_in(part) == update->count;
        whole.parts[n] = fits ? TF_TensorData(part) : NULL;
        TF_DeleteTensor(part);
    }
    if (fits && update->count && !TF_GetCode(call->status)) {
        whole.gradient = (float *)TF_TensorData(call->inputs[0]) + update->offset;
        update_in_spans(whole);
    }
    if (locks) TF_ReleaseVariableInputLockHolder(locks);
    return fits || TF_GetCode(call->status) ? NULL : "a weight is not as it was traced";
}

static void compute(void *context, int inputs, const char *(*function)(Call *)) {
    Call call = {context, TF_NewStatus(), {NULL}};
    for (int n = 0; n < inputs && !TF_GetCode(call.status); n++) {
        TF_GetInput(context, n, &call.inputs[n], call.status);
    }
    const char *problem = TF_GetCode(call.status) ? NULL : function(&call);
    if (problem) TF_SetStatus(call.status, TF_INVALID_ARGUMENT, problem);
    if (TF_GetCode(call.status)) TF_OpKernelContext_Failure(context, call.status);
    for (int n = 0; n < inputs; n++) TF_DeleteTensor(call.inputs[n]);
    TF_DeleteStatus(call.status);
}

static void compute_sum(void *self, void *context) { (void)self, compute(context, 2, call_sum); }
static void compute_gather(void *self, void *context) {
    (void)self, compute(context, 2, call_gather);
}
static void compute_update(void *self, void *context) {
    (void)self, compute(context, MOST_INPUTS, call_update);
}

static const struct {
    const char *name, *attribute, *inputs[MOST_INPUTS + 2], *output;
    Compute *function;
} OPERATIONS[] = {
    {"TfosSum", "T: {float, double}", {"values: T", "group: int64"}, "result: T", compute_sum},
    {"TfosGather", "T: {float, double, int64}", {"values: T", "group: int64"}, "result: T",
     compute_gather},
    {"TfosUpdate", "N: int >= 1",
     {"bucket: float", "update: int64", "rate: float", "steps: int64", "parts: N * resource"},
     NULL, compute_update},
};

static void define(size_t number, void *status) {
    const char *name = OPERATIONS[number].name, *output = OPERATIONS[number].output;
    void *op = TF_NewOpDefinitionBuilder(name);
    TF_OpDefinitionBuilderAddAttr(op, OPERATIONS[number].attribute);
    for (const char *const *input = OPERATIONS[number].inputs; *input; input++) {
        TF_OpDefinitionBuilderAddInput(op, *input);
    }
    if (output) TF_OpDefinitionBuilderAddOutput(op, output);
    TF_OpDefinitionBuilderSetIsStateful(op, true);
    TF_OpDefinitionBuilderSetShapeInferenceFunction(op, TF_ShapeInferenceContextSetUnknownShape);
    TF_RegisterOpDefinition(op, status);
    if (TF_GetCode(status)) return;
    void *builder = TF_NewKernelBuilder(name, "CPU", NULL, OPERATIONS[number].function, NULL);
    TF_RegisterKernelBuilder(name, builder, status);
}

/* Returns null, or what went wrong. `find` gives a function of TensorFlow's by its name. */
const char *tfos_register(void *(*find)(const char *)) {
#define FIND(Result, name, ...) \
    if (!(TF_##name = (Result(*)(__VA_ARGS__))find("TF_" #name))) return "no TF_" #name;
    INTERFACE(FIND)
    void *status = TF_NewStatus();
    for (size_t n = 0; n < sizeof OPERATIONS / sizeof *OPERATIONS && !TF_GetCode(status); n++) {
        define(n, status);
    }
    if (TF_GetCode(status)) return TF_Message(status);
    TF_DeleteStatus(status);
    return NULL;
}
