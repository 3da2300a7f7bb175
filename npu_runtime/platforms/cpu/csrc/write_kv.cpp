// Puts keys and values into the paged cache.
#include "head_cache.h"
#include "vec.h"

namespace npu {
namespace {

template <class T>
void write_lane(T* lane, const float* features, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes) {
    T narrowed[kLanes];
    store(narrowed, load_up_to(features + i, count - i));
    for (int64_t j = 0; j < kLanes && i + j < count; ++j) lane[(i + j) * kLanes] = narrowed[j];
  }
}

template <class T>
void write(const WriteKv& args, ThreadPool& pool) {
  const int64_t head_size = args.cache.head_size;
  // Neighbouring tokens share cache lines and padding rows share slots, so threads split the heads.
  for_each_row(pool, args.cache.kv_heads, args.rows * 2 * head_size, [&](int64_t head) {
    const HeadCache<T> cache(args.cache, head);
    for (int64_t row = 0; row < args.rows; ++row) {
      const int64_t slot = args.slots[row];
      const float* key = args.key + row * args.key_stride + head * head_size;
      const float* value = args.value + row * args.value_stride + head * head_size;
      T* const key_lane = cache.key_panel(slot) + slot % kLanes;
      if (row == 0 || slot / kLanes != args.slots[row - 1] / kLanes) {
        // Stores would wait for their lines one by one.
        for (int64_t byte = 0; byte < head_size * kLanes * int64_t{sizeof(T)}; byte += kCacheLine)
          prefetch(key_lane, byte);
      }
      write_lane(key_lane, key, head_size);
      write_lane(key_lane + head_size * kLanes, value, args.cache.rope_size);
      if (args.cache.rope_size) continue;
      T* const value_row = cache.value_row(slot);
      for (int64_t i = 0; i < head_size; i += kLanes) {
        store(value_row + i / kLanes * cache.value_panel_stride(), load_up_to(value + i, head_size - i));
      }
    }
  });
}

}  // namespace

Error run(const WriteKv& args, ThreadPool& pool) {
  if (!all_within(args.slots, args.rows, 0, args.cache.blocks * args.cache.block_size)) {
    return "write_kv: a slot is outside the cache";
  }
  args.cache.element == Element::kHalf ? write<Half>(args, pool) : write<float>(args, pool);
  return nullptr;
}

}  // namespace npu
