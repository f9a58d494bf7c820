// Integer dot products, written once for each instruction set. Each lane of a vector belongs to one
// output, and holds a word: four bytes, or two int16.
#pragma once

#include "simd.h"

typedef VECTOR(uint8_t, 4 * LANES) bytes;
typedef VECTOR(int16_t, 2 * LANES) shorts;
typedef VECTOR(uint16_t, 2 * LANES) unsigned_shorts;

#if LANES == 16
#define X86(name, ...) ((ints)_mm512_##name(__VA_ARGS__))
#define NATIVE(x) ((__m512i)(x))
#elif LANES == 8
#define X86(name, ...) ((ints)_mm256_##name(__VA_ARGS__))
#define NATIVE(x) ((__m256i)(x))
#endif

// With BYTE_DOT, a lane sums products of bytes as an int32. Without it, a lane is two int16 sums.
#if LANES == 16 && defined(__AVX512VNNI__)
#define VNNI(name, ...) X86(name##_epi32, __VA_ARGS__)
#elif LANES == 8 && defined(__AVXVNNI__)
#define VNNI(name, ...) X86(name##_avx_epi32, __VA_ARGS__)
#endif
#if defined(VNNI) || LANES == 4
#define BYTE_DOT 1
#else
#define BYTE_DOT 0
#endif
// x86 multiplies unsigned weights with signed inputs. NEON takes both as signed.
#define UNSIGNED_WEIGHTS (LANES != 4)

#define BOTH UNROLLED for (int half = 0; half < 2; half++)

INLINE int32_t word_at(const void *address) {
    int32_t word;
    memcpy(&word, address, sizeof word);
    return word;
}

// Adds to `sums[half]` the dot product of each word of `weights[half]` with `word`, all read as bytes.
INLINE void add_byte_products(ints sums[2], const ints weights[2], int32_t word) {
    ints inputs = (ints){0} + word;
#if defined(VNNI) && LANES == 16
    BOTH __asm__("vpdpbusd %2, %1, %0" : "+v"(sums[half]) : "v"(weights[half]), "v"(inputs));
#elif defined(VNNI)
    BOTH sums[half] = VNNI(dpbusd, NATIVE(sums[half]), NATIVE(weights[half]), NATIVE(inputs));
#elif LANES >= 8
    ints products;
    __asm__("vpmaddubsw %3, %4, %2; vpmaddubsw %3, %5, %3; vpaddw %2, %0, %0; vpaddw %3, %1, %1"
            : "+v"(sums[0]), "+v"(sums[1]), "=&v"(products), "+&v"(inputs)
            : "v"(weights[0]), "v"(weights[1]));
#elif defined(__ARM_FEATURE_DOTPROD)
    BOTH sums[half] = vdotq_s32(sums[half], (int8x16_t)weights[half], (int8x16_t)inputs);
#else
    BOTH {
        int8x16_t a = (int8x16_t)weights[half], b = (int8x16_t)inputs;
        int16x8_t pairs = vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b));
        sums[half] = vpadalq_s16(sums[half], pairs);
    }
#endif
}

// The same, for sums that start at zero.
INLINE void set_byte_products(ints sums[2], const ints weights[2], int32_t word) {
#if defined(VNNI) && LANES == 16
    // Clearing a register is free, and copying a clear one is not.
    BOTH __asm__("vpxord %x0, %x0, %x0; vpdpbusd %2, %1, %0"
                 : "=&v"(sums[half])
                 : "v"(weights[half]), "v"((ints){0} + word));
#elif BYTE_DOT
    BOTH sums[half] = (ints){0};
    add_byte_products(sums, weights, word);
#else
    BOTH sums[half] = X86(maddubs_epi16, NATIVE(weights[half]), NATIVE((ints){0} + word));
#endif
}

// Sums of byte products, times a scale: a float with BYTE_DOT, and otherwise an int16 given twice.
INLINE floats scale_byte_sums(ints sums, int32_t scale) {
#if BYTE_DOT
    return __builtin_convertvector(sums, floats) * (floats)((ints){0} + scale);
#else
    return __builtin_convertvector(X86(madd_epi16, NATIVE(sums), NATIVE((ints){0} + scale)), floats);
#endif
}

// Looks up each byte of `indices`, which is under 16. `table` repeats every 16 bytes.
INLINE bytes look_up(bytes table, bytes indices) {
#if LANES == 4
    return vqtbl1q_u8(table, indices);
#else
    return (bytes)X86(shuffle_epi8, NATIVE(table), NATIVE(indices));
#endif
}

// LANES int8 as int32.
INLINE ints load_int8(const void *address) {
#if LANES == 16
    return X86(cvtepi8_epi32, _mm_loadu_si128(address));
#elif LANES == 8
    return X86(cvtepi8_epi32, _mm_loadl_epi64(address));
#else
    return vmovl_s16(vget_low_s16(vmovl_s8((int8x8_t)vdup_n_s32(word_at(address)))));
#endif
}

INLINE floats to_floats(ints x) { return __builtin_convertvector(x, floats); }
