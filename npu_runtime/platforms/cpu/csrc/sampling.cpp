// From logits to tokens and log-probabilities. Each row pays only for the options that it uses.
//
// Top-k, top-p and min-p all come down to a smallest weight to keep. A histogram finds it without
// sorting the vocabulary.
#include <cmath>
#include <functional>
#include <numeric>

#include "kernels.h"
#include "vec.h"

namespace npu {
namespace {

// The largest logit, or NaN if any logit is NaN.
float peak_of(const float* logits, int64_t size) {
  Vec peaks = splat(-kInfinity), nans = splat(0);
  for (int64_t i = 0; i < size; i += kLanes) {
    const Vec values = load_up_to(logits + i, size - i, -kInfinity);
    peaks = max(peaks, values);
    nans = map([](auto value, auto seen) { return value != value ? value : seen; }, values, nans);
  }
  return lane_max(peaks) + lane_sum(nans);
}

void penalise(float* logits, int64_t size, const SamplingBatch& batch, int64_t row) {
  const int32_t* history = batch.history + batch.seats[row] * batch.history_width;
  const int64_t length = batch.lengths[row];
  // One more than the times a token was generated; zero for a token that is nowhere in the history.
  int32_t* const tallies = scratch<int32_t>(size);
  for (int64_t i = 0; i < length; ++i) tallies[history[i]] = 1;
  for (int64_t i = batch.prompt_lens[row]; i < length; ++i) ++tallies[history[i]];
  for (int64_t i = 0; i < length; ++i) {
    const int32_t generated = tallies[history[i]] - 1;
    if (generated < 0) continue;
    tallies[history[i]] = 0;
    float& logit = logits[history[i]];
    logit = logit > 0 ? logit / batch.repetition[row] : logit * batch.repetition[row];
    logit -= batch.frequency[row] * generated + batch.presence[row] * (generated > 0);
  }
}

bool has_penalties(const SamplingBatch& batch, int64_t row) {
  return batch.repetition[row] != 1 || batch.presence[row] != 0 || batch.frequency[row] != 0;
}

// The weight at which `measure`, summed from the largest weight down, reaches `target`.
// Weights are in [0, 1]; those under `floor` are out already.
template <class Measure>
float cutoff(const float* weights, int64_t size, float floor, double target, Measure measure) {
  constexpr int kShift = 18, kBuckets = (0x3f800000 >> kShift) + 1;
  const auto bucket_of = [](float weight) { return bit_cast<int32_t>(weight) >> kShift; };
  double sums[kBuckets] = {};
  for (int64_t i = 0; i < size; ++i) {
    if (weights[i] >= floor) sums[bucket_of(weights[i])] += measure(weights[i]);
  }
  double reached = 0;
  int bucket = kBuckets - 1;
  for (; bucket >= 0 && (sums[bucket] == 0 || reached + sums[bucket] < target); --bucket) {
    reached += sums[bucket];
  }
  std::vector<float> border;
  for (int64_t i = 0; i < size; ++i) {
    if (bucket_of(weights[i]) == bucket && weights[i] >= floor) border.push_back(weights[i]);
  }
  std::sort(border.begin(), border.end(), std::greater<>());
  for (float weight : border) {
    reached += measure(weight);
    if (reached >= target) return weight;
  }
  return border.empty() ? floor : border.back();
}

float kept_sum(const float* weights, int64_t count, float floor) {
  return lane_sum(zero_below(load_up_to(weights, count), floor));
}

double kept_total(const float* weights, int64_t size, float floor) {
  double total = 0;
  for (int64_t i = 0; i < size; i += kLanes) total += kept_sum(weights + i, size - i, floor);
  return total;
}

// The first kept token, in vocabulary order, at which the running weight passes `uniform` of the total.
int32_t draw(const float* weights, int64_t size, float floor, float uniform) {
  double left = uniform * kept_total(weights, size, floor);
  int64_t start = 0;
  for (int64_t i = 0; i < size; i += kLanes) {
    const float sum = kept_sum(weights + i, size - i, floor);
    if (sum == 0) continue;
    start = i;
    if (left < sum) break;
    left -= sum;
  }
  int32_t token = kNoToken;
  for (int64_t i = start; i < std::min(start + kLanes, size) && left >= 0; ++i) {
    if (weights[i] < floor) continue;
    token = static_cast<int32_t>(i);
    left -= weights[i];
  }
  return token;
}

int32_t choose(const float* logits, int64_t size, const SamplingBatch& batch, int64_t row) {
  float* const work = scratch<float>(size);
  const bool banning = batch.lengths[row] < batch.ban_until[row];
  if (banning || batch.num_biases[row] || has_penalties(batch, row)) {
    logits = std::copy_n(logits, size, work) - size;
    const int64_t first = batch.seats[row] * batch.bias_width;
    for (int64_t i = first; i < first + batch.num_biases[row]; ++i)
      work[batch.bias_ids[i]] += batch.biases[i];
    if (has_penalties(batch, row)) penalise(work, size, batch, row);
    const bool* banned = batch.banned + batch.seats[row] * size;
    for (int64_t i = 0; banning && i < size; ++i) work[i] = banned[i] ? -kInfinity : work[i];
  }
  const float peak = peak_of(logits, size);
  if (!std::isfinite(peak)) return kNoToken;
  if (batch.temperature[row] <= 0) return std::find(logits, logits + size, peak) - logits;

  const Vec scale = splat(1 / batch.temperature[row]);
  for (int64_t i = 0; i < size; i += kLanes) {
    store_up_to(work + i, size - i, exp((load_up_to(logits + i, size - i) - splat(peak)) * scale));
  }
  float floor = std::max(batch.min_p[row], std::numeric_limits<float>::min());
  if (batch.top_k[row] < size) {
    floor = cutoff(work, size, floor, batch.top_k[row], [](float) { return 1.0; });
  }
  if (batch.top_p[row] < 1) {
    const double mass = batch.top_p[row] * kept_total(work, size, floor);
    floor = cutoff(work, size, floor, mass, [](float weight) { return double{weight}; });
  }
  return draw(work, size, floor, batch.uniform[row]);
}

Error check(const Sample& args) {
  const SamplingBatch& batch = args.batch;
  if (!all_within(batch.seats, args.rows, 0, batch.num_seats) ||
      !all_within(batch.lengths, args.rows, 0, batch.history_width) ||
      !all_within(batch.prompt_lens, args.rows, 0, batch.history_width)) {
    return "sample: a seat or a length is outside the history";
  }
  for (int64_t row = 0; row < args.rows; ++row) {
    const int32_t* history = batch.history + batch.seats[row] * batch.history_width;
    if (has_penalties(batch, row) && !all_within(history, batch.lengths[row], 0, args.vocab_size)) {
      return "sample: a token in the history is outside the vocabulary";
    }
    if (!all_within(batch.num_biases + row, 1, 0, batch.bias_width + 1) ||
        !all_within(batch.bias_ids + batch.seats[row] * batch.bias_width, batch.num_biases[row], 0,
                    args.vocab_size)) {
      return "sample: a bias is outside its table or the vocabulary";
    }
  }
  return nullptr;
}

// Fills the columns after the token: its logprob and rank, then `count` top ids and their logprobs.
void score(float* out, const float* logits, int32_t token, int64_t count, const Report& args) {
  const int64_t size = args.vocab_size;
  const float peak = peak_of(logits, size);
  if (!std::isfinite(peak)) return;
  double total = 0;
  for (int64_t i = 0; i < size; i += kLanes) {
    total += lane_sum(exp(load_up_to(logits + i, size - i, -kInfinity) - splat(peak)));
  }
  const auto log_total = static_cast<float>(std::log(total));
  out[1] = logits[token] - peak - log_total;
  out[2] = 1 + std::count_if(logits, logits + size, [&](float x) { return x > logits[token]; });
  std::vector<int32_t> ids(size);
  std::iota(ids.begin(), ids.end(), 0);
  std::partial_sort(ids.begin(), ids.begin() + count, ids.end(), [&](int32_t a, int32_t b) {
    return logits[a] > logits[b] || (logits[a] == logits[b] && a < b);
  });
  for (int64_t i = 0; i < count; ++i) {
    out[3 + i] = ids[i];
    out[3 + args.max_logprobs + i] = logits[ids[i]] - peak - log_total;
  }
}

}  // namespace

Error run(const Sample& args, ThreadPool& pool) {
  if (Error error = check(args)) return error;
  const SamplingBatch& batch = args.batch;
  pool.parallel_for(args.rows, [&](int64_t row) {
    args.tokens[row] = choose(args.logits + row * args.vocab_size, args.vocab_size, batch, row);
  });
  for (int64_t row = 0; row < args.rows; ++row) {
    batch.history[batch.seats[row] * batch.history_width + batch.lengths[row]] =
        std::max(args.tokens[row], 0);
  }
  return nullptr;
}

Error run(const Report& args, ThreadPool& pool) {
  if (!all_within(args.tokens, args.rows, kRejected, args.vocab_size) ||
      !all_within(args.num_logprobs, args.rows, -1, std::min(args.max_logprobs, args.vocab_size) + 1)) {
    return "report: a token or a count of logprobs is out of range";
  }
  const int64_t width = 3 + 2 * args.max_logprobs;
  pool.parallel_for(args.rows, [&](int64_t row) {
    float* out = args.out + row * width;
    out[0] = args.tokens[row];
    if (args.tokens[row] < 0 || args.num_logprobs[row] < 0) return;
    score(out, args.logits + row * args.vocab_size, args.tokens[row], args.num_logprobs[row], args);
  });
  return nullptr;
}

}  // namespace npu
