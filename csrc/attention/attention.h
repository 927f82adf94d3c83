// Causal attention for packed sequences whose keys lie in spans of a shared pool.
//
// Neighbouring sequences that share a span are scored against it together, so a shared prefix is read once for a
// whole tile of queries and nothing is padded, gathered or masked in memory.
#pragma once

#include <stdint.h>

#include "common/dispatch.h"
#include "common/dtype.h"

namespace probestore {

struct Attention {
  static constexpr int kTileQueries = 64;  // queries of one key head in a task, counting each head of its group
  static constexpr int kBlockKeys = 48;

  DType dtype;
  const void* query;  // [heads, tokens, key_width]
  int64_t query_head_stride, query_token_stride;
  const void* keys;    // [key_heads, slots, key_width]
  const void* values;  // [key_heads, slots, value_width]
  float* out;          // [tokens, heads, value_width]
  int64_t tokens, heads, key_heads, slots, key_width, value_width;

  const int64_t* sequences;     // [tokens]: which sequence each token is in
  const int64_t* positions;     // [tokens]
  const int64_t* span_offsets;  // [sequences + 1]
  const int64_t* spans;         // [spans, 2]: first slot and length, in order of position

  float scale;
  float softcap;   // 0 for none
  int64_t window;  // a query sees this many keys, its own included
  const float* sinks;  // [heads], or null: the score of one more key, whose value is zero
};

constexpr int64_t attention_scratch_floats(int64_t key_width, int64_t value_width) {
  return (Attention::kTileQueries + Attention::kBlockKeys) * (key_width + value_width) +
         Attention::kTileQueries * (Attention::kBlockKeys + key_width);
}

// `scratch` is aligned to 64 bytes.
PS_DECLARE(void attend_tile(const Attention& job, int64_t key_head, int64_t first_query, float* scratch))

}  // namespace probestore
