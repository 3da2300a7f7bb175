// The gated delta rule. With S a head's state of [key_size, value_size], each token computes
//   S = decay * S;   S += key (beta * (value - key . S));   output = query . S
//
// Prompts take the same token-by-token recurrence as decoding, so the result does not depend on where chunks
// end. The columns of S are independent. A strip of them stays in the L1 cache for a run of tokens, and a
// token passes over it once: the pass updates the strip, and multiplies it by this query and by the next key.
//
// The state is stored as a matrix and a scale, whose product is S. So the decay multiplies only the scale,
// until that gets too small and is folded into the matrix.
#include <cmath>

#include "stateful_batch.h"
#include "vec.h"

namespace npu {
namespace {

void to_unit_length(float* out, const float* x, int64_t width, float extra_scale) {
  constexpr float kEpsilon = 1e-6f;
  const Vec scale = splat(extra_scale / std::sqrt(sum_of_squares(x, width) + kEpsilon));
  for (int64_t i = 0; i < width; i += kLanes) store(out + i, load_up_to(x + i, width - i) * scale);
}

float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

// One sequence's recurrence in one value head.
class DeltaRule {
 public:
  DeltaRule(const GatedDeltaRule& args, int64_t sequence, int64_t head)
      : args_(args),
        sequence_(sequence),
        head_(head),
        key_offset_(head / (args.value_heads / args.key_heads) * args.key_size),
        padded_key_size_(round_up(args.key_size, kLanes)),
        panel_size_((args.key_size + 1) * kLanes),
        queries_(scratch<float>(2 * kRunTokens * padded_key_size_)),
        keys_(queries_ + kRunTokens * padded_key_size_) {}

  void run() {
    const Range rows = rows_of(args_.batch.query_ends, sequence_);
    const int64_t strips = ceil_div(args_.value_size, kStripColumns);
    int64_t slot = args_.batch.slots[sequence_];
    for (int64_t first = rows.begin; first < rows.end; first += kRunTokens) {
      const Range run{first, std::min(first + kRunTokens, rows.end)};
      prepare(run);
      for (int64_t strip = 0; strip < strips; ++strip) {
        const float* const upcoming = strip + 1 < strips ? strip_in(slot, head_, strip + 1) : next_state();
        advance(run, slot, strip, upcoming);
      }
      if (run.end <= args_.batch.verified_rows) slot = args_.batch.token_slots[run.end - 1];
    }
  }

 private:
  // Each panel of a strip keeps three vectors in registers. Four panels would crowd the L1 cache.
  static constexpr int kPanels = isa::kRegisters / kParts >= 8 ? 2 : 1;
  static constexpr int64_t kStripColumns = kPanels * kLanes;
  static constexpr int64_t kRunTokens = 32;
  // The matrix grows as the scale shrinks. This limit leaves it far from overflow.
  static constexpr float kLeastScale = 0x1p-40f;

  using Columns = Vec[kPanels];

  float* strip_in(int64_t slot, int64_t head, int64_t strip) const {
    const int64_t panels = round_up(args_.value_size, kPaddedOutputs) / kLanes;
    return args_.state + ((slot * args_.value_heads + head) * panels + strip * kPanels) * panel_size_;
  }

  // The state that this thread is likely to need after this one.
  const float* next_state() const {
    const StatefulBatch& batch = args_.batch;
    if (sequence_ + 1 < batch.sequences) return strip_in(batch.slots[sequence_ + 1], head_, 0);
    return strip_in(batch.slots[0], std::min(head_ + 1, args_.value_heads - 1), 0);
  }

  const float* query_of(int64_t row) const { return args_.query + row * args_.query_stride + key_offset_; }
  const float* key_of(int64_t row) const { return args_.key + row * args_.key_stride + key_offset_; }
  const float* value_of(int64_t row) const {
    return args_.value + row * args_.value_stride + head_ * args_.value_size;
  }
  float* output_of(int64_t row) const {
    return args_.out + (row * args_.value_heads + head_) * args_.value_size;
  }

  // Computes what all the strips share.
  void prepare(Range run) {
    const float query_scale = 1 / std::sqrt(static_cast<float>(args_.key_size));
    for (int64_t token = 0; token < run.size(); ++token) {
      const int64_t row = run.begin + token;
      to_unit_length(queries_ + token * padded_key_size_, query_of(row), args_.key_size, query_scale);
      to_unit_length(keys_ + token * padded_key_size_, key_of(row), args_.key_size, 1);
      const float step = softplus(args_.a[row * args_.a_stride + head_] + args_.step_bias[head_]);
      decays_[token] = -args_.decay_rate[head_] * step;
      betas_[token] = args_.b[row * args_.b_stride + head_];
    }
    for (int64_t token = 0; token < run.size(); token += kLanes) {
      store(decays_ + token, exp(load(decays_ + token)));
      store(betas_ + token, sigmoid(load(betas_ + token)));
    }
  }

  // A head's rows lie pages apart, so the hardware does not fetch them ahead.
  void prefetch_row(int64_t row) const {
    prefetch_range(query_of(row), args_.key_size * sizeof(float));
    prefetch_range(key_of(row), args_.key_size * sizeof(float));
    prefetch_range(value_of(row), args_.value_size * sizeof(float));
    prefetch_range(output_of(row), args_.value_size * sizeof(float));
  }

  // Takes one strip through a run of tokens. Decoding is bound by memory, so the two passes of a lone token
  // each fetch half of the `upcoming` strip.
  void advance(Range run, int64_t slot, int64_t strip, const float* upcoming) const {
    const int64_t scale_at = args_.key_size * kLanes;
    float* matrix = strip_in(slot, head_, strip);
    Columns recalled;
    recall(recalled, matrix, upcoming);
    float scale = matrix[scale_at];
    for (int64_t token = 0; token < run.size(); ++token) {
      const int64_t row = run.begin + token;
      if (strip == 0 && row + run.size() < args_.batch.rows) prefetch_row(row + run.size());
      // A scale that would be subnormal, and so slow, stands for a state that no longer matters.
      const float decayed = decays_[token] < 0x1p-80f ? 0 : scale * decays_[token];
      // A cleared state has a scale of zero, so its first token folds too.
      const bool folds = decayed < kLeastScale;
      scale = folds ? 1 : decayed;
      Columns changes;
      NPU_UNROLL
      for (int i = 0; i < kPanels; ++i) {
        const int64_t column = std::min(strip * kStripColumns + i * kLanes, args_.value_size);
        const Vec value = load_up_to(value_of(row) + column, args_.value_size - column);
        changes[i] = splat(betas_[token] / scale) * (value - splat(decayed) * recalled[i]);
      }
      float* const updated =
          row < args_.batch.verified_rows ? strip_in(args_.batch.token_slots[row], head_, strip) : matrix;
      const Pass pass{matrix,  updated,
                      token,   std::min(token + 1, run.size() - 1),
                      decayed, upcoming + kPanels * panel_size_ / 2};
      Columns outputs;
      folds ? update<true>(pass, changes, outputs, recalled)
            : update<false>(pass, changes, outputs, recalled);
      NPU_UNROLL
      for (int i = 0; i < kPanels; ++i) {
        const int64_t column = std::min(strip * kStripColumns + i * kLanes, args_.value_size);
        store_up_to(output_of(row) + column, args_.value_size - column, splat(scale) * outputs[i]);
      }
      matrix = updated;
      matrix[scale_at] = scale;
    }
  }

  // Fetches row k's share of half a strip.
  static NPU_INLINE void prefetch_share(const float* half_strip, int64_t k) {
    NPU_UNROLL
    for (int line = 0; line < (kPanels + 1) / 2; ++line) {
      prefetch(half_strip, k * kPanels * kCacheLine / 2 + line * kCacheLine);
    }
  }

  // Multiplies a strip by the run's first key. It sums in the order of `update`.
  NPU_INLINE void recall(Columns& recalled, const float* matrix, const float* upcoming) const {
    NPU_UNROLL
    for (Vec& sum : recalled) sum = splat(0);
    for (int64_t k = 0; k < args_.key_size; ++k) {
      prefetch_share(upcoming, k);
      NPU_UNROLL
      for (int i = 0; i < kPanels; ++i) {
        recalled[i] = multiply_add(splat(keys_[k]), load(matrix + i * panel_size_ + k * kLanes), recalled[i]);
      }
    }
  }

  struct Pass {
    const float* matrix;
    float* updated;
    int64_t token, next_token;
    float folded_scale;
    const float* upcoming;
  };

  template <bool Folds>
  NPU_INLINE void update(const Pass& pass, const Columns& changes, Columns& outputs,
                         Columns& recalled) const {
    // Copies, since the compiler assumes that the loop's stores may change any member.
    const int64_t key_size = args_.key_size;
    const int64_t panel_size = panel_size_;
    const float* const queries = queries_ + pass.token * padded_key_size_;
    const float* const keys = keys_ + pass.token * padded_key_size_;
    const float* const next_keys = keys_ + pass.next_token * padded_key_size_;
    NPU_UNROLL
    for (int i = 0; i < kPanels; ++i) {
      outputs[i] = splat(0);
      recalled[i] = splat(0);
    }
    for (int64_t k = 0; k < key_size; ++k) {
      prefetch_share(pass.upcoming, k);
      const Vec query = splat(queries[k]);
      const Vec key = splat(keys[k]);
      const Vec next_key = splat(next_keys[k]);
      NPU_UNROLL
      for (int i = 0; i < kPanels; ++i) {
        const int64_t at = i * panel_size + k * kLanes;
        Vec row = load(pass.matrix + at);
        if constexpr (Folds) row = row * splat(pass.folded_scale);
        row = multiply_add(key, changes[i], row);
        store(pass.updated + at, row);
        outputs[i] = multiply_add(query, row, outputs[i]);
        recalled[i] = multiply_add(next_key, row, recalled[i]);
      }
    }
  }

  const GatedDeltaRule& args_;
  const int64_t sequence_, head_, key_offset_, padded_key_size_, panel_size_;
  // These four hold the current run of tokens. Queries and keys are normalised.
  float *const queries_, *const keys_;
  float decays_[kRunTokens] = {};
  float betas_[kRunTokens] = {};
};

}  // namespace

Error run(const GatedDeltaRule& args, ThreadPool& pool) {
  if (Error error = check_batch(args.batch)) return error;
  for_each_part(pool, args.batch, args.value_heads,
                [&](int64_t sequence, int64_t head) { DeltaRule(args, sequence, head).run(); });
  return nullptr;
}

}  // namespace npu
