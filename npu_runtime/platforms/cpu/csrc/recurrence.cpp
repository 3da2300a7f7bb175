// Gated DeltaNet: the causal convolution and the delta rule.
//
// Prompts take the same token-by-token recurrence as decoding. A head's state stays in the cache, so that
// is cheap beside the projections, and it makes the result independent of where chunks end.
#include <cmath>

#include "kernels.h"
#include "tile.h"

namespace npu {
namespace {

constexpr int64_t kChannelsPerTask = 512;
constexpr int kPanels = tile_panels(1);
constexpr float kNormEpsilon = 1e-6f;

Error check(const StatefulBatch& batch) {
  if (!covers_rows(batch.query_ends, batch.sequences, batch.rows)) {
    return "recurrence: the query lengths do not match the tokens";
  }
  const bool inside = all_within(batch.slots, batch.sequences, 0, batch.num_slots) &&
                      (!batch.token_slots || all_within(batch.token_slots, batch.rows, 0, batch.num_slots));
  return inside ? nullptr : "recurrence: a slot is outside the state";
}

// Calls `body(sequence, part)`. Padding rows share a slot, so threads split the parts and not the sequences.
template <class Body>
void for_each_part(ThreadPool& pool, const StatefulBatch& batch, int64_t parts, const Body& body) {
  pool.parallel_for(parts, [&](int64_t part) {
    for (int64_t sequence = 0; sequence < batch.sequences; ++sequence) body(sequence, part);
  });
}

void convolve(const CausalConv1d& args, int64_t sequence, int64_t part) {
  const int64_t begin = part * kChannelsPerTask, end = std::min(begin + kChannelsPerTask, args.channels);
  const Range rows = rows_of(args.batch.query_ends, sequence);
  const int64_t first = rows.begin, last = rows.end;
  const int64_t kept = args.taps - 1;
  float* const state = args.state + args.batch.slots[sequence] * kept * args.channels;
  const auto input = [&](int64_t row) -> const float* {
    return row >= first ? args.x + row * args.x_stride : state + (row - first + kept) * args.channels;
  };
  for (int64_t row = first; row < last; ++row) {
    for (int64_t i = begin; i < end; i += kLanes) {
      Vec sum = splat(0);
      for (int64_t tap = 0; tap < args.taps; ++tap) {
        sum = multiply_add(load_up_to(input(row - kept + tap) + i, end - i),
                           load_up_to(args.weight + tap * args.channels + i, end - i), sum);
      }
      store_up_to(args.out + row * args.channels + i, end - i, silu(sum));
    }
  }
  const auto save_window = [&](int64_t end_row, float* window) {
    for (int64_t i = 0; i < kept; ++i) {
      std::copy_n(input(end_row - kept + i) + begin, end - begin, window + i * args.channels + begin);
    }
  };
  if (!args.batch.token_slots) return save_window(last, state);
  // Backwards, since the first token's window takes the place of the one that the others read.
  for (int64_t row = last - 1; row >= first; --row) {
    save_window(row + 1, args.state + args.batch.token_slots[row] * kept * args.channels);
  }
}

void to_unit_length(float* out, const float* x, int64_t width, float extra_scale) {
  const float scale = extra_scale / std::sqrt(sum_of_squares(x, width) + kNormEpsilon);
  for (int64_t i = 0; i < width; ++i) out[i] = x[i] * scale;
}

float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

struct Token {
  const float *query, *key;
  float decay, beta;
};

// One token's step on four panels of a head's state, which hold `width` of its value's features.
void advance(const float* state, float* next_state, int64_t key_size, const Token& token, const float* value,
             float* out, int64_t width) {
  const float* panels[kPanels];
  Vec recalled[1][kPanels], changes[kPanels], outputs[kPanels];
  NPU_UNROLL
  for (int i = 0; i < kPanels; ++i) {
    panels[i] = state + i * key_size * kLanes;
    recalled[0][i] = outputs[i] = splat(0);
  }
  constexpr int64_t kRowBytes = kLanes * sizeof(float);
  accumulate(recalled, token.key, 0, panels, key_size, {kPanels * key_size * kRowBytes, 2 * kRowBytes});
  NPU_UNROLL
  for (int i = 0; i < kPanels; ++i) {
    const int64_t column = std::min<int64_t>(i * kLanes, width);
    const Vec error = load_up_to(value + column, width - column) - splat(token.decay) * recalled[0][i];
    changes[i] = splat(token.beta) * error;
  }
  // As many panels at a time as keep their changes and outputs in half of the registers.
  constexpr int kAtOnce = std::min(isa::kRegisters / 4 / kParts, kPanels);
  NPU_UNROLL
  for (int first = 0; first < kPanels; first += kAtOnce) {
    for (int64_t k = 0; k < key_size; ++k) {
      NPU_UNROLL
      for (int i = first; i < first + kAtOnce; ++i) {
        const int64_t at = (i * key_size + k) * kLanes;
        const Vec updated =
            multiply_add(splat(token.key[k]), changes[i], splat(token.decay) * load(state + at));
        store(next_state + at, updated);
        outputs[i] = multiply_add(splat(token.query[k]), updated, outputs[i]);
      }
    }
  }
  NPU_UNROLL
  for (int i = 0; i < kPanels; ++i) {
    const int64_t column = std::min<int64_t>(i * kLanes, width);
    store_up_to(out + column, width - column, outputs[i]);
  }
}

void recur(const GatedDeltaRule& args, int64_t sequence, int64_t head) {
  constexpr int64_t kColumns = kPanels * kLanes;
  const int64_t key_size = args.key_size, value_size = args.value_size;
  const int64_t key_offset = head / (args.value_heads / args.key_heads) * key_size;
  const int64_t state_size = ceil_div(value_size, kColumns) * kColumns * key_size;
  const auto state_in = [&](int64_t slot) {
    return args.state + (slot * args.value_heads + head) * state_size;
  };
  float* state = state_in(args.batch.slots[sequence]);
  float* const query = scratch<float>(2 * key_size);
  float* const key = query + key_size;
  const Range rows = rows_of(args.batch.query_ends, sequence);
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    to_unit_length(query, args.query + row * args.query_stride + key_offset, key_size,
                   1 / std::sqrt(key_size));
    to_unit_length(key, args.key + row * args.key_stride + key_offset, key_size, 1);
    const float step = softplus(args.a[row * args.a_stride + head] + args.step_bias[head]);
    const Token token{query, key, exp(splat(-args.decay_rate[head] * step)).part[0][0],
                      sigmoid(splat(args.b[row * args.b_stride + head])).part[0][0]};
    const float* const value = args.value + row * args.value_stride + head * value_size;
    float* const out = args.out + (row * args.value_heads + head) * value_size;
    float* const next_state = args.batch.token_slots ? state_in(args.batch.token_slots[row]) : state;
    for (int64_t column = 0; column < value_size; column += kColumns) {
      advance(state + column * key_size, next_state + column * key_size, key_size, token, value + column,
              out + column, value_size - column);
    }
    state = next_state;
  }
}

}  // namespace

Error run(const CausalConv1d& args, ThreadPool& pool) {
  if (Error error = check(args.batch)) return error;
  for_each_part(pool, args.batch, ceil_div(args.channels, kChannelsPerTask),
                [&](int64_t sequence, int64_t part) { convolve(args, sequence, part); });
  return nullptr;
}

Error run(const GatedDeltaRule& args, ThreadPool& pool) {
  if (Error error = check(args.batch)) return error;
  for_each_part(pool, args.batch, args.value_heads,
                [&](int64_t sequence, int64_t head) { recur(args, sequence, head); });
  return nullptr;
}

}  // namespace npu
