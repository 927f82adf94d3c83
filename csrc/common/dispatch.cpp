#include "common/dispatch.h"

#include <atomic>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace probestore {

bool cpu_supports(Target target) {
#if defined(__x86_64__)
  __builtin_cpu_init();
  if (target == Target::avx2) {
    unsigned eax, ebx, ecx, edx;  // Clang before 19 has no name for F16C.
    return __builtin_cpu_supports("sse4.2") && __builtin_cpu_supports("popcnt") && __builtin_cpu_supports("avx2") &&
           __builtin_cpu_supports("fma") && __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  }
  if (target == Target::avx512) {
    return cpu_supports(Target::avx2) && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  }
#elif defined(__aarch64__)
  if (target == Target::neon) return true;
#endif
  return target == Target::baseline;
}

namespace {

Target best_target() {
  for (NamedTarget named : kTargets) {
    if (cpu_supports(named.target)) return named.target;
  }
  return Target::baseline;
}

std::atomic<Target> active{best_target()};

}  // namespace

Target active_target() { return active.load(std::memory_order_relaxed); }
void set_active_target(Target target) { active.store(target, std::memory_order_relaxed); }

}  // namespace probestore
