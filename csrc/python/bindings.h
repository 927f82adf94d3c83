// What every bindings.cpp shares: registration, views of the caller's arrays, and errors that name the argument.
#pragma once

#include <pybind11/pybind11.h>

#include <initializer_list>
#include <string>

#include "common/dtype.h"
#include "common/errors.h"

namespace probestore {

namespace py = pybind11;

// A static Bindings object adds its functions to the module at import.
struct Bindings {
  explicit Bindings(void (*define)(py::module_&));
};

#ifdef PS_CUDA
constexpr bool kCudaBuilt = true;
#else
constexpr bool kCudaBuilt = false;
#endif

constexpr int kCpu = -1;
constexpr int64_t kAnySize = -1;

// A view of a NumPy array or a DLPack capsule, which must outlive it. uint16 is read as bfloat16 bits.
struct Array {
  static constexpr int kMaxDims = 4;

  Array(const char* name, py::handle source);

  // Each throws BadArgument, or returns the array so that checks can be chained.
  const Array& require_dtype(std::initializer_list<DType> allowed) const;
  const Array& require_shape(std::initializer_list<int64_t> expected) const;
  const Array& require_device(int expected) const;
  const Array& require_contiguous() const;
  const Array& require_contiguous_rows() const;
  [[noreturn]] void fail(const std::string& expected, const std::string& actual) const;

  template <class T>
  T* as() const {
    return static_cast<T*>(data);
  }

  const char* name;
  py::handle source;
  void* data;
  DType dtype;
  int device;  // kCpu, or a CUDA device's index
  int ndim;
  int64_t shape[kMaxDims] = {};
  int64_t strides[kMaxDims] = {};  // in elements
};

// Runs on_cpu() or on_gpu(stream) without the GIL. Returns false, having run neither, for a GPU in a build without
// CUDA. on_gpu must be generic (`auto stream`), so that such a build does not link what it calls.
template <class OnCpu, class OnGpu>
bool run_on(int device, [[maybe_unused]] uintptr_t stream, const OnCpu& on_cpu, [[maybe_unused]] const OnGpu& on_gpu) {
  py::gil_scoped_release release;
  if (device == kCpu) on_cpu();
  else if constexpr (kCudaBuilt) on_gpu(stream);
  return device == kCpu || kCudaBuilt;
}

}  // namespace probestore
