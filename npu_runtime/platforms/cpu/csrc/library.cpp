#include "library.h"

#include <iterator>
#include <new>
#include <string_view>

#include "kernels.h"

namespace npu {
namespace {

struct Kernel {
  std::string_view name;
  int64_t argument_bytes;
  Error (*call)(const char* arguments, ThreadPool& pool);
};

template <class Arguments>
constexpr Kernel kernel(std::string_view name) {
  return {name, sizeof(Arguments), [](const char* arguments, ThreadPool& pool) {
            return run(read_unaligned<Arguments>(arguments), pool);
          }};
}

constexpr Kernel kKernels[] = {
    kernel<Pack>("pack"),
    kernel<Linear>("linear"),
    kernel<PackIntegers>("pack_integers"),
    kernel<Quantise>("quantise"),
    kernel<AddLora>("add_lora"),
    kernel<HeadLinear>("head_linear"),
    kernel<Embed>("embed"),
    kernel<SelectRows>("select_rows"),
    kernel<RmsNorm>("rms_norm"),
    kernel<MeanSquare>("mean_square"),
    kernel<NormaliseByMeans>("normalise_by_means"),
    kernel<LayerNorm>("layer_norm"),
    kernel<Rotary>("rotary"),
    kernel<SwiGlu>("swiglu"),
    kernel<Gelu>("gelu"),
    kernel<MeanRows>("mean_rows"),
    kernel<Gate>("gate"),
    kernel<Add>("add"),
    kernel<Route>("route"),
    kernel<Experts>("experts"),
    kernel<Tally>("tally"),
    kernel<CausalConv1d>("causal_conv1d"),
    kernel<GatedDeltaRule>("gated_delta_rule"),
    kernel<WriteKv>("write_kv"),
    kernel<PagedAttention>("paged_attention"),
    kernel<PackedAttention>("packed_attention"),
    kernel<ChoosePositions>("choose_positions"),
    kernel<Sample>("sample"),
    kernel<Report>("report"),
    kernel<CopyRows>("copy_rows"),
    kernel<Likeliest>("likeliest"),
    kernel<Guess>("guess"),
    kernel<Accept>("accept"),
    kernel<FillIn>("fill_in"),
};

constexpr int64_t kLinear = 1;
static_assert(kKernels[kLinear].name == "linear");

const char* after(const char* call) {
  return call + sizeof(int64_t) + kKernels[read_unaligned<int64_t>(call)].argument_bytes;
}

void expect_next_linear(const char* call, const char* end, ThreadPool& pool) {
  while (call < end && read_unaligned<int64_t>(call) != kLinear) call = after(call);
  if (call < end) expect(read_unaligned<Linear>(call + sizeof(int64_t)), pool);
}

}  // namespace
}  // namespace npu

void* npu_create_pool(int threads) { return new npu::ThreadPool(threads); }

void npu_destroy_pool(void* pool) { delete static_cast<npu::ThreadPool*>(pool); }

int64_t npu_scratch_bytes(int64_t threads, int64_t in_features) {
  return npu::attention_scratch_bytes(threads) + threads * npu::product_scratch_bytes(in_features);
}

int64_t npu_find_kernel(const char* name, int64_t num_arguments) {
  for (const npu::Kernel& kernel : npu::kKernels) {
    if (kernel.name == name && kernel.argument_bytes == num_arguments * 8) {
      return &kernel - std::begin(npu::kKernels);
    }
  }
  return -1;
}

const char* npu_run(void* handle, const char* program, int64_t num_bytes) try {
  auto& pool = *static_cast<npu::ThreadPool*>(handle);
  for (const char* end = program + num_bytes; program < end; program = npu::after(program)) {
    const auto index = npu::read_unaligned<int64_t>(program);
    if (index == npu::kLinear) npu::expect_next_linear(npu::after(program), end, pool);
    const npu::Kernel& kernel = npu::kKernels[index];
    if (npu::Error error = kernel.call(program + sizeof(index), pool)) return error;
  }
  return nullptr;
} catch (const std::bad_alloc&) {
  return "out of memory";
}
