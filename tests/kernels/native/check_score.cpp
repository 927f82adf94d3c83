#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <functional>

#include "checks.h"
#include "score/score.h"

using namespace probestore;

namespace {

struct Case {
  int rows, width, weights, group;
  int padding = 0;  // elements between rows
  bool listed = false;
};

float normal() { return std::normal_distribution<float>()(generator); }

// Each sets an element at random and returns its value.
float draw(float& element) { return element = normal(); }
float draw(BFloat16& element) {
  element.bits = std::bit_cast<uint32_t>(normal()) >> 16;
  return __uint_as_float(uint32_t{element.bits} << 16);
}
float draw(Float16& element) { return __half2float(element.bits = generator() & 0xbfff); }

void run(Device device, const ScoreJob& job) { device == Device::cpu ? score_cpu(job, 3) : score_cuda(job, 0); }

void check_decisions(Device device, ScoreJob job, const std::string& name) {
  const float* logits = job.logits;
  std::vector<float> margins(job.n_rows * job.n_weights / job.group);
  std::vector<int64_t> classes(margins.size());
  job.logits = nullptr, job.classes = classes.data(), job.margins = margins.data();
  run(device, job);
  for (size_t cell = 0; cell < margins.size(); ++cell, logits += job.group) {
    std::vector<float> is_label(logits, logits + job.group);
    if (job.group == 1) is_label.insert(is_label.begin(), 0);
    expect(classes[cell] == std::max_element(is_label.begin(), is_label.end()) - is_label.begin(), "class, " + name);
    std::sort(is_label.begin(), is_label.end(), std::greater());
    expect(margins[cell] == is_label[0] - is_label[1], "margin, " + name);
  }
}

template <class T>
void check_case(Device device, DType dtype, Case c) {
  const std::string name = std::to_string(c.rows) + " x " + std::to_string(c.width) + " x " + std::to_string(c.weights);
  const int stride = c.width + c.padding;
  std::vector<T> acts(c.rows * stride - c.padding);
  std::vector<float> values(acts.size()), weights(c.weights * c.width), bias(c.weights), logits(c.rows * c.weights);
  std::vector<int64_t> rows(c.rows);
  for (size_t i = 0; i < acts.size(); ++i) values[i] = draw(acts[i]);
  for (float& weight : weights) draw(weight);
  for (float& one : bias) draw(one);
  for (int row = 0; row < c.rows; ++row) rows[row] = c.listed ? generator() % c.rows : row;

  ScoreJob job{};
  job.acts = acts.data(), job.dtype = dtype, job.row_stride = stride, job.rows = c.listed ? rows.data() : nullptr;
  job.n_rows = c.rows, job.width = job.weight_stride = c.width, job.n_weights = c.weights, job.group = c.group;
  job.weights = weights.data(), job.bias = bias.data(), job.logits = logits.data();
  run(device, job);
  for (int cell = 0; cell < c.rows * c.weights; ++cell) {
    double exact = bias[cell % c.weights], size = std::abs(exact);
    for (int i = 0; i < c.width; ++i) {
      const double term = double{values[rows[cell / c.weights] * stride + i]} * weights[cell % c.weights * c.width + i];
      exact += term, size += std::abs(term);
    }
    expect(std::abs(logits[cell] - exact) <= (c.width / 4 + 12) * 0x1p-24 * size, "logit, " + name);
  }
  if (c.rows == 0) return;
  check_decisions(device, job, name);

  float single_row;
  job.rows = &rows.back(), job.n_rows = job.n_weights = 1, job.logits = &single_row;
  run(device, job);
  expect(single_row == logits[(c.rows - 1) * c.weights], "a logit by itself, " + name);
}

}  // namespace

void check_score(Device device) {
  std::vector<Case> cases = {{0, 8, 2, 1},    {1, 0, 1, 1},      {37, 260, 1, 1}, {6, 132, 3, 3, 4, true},
                             {5, 576, 18, 6}, {9, 131, 6, 1, 2}, {3, 8, 2, 2, 1}};
  if (device == Device::cpu) {
    cases.insert(cases.end(), {{101, 2051, 7, 7, 3}, {67, 1040, 70, 10, 0, true}, {800, 33, 13, 1}});
    for (int weights = 1; weights <= 12; ++weights) cases.push_back({29, 17 + weights, weights, 1});
  }
  for (const Case& one : cases) {
    check_case<BFloat16>(device, DType::bfloat16, one);
    check_case<Float16>(device, DType::float16, one);
    check_case<float>(device, DType::float32, one);
  }
}
