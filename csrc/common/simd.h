// Vectors of the target's native width, for NAME.target.cpp files. Operators work lane by lane.
#pragma once

#include <stdint.h>

#include "common/dtype.h"

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__) && defined(PS_USE_NEON)
#define PS_NEON
#include <arm_neon.h>
#endif

#define PS_INLINE inline __attribute__((always_inline))
#define PS_UNROLL _Pragma("GCC unroll 32")

namespace probestore::PS_TARGET {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(PS_NEON)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));

template <class T>
PS_INLINE T min(T a, T b) {
  return a < b ? a : b;
}
template <class T>
PS_INLINE T max(T a, T b) {
  return a > b ? a : b;
}

// Reads or writes a value at any alignment.
template <class V>
PS_INLINE V read(const void* from) {
  V value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}
template <class V>
PS_INLINE void store(void* to, V value) {
  __builtin_memcpy(to, &value, sizeof value);
}

PS_INLINE Floats broadcast(float value) { return value - Floats{}; }

// Stops the compiler from reading a value from memory again for each use.
PS_INLINE Floats in_register(Floats value) {
#if defined(__x86_64__)
  asm("" : "+v"(value));
#endif
  return value;
}

// a * b + c, rounded once where the target has the instruction.
PS_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__) && defined(__FMA__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(PS_NEON)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

constexpr float kLog2e = 1.44269504f;

// 2^x for x <= 0, to 2e-7. Exactly 0 far below, so that a masked key adds nothing.
PS_INLINE Floats exp2_nonpositive(Floats x) {
  const Floats shifted = x + 0x1.8p23f, fraction = x - (shifted - 0x1.8p23f);
  Floats power = broadcast(1.54035304e-4f);
  constexpr float kTaylor[] = {1.33335581e-3f, 9.61812911e-3f, 5.55041087e-2f, 0.240226507f, 0.693147181f, 1.0f};
  PS_UNROLL for (float term : kTaylor) power = multiply_add(power, fraction, broadcast(term));
  return x < -126.0f ? Floats{} : power * (Floats)(((Words)shifted + 127) << 23);
}

PS_INLINE Words load_halves(const void* from) {
#if defined(__AVX512F__)  // GCC 12 would convert each half of the vector apart.
  return (Words)_mm512_maskz_cvtepu16_epi32(0xffff, read<__m256i>(from));
#elif defined(__AVX2__)
  return (Words)_mm256_cvtepu16_epi32(read<__m128i>(from));
#elif defined(PS_NEON)
  return vmovl_u16(read<uint16x4_t>(from));
#else
  return __builtin_convertvector(read<Halves>(from), Words);
#endif
}

// kLanes elements, widened to float32.
PS_INLINE Floats load(const float* from) { return read<Floats>(from); }
PS_INLINE Floats load(const BFloat16* from) { return (Floats)(load_halves(from) << 16); }
PS_INLINE Floats load(const Float16* from) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, read<__m256i>(from));
#elif defined(__AVX2__) && defined(__F16C__)
  return _mm256_cvtph_ps(read<__m128i>(from));
#elif defined(PS_NEON)
  return vcvt_f32_f16(read<float16x4_t>(from));
#else
  const Ints bits = (Ints)load_halves(from), magnitude = bits & 0x7fff;
  const Ints subnormal = (Ints)(__builtin_convertvector(magnitude, Floats) * 0x1p-24f);
  const Ints rebiased = (magnitude << 13) + (magnitude >= 0x7c00 ? Ints{} + (224 << 23) : Ints{} + (112 << 23));
  return (Floats)((Words)(magnitude < 0x400 ? subnormal : rebiased) | (Words)(bits & 0x8000) << 16);
#endif
}
PS_INLINE Floats load(const int8_t* from) {
#if defined(__AVX512F__)
  return __builtin_convertvector((Ints)_mm512_maskz_cvtepi8_epi32(0xffff, read<__m128i>(from)), Floats);
#elif defined(__AVX2__)
  return __builtin_convertvector((Ints)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(read<int64_t>(from))), Floats);
#else
  typedef int8_t Bytes __attribute__((vector_size(kLanes)));
  return __builtin_convertvector(__builtin_convertvector(read<Bytes>(from), Ints), Floats);
#endif
}

// The first `count` (at most kLanes) elements, then zeros. Nothing past them is read.
template <class T>
PS_INLINE Floats load_first(const T* from, int count) {
  T padded[kLanes] = {};
#if defined(__AVX512BW__) && defined(__AVX512VL__)
  if constexpr (sizeof(T) == 4) return _mm512_maskz_loadu_ps((1u << count) - 1, from);
  else if constexpr (sizeof(T) == 1) store(padded, _mm_maskz_loadu_epi8((1u << count) - 1, from));
  else store(padded, _mm256_maskz_loadu_epi16((1u << count) - 1, from));
#else
  __builtin_memcpy(padded, from, count * sizeof(T));
#endif
  return load(padded);
}

// Cuts a, then b, into blocks of 2 * Half lanes, and adds each block's upper half to its lower.
template <int Half, int... Lane>
PS_INLINE Floats fold(Floats a, Floats b) {
  if constexpr (sizeof...(Lane) < kLanes) {
    return fold<Half, Lane..., sizeof...(Lane) + sizeof...(Lane) / Half * Half>(a, b);
  } else {
#ifdef __clang__
    return __builtin_shufflevector(a, b, Lane...) + __builtin_shufflevector(a, b, (Lane + Half)...);
#else
    return __builtin_shuffle(a, b, Ints{Lane...}) + __builtin_shuffle(a, b, Ints{(Lane + Half)...});
#endif
  }
}

// Lane i is the sum of the lanes of vectors[i], for i below Count (at most kLanes). The order of additions is fixed.
template <int Count, int Half = kLanes / 2>
PS_INLINE Floats sum_each(const Floats* vectors) {
  Floats folded[(Count + 1) / 2];
  PS_UNROLL for (int i = 0; i < Count; i += 2) folded[i / 2] = fold<Half>(vectors[i], vectors[min(i + 1, Count - 1)]);
  if constexpr (Half == 1) return folded[0];
  else return sum_each<(Count + 1) / 2, Half / 2>(folded);
}

PS_INLINE float sum_lanes(Floats vector) { return sum_each<1>(&vector)[0]; }

}  // namespace probestore::PS_TARGET
