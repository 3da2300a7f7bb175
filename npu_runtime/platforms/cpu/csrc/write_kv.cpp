// Puts keys and values into the paged cache.
#include "head_encoding.h"

namespace npu {
namespace {

template <class T>
class HeadWriter {
 public:
  HeadWriter(const WriteKv& args, int64_t head)
      : args_(args),
        head_(head),
        cache_(args.cache, head),
        features_(scratch<float>(gathered_size(cache_.key_size()))) {}

  NPU_NOINLINE void run() const {
    // Neither the slots of a decode step nor one head's inputs lie where the hardware would fetch ahead.
    constexpr int64_t kRowsAhead = 4;
    for (int64_t row = -kRowsAhead; row < args_.rows; ++row) {
      if (row + kRowsAhead < args_.rows) prefetch_row(row + kRowsAhead);
      if (row < 0) continue;
      if (cache_.is_latent()) {
        write_latent(row);
        continue;
      }
      const int64_t run = args_.slots[row] / kLanes;
      const int64_t token = args_.slots[row] % kLanes;
      write_key(key_of(row), run, token);
      if (cache_.has_values()) write_value(value_of(row), run, token);
    }
  }

 private:
  static constexpr int kStep = kStepRows<T>;

  const float* key_of(int64_t row) const {
    return args_.key + row * args_.key_stride + head_ * args_.cache.head_size;
  }
  const float* value_of(int64_t row) const {
    return args_.value + row * args_.value_stride + head_ * args_.cache.head_size;
  }

  // The step of the first panel that holds this token's value.
  T* value_step(int64_t run, int64_t token) const {
    return static_cast<T*>(cache_.values(run)) + token / kStep * kStep * kLanes;
  }

  void prefetch_row(int64_t row) const {
    const int64_t run = args_.slots[row] / kLanes;
    prefetch_range(key_of(row), args_.cache.head_size * sizeof(float));
    if (cache_.is_latent()) return prefetch_range(cache_.latent(args_.slots[row]), cache_.latent_bytes());
    if (row == 0 || run != args_.slots[row - 1] / kLanes)
      prefetch_range(cache_.keys(run), cache_.key_run_bytes());
    if (!cache_.has_values()) return;
    prefetch_range(value_of(row), args_.cache.head_size * sizeof(float));
    const T* const step = value_step(run, args_.slots[row] % kLanes);
    for (int64_t panel = 0; panel < cache_.value_panels(); ++panel) prefetch(step + panel * kSquare, 0);
  }

  // Converts the features to T in place. In int8, it returns their scale.
  float encode(int64_t count) const {
    if constexpr (kIsInt8<T>) {
      return round_to_integers<int8_t>(features_, features_, count, 127);
    } else {
      round_to_floats<T>(features_, count);
      return 1;
    }
  }

  const T* encoded() const { return reinterpret_cast<const T*>(features_); }

  void write_latent(int64_t row) const {
    gather_head(features_, key_of(row), args_.cache.head_size, value_of(row), args_.cache.rope_size, 1);
    encode(cache_.key_size());
    std::memcpy(cache_.latent(args_.slots[row]), encoded(), cache_.latent_bytes());
  }

  void write_key(const float* key, int64_t run, int64_t token) const {
    const int64_t key_size = cache_.key_size();
    T* const keys = static_cast<T*>(cache_.keys(run));
    gather_head(features_, key, args_.cache.head_size, nullptr, 0, 1);
    if constexpr (kIsInt8<T>) spread_outliers(features_, key_size);
    const float scale = encode(key_size);
    if constexpr (kIsInt8<T>) cache_.key_scales(keys)[token] = scale;
    const T* const from = encoded();
    T* const lane = keys + index_in_panel<T>(0, token);
#pragma GCC unroll 4
    for (int64_t i = 0; i < key_size; i += kStep) std::memcpy(lane + i * kLanes, from + i, kStep * sizeof(T));
  }

  void write_value(const float* value, int64_t run, int64_t token) const {
    const int64_t panels = cache_.value_panels();
    gather_head(features_, value, args_.cache.head_size, nullptr, 0, 1);
    const float scale = encode(panels * kLanes);
    if constexpr (kIsInt8<T>) cache_.value_scales(cache_.keys(run))[token] = scale;
    T* const step = value_step(run, token);
    for (int64_t panel = 0; panel < panels; ++panel) {
      write_panel_row(step + panel * kSquare, token % kStep, encoded() + panel * kLanes);
    }
  }

  // Writes one of the rows that a step of a panel interleaves.
  static void write_panel_row(T* step, int row, const T* from) {
    if constexpr (kStep == 1) {
      std::memcpy(step, from, kLanes * sizeof(T));
    } else {
      using Single = std::conditional_t<kIsInt8<T>, uint8_t, uint16_t>;
      using Pair = std::conditional_t<kIsInt8<T>, uint16_t, uint32_t>;
      using Pairs = Vector<Pair, kRegisterLanes>;
      const int shift = row * 8 * sizeof(T);
      const Pair kept = ~(Pair{std::numeric_limits<Single>::max()} << shift);
      NPU_UNROLL
      for (int i = 0; i < kLanes; i += kRegisterLanes) {
        const Pairs given =
            __builtin_convertvector(read_unaligned<Vector<Single, kRegisterLanes>>(from + i), Pairs);
        const Pairs pairs = (read_unaligned<Pairs>(step + 2 * i) & kept) | given << shift;
        std::memcpy(step + 2 * i, &pairs, sizeof(pairs));
      }
    }
  }

  const WriteKv& args_;
  const int64_t head_;
  const HeadCache cache_;
  float* const features_;
};

}  // namespace

Error run(const WriteKv& args, ThreadPool& pool) {
  if (!all_within(args.slots, args.rows, 0, args.cache.blocks * args.cache.block_size)) {
    return "write_kv: a slot is outside the cache";
  }
  return with_cache_element(args.cache, [&](auto element) {
    // Neighbouring tokens share cache lines and padding rows share slots, so threads split the heads.
    for_each_row(pool, args.cache.kv_heads, args.rows * 2 * args.cache.head_size,
                 [&](int64_t head) { HeadWriter<decltype(element)>(args, head).run(); });
  });
}

}  // namespace npu
