/* BLAKE2b (RFC 7693) with a digest of 8 bytes, of many texts at once.
 *
 * A library hashes one text for each call, and so leaves most of a vector unit idle. Here each lane
 * of a vector works on a text of its own, and takes the next one when that ends.
 */

#include <cpuid.h>
#include <stdint.h>
#include <string.h>

enum { LANES = 8, BLOCK_BYTES = 128, ROUNDS = 12 };
/* The registers that the kernel must save between threads. */
enum { YMM = 0x06, ZMM = 0xE0 };
typedef uint64_t Words __attribute__((vector_size(8 * LANES)));
#define INLINE static inline __attribute__((always_inline))

static const uint64_t START[8] = {
    0x6A09E667F3BCC908, 0xBB67AE8584CAA73B, 0x3C6EF372FE94F82B, 0xA54FF53A5F1D36F1,
    0x510E527FADE682D1, 0x9B05688C2B3E6C1F, 0x1F83D9ABFB41BD6B, 0x5BE0CD19137E2179,
};
/* A digest of 8 bytes, no key, and no tree. */
static const uint64_t PARAMETERS = 0x01010008;
/* For each round, the order of the block's words, one to a digit. */
static const uint64_t ORDERS[10] = {
    0x0123456789ABCDEF, 0xEA489FD61C02B753, 0xB8C052FDAE367194, 0x7931DCBE265A40F8,
    0x905724AFE1BC683D, 0x2C6A0B834D75FE19, 0xC51FED4A0763928B, 0xDB7EC13950F4862A,
    0x6FE9B308C2D714A5, 0xA2847615FB9E3CD0,
};

typedef struct {
    Words state[8], block[16], bytes_done, is_last;
} Hashes;

INLINE void add_and_rotate(Words *sum, const Words *term, Words *mixed, int bits) {
    *mixed ^= *sum += *term;
    *mixed = *mixed >> bits | *mixed << (64 - bits);
}

INLINE void compress(Hashes *hashes) {
    Words v[16];
    for (int n = 0; n < 8; n++) v[n] = hashes->state[n], v[8 + n] = (Words){0} + START[n];
    v[12] ^= hashes->bytes_done, v[14] ^= hashes->is_last;
#pragma unroll
    for (int round = 0; round < ROUNDS; round++) {
        /* Two words for each column of the 4 by 4 matrix, and then for each diagonal. */
#pragma unroll
        for (int step = 0; step < 16; step++) {
            int column = step / 2 % 4, slant = step / 8;
            Words *a = &v[column], *b = &v[4 + (column + slant) % 4];
            Words *c = &v[8 + (column + 2 * slant) % 4], *d = &v[12 + (column + 3 * slant) % 4];
            *a += hashes->block[ORDERS[round % 10] >> (60 - 4 * step) & 15];
            add_and_rotate(a, b, d, step % 2 ? 16 : 32);
            add_and_rotate(c, d, b, step % 2 ? 63 : 24);
        }
    }
    for (int n = 0; n < 8; n++) hashes->state[n] ^= v[n] ^ v[8 + n];
}

/* Gives a lane the next block of its text. */
INLINE void fill(Hashes *hashes, int lane, const char *text, uint64_t length) {
    uint64_t words[16] = {0}, done = hashes->bytes_done[lane], left = length - done;
    if (left >= BLOCK_BYTES) memcpy(words, text + done, BLOCK_BYTES);
    else if (left) memcpy(words, text + done, left);
    for (int n = 0; n < 16; n++) hashes->block[n][lane] = words[n];
    hashes->is_last[lane] = left <= BLOCK_BYTES ? UINT64_MAX : 0;
    hashes->bytes_done[lane] = left <= BLOCK_BYTES ? length : done + BLOCK_BYTES;
}

INLINE void hash_all(const char *data, const int64_t *offsets, int64_t count, uint64_t *digests) {
    Hashes hashes = {0};
    int64_t texts[LANES], begun = 0, ended = 0;
    for (int lane = 0; lane < LANES; lane++) texts[lane] = -1;
    while (ended < count) {
        for (int lane = 0; lane < LANES; lane++) {
            if (texts[lane] < 0 && begun < count) {
                texts[lane] = begun++, hashes.bytes_done[lane] = 0;
                for (int n = 0; n < 8; n++) hashes.state[n][lane] = START[n] ^ (n ? 0 : PARAMETERS);
            }
            if (texts[lane] < 0) continue;
            const int64_t *span = offsets + texts[lane];
            fill(&hashes, lane, data + span[0], (uint64_t)(span[1] - span[0]));
        }
        compress(&hashes);
        for (int lane = 0; lane < LANES; lane++)
            if (texts[lane] >= 0 && hashes.is_last[lane])
                digests[texts[lane]] = hashes.state[0][lane], texts[lane] = -1, ended++;
    }
}

/* Text n is data[offsets[n]:offsets[n + 1]]. */
__attribute__((target("avx512f"))) void tfos_blake2b_avx512(const char *data, const int64_t *offsets,
                                                            int64_t count, uint64_t *digests) {
    hash_all(data, offsets, count, digests);
}

__attribute__((target("avx2"))) void tfos_blake2b_avx2(const char *data, const int64_t *offsets,
                                                       int64_t count, uint64_t *digests) {
    hash_all(data, offsets, count, digests);
}

/* How many of those two, from the narrower on, both the processor and the kernel support. */
int tfos_vector_units(void) {
    unsigned a, b, c, d, saved;
    if (!__get_cpuid(1, &a, &b, &c, &d) || !(c & bit_OSXSAVE)) return 0;
    __asm__("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
    if (!__get_cpuid_count(7, 0, &a, &b, &c, &d) || !(b & bit_AVX2) || (~saved & YMM)) return 0;
    return b & bit_AVX512F && !(~saved & ZMM) ? 2 : 1;
}
