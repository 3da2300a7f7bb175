// What the two kernels of Gated DeltaNet share.
#pragma once

#include "kernels.h"

namespace npu {

inline Error check_batch(const StatefulBatch& batch) {
  if (!covers_rows(batch.query_ends, batch.sequences, batch.rows)) {
    return "recurrence: the query lengths do not match the tokens";
  }
  const bool inside = all_within(batch.slots, batch.sequences, 0, batch.num_slots) &&
                      all_within(batch.token_slots, batch.verified_rows, 0, batch.num_slots);
  return inside ? nullptr : "recurrence: a slot is outside the state";
}

// Calls `body(sequence, part)`. Padding rows share a slot, so threads split the parts and not the sequences.
template <class Body>
void for_each_part(ThreadPool& pool, const StatefulBatch& batch, int64_t parts, const Body& body) {
  pool.parallel_for(parts, [&](int64_t part) {
    for (int64_t sequence = 0; sequence < batch.sequences; ++sequence) body(sequence, part);
  });
}

}  // namespace npu
