// Stands in for CUDA's half-precision header.
#pragma once

#include <cmath>

inline unsigned short __ushort_as_half(unsigned short bits) { return bits; }

inline float __half2float(unsigned short bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  const float finite = exponent ? std::ldexp(1024.0f + fraction, exponent - 25) : std::ldexp(1.0f * fraction, -24);
  return std::copysign(exponent < 31 ? finite : fraction ? NAN : INFINITY, bits >> 15 ? -1.0f : 1.0f);
}
