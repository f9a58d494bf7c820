// The machine's widest vectors. Operators come from the compiler's vector extension, so only what
// has no operator is written once for each instruction set.
#pragma once

#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CACHE_LINE 64
// Hides a variable's value from the compiler, which would otherwise give each address its own counter.
#define OPAQUE(variable) __asm__("" : "+r"(variable))

#if defined(__AVX512BW__)
#include <immintrin.h>
#define LANES 16
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#include <immintrin.h>
#define LANES 8
#elif defined(__aarch64__)
#include <arm_neon.h>
#define LANES 4
#else
#error "the fused layers need AVX2, AVX-512 or NEON"
#endif

#define VECTOR(type, count) type __attribute__((vector_size(sizeof(type) * (count)), aligned(1), may_alias))
typedef VECTOR(float, LANES) floats;
typedef VECTOR(int32_t, LANES) ints;
typedef VECTOR(int16_t, LANES) halves;  // The bits of fp16 numbers, or narrowed integers.
#define AT(type, address) (*(type *)(address))

#if LANES == 16
INLINE floats multiply_add(floats a, floats b, floats sum) { return _mm512_fmadd_ps(a, b, sum); }
INLINE floats larger(floats a, floats b) { return _mm512_max_ps(a, b); }
INLINE ints nearest(floats x) { return (ints)_mm512_cvtps_epi32(x); }
INLINE floats from_halves(halves x) { return _mm512_cvtph_ps((__m256i)x); }
INLINE halves to_halves(floats x) { return (halves)_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
#elif LANES == 8
INLINE floats multiply_add(floats a, floats b, floats sum) { return _mm256_fmadd_ps(a, b, sum); }
INLINE floats larger(floats a, floats b) { return _mm256_max_ps(a, b); }
INLINE ints nearest(floats x) { return (ints)_mm256_cvtps_epi32(x); }
INLINE floats from_halves(halves x) { return _mm256_cvtph_ps((__m128i)x); }
INLINE halves to_halves(floats x) { return (halves)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
#else
INLINE floats multiply_add(floats a, floats b, floats sum) { return vfmaq_f32(sum, a, b); }
INLINE floats larger(floats a, floats b) { return vmaxq_f32(a, b); }
INLINE ints nearest(floats x) { return vcvtnq_s32_f32(x); }
INLINE floats from_halves(halves x) { return vcvt_f32_f16((float16x4_t)x); }
INLINE halves to_halves(floats x) { return (halves)vcvt_f16_f32(x); }
#endif

// `multiply_add` for a sum that stays in its register, which GCC would otherwise copy to and fro.
INLINE void add_product(floats *sum, floats a, floats b) {
#if LANES == 16
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(*sum) : "v"(a), "v"(b));
#else
    *sum = multiply_add(a, b, *sum);
#endif
}

INLINE floats splat(float x) { return x - (floats){0}; }
INLINE floats magnitude(floats x) { return (floats)((ints)x & INT32_MAX); }

// Reads `pair`, and each lane of `left` and `right`, as two int16, and adds their dot products to the sums.
INLINE void add_pair_products(ints sums[2], ints left, ints right, int32_t pair) {
#if LANES == 16 && defined(__AVX512VNNI__)
    // Given intrinsics, GCC copies the sums from register to register.
    __asm__("vpdpwssd %4, %2, %0; vpdpwssd %4, %3, %1"
            : "+&v"(sums[0]), "+&v"(sums[1])
            : "v"(left), "v"(right), "v"((ints){0} + pair));
#elif LANES == 8 && defined(__AVXVNNI__)
    sums[0] = (ints)_mm256_dpwssd_avx_epi32((__m256i)sums[0], (__m256i)left, _mm256_set1_epi32(pair));
    sums[1] = (ints)_mm256_dpwssd_avx_epi32((__m256i)sums[1], (__m256i)right, _mm256_set1_epi32(pair));
#elif LANES >= 8
    // Given intrinsics, GCC reorders the additions, runs out of registers, and loses a fifth.
    ints pairs = (ints){0} + pair, products;
    __asm__("vpmaddwd %4, %3, %2; vpmaddwd %5, %3, %3; vpaddd %2, %0, %0; vpaddd %3, %1, %1"
            : "+v"(sums[0]), "+v"(sums[1]), "=&v"(products), "+&v"(pairs)
            : "v"(left), "v"(right));
#else
    int16x4_t pairs = (int16x4_t)vdup_n_s32(pair);
    sums[0] = vmlal_lane_s16(sums[0], vmovn_s32(left), pairs, 0);
    sums[1] = vmlal_lane_s16(sums[1], vmovn_s32(right), pairs, 0);
    sums[0] = vmlal_lane_s16(sums[0], vshrn_n_s32(left, 16), pairs, 1);
    sums[1] = vmlal_lane_s16(sums[1], vshrn_n_s32(right, 16), pairs, 1);
#endif
}

INLINE void add_products(floats sums[2], floats left, floats right, float factor) {
    sums[0] = multiply_add(left, splat(factor), sums[0]);
    sums[1] = multiply_add(right, splat(factor), sums[1]);
}

#if LANES == 16
INLINE float lane_sum(floats x) { return _mm512_reduce_add_ps(x); }
INLINE float lane_max(floats x) { return _mm512_reduce_max_ps(x); }
#elif LANES == 8
#define REDUCE(combine, x)                                                         \
    __m128 four = combine(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1)); \
    __m128 two = combine(four, _mm_movehl_ps(four, four));                         \
    return combine(two, _mm_movehdup_ps(two))[0]
INLINE float lane_sum(floats x) { REDUCE(_mm_add_ps, x); }
INLINE float lane_max(floats x) { REDUCE(_mm_max_ps, x); }
#else
INLINE float lane_sum(floats x) { return vaddvq_f32(x); }
INLINE float lane_max(floats x) { return vmaxvq_f32(x); }
#endif

// e^x for x <= 0, to about one part in 10^7. It is exactly 0 below -88.
INLINE floats exp_nonpositive(floats x) {
    x = larger(splat(-88.0f), x);
    ints power = nearest(x * 1.44269504f);
    floats whole = __builtin_convertvector(power, floats);
    // ln 2 is split in two, so that its product with a whole number is exact.
    floats rest = multiply_add(whole, splat(2.12194440e-4f), multiply_add(whole, splat(-0.693359375f), x));
    floats series = splat(1.0f / 720);
    const float terms[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
    UNROLLED for (int term = 0; term < 6; term++) series = multiply_add(series, rest, splat(terms[term]));
    return series * (floats)((power + 127) << 23);
}

// A tile is up to TILE rows by two vectors of sums, all of them in registers.
#define TILE 6
#define PANEL (2 * LANES)

// Calls an inlined `function` with its row count as a constant, so that its loops over rows unroll.
#define CALL_TILE(function, count, ...)              \
    switch (count) {                                 \
        case 1: function(1, __VA_ARGS__); break;     \
        case 2: function(2, __VA_ARGS__); break;     \
        case 3: function(3, __VA_ARGS__); break;     \
        case 4: function(4, __VA_ARGS__); break;     \
        case 5: function(5, __VA_ARGS__); break;     \
        default: function(TILE, __VA_ARGS__); break; \
    }
