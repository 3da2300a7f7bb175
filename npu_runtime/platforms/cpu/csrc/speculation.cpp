// The bookkeeping of a speculative step: copies, the choice of drafts, and their acceptance.
#include "kernels.h"
#include "vec.h"

namespace npu {
namespace {

// If every logit is NaN, this gives the last column.
int64_t likeliest_column(const float* logits, int64_t width) {
  Vec peaks = splat(-kInfinity);
  for (int64_t i = 0; i < width; i += kLanes)
    peaks = max(load_up_to(logits + i, width - i, -kInfinity), peaks);
  const float peak = lane_max(peaks);
  int64_t first = 0;
  while (first + kLanes < width && lane_max(load(logits + first)) != peak) first += kLanes;
  return std::find(logits + first, logits + width - 1, peak) - logits;
}

}  // namespace

Error run(const CopyRows& args, ThreadPool& pool) {
  if (args.targets && !all_within(args.targets, args.rows, 0, args.out_rows)) {
    return "copy_rows: an index is outside the table";
  }
  const auto copy = [&](int64_t row) {
    std::memcpy(args.out + (args.targets ? args.targets[row] : row) * args.out_stride,
                args.x + row * args.x_stride, args.width * sizeof(*args.x));
  };
  if (!args.targets) {
    for_each_row(pool, args.rows, args.width, copy);
    return nullptr;
  }
  // Padding rows share their targets.
  for (int64_t row = 0; row < args.rows; ++row) copy(row);
  return nullptr;
}

Error run(const Likeliest& args, ThreadPool& pool) {
  for_each_row(pool, args.rows, args.width, [&](int64_t row) {
    const int64_t best = likeliest_column(args.logits + row * args.width, args.width);
    args.out[row] = args.token_ids ? args.token_ids[best] : static_cast<int32_t>(best);
  });
  return nullptr;
}

Error run(const Guess& args, ThreadPool& pool) {
  for_each_row(pool, args.rows, args.width, [&](int64_t row) {
    const float* logits = args.logits + row * args.width;
    const int64_t best = likeliest_column(logits, args.width);
    Vec total = splat(0);
    for (int64_t i = 0; i < args.width; i += kLanes) {
      total = total + exp(load_up_to(logits + i, args.width - i, -kInfinity) - splat(logits[best]));
    }
    args.out[2 * row] = args.token_ids ? args.token_ids[best] : best;
    args.out[2 * row + 1] = 1 / lane_sum(total);
  });
  return nullptr;
}

Error run(const Accept& args, ThreadPool&) {
  bool accepted = true;
  for (int64_t row = 0; row < args.rows; ++row) {
    const bool follows_draft = row < args.verified_rows && row % (1 + args.depth) != 0;
    accepted = !follows_draft || (accepted && args.token_ids[row] == args.sampled[row - 1]);
    const int32_t rejection = args.sampled[row] == kNoToken ? kRejectedNoToken : kRejected;
    args.out[row] = accepted ? args.sampled[row] : rejection;
  }
  return nullptr;
}

Error run(const FillIn& args, ThreadPool&) {
  if (!all_within(args.token_ids, args.rows, -args.sampled_rows, INT32_MAX)) {
    return "fill_in: an index is outside the sampled tokens";
  }
  for (int64_t row = 0; row < args.rows; ++row) {
    const int32_t given = args.token_ids[row];
    args.out[row] = given >= 0 ? given : std::max(args.sampled[-1 - given], 0);
  }
  return nullptr;
}

}  // namespace npu
