// The module: errors, the choice of CPU target, and whatever each family of kernels registered.
#include <vector>

#include "common/dispatch.h"
#include "common/parallel.h"
#include "python/bindings.h"

namespace probestore {
namespace {

std::vector<void (*)(py::module_&)>& families() {
  static std::vector<void (*)(py::module_&)> registered;
  return registered;
}

py::list cpu_targets() {
  py::list names;
  for (auto [name, target] : kTargets) {
    if (cpu_supports(target)) names.append(name);
  }
  return names;
}

const char* cpu_target() {
  for (auto [name, target] : kTargets) {
    if (target == active_target()) return name;
  }
  return nullptr;
}

void set_cpu_target(const std::string& expected) {
  for (auto [name, target] : kTargets) {
    if (name == expected && cpu_supports(target)) return set_active_target(target);
  }
  throw BadArgument("the CPU target must be one of " + std::string(py::str(cpu_targets())) + ", not '" + expected +
                    "'");
}

void translate(std::exception_ptr thrown) {
  try {
    if (thrown) std::rethrow_exception(thrown);
  } catch (const BadArgument& error) {
    py::set_error(py::module_::import("probestore.errors").attr("InvalidInputError"), error.what());
  } catch (const Error& error) {
    py::set_error(py::module_::import("probestore.errors").attr("ProbestoreError"), error.what());
  }
}

}  // namespace

Bindings::Bindings(void (*define)(py::module_&)) { families().push_back(define); }

PYBIND11_MODULE(_core, module) {
  py::register_local_exception_translator(translate);
  module.def("cpu_targets", cpu_targets);
  module.def("cpu_target", cpu_target);
  module.def("set_cpu_target", set_cpu_target);
#ifdef _OPENMP
  module.attr("openmp") = true;
  module.def("openmp_threads", [] { return omp_get_max_threads(); });
#else
  module.attr("openmp") = false;
  module.def("openmp_threads", [] { return 1; });
#endif
  module.attr("cuda") = kCudaBuilt;
  for (auto define : families()) define(module);
}

}  // namespace probestore
