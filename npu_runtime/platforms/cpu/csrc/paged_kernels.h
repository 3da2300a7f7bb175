// What attention and its indexer share: their products, their checks, and memory for all threads.
#pragma once

#include "attention_products.h"
#ifdef NPU_HAS_TILES
#include "amx_attention_products.h"
#endif

namespace npu {

#ifdef NPU_HAS_TILES
template <class T>
using ProductsFor = std::conditional_t<std::is_same_v<T, BFloat16>, AmxProducts, VectorProducts<T>>;
#else
template <class T>
using ProductsFor = VectorProducts<T>;
#endif

constexpr int64_t kMostSharedFloats = 1 << 24;

// Through these, the threads of one call hand each other their results. Both kernels use the same memory.
inline float* shared_floats(int64_t count) {
  struct SharedFloat {
    float value;
  };
  return &scratch<SharedFloat>(count)->value;
}

// Into how many parts to cut some segments, so that no thread waits long for another.
inline int64_t parts_to_share(int64_t segments, int64_t work, int64_t total_work, int threads) {
  return threads == 1 ? 1 : std::min(ceil_div(work * threads * kTasksPerThread, total_work), segments);
}

inline Error check_contexts(const PagedBatch& batch, const KvCache& cache) {
  if (!covers_rows(batch.query_ends, batch.sequences, batch.rows)) {
    return "attention: the query lengths do not match the tokens";
  }
  for (int64_t sequence = 0; sequence < batch.sequences; ++sequence) {
    const int64_t queries = rows_of(batch.query_ends, sequence).size();
    const int64_t context = batch.context_lens[sequence];
    if (context < queries || context > batch.table_width * cache.block_size) {
      return "attention: a context length does not fit its queries or its block table";
    }
    if (!all_within(batch.blocks_of(sequence), ceil_div(context, cache.block_size), 0, cache.blocks)) {
      return "attention: a block is outside the cache";
    }
  }
  return nullptr;
}

}  // namespace npu
