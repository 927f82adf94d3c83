// self_test cpu: checks every CPU target that this machine has. self_test cuda: checks the CUDA sources on the shim.
#include <vector>

#include "checks.h"
#include "linear/linear.h"

using namespace probestore;

// Small whole numbers, so that every sum is exact.
static void check_linear() {
  constexpr int kInputs = 19, kPanels = 3, kPanel = Linear::kPanel, kOutputs = kPanels * kPanel;
  for (int count : {1, 5, 6, 32}) {
    std::vector<float> rows(count * kInputs), weights(kOutputs * kInputs), bias(kOutputs), out(count * kOutputs);
    for (auto* values : {&rows, &weights, &bias})
      for (float& value : *values) value = generator() % 16;
    const Linear job{rows.data(), weights.data(), bias.data(), out.data(), count, kInputs, kPanels};
    PS_DISPATCH(linear_block)(job, 0, count, 0, kPanels, nullptr);
    for (int cell = 0; cell < count * kOutputs; ++cell) {
      const int row = cell / kOutputs, output = cell % kOutputs;
      float sum = bias[output];
      for (int k = 0; k < kInputs; ++k)
        sum += rows[row * kInputs + k] * weights[(output / kPanel * kInputs + k) * kPanel + output % kPanel];
      expect(out[cell] == sum, "linear layer on " + std::to_string(count) + " rows");
    }
  }
}

int main(int count, char** arguments) {
  expect(count == 2, "give cpu or cuda");
  if (arguments[1] == std::string("cuda")) {
    check_score(Device::cuda_shim);
    check_search(Device::cuda_shim);
    check_columns(Device::cuda_shim);
    std::puts("cuda");
    return 0;
  }
  for (auto [name, target] : kTargets) {
    if (!cpu_supports(target)) continue;
    set_active_target(target);
    check_linear();
    check_fit();
    check_score(Device::cpu);
    check_search(Device::cpu);
    check_columns(Device::cpu);
    std::puts(name);
  }
}
