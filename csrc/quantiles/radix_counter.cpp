#include "quantiles/radix_counter.h"

#include <algorithm>

#include "search/keys.h"

namespace probestore {

RadixCounter::RadixCounter(int64_t column_count, std::vector<int64_t> boundaries)
    : column_count_(column_count), boundaries_(std::move(boundaries)), pages_(column_count * kColumnPages) {}

void RadixCounter::add(const int32_t* scores, int64_t row_count, int64_t row_stride,
                       std::vector<int64_t>& selected_cells) {
  constexpr int64_t kTileRows = 4096, kTileColumns = 16;
  // A tile is transposed, so that one column's busiest bins stay in the L1 cache while it is counted.
  const int64_t column_stride = std::min(kTileRows, row_count) / 128 * 128 + 144;
  const std::unique_ptr<uint32_t[]> tile(new uint32_t[kTileColumns * column_stride]);
  for (int64_t first_row = 0; first_row < row_count; first_row += kTileRows) {
    const int64_t height = std::min(kTileRows, row_count - first_row);
    for (int64_t first_column = 0; first_column < column_count_; first_column += kTileColumns) {
      const int64_t width = std::min(kTileColumns, column_count_ - first_column);
      for (int64_t row = 0; row < height; ++row) {
        const int32_t* bits = scores + (first_row + row) * row_stride + first_column;
        for (int64_t offset = 0; offset < width; ++offset) tile[offset * column_stride + row] = bits[offset];
      }
      for (int64_t offset = 0; offset < width; ++offset) {
        uint32_t* keys = &tile[offset * column_stride];
        for (int64_t row = 0; row < height; ++row) {  // encode_key, in a form that the compiler vectorizes
          const int32_t sign = int32_t(keys[row]) >> 31, magnitude = keys[row] & INT32_MAX;
          keys[row] = (((magnitude ^ sign) - sign) ^ INT32_MIN) | -(magnitude > kInfinityKey<int32_t>);
        }
        const int64_t column = first_column + offset;
        const auto* pages = &pages_[column * kColumnPages];
#pragma GCC unroll 4
        for (int64_t row = 0; row < height; ++row) {
          const uint32_t key = keys[row], bin = key >> 16;
          uint64_t* counts = pages[bin / kPageBins].get();
          if (__builtin_expect(!counts, 0)) counts = allocate_page(column * kColumnPages + bin / kPageBins);
          if (__builtin_expect(++counts[bin % kPageBins] >= kSelectedFlag, 0))
            selected_cells.push_back(column << 32 | key);
        }
      }
    }
  }
}

uint64_t* RadixCounter::allocate_page(int64_t page) {
  pages_[page].reset(new uint64_t[kPageBins]);
  const int64_t first_bin = page * kPageBins;
  auto boundary = std::upper_bound(boundaries_.begin(), boundaries_.end(), first_bin);
  for (int offset = 0; offset < kPageBins; ++offset) {
    while (boundary != boundaries_.end() && *boundary <= first_bin + offset) ++boundary;
    pages_[page][offset] = (boundary - boundaries_.begin()) % 2 * kSelectedFlag;
  }
  return pages_[page].get();
}

void RadixCounter::export_counts(std::vector<int64_t>& bins, std::vector<int64_t>& counts) const {
  for (int64_t column = 0; column < column_count_; ++column) {
    for (int page = 0; page < kColumnPages; ++page) {
      const uint64_t* page_counts = pages_[column * kColumnPages + page].get();
      for (int offset = 0; page_counts && offset < kPageBins; ++offset) {
        if (const int64_t count = page_counts[offset] & ~kSelectedFlag) {
          bins.push_back((column << 16) + page * kPageBins + offset), counts.push_back(count);
        }
      }
    }
  }
}

}  // namespace probestore
