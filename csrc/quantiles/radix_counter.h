// One pass of an exact quantile search over many float32 columns; probestore/kernels/quantiles.py plans the passes.
#pragma once

#include <stdint.h>

#include <memory>
#include <vector>

namespace probestore {

// A score's cell is column * 2^32 + key + 2^31, and its bin is the cell's bits above the low 16. NaN has a column's
// last bin.
class RadixCounter {
 public:
  // `boundaries` are ascending bins, which alternately start and end a range of selected bins.
  RadixCounter(int64_t column_count, std::vector<int64_t> boundaries);

  // Counts each score in its bin, and appends the cells of those in selected bins.
  void add(const int32_t* scores, int64_t row_count, int64_t row_stride, std::vector<int64_t>& selected_cells);
  // Appends each non-empty bin, in ascending order, and its count.
  void export_counts(std::vector<int64_t>& bins, std::vector<int64_t>& counts) const;

  int64_t get_column_count() const { return column_count_; }

 private:
  // Scores have few distinct exponents, so the bins of one sign and exponent are allocated when first used.
  static constexpr int kPageBins = 128, kColumnPages = (1 << 16) / kPageBins;
  static constexpr uint64_t kSelectedFlag = uint64_t{1} << 63;

  uint64_t* allocate_page(int64_t page);

  int64_t column_count_;
  std::vector<int64_t> boundaries_;
  std::vector<std::unique_ptr<uint64_t[]>> pages_;  // [column_count, kColumnPages]
};

}  // namespace probestore
