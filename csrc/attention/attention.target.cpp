// Vector lanes run over queries, so the online softmax needs no sums across lanes, and both of its products are
// the same loop: a broadcast key or value element times vectors of queries.
#include "attention/attention.h"

#include "common/simd.h"

namespace probestore::PS_TARGET {
namespace {

constexpr int kTile = Attention::kTileQueries, kBlock = Attention::kBlockKeys;
constexpr int kStripe = 64;
static_assert(kBlock % kLanes == 0);
constexpr int kPanel = kRegisters / 8;  // vectors of queries that the registers can hold products for

PS_INLINE Floats tanh(Floats x) {
  const Floats decay = exp2_nonpositive((x < 0 ? x : -x) * (2 * kLog2e)), size = (1 - decay) / (1 + decay);
  return x < 0 ? -size : size;
}

// out[row] = keep * out[row] + sum over k of scalars[row * row_step + k * k_step] * queries[k], for kVectors vectors
// of lanes. A null `keep` is zero. Lanes whose `keep` is negative stay as they are.
template <int kVectors, int kRows>
PS_INLINE void product(float* out, const Floats* keep, const float* scalars, int64_t rows, int64_t row_step,
                       int64_t k_step, const float* queries, int64_t depth) {
  for (; rows >= kRows; rows -= kRows, out += kRows * kTile, scalars += kRows * row_step) {
    Floats sums[kRows][kVectors];
    PS_UNROLL for (int row = 0; row < kRows; ++row) PS_UNROLL for (int v = 0; v < kVectors; ++v) sums[row][v] =
        keep ? keep[v] * load(out + row * kTile + v * kLanes) : Floats{};
    for (int64_t k = 0; k < depth; ++k) {
      Floats lanes[kVectors];
      PS_UNROLL for (int v = 0; v < kVectors; ++v) lanes[v] = load(queries + k * kTile + v * kLanes);
      PS_UNROLL for (int row = 0; row < kRows; ++row) {
        const Floats scalar = broadcast(scalars[row * row_step + k * k_step]);
        PS_UNROLL for (int v = 0; v < kVectors; ++v) sums[row][v] = multiply_add(scalar, lanes[v], sums[row][v]);
      }
    }
    PS_UNROLL for (int row = 0; row < kRows; ++row) PS_UNROLL for (int v = 0; v < kVectors; ++v) {
      float* target = out + row * kTile + v * kLanes;
      store(target, keep ? (keep[v] < 0 ? load(target) : sums[row][v]) : sums[row][v]);
    }
  }
  if constexpr (kRows > 1)
    product<kVectors, (kRows > 4 ? 4 : 1)>(out, keep, scalars, rows, row_step, k_step, queries, depth);
}

PS_INLINE const float* widened(const float* from, int64_t, float*) { return from; }
template <class T>
PS_INLINE const float* widened(const T* from, int64_t count, float* to) {
  int64_t done = 0;
  for (; done + kLanes <= count; done += kLanes) store(to + done, load(from + done));
  if (done < count) {
    const Floats rest = load_first(from + done, count - done);
    __builtin_memcpy(to + done, &rest, (count - done) * sizeof(float));
  }
  return to;
}

PS_INLINE void prefetch(const void* from, int64_t bytes) {
  for (int64_t at = 0; at < bytes; at += 64) __builtin_prefetch(static_cast<const char*>(from) + at, 0, 2);
}

template <class T>
struct Tile {
  const Attention& job;
  const T *keys, *values;
  float *queries, *outputs, *scores, *wide_keys, *wide_values, *query_rows;  // the first three are [..., kTile]
  float highest[kTile], total[kTile];
  int32_t first_seen[kTile], end_seen[kTile];  // the keys of the current span that each lane may see

  // Turns one vector of lanes' scores into weights, and returns the factor for what they have summed so far.
  // It is negative for lanes outside the span: their zero weights would turn another sequence's infinity into NaN.
  PS_INLINE Floats weigh(int lane, int32_t first_key, int count) {
    const Ints from = read<Ints>(first_seen + lane) - first_key, end = read<Ints>(end_seen + lane) - first_key;
    const Floats before = load(highest + lane);
    const float softcap = job.softcap;
    Floats top = before, sum{};
    for (int key = 0; key < count; ++key) {
      Floats score = load(scores + key * kTile + lane);
      if (softcap != 0) score = tanh(score) * (softcap * kLog2e);
      score = Words(key - from) < Words(end - from) ? score : broadcast(-__builtin_inff());
      store(scores + key * kTile + lane, score);
      top = max(top, score);
    }
    for (int key = 0; key < count; ++key) {
      const Floats weight = exp2_nonpositive(load(scores + key * kTile + lane) - top);
      store(scores + key * kTile + lane, weight);
      sum += weight;
    }
    const Floats keep = exp2_nonpositive(before - top);
    store(highest + lane, top);
    store(total + lane, multiply_add(load(total + lane), keep, sum));
    return from < end ? keep : broadcast(-1);
  }

  template <int kVectors>
  void add_block(int lane, int vectors, const float* block_keys, const float* block_values, int32_t first, int count) {
    constexpr int kRows = kVectors <= kPanel / 2 ? 8 : 6;
    for (; vectors >= kVectors; vectors -= kVectors, lane += kVectors * kLanes) {
      product<kVectors, kRows>(scores + lane, nullptr, block_keys, count, job.key_width, 1, queries + lane,
                               job.key_width);
      Floats keep[kVectors];
      for (int v = 0; v < kVectors; ++v) keep[v] = weigh(lane + v * kLanes, first, count);
      product<kVectors, kRows>(outputs + lane, keep, block_values, job.value_width, 1, job.value_width, scores + lane,
                               count);
    }
    if constexpr (kVectors > 1) add_block<kVectors - 1>(lane, vectors, block_keys, block_values, first, count);
  }

  // `add_block` for lanes that fill at most half of one vector, as a lone decoding row's do. Here vectors run over the
  // head's width, which must be a multiple of kStripe.
  void add_block_narrow(int begin, int end, const float* block_keys, const float* block_values, int32_t first,
                        int count) {
    const int64_t key_width = job.key_width, value_width = job.value_width;
    const int vector_lane = begin / kLanes * kLanes;
    for (int key = 0; key < count; key += kLanes) {
      for (int lane = begin; lane < end; ++lane) {
        Floats sums[kLanes] = {};
        for (int64_t d = 0; d < key_width; d += kLanes) {
          const Floats query = load(query_rows + lane * key_width + d);
          PS_UNROLL for (int k = 0; k < kLanes; ++k) sums[k] =
              multiply_add(query, load(block_keys + min(key + k, count - 1) * key_width + d), sums[k]);
        }
        const Floats totals = sum_each<kLanes>(sums);
        PS_UNROLL for (int k = 0; k < kLanes; ++k) scores[(key + k) * kTile + lane] = totals[k];
      }
    }
    const Floats keep = weigh(vector_lane, first, count);
    for (int lane = begin; lane < end; ++lane) {
      const float factor = keep[lane - vector_lane];
      for (int64_t d = 0; d < value_width && !(factor < 0); d += kStripe) {
        Floats sums[kStripe / kLanes] = {};
        for (int key = 0; key < count; ++key) {
          const Floats weight = broadcast(scores[key * kTile + lane]);
          PS_UNROLL for (int v = 0; v < kStripe / kLanes; ++v) sums[v] =
              multiply_add(weight, load(block_values + key * value_width + d + v * kLanes), sums[v]);
        }
        float totals[kStripe];
        PS_UNROLL for (int v = 0; v < kStripe / kLanes; ++v) store(totals + v * kLanes, sums[v]);
        for (int i = 0; i < kStripe; ++i)
          outputs[(d + i) * kTile + lane] = factor * outputs[(d + i) * kTile + lane] + totals[i];
      }
    }
  }

  // Lanes [begin, end) attend to keys [first, last) of the span at `slot`.
  void add_span(int begin, int end, int64_t slot, int32_t first, int32_t last) {
    const int lane = begin / kLanes * kLanes, vectors = (end - lane + kLanes - 1) / kLanes;
    const bool is_narrow =
        vectors == 1 && 2 * (end - begin) <= kLanes && job.key_width % kStripe == 0 && job.value_width % kStripe == 0;
    for (; first < last; first += kBlock) {
      const int count = min<int32_t>(kBlock, last - first);
      const T* block_keys = keys + (slot + first) * job.key_width;
      const T* block_values = values + (slot + first) * job.value_width;
      // A row that is decoding reads its own keys once, from main memory.
      if (vectors == 1) {
        prefetch(block_keys, count * job.key_width * sizeof(T));
        prefetch(block_values, count * job.value_width * sizeof(T));
      }
      const float* float_keys = widened(block_keys, count * job.key_width, wide_keys);
      const float* float_values = widened(block_values, count * job.value_width, wide_values);
      if (is_narrow) add_block_narrow(begin, end, float_keys, float_values, first, count);
      else add_block<kPanel>(lane, vectors, float_keys, float_values, first, count);
    }
  }

  // Walks the lanes' spans in step. Neighbours whose spans start at one slot take that span together.
  void add_all_spans(const int64_t* tokens, int lanes) {
    int64_t passed[kTile] = {};
    for (int64_t level = 0, found = 1; found; ++level) {
      const auto span_of = [&](int lane) -> const int64_t* {
        const int64_t* offsets = job.span_offsets + job.sequences[tokens[lane]];
        return offsets[0] + level < offsets[1] ? job.spans + 2 * (offsets[0] + level) : nullptr;
      };
      found = 0;
      for (int begin = 0, end; begin < lanes; begin = end) {
        const int64_t* leader = span_of(begin);
        end = begin + 1;
        if (!leader) continue;
        int32_t first = INT32_MAX, last = 0;
        const int64_t* span;
        for (end = begin; end < lanes && (span = span_of(end)) && span[0] == leader[0]; ++end) {
          const int64_t after_query = job.positions[tokens[end]] + 1 - passed[end];
          end_seen[end] = max<int64_t>(0, min(span[1], after_query));
          first_seen[end] = min<int64_t>(end_seen[end], max<int64_t>(0, after_query - job.window));
          passed[end] += span[1];
          if (first_seen[end] < end_seen[end]) first = min(first, first_seen[end]), last = max(last, end_seen[end]);
        }
        add_span(begin, end, leader[0], first, last);
        for (int lane = begin; lane < end; ++lane) first_seen[lane] = end_seen[lane] = 0;
        found = 1;
      }
    }
  }
};

template <class T>
void attend(const Attention& job, int64_t key_head, int64_t first_query, float* scratch) {
  const int64_t group = job.heads / job.key_heads, key_width = job.key_width, value_width = job.value_width;
  float *queries = scratch, *outputs = queries + kTile * key_width, *scores = outputs + kTile * value_width;
  float* wide_keys = scores + kTile * kBlock;
  Tile<T> tile{job,
               static_cast<const T*>(job.keys) + key_head * job.slots * key_width,
               static_cast<const T*>(job.values) + key_head * job.slots * value_width,
               queries,
               outputs,
               scores,
               wide_keys,
               wide_keys + kBlock * key_width,
               wide_keys + kBlock * (key_width + value_width),
               {},
               {},
               {},
               {}};
  __builtin_memset(scratch, 0, kTile * (key_width + value_width) * sizeof(float));
  for (float& highest : tile.highest) highest = -1e30f;

  const int lanes = min<int64_t>(kTile, job.tokens * group - first_query);
  const float scale = job.scale * (job.softcap != 0 ? 1 / job.softcap : kLog2e);
  int64_t tokens[kTile], heads[kTile];
  for (int lane = 0; lane < lanes; ++lane) {
    tokens[lane] = (first_query + lane) / group;
    heads[lane] = key_head * group + (first_query + lane) % group;
    if (job.sinks) tile.highest[lane] = job.sinks[heads[lane]] * kLog2e, tile.total[lane] = 1;
    const int64_t at = heads[lane] * job.query_head_stride + tokens[lane] * job.query_token_stride;
    const float* query = widened(static_cast<const T*>(job.query) + at, key_width, wide_keys);
    for (int64_t d = 0; d < key_width; ++d)
      queries[d * kTile + lane] = tile.query_rows[lane * key_width + d] = query[d] * scale;
  }

  tile.add_all_spans(tokens, lanes);

  for (int lane = 0; lane < lanes; ++lane) {
    float* out = job.out + (tokens[lane] * job.heads + heads[lane]) * value_width;
    const float share = 1 / tile.total[lane];
    for (int64_t d = 0; d < value_width; ++d) out[d] = outputs[d * kTile + lane] * share;
  }
}

}  // namespace

void attend_tile(const Attention& job, int64_t key_head, int64_t first_query, float* scratch) {
  const auto run = job.dtype == DType::float32   ? attend<float>
                   : job.dtype == DType::float16 ? attend<Float16>
                                                 : attend<BFloat16>;
  run(job, key_head, first_query, scratch);
}

}  // namespace probestore::PS_TARGET
