/* The loops over a step's rows. In NumPy their many small passes would take longer than the model.
 *
 * A key is a table's number and an id. loops.py checks all sizes and types, and describes the
 * arguments. Nothing here allocates.
 */

#include <math.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct {
    int64_t table, id;
} Key;

enum { NONE = -1, AHEAD = 8, STRIDE = 1024 };
static const uint64_t GOLDEN = 0x9E3779B97F4A7C15u;

/* An index: `mask` + 1 cells, at most half of which hold a place in `stored`. */

static uint64_t hash(Key key) {
    uint64_t bits = (uint64_t)key.id + (uint64_t)key.table * GOLDEN;
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9u;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EBu;
    return bits ^ bits >> 31;
}

/* The one that holds `key`, or else the empty one where it belongs. */
static uint64_t cell_of(const int64_t *cells, uint64_t mask, const Key *stored, Key key) {
    uint64_t cell = hash(key) & mask;
    while (cells[cell] != NONE &&
           (stored[cells[cell]].id != key.id || stored[cells[cell]].table != key.table)) {
        cell = (cell + 1) & mask;
    }
    return cell;
}

void tfos_find(const int64_t *cells, uint64_t mask, const Key *stored, const Key *keys,
               int64_t count, int64_t *places) {
    /* In passes, so that the processor waits for many cache misses at once. */
    for (int64_t n = 0; n < count; n++) places[n] = cells[hash(keys[n]) & mask];
    for (int64_t n = 0; n < count; n++) {
        if (n + AHEAD < count && places[n + AHEAD] != NONE) {
            __builtin_prefetch(&stored[places[n + AHEAD]]);
        }
        places[n] = cells[cell_of(cells, mask, stored, keys[n])];
    }
}

void tfos_insert(int64_t *cells, uint64_t mask, const Key *stored, const int64_t *places,
                 int64_t count) {
    for (int64_t n = 0; n < count; n++) {
        uint64_t cell = hash(stored[places[n]]) & mask;
        while (cells[cell] != NONE) cell = (cell + 1) & mask;
        cells[cell] = places[n];
    }
}

/* Later cells move up into the gap, unless that is before where their search begins. */
void tfos_remove(int64_t *cells, uint64_t mask, const Key *stored, const int64_t *places,
                 int64_t count) {
    for (int64_t n = 0; n < count; n++) {
        uint64_t gap = cell_of(cells, mask, stored, stored[places[n]]);
        for (uint64_t cell = (gap + 1) & mask; cells[cell] != NONE; cell = (cell + 1) & mask) {
            if (((cell - hash(stored[cells[cell]])) & mask) >= ((cell - gap) & mask)) {
                cells[gap] = cells[cell];
                gap = cell;
            }
        }
        cells[gap] = NONE;
    }
}

/* As Spec.owners_of. */
static int64_t owner_of(Key key, int64_t owners, bool scatters) {
    return (int64_t)((scatters ? (uint64_t)key.id * GOLDEN >> 40 : (uint64_t)key.id) % owners);
}

/* `cells` start empty, and `ends` as zeros. */
void tfos_distinct(int64_t *cells, uint64_t mask, const Key *keys, int64_t count, int64_t owners,
                   bool scatters, Key *distinct, int64_t *copies, int64_t *ends) {
    /* A first copy notes its owner, as a negative number, and a later one the first. */
    for (int64_t n = 0; n < count; n++) {
        int64_t *cell = &cells[cell_of(cells, mask, keys, keys[n])];
        if (*cell == NONE) {
            int64_t owner = owner_of(keys[n], owners, scatters);
            *cell = n, copies[n] = ~owner, ends[owner]++;
        } else {
            copies[n] = *cell;
        }
    }
    for (int64_t owner = 0, start = 0; owner < owners; owner++) {
        int64_t size = ends[owner];
        ends[owner] = start, start += size;
    }
    for (int64_t n = 0; n < count; n++) {
        copies[n] = copies[n] < 0 ? ends[~copies[n]]++ : copies[copies[n]];
        distinct[copies[n]] = keys[n];
    }
}

void tfos_add(float *sums, int64_t columns, const int64_t *copies, const float *rows, int64_t count,
              int64_t width, bool squares, bool sightings) {
    for (int64_t n = 0; n < count; n++) {
        float *restrict sum = sums + copies[n] * columns;
        const float *restrict row = rows + n * width;
        for (int64_t k = 0; k < width; k++) sum[k] += row[k];
        for (int64_t k = 0; squares && k < width; k++) sum[width + k] += row[k] * row[k];
        if (sightings) sum[columns - 1] += 1;
    }
}

/* An optimizer. loops.py has the same fields, and rules.py the same kinds. */

enum { DESCENT, MOMENTUM, NESTEROV, ADAGRAD, ADAM };
typedef struct {
    int64_t kind;
    double decay, first, second, epsilon;
    bool has_momentum, has_squares;
} Rule;

/* The same with the factors of one step. */
typedef struct {
    int64_t kind;
    float rate, shrink, first, second, epsilon;
    bool has_momentum, has_squares;
} Step;

static Step step_of(const Rule *rule, float rate, int64_t steps_before) {
    Step step = {rule->kind, rate, (float)(rule->decay * rate), (float)rule->first,
                 (float)rule->second, (float)rule->epsilon, rule->has_momentum, rule->has_squares};
    if (rule->kind == ADAM) {
        /* In 32 bits, as Keras has them: one minus the second is mostly rounding at first. */
        float first = (float)pow(step.first, (double)(steps_before + 1));
        float second = (float)pow(step.second, (double)(steps_before + 1));
        step.rate = rate * sqrtf(1 - second) / (1 - first);
        step.first = (float)(1 - rule->first), step.second = (float)(1 - rule->second);
    }
    return step;
}

/* A moment that has decayed this far would soon be subnormal, and slow. */
static float settled(float moment) { return fabsf(moment) < 1e-30f ? 0 : moment; }

static inline void move(Step step, float *const *parts, int64_t at, int64_t width,
                        const float *restrict sum) {
    float *restrict row = parts[0] + at;
    float *restrict one = step.kind == DESCENT ? NULL : parts[1] + at;
    float *restrict two = step.kind == ADAM ? parts[2] + at : NULL;
#define EACH for (int64_t k = 0; k < width; k++)
#define SQUARE (step.has_squares ? sum[width + k] : sum[k] * sum[k])
    if (step.kind == DESCENT) {
        EACH row[k] -= sum[k] * step.rate;
    } else if (step.kind == ADAGRAD) {
        EACH row[k] -= step.rate * sum[k] / sqrtf((one[k] += SQUARE) + step.epsilon);
    } else if (step.kind == ADAM) {
        EACH {
            one[k] = settled(one[k] + (sum[k] - one[k]) * step.first);
            two[k] = settled(two[k] + (SQUARE - two[k]) * step.second);
            row[k] -= one[k] * step.rate / (sqrtf(two[k]) + step.epsilon);
        }
    } else {
        EACH one[k] = settled(one[k] * step.first - sum[k] * step.rate);
        EACH row[k] += step.kind == NESTEROV ? one[k] * step.first - sum[k] * step.rate : one[k];
    }
}

static inline void shrink(Step step, float *row, int64_t width) {
    for (int64_t k = 0; step.shrink != 0 && k < width; k++) row[k] -= row[k] * step.shrink;
}

void tfos_update_some(const Rule *rule, float rate, int64_t steps_before, float *const *parts,
                      int64_t part_count, int64_t width, const int64_t *places, int64_t count,
                      const float *sums, int64_t columns) {
    Step step = step_of(rule, rate, steps_before);
    for (int64_t n = 0; n < count; n++) {
        for (int64_t p = 0; p < part_count && n + AHEAD < count && places[n + AHEAD] != NONE; p++) {
            __builtin_prefetch(parts[p] + places[n + AHEAD] * width, 1);
            __builtin_prefetch(parts[p] + places[n + AHEAD] * width + width - 1, 1);
        }
        if (places[n] != NONE) move(step, parts, places[n] * width, width, sums + n * columns);
    }
}

/* `order` sorts `places`. `zeros` is one row of sums. */
void tfos_update_all(const Rule *rule, float rate, int64_t steps_before, float *const *parts,
                     int64_t rows, int64_t width, const int64_t *places, const int64_t *order,
                     int64_t count, const float *sums, int64_t columns, const float *zeros) {
    Step step = step_of(rule, rate, steps_before);
    int64_t n = 0;
    while (n < count && places[order[n]] == NONE) n++;
    for (int64_t place = 0; place < rows; place++) {
        shrink(step, parts[0] + place * width, width);
        if (n < count && places[order[n]] == place) {
            move(step, parts, place * width, width, sums + order[n++] * columns);
        } else if (step.has_momentum) {
            move(step, parts, place * width, width, zeros);
        }
    }
}

/* The values from `start` up to `end` of an ordinary weight. The exchange's kernel calls this. */
void tfos_update_dense(const Rule *rule, float rate, int64_t steps_before, float *const *parts,
                       const float *gradient, int64_t start, int64_t end) {
    Step step = step_of(rule, rate, steps_before);
    step.has_squares = false;
    for (int64_t at = start; at < end; at += STRIDE) {
        int64_t width = end - at < STRIDE ? end - at : STRIDE;
        shrink(step, parts[0] + at, width);
        move(step, parts, at, width, gradient + at);
    }
}
