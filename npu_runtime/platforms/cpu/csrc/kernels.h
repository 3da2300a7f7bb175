// Every kernel and its arguments. operators.py passes the fields in this order, eight bytes each.
//
// Activations are fp32 with contiguous rows; strides count elements. No result depends on the number of
// rows or threads. Token ids, slots, blocks and lengths come from memory at run time, so kernels check them.
#pragma once

#include "elements.h"
#include "thread_pool.h"

namespace npu {

// Null on success, else a message with static lifetime.
using Error = const char*;

// As in operands.py.
constexpr int32_t kNoPosition = -1;

// As in step.py.
constexpr int32_t kNoToken = -1, kRejected = -2, kRejectedNoToken = -3;
constexpr int32_t kNoAdapter = 0, kFirstAdapterSlot = 1;

// Panels of 16 outputs, padded as elements.h says. Floats are [depth, 16], and integer_panel.h has the
// others.
struct PackedWeight {
  const void* panels;
  // Either may be null. They have the input of each column, where `in_features` stands for a zero, and its
  // scale.
  const int32_t* order;
  const float* input_scales;
  const uint8_t* raw_highs;  // if set, the panels are those of compact_panel.h
  Element element;
  int64_t out_features, in_features;
  int64_t depth;       // the columns, with padding
  int64_t group_size;  // of integer weights and their inputs; the last group may be shorter
  int64_t has_group_scales, has_zero_points;
  int64_t is_rotated;  // each group of 64, as rotation.h does it
  Levels levels;       // of 4-bit weights
};

// Fills zeroed panels from a plain matrix of the same element type.
struct Pack {
  void* panels;
  // For compact panels, or else null. `raw_highs` has room for every run, and `raw_runs` counts those in it.
  uint8_t* raw_highs;
  int64_t* raw_runs;
  const void* matrix;
  Element element;
  int64_t out_features, in_features;
};

// Fills zeroed panels from the fields of an Int8Matrix or an Int4Matrix.
struct PackIntegers {
  const uint8_t* values;
  const float* scales;
  const uint8_t* zero_points;
  int64_t columns, group_size, panel_bytes;
  PackedWeight weight;
};

// To 4 bits if there are input scales to fill, and else to int8. Rows are padded to whole groups.
struct Quantise {
  uint8_t* values;
  float* scales;
  float* input_scales;
  const void* matrix;
  Element element;
  int64_t out_features, in_features;
};

enum class GeluKind : int64_t { kNone, kExact, kTanh };

struct Linear {
  float* out;
  const float* x;
  int64_t rows, x_stride;
  PackedWeight weight;
  const float* bias;  // may be null
  int64_t is_gated;   // as in Product
  GeluKind gelu;
};

// Successive outputs that belong to one module.
struct LoraSegment {
  int32_t width, module;
};

// The adapters of one linear layer. lora.cpp has the layout of a slot.
struct LoraSlots {
  const void* weights;
  const int32_t* ranks;  // of each slot and module, in multiples of 4
  const LoraSegment* segments;
  Element element;
  int64_t count, slot_elements, max_rank, in_features, modules, num_segments;
};

struct AddLora {
  float* out;
  const float* x;
  const int32_t* slots;
  int64_t rows, out_stride, x_stride;
  LoraSlots lora;
};

// Head h of each row times matrix h of a stack.
struct HeadLinear {
  float* out;
  const float* x;
  int64_t rows, x_stride, heads;
  PackedWeight weights;
};

struct Embed {
  float* out;
  const int32_t* token_ids;
  int64_t rows;
  double scale;
  PackedWeight weight;
};

struct SelectRows {
  float* out;
  const float* x;
  const int32_t* indices;
  int64_t rows, x_rows, width;
};

// Normalises `groups` runs of `width` floats in each row. A residual is first increased by x, in place.
struct RmsNorm {
  float* out;
  const float* x;
  float* residual;  // may be null
  const float* weight;
  int64_t rows, x_stride, groups, width;
  double epsilon;
};

// The two halves of a norm over features that several ranks share. Between them, the ranks add their means.
struct MeanSquare {
  float* out;
  const float* x;
  int64_t rows, out_stride, x_stride, width;
};

struct NormaliseByMeans {
  float* out;
  const float *x, *weight, *summed_means;
  int64_t rows, x_stride, means_stride, width, ranks;
  double epsilon;
};

// Of x, or of the sum of x and a contiguous residual.
struct LayerNorm {
  float* out;
  const float* x;
  const float* residual;  // may be null
  const float *weight, *bias;
  int64_t rows, x_stride, width;
  double epsilon;
};

// In place.
struct Rotary {
  float *query, *key;
  const int32_t* positions;
  const float* cos_sin;
  int64_t rows, query_stride, key_stride, query_heads, key_heads, head_size;
  int64_t max_positions, rotary_size;
};

// Plain SwiGLU, or operands.ClampedSwiglu with these fields.
struct Activation {
  int64_t is_clamped;
  double alpha, limit;
};

struct SwiGlu {
  float* out;
  const float* x;
  int64_t rows, width;
  Activation activation;
};

struct Gelu {
  float* out;
  const float* x;
  int64_t rows, width;
  GeluKind kind;
};

// The mean of each text's rows.
struct MeanRows {
  float* out;
  const float* x;
  const int32_t* query_ends;
  int64_t rows, texts, width;
};

// x times the sigmoid of the gate, or its SiLU. A gate is as wide as x, or one number for each row.
struct Gate {
  float* out;
  const float *x, *gate;
  int64_t rows, width, gate_stride, gate_width, silu;
};

struct Add {
  float* out;
  const float *x, *y;
  int64_t rows, width;
};

// The fields of operands.Routing follow the logits.
struct Route {
  float* weights;
  int32_t* ids;
  const float *logits, *bias;  // the bias may be null
  int64_t rows, logits_stride;
  int64_t experts, top_k, sigmoid, normalise, groups, top_groups;
  double scale;
};

// The weighted sum of each row's experts, of which the stacks hold `count` from `first` on.
struct Experts {
  float* out;
  const float *x, *weights;
  const int32_t* ids;
  float* workspace;  // rows * top_k * (hidden + inner), or 3 * inner if `can_gate` is false
  int64_t rows, top_k, first, count;
  PackedWeight gate_up, down;
  const float *gate_up_bias, *down_bias;  // [count, outputs], or null
  Activation activation;
};

// Sequences that lie end to end, each with a slot of recurrent state.
struct StatefulBatch {
  const int32_t *query_ends, *slots;
  // For the first `verified_rows`, the state after each token goes to that token's slot. A sequence's first
  // is its own.
  const int32_t* token_slots;
  int64_t rows, sequences, num_slots, verified_rows;
};

struct CausalConv1d {
  float* out;
  const float *x, *weight;  // the weight is [taps, channels]
  float* state;             // [slots, taps - 1, channels]
  int64_t x_stride, channels, taps;
  StatefulBatch batch;
};

struct GatedDeltaRule {
  float* out;
  const float *query, *key, *value, *a, *b, *decay_rate, *step_bias;
  // [slots, value_heads, value panels padded to four, key_size + 1, 16]. The last row is for a scale.
  float* state;
  int64_t query_stride, key_stride, value_stride, a_stride, b_stride;
  int64_t key_heads, key_size, value_heads, value_size;
  StatefulBatch batch;
};

// head_cache.h has the layout. A latent cache has only keys: `head_size` features that are the values too,
// then `rope_size` more. An indexer's cache has neither values nor such features.
struct KvCache {
  void *keys, *values;
  Element element;
  int64_t kv_heads, blocks, block_size, head_size, rope_size;
};

// For a latent cache, `value` holds the key's last `rope_size` features.
struct WriteKv {
  const float *key, *value;
  const int32_t* slots;
  int64_t rows, key_stride, value_stride;
  KvCache cache;
};

// Sequences that lie end to end, each with its blocks of the cache.
struct PagedBatch {
  const int32_t *query_ends, *context_lens, *block_table;
  int64_t rows, sequences, table_width;

  const int32_t* blocks_of(int64_t sequence) const { return block_table + sequence * table_width; }
  int64_t position_of(int64_t sequence, int64_t row) const {
    return context_lens[sequence] - query_ends[sequence] + row;
  }
};

struct PagedAttention {
  float* out;
  const float *query, *query_rope;  // the second is for a latent cache
  const float* sinks;               // one more score for each query head, or null
  // Null, or for a latent cache [rows, chosen_width]: the only positions that a row sees, then kNoPosition.
  const int32_t* chosen;
  int64_t query_stride, query_rope_stride, query_heads, chosen_width;
  int64_t window;  // above zero, a query sees only this many keys, its own included
  double scale;
  PagedBatch batch;
  KvCache cache;
};

// Each of the texts, which lie end to end, attends to its own keys and values.
struct PackedAttention {
  float* out;
  const float *query, *key, *value;
  const int32_t* query_ends;
  int64_t query_stride, key_stride, value_stride;
  int64_t rows, texts, heads, kv_heads, head_size, is_causal;
  double scale;
};

// Gives each row its `count` best positions in rising order, then kNoPosition. Ties go to the earlier one.
struct ChoosePositions {
  int32_t* out;
  const float *query, *weights;
  int64_t query_stride, weights_stride, heads, count;
  PagedBatch batch;
  KvCache cache;
};

// The fields of step.SamplingBatch.
struct SamplingBatch {
  const int32_t *seats, *lengths, *prompt_lens, *ban_rows, *ban_until, *top_k, *num_biases;
  const float *temperature, *top_p, *min_p, *repetition, *presence, *frequency, *uniform;
  int32_t* history;
  const bool* banned;
  int64_t num_seats, history_width, banned_rows;
  const int32_t* bias_ids;
  const float* biases;
  int64_t bias_width;
};

struct Sample {
  int32_t* tokens;
  const float* logits;
  int64_t rows, vocab_size;
  SamplingBatch batch;
};

struct Report {
  float* out;
  const float* logits;
  const int32_t *tokens, *num_logprobs;
  int64_t rows, vocab_size, max_logprobs;
};

// Of any four-byte type. Row i goes to row `targets[i]`, or to row i if that is null.
struct CopyRows {
  uint32_t* out;
  const uint32_t* x;
  const int32_t* targets;
  int64_t rows, width, out_rows, out_stride, x_stride;
};

struct Tally {
  float* counts;
  const int32_t* ids;
  int64_t num_ids, num_counts;
};

struct Likeliest {
  int32_t* out;
  const float* logits;
  const int32_t* token_ids;  // may be null
  int64_t rows, width;
};

struct Guess {
  float* out;  // [rows, 2]
  const float* logits;
  const int32_t* token_ids;  // may be null
  int64_t rows, width;
};

struct Accept {
  int32_t* out;
  const int32_t *token_ids, *sampled;
  int64_t rows, verified_rows, depth;
};

struct FillIn {
  int32_t* out;
  const int32_t *token_ids, *sampled;
  int64_t rows, sampled_rows;
};

Error run(const Pack&, ThreadPool&);
Error run(const PackIntegers&, ThreadPool&);
Error run(const Quantise&, ThreadPool&);
Error run(const Linear&, ThreadPool&);
Error run(const AddLora&, ThreadPool&);
Error run(const HeadLinear&, ThreadPool&);
Error run(const Embed&, ThreadPool&);
Error run(const SelectRows&, ThreadPool&);
Error run(const RmsNorm&, ThreadPool&);
Error run(const MeanSquare&, ThreadPool&);
Error run(const NormaliseByMeans&, ThreadPool&);
Error run(const LayerNorm&, ThreadPool&);
Error run(const Rotary&, ThreadPool&);
Error run(const SwiGlu&, ThreadPool&);
Error run(const Gelu&, ThreadPool&);
Error run(const MeanRows&, ThreadPool&);
Error run(const Gate&, ThreadPool&);
Error run(const Add&, ThreadPool&);
Error run(const Route&, ThreadPool&);
Error run(const Experts&, ThreadPool&);
Error run(const Tally&, ThreadPool&);
Error run(const CausalConv1d&, ThreadPool&);
Error run(const GatedDeltaRule&, ThreadPool&);
Error run(const WriteKv&, ThreadPool&);
Error run(const PagedAttention&, ThreadPool&);
Error run(const PackedAttention&, ThreadPool&);
Error run(const ChoosePositions&, ThreadPool&);
Error run(const Sample&, ThreadPool&);
Error run(const Report&, ThreadPool&);
Error run(const CopyRows&, ThreadPool&);
Error run(const Likeliest&, ThreadPool&);
Error run(const Guess&, ThreadPool&);
Error run(const Accept&, ThreadPool&);
Error run(const FillIn&, ThreadPool&);

// Says that this call comes soon.
void expect(const Linear&, ThreadPool&);

// The most that kernels allocate for themselves: attention in all threads, and products in each.
int64_t attention_scratch_bytes(int64_t threads);
int64_t product_scratch_bytes(int64_t in_features);

inline bool all_within(const int32_t* values, int64_t count, int64_t low, int64_t end) {
  bool within = true;
  for (int64_t i = 0; i < count; ++i) within &= values[i] >= low && values[i] < end;
  return within;
}

inline Range rows_of(const int32_t* query_ends, int64_t sequence) {
  return {sequence == 0 ? 0 : query_ends[sequence - 1], query_ends[sequence]};
}

// Whether each sequence has a row and each row a sequence. A row left out would keep stale values.
inline bool covers_rows(const int32_t* query_ends, int64_t sequences, int64_t rows) {
  int64_t end = 0;
  for (int64_t sequence = 0; sequence < sequences; end = query_ends[sequence++]) {
    if (query_ends[sequence] <= end) return false;
  }
  return end == rows;
}

// Calls `body(row)` for each row, in parallel once there is enough work to pay for it.
template <class Body>
void for_each_row(ThreadPool& pool, int64_t rows, int64_t floats_per_row, const Body& body) {
  constexpr int64_t kFloatsPerTask = 4096;
  const int64_t rows_per_task = ceil_div(kFloatsPerTask, floats_per_row);
  pool.parallel_for(ceil_div(rows, rows_per_task), [&](int64_t task) {
    const int64_t first = task * rows_per_task;
    for (int64_t row = first; row < rows && row < first + rows_per_task; ++row) body(row);
  });
}

}  // namespace npu
