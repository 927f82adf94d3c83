// Checks against plain references. Buffers have their exact sizes, so that a sanitizer sees any stray access.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <random>
#include <string>

enum class Device { cpu, cuda_shim };

inline std::mt19937_64 generator;

inline void expect(bool condition, const std::string& description) {
  if (condition) return;
  std::fprintf(stderr, "failed: %s\n", description.c_str());
  std::exit(1);
}

void check_columns(Device device);
void check_fit();
void check_score(Device device);
void check_search(Device device);
