// From logits to tokens and log-probabilities. Each row pays only for the options that it uses.
//
// Top-k, top-p and min-p all come down to a smallest weight to keep. The peaks of runs of tokens
// rule out most of the vocabulary, and a histogram of the rest finds that weight without sorting.
#include <cmath>
#include <functional>

#include "kernels.h"
#include "vec.h"

namespace npu {
namespace {

constexpr int64_t kRun = 8 * kLanes;

// A row of logits or weights, with the largest of each run of tokens.
struct Scores {
  struct RunPeak {
    float value;
  };

  Scores(const float* given, int64_t count)
      : values(given), size(count), runs(ceil_div(size, kRun)), peaks(&scratch<RunPeak>(runs)->value) {
    Vec nans = splat(0);
    for (int64_t run = 0; run < runs; ++run) {
      Vec largest = splat(-kInfinity);
      for (int64_t i = run * kRun; i < end_of(run); i += kLanes) {
        const Vec loaded = load_up_to(values + i, size - i, -kInfinity);
        largest = max(largest, loaded);
        nans = map([](auto value, auto seen) { return value != value ? value : seen; }, loaded, nans);
      }
      peaks[run] = lane_max(largest);
      peak = std::max(peak, peaks[run]);
    }
    peak += lane_sum(nans);
  }

  int64_t end_of(int64_t run) const { return std::min((run + 1) * kRun, size); }

  // Calls `body(token)` in order, for the tokens that reach `floor`.
  template <class Body>
  void for_each_from(float floor, Body body) const {
    for (int64_t run = 0; run < runs; ++run) {
      if (peaks[run] < floor) continue;
      for (int64_t i = run * kRun, end = end_of(run); i < end; ++i) {
        if (values[i] >= floor) body(static_cast<int32_t>(i));
      }
    }
  }

  // A score that at least `count` tokens reach, and few more.
  float reached_by(int64_t count) const {
    if (count > runs) return -kInfinity;
    std::vector<float> sorted(peaks, peaks + runs);
    std::nth_element(sorted.begin(), sorted.begin() + count - 1, sorted.end(), std::greater<>());
    return sorted[count - 1];
  }

  float kept_sum(int64_t run, float floor) const {
    if (peaks[run] < floor) return 0;
    Vec sums = splat(0);
    for (int64_t i = run * kRun; i < end_of(run); i += kLanes) {
      sums = sums + zero_below(load_up_to(values + i, size - i), floor);
    }
    return lane_sum(sums);
  }

  double kept_total(float floor) const {
    double total = 0;
    for (int64_t run = 0; run < runs; ++run) total += kept_sum(run, floor);
    return total;
  }

  const float* values;
  int64_t size, runs;
  float* peaks;
  float peak = -kInfinity;  // NaN if any value is
};

// e^((x - peak) * scale), which may overwrite x.
void exponentiate(float* out, const float* x, int64_t size, float peak, float scale) {
  for (int64_t i = 0; i < size; i += kLanes) {
    store_up_to(out + i, size - i, exp((load_up_to(x + i, size - i) - splat(peak)) * splat(scale)));
  }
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
float cutoff(const Scores& weights, float floor, double target, Measure measure) {
  constexpr int kShift = 18, kBuckets = (0x3f800000 >> kShift) + 1;
  const auto bucket_of = [](float weight) { return bit_cast<int32_t>(weight) >> kShift; };
  double sums[kBuckets] = {};
  std::vector<float> border;
  weights.for_each_from(floor, [&](int32_t token) { border.push_back(weights.values[token]); });
  for (float weight : border) sums[bucket_of(weight)] += measure(weight);
  double reached = 0;
  int bucket = kBuckets - 1;
  for (; bucket >= 0 && (sums[bucket] == 0 || reached + sums[bucket] < target); --bucket) {
    reached += sums[bucket];
  }
  const auto elsewhere = [&](float weight) { return bucket_of(weight) != bucket; };
  border.erase(std::remove_if(border.begin(), border.end(), elsewhere), border.end());
  std::sort(border.begin(), border.end(), std::greater<>());
  for (float weight : border) {
    reached += measure(weight);
    if (reached >= target) return weight;
  }
  return border.empty() ? floor : border.back();
}

// The first kept token, in vocabulary order, at which the running weight passes `uniform` of the total.
int32_t draw(const Scores& weights, float floor, float uniform) {
  double left = uniform * weights.kept_total(floor);
  int64_t found = 0;
  for (int64_t run = 0; run < weights.runs; ++run) {
    const float sum = weights.kept_sum(run, floor);
    if (sum == 0) continue;
    found = run;
    if (left < sum) break;
    left -= sum;
  }
  int32_t token = kNoToken;
  for (int64_t i = found * kRun; i < weights.end_of(found) && left >= 0; ++i) {
    if (weights.values[i] < floor) continue;
    token = static_cast<int32_t>(i);
    left -= weights.values[i];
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
    const bool* banned = batch.banned + batch.ban_rows[row] * size;
    for (int64_t i = 0; banning && i < size; ++i) work[i] = banned[i] ? -kInfinity : work[i];
  }
  Scores scores(logits, size);
  if (!std::isfinite(scores.peak)) return kNoToken;
  if (batch.temperature[row] <= 0) {
    const int64_t run = std::find(scores.peaks, scores.peaks + scores.runs, scores.peak) - scores.peaks;
    return std::find(logits + run * kRun, logits + size, scores.peak) - logits;
  }

  exponentiate(work, logits, size, scores.peak, 1 / batch.temperature[row]);
  scores = Scores(work, size);
  float floor = std::max(batch.min_p[row], std::numeric_limits<float>::min());
  if (batch.top_k[row] > 0 && batch.top_k[row] < size) {
    floor = std::max(floor, scores.reached_by(batch.top_k[row]));
    floor = cutoff(scores, floor, batch.top_k[row], [](float) { return 1.0; });
  }
  if (batch.top_p[row] < 1) {
    const double total = scores.kept_total(floor), mass = batch.top_p[row] * total;
    // All the tokens under this weight together hold less than what top-p leaves out.
    floor = std::max(floor, static_cast<float>((total - mass) / size / 2));
    floor = cutoff(scores, floor, mass, [](float weight) { return double{weight}; });
  }
  return draw(scores, floor, batch.uniform[row]);
}

Error check(const Sample& args) {
  const SamplingBatch& batch = args.batch;
  if (!all_within(batch.seats, args.rows, 0, batch.num_seats) ||
      !all_within(batch.lengths, args.rows, 0, batch.history_width) ||
      !all_within(batch.prompt_lens, args.rows, 0, batch.history_width)) {
    return "sample: a seat or a length is outside the history";
  }
  if (!all_within(batch.ban_rows, args.rows, 0, batch.banned_rows))
    return "sample: a mask is outside its table";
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
  const Scores scores(logits, size);
  const float peak = scores.peak;
  if (!std::isfinite(peak)) {
    // A ban hid such a logit from the choice, but every logprob depends on it.
    out[0] = kNoToken;
    return;
  }
  out[2] = 1;
  scores.for_each_from(logits[token], [&](int32_t other) { out[2] += logits[other] > logits[token]; });
  std::vector<int32_t> ids;
  if (count > 0) scores.for_each_from(scores.reached_by(count), [&](int32_t other) { ids.push_back(other); });
  float* const weights = scratch<float>(size);
  exponentiate(weights, logits, size, peak, 1);
  const auto log_total = static_cast<float>(std::log(Scores(weights, size).kept_total(0)));
  out[1] = logits[token] - peak - log_total;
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
  if (!all_within(args.tokens, args.rows, kRejectedNoToken, args.vocab_size) ||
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
