#include <pybind11/numpy.h>

#include <algorithm>

#include "python/bindings.h"

namespace probestore {
namespace {

// The start of what a DLPack capsule points to.
struct DLTensor {
  char* data;
  int32_t device_type, device_index, ndim;
  uint8_t kind, bits;
  uint16_t lanes;
  int64_t *shape, *strides;
  uint64_t byte_offset;
};
constexpr int32_t kDLCuda = 2, kDLCpu = 1, kDLPinned = 3;

// `kind` is NumPy's letter, with 'u' for bfloat16 too.
DType dtype_of(char kind, int64_t bytes) {
  if (kind == 'f' && bytes <= 8) return bytes == 2 ? DType::float16 : bytes == 4 ? DType::float32 : DType::float64;
  if (kind == 'i' && bytes >= 4) return bytes == 4 ? DType::int32 : DType::int64;
  if (kind == 'i' && bytes == 1) return DType::int8;
  if (kind == 'u' && bytes == 2) return DType::bfloat16;
  return kind == 'b' ? DType::boolean : DType::other;
}

std::string describe(DType dtype) {
  const char* names[] = {"bfloat16", "float16", "float32", "float64", "int8", "int32", "int64", "bool", "another type"};
  return names[static_cast<int>(dtype)];
}

std::string describe(const int64_t* shape, size_t ndim) {
  std::string text;
  for (size_t axis = 0; axis < ndim; ++axis) {
    text += (axis ? ", " : "") + (shape[axis] == kAnySize ? "any" : std::to_string(shape[axis]));
  }
  return "[" + text + "]";
}

std::string describe_device(int device) { return device == kCpu ? "cpu" : "cuda:" + std::to_string(device); }

void view_capsule(Array& view) {
  const auto* tensor = static_cast<const DLTensor*>(PyCapsule_GetPointer(view.source.ptr(), "dltensor"));
  if (!tensor) throw py::error_already_set();
  if (tensor->device_type != kDLCpu && tensor->device_type != kDLPinned && tensor->device_type != kDLCuda) {
    view.fail("be on the CPU or a CUDA device", "another device");
  }
  view.data = tensor->data ? tensor->data + tensor->byte_offset : nullptr;
  view.device = tensor->device_type == kDLCuda ? tensor->device_index : kCpu;
  view.dtype = dtype_of(tensor->kind <= 6 ? "iuf?u?b"[tensor->kind] : '?', tensor->bits / 8);
  view.ndim = tensor->ndim;
  int64_t dense = 1;
  for (int axis = std::min(view.ndim, Array::kMaxDims); axis--; dense *= view.shape[axis]) {
    view.shape[axis] = tensor->shape[axis];
    view.strides[axis] = tensor->strides ? tensor->strides[axis] : dense;
  }
}

void view_numpy(Array& view) {
  const auto array = py::reinterpret_borrow<py::array>(view.source);
  const py::dtype dtype = array.dtype();
  const int64_t bytes = dtype.itemsize();
  view.data = const_cast<void*>(array.data());
  view.device = kCpu;
  view.dtype = dtype.byteorder() == '>' ? DType::other : dtype_of(dtype.kind(), bytes);
  view.ndim = static_cast<int>(array.ndim());
  if (view.dtype == DType::other) return;
  if (!(array.flags() & py::detail::npy_api::NPY_ARRAY_ALIGNED_)) view.fail("be aligned in memory", "between elements");
  for (int axis = 0; axis < std::min(view.ndim, Array::kMaxDims); ++axis) {
    view.shape[axis] = array.shape(axis);
    view.strides[axis] = array.strides(axis) / bytes;
  }
}

bool is_empty(const Array& array) { return std::count(array.shape, array.shape + array.ndim, 0) > 0; }

}  // namespace

Array::Array(const char* name, py::handle source) : name(name), source(source) {
  if (PyCapsule_CheckExact(source.ptr())) view_capsule(*this);
  else if (py::isinstance<py::array>(source)) view_numpy(*this);
  else fail("be an array or a tensor", Py_TYPE(source.ptr())->tp_name);
  if (ndim > kMaxDims) fail("have at most " + std::to_string(kMaxDims) + " axes", std::to_string(ndim));
}

void Array::fail(const std::string& expected, const std::string& actual) const {
  throw BadArgument(std::string(name) + " must " + expected + ", not " + actual);
}

const Array& Array::require_dtype(std::initializer_list<DType> allowed) const {
  if (std::find(allowed.begin(), allowed.end(), dtype) != allowed.end()) return *this;
  std::string names;
  for (DType candidate : allowed) names += (names.empty() ? "" : " or ") + describe(candidate);
  fail("be " + names, py::hasattr(source, "dtype") ? std::string(py::str(source.attr("dtype"))) : describe(dtype));
}

const Array& Array::require_shape(std::initializer_list<int64_t> expected) const {
  const auto matches = [](int64_t expected, int64_t size) { return expected == kAnySize || expected == size; };
  if (std::equal(expected.begin(), expected.end(), shape, shape + ndim, matches)) return *this;
  fail("have shape " + describe(expected.begin(), expected.size()), describe(shape, ndim));
}

const Array& Array::require_device(int expected) const {
  if (device != expected) fail("be on " + describe_device(expected), describe_device(device));
  return *this;
}

const Array& Array::require_contiguous() const {
  int64_t dense = 1;
  for (int axis = ndim; axis--; dense *= shape[axis]) {
    if (shape[axis] > 1 && strides[axis] != dense && !is_empty(*this)) {
      fail("be contiguous", "of strides " + describe(strides, ndim));
    }
  }
  return *this;
}

const Array& Array::require_contiguous_rows() const {
  if (ndim > 0 && shape[ndim - 1] > 1 && strides[ndim - 1] != 1 && !is_empty(*this)) {
    fail("be contiguous along its last axis", "of strides " + describe(strides, ndim));
  }
  return *this;
}

}  // namespace probestore
