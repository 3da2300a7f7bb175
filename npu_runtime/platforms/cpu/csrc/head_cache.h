#pragma once

#include "kernels.h"

namespace npu {

// One KV head's part of the cache.
template <class T>
class HeadCache {
 public:
  HeadCache(const KvCache& cache, int64_t head)
      : block_size_(cache.block_size),
        key_size_(cache.head_size + cache.rope_size),
        value_panels_(ceil_div(cache.head_size, kLanes)),
        keys_(static_cast<T*>(cache.keys) + head * cache.blocks * block_size_ * key_size_),
        values_(static_cast<T*>(cache.values) + head * cache.blocks * block_size_ * value_panels_ * kLanes) {}

  // The panel whose lane `slot % 16` is this slot's key.
  T* key_panel(int64_t slot) const { return keys_ + slot / kLanes * kLanes * key_size_; }

  // This slot's row in the first value panel. Later panels follow at `value_panel_stride`.
  T* value_row(int64_t slot) const {
    const int64_t offset = slot % block_size_;
    return values_ + ((slot - offset) * value_panels_ + offset) * kLanes;
  }

  int64_t value_panels() const { return value_panels_; }
  int64_t value_panel_stride() const { return block_size_ * kLanes; }

 private:
  int64_t block_size_, key_size_, value_panels_;
  T *keys_, *values_;
};

}  // namespace npu
