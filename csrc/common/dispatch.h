// One source, several instruction sets.
//
// A NAME.target.cpp file is compiled once for each target and defines its functions in probestore::PS_TARGET. It
// includes neither the C++ library nor pybind11: their inline functions would be compiled for AVX-512 too, and the
// linker might keep that copy for every caller.
#pragma once

namespace probestore {

enum class Target { baseline, neon, avx2, avx512 };

struct NamedTarget {
  const char* name;
  Target target;
};
// The best comes first.
constexpr NamedTarget kTargets[] = {
    {"avx512", Target::avx512}, {"avx2", Target::avx2}, {"neon", Target::neon}, {"baseline", Target::baseline}};

Target active_target();
void set_active_target(Target target);
bool cpu_supports(Target target);

}  // namespace probestore

// PS_DECLARE(void f(int)) declares f for every target, and PS_DISPATCH(f) is a pointer to the active target's.
#define PS_DECLARE(...) \
  namespace baseline {  \
  __VA_ARGS__;          \
  }                     \
  namespace neon {      \
  __VA_ARGS__;          \
  }                     \
  namespace avx2 {      \
  __VA_ARGS__;          \
  }                     \
  namespace avx512 {    \
  __VA_ARGS__;          \
  }

#if defined(__x86_64__)
#define PS_DISPATCH(name)                                                               \
  (probestore::active_target() == probestore::Target::avx512 ? probestore::avx512::name \
   : probestore::active_target() == probestore::Target::avx2 ? probestore::avx2::name   \
                                                             : probestore::baseline::name)
#elif defined(__aarch64__)
#define PS_DISPATCH(name) \
  (probestore::active_target() == probestore::Target::neon ? probestore::neon::name : probestore::baseline::name)
#else
#define PS_DISPATCH(name) (probestore::baseline::name)
#endif
