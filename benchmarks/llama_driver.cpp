// Answers the commands of `Driver` in drivers.py with llama.cpp's library, or with -DIK ik_llama.cpp's.
//
// Their llama-batched-bench cannot take turns with other engines without loading again, and ik_llama.cpp's
// feeds only token 0, which sends a whole batch to the same experts. This makes the same calls as they do.

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <iostream>
#include <set>
#include <string>
#include <vector>

#include "llama.h"

namespace {

constexpr int kBatchTokens = 2048;  // the default of both

using Rows = std::vector<std::vector<llama_token>>;

void require(bool condition, const char* failure) {
  if (condition) return;
  std::fprintf(stderr, "%s\n", failure);
  std::exit(1);
}

Rows read_rows() {
  size_t count, length;
  std::cin >> count >> length;
  Rows rows(count, std::vector<llama_token>(length));
  for (auto& row : rows)
    for (auto& token : row) std::cin >> token;
  return rows;
}

class Peer {
 public:
  Peer(const char* weights, int threads, std::set<std::string> options)
      : threads_(threads), options_(std::move(options)) {
    llama_backend_init();
    auto params = llama_model_default_params();
#ifdef IK
    params.repack_tensors = options_.count("rtr");
    params.merge_qkv = options_.count("mqkv");
    params.merge_up_gate_exps = options_.count("muge");
    params.use_mmap = !params.repack_tensors && !options_.count("no-mmap");
#else
    if (options_.count("no-mmap")) params.load_mode = LLAMA_LOAD_MODE_NONE;
#endif
    model_ = llama_model_load_from_file(weights, params);
    require(model_, "the model did not load");
  }

  // A context of just the size for a case.
  void reserve(int streams, int length, bool flash_attention) {
    if (context_) llama_free(context_);
    auto params = llama_context_default_params();
    params.n_ctx = streams * length;
    params.n_seq_max = streams;
    params.n_batch = kBatchTokens;
    params.n_threads = params.n_threads_batch = threads_;
    if (options_.count("bf16-kv")) params.type_k = params.type_v = GGML_TYPE_BF16;
#ifdef IK
    params.flash_attn = flash_attention;
    params.fused_moe_up_gate = !options_.count("no-fmoe");
#else
    params.flash_attn_type = flash_attention ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
    params.kv_unified = options_.count("kvu");
#endif
    context_ = llama_init_from_model(model_, params);
    require(context_, "no context");
  }

  // Each prompt's tokens from `first_output` on get logits.
  double prefill(const Rows& prompts, size_t first_output) {
#ifdef IK
    llama_kv_cache_clear(context_);
#else
    llama_memory_clear(llama_get_memory(context_), false);
#endif
    length_ = prompts[0].size();
    const int64_t started = ggml_time_us();
    for (size_t stream = 0; stream < prompts.size(); stream++)
      for (size_t at = 0; at < length_; at++) add(prompts[stream][at], stream, at, at >= first_output);
    compute();
    return (ggml_time_us() - started) / 1e6;
  }

  double decode(const Rows& fed) {
    const int64_t started = ggml_time_us();
    for (size_t step = 0; step < fed[0].size(); step++, length_++) {
      for (size_t stream = 0; stream < fed.size(); stream++) add(fed[stream][step], stream, length_, true);
      compute();
    }
    return (ggml_time_us() - started) / 1e6;
  }

  // The logprob of each token but the first.
  std::vector<double> score(const Rows& window) {
    require(window[0].size() <= kBatchTokens, "the window is longer than a batch");
    prefill(window, 0);
    const int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model_));
    std::vector<double> logprobs;
    for (size_t at = 1; at < length_; at++) {
      const float* logits = llama_get_logits_ith(context_, at - 1);
      const float largest = *std::max_element(logits, logits + vocabulary);
      double sum = 0;
      for (int token = 0; token < vocabulary; token++) sum += std::exp(logits[token] - largest);
      logprobs.push_back(logits[window[0][at]] - largest - std::log(sum));
    }
    return logprobs;
  }

  unsigned long long weight_bytes() const { return llama_model_size(model_); }

 private:
  void add(llama_token token, int stream, int position, bool is_output) {
    if (batch_.n_tokens == kBatchTokens) compute();
    const int row = batch_.n_tokens++;
    batch_.token[row] = token;
    batch_.pos[row] = position;
    batch_.n_seq_id[row] = 1;
    batch_.seq_id[row][0] = stream;
    batch_.logits[row] = is_output;
  }

  void compute() {
    require(llama_decode(context_, batch_) == 0, "llama_decode failed");
    llama_synchronize(context_);
    batch_.n_tokens = 0;
  }

  const int threads_;
  const std::set<std::string> options_;
  llama_model* model_;
  llama_context* context_ = nullptr;
  llama_batch batch_ = llama_batch_init(kBatchTokens, 0, 1);
  size_t length_ = 0;
};

}  // namespace

// Arguments: the descriptor for answers, the GGUF file, the threads, and options.
int main(int count, char** arguments) {
  FILE* answers = fdopen(std::atoi(arguments[1]), "w");
  Peer peer(arguments[2], std::atoi(arguments[3]), {arguments + 4, arguments + count});
  for (std::string command; std::cin >> command; std::fflush(answers)) {
    if (command == "describe") {
      std::fprintf(answers, "%s\n", llama_print_system_info());
    } else if (command == "reserve") {
      int streams, length, flash_attention;
      std::cin >> streams >> length >> flash_attention;
      peer.reserve(streams, length, flash_attention);
      std::fputs("\n", answers);
    } else if (command == "prefill") {
      const Rows prompts = read_rows();
      std::fprintf(answers, "%f\n", peer.prefill(prompts, prompts[0].size() - 1));
    } else if (command == "decode") {
      std::fprintf(answers, "%f\n", peer.decode(read_rows()));
    } else if (command == "weight_bytes") {
      std::fprintf(answers, "%llu\n", peer.weight_bytes());
    } else {
      require(command == "score", "unknown command");
      for (double logprob : peer.score(read_rows())) std::fprintf(answers, "%f ", logprob);
      std::fputs("\n", answers);
    }
  }
}
