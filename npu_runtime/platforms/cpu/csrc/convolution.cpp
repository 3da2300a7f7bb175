// The causal convolution of Gated DeltaNet, followed by SiLU.
#include "stateful_batch.h"
#include "vec.h"

namespace npu {
namespace {

// One sequence's convolution in a range of channels.
class Convolution {
 public:
  static constexpr int64_t kChannelsPerTask = 512;

  Convolution(const CausalConv1d& args, int64_t sequence, int64_t part)
      : args_(args),
        sequence_(sequence),
        rows_(rows_of(args.batch.query_ends, sequence)),
        first_channel_(part * kChannelsPerTask),
        channels_(std::min(kChannelsPerTask, args.channels - first_channel_)),
        kept_(args.taps - 1),
        window_(window_in(args.batch.slots[sequence])) {}

  void run() const {
    if (sequence_ + 1 < args_.batch.sequences) prefetch_window(args_.batch.slots[sequence_ + 1]);
    constexpr int kVecsAtOnce = isa::kRegisters / kParts >= 8 ? 4 : 1;
    for (int64_t row = rows_.begin; row < rows_.end; ++row) {
      int64_t channel = 0;
      for (; channel + kVecsAtOnce * kLanes <= channels_; channel += kVecsAtOnce * kLanes) {
        convolve<kVecsAtOnce>(row, channel, kLanes);
      }
      for (; channel < channels_; channel += kLanes) convolve<1>(row, channel, channels_ - channel);
    }
    if (rows_.end > args_.batch.verified_rows) return save_window(rows_.end, window_);
    // Backwards, since the first token's window takes the place of the one that the others read.
    for (int64_t row = rows_.end - 1; row >= rows_.begin; --row) {
      save_window(row + 1, window_in(args_.batch.token_slots[row]));
    }
  }

 private:
  // A task's rows lie pages apart, so the hardware does not fetch them ahead.
  static constexpr int64_t kRowsAhead = 2;

  float* window_in(int64_t slot) const {
    return args_.state + slot * kept_ * args_.channels + first_channel_;
  }

  // Rows before the sequence's first come from its window.
  const float* input(int64_t row) const {
    if (row < rows_.begin) return window_ + (row - rows_.begin + kept_) * args_.channels;
    return args_.x + row * args_.x_stride + first_channel_;
  }

  void prefetch_window(int64_t slot) const {
    for (int64_t row = 0; row < kept_; ++row) {
      prefetch_range(window_in(slot) + row * args_.channels, channels_ * sizeof(float));
    }
  }

  // Computes `Vecs` vectors of `lanes` channels each.
  template <int Vecs>
  NPU_INLINE void convolve(int64_t row, int64_t channel, int64_t lanes) const {
    Vec sums[Vecs] = {};
    for (int64_t tap = 0; tap <= kept_; ++tap) {
      const float* const x = input(row - kept_ + tap) + channel;
      const float* const weights = args_.weight + tap * args_.channels + first_channel_ + channel;
      NPU_UNROLL
      for (int i = 0; i < Vecs; ++i) {
        const Vec weight = load_up_to(weights + i * kLanes, lanes);
        sums[i] = multiply_add(load_up_to(x + i * kLanes, lanes), weight, sums[i]);
      }
    }
    const float* const x = input(row) + channel;
    float* const out = args_.out + row * args_.channels + first_channel_ + channel;
    NPU_UNROLL
    for (int i = 0; i < Vecs; ++i) {
      prefetch(x + i * kLanes, kRowsAhead * args_.x_stride * sizeof(float));
      prefetch(out + i * kLanes, kRowsAhead * args_.channels * sizeof(float));
      store_up_to(out + i * kLanes, lanes, silu(sums[i]));
    }
  }

  // Saves the inputs that precede `end_row`.
  void save_window(int64_t end_row, float* window) const {
    for (int64_t i = 0; i < kept_; ++i) {
      std::copy_n(input(end_row - kept_ + i), channels_, window + i * args_.channels);
    }
  }

  const CausalConv1d& args_;
  const int64_t sequence_;
  const Range rows_;
  const int64_t first_channel_, channels_, kept_;
  float* const window_;
};

}  // namespace

Error run(const CausalConv1d& args, ThreadPool& pool) {
  if (Error error = check_batch(args.batch)) return error;
  for_each_part(pool, args.batch, ceil_div(args.channels, Convolution::kChannelsPerTask),
                [&](int64_t sequence, int64_t part) { Convolution(args, sequence, part).run(); });
  return nullptr;
}

}  // namespace npu
