// The layout of the KV cache. kv_layout.py allocates it.
//
// A run is 16 successive slots. Keys and values are both panels, so that attention is two matrix products:
// a run's keys are one panel of [features, 16 tokens], and its values are a panel of [16 tokens, 16 features]
// for each 16 features. In bfloat16 and int8, each two rows of a panel are interleaved, since the dot product
// instructions take pairs. In int8, a run's keys are followed by its 16 key scales and its 16 value scales.
//
// A latent cache has no panels. Each slot's features lie together, since sparse attention reads single slots,
// and a slot of a panel shares every cache line with 15 others. latent_segment.h makes panels of them.
#pragma once

#include "kernels.h"
#include "vec.h"

namespace npu {

// The elements in 16 rows of a panel.
constexpr int64_t kSquare = kLanes * kLanes;

template <class T>
constexpr bool kIsInt8 = std::is_same_v<T, int8_t>;

// How many rows of a panel are interleaved. One step of a product takes that many.
template <class T>
constexpr int kStepRows = kIsInt8<T> || std::is_same_v<T, BFloat16> ? 2 : 1;

template <class T>
constexpr int64_t index_in_panel(int64_t row, int64_t lane) {
  return (row / kStepRows<T> * kLanes + lane) * kStepRows<T> + row % kStepRows<T>;
}

// One KV head's part of the cache.
class HeadCache {
 public:
  HeadCache(const KvCache& cache, int64_t head)
      : is_latent_(cache.rope_size > 0), block_size_(cache.block_size) {
    const bool is_int8 = cache.element == Element::kInt8;
    const int64_t element_bytes = is_int8 ? 1 : cache.element == Element::kFloat ? 4 : 2;
    key_size_ = cache.head_size + cache.rope_size;
    if (is_int8) key_size_ = round_up(key_size_, kLanes);
    if (cache.element == Element::kBFloat16) key_size_ = round_up(key_size_, kStepRows<BFloat16>);
    value_panels_ = ceil_div(cache.head_size, kLanes);
    key_run_bytes_ = key_size_ * kLanes * element_bytes + (is_int8 ? 2 * kLanes * sizeof(float) : 0);
    value_run_bytes_ = cache.values ? value_panels_ * kSquare * element_bytes : 0;
    const int64_t first_run = head * cache.blocks * (cache.block_size / kLanes);
    keys_ = static_cast<char*>(cache.keys) + first_run * key_run_bytes_;
    values_ = static_cast<char*>(cache.values) + first_run * value_run_bytes_;
  }

  bool is_latent() const { return is_latent_; }
  bool has_values() const { return value_run_bytes_ > 0; }
  int64_t block_size() const { return block_size_; }
  // With the zeros that pad a key.
  int64_t key_size() const { return key_size_; }
  int64_t value_panels() const { return value_panels_; }
  int64_t key_run_bytes() const { return key_run_bytes_; }
  int64_t value_run_bytes() const { return value_run_bytes_; }

  void* keys(int64_t run) const { return keys_ + run * key_run_bytes_; }
  void* values(int64_t run) const { return values_ + run * value_run_bytes_; }

  int64_t latent_bytes() const { return key_run_bytes_ / kLanes; }
  void* latent(int64_t slot) const { return keys_ + slot * latent_bytes(); }

  float* key_scales(void* run_keys) const {
    return reinterpret_cast<float*>(static_cast<int8_t*>(run_keys) + key_size_ * kLanes);
  }
  float* value_scales(void* run_keys) const { return key_scales(run_keys) + kLanes; }

 private:
  bool is_latent_;
  int64_t block_size_, key_size_, value_panels_, key_run_bytes_, value_run_bytes_;
  char *keys_, *values_;
};

// Calls `body` with a value of the cache's element type.
template <class Body>
Error with_cache_element(const KvCache& cache, Body body) {
  if (cache.element == Element::kFloat) {
    body(float{});
  } else if (cache.element == Element::kHalf) {
    body(Half{});
  } else if (cache.element == Element::kInt8 && !cache.rope_size) {
    body(int8_t{});
#ifdef NPU_DOTS_BFLOAT16
  } else if (cache.element == Element::kBFloat16) {
    body(BFloat16{});
#endif
  } else {
    return "this build of the kernels does not support the KV cache's format";
  }
  return nullptr;
}

}  // namespace npu
