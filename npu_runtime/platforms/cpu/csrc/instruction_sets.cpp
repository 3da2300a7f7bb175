// Chooses the build of the kernels that suits this CPU.
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "library.h"

#if defined(__x86_64__)
#include <cpuid.h>

namespace {

[[maybe_unused]] bool has_amx() {
  constexpr unsigned kBFloat16TilesAndInt8 = 1 << 22 | 1 << 24 | 1 << 25;
  unsigned eax, ebx, ecx, edx;
  __cpuid_count(7, 0, eax, ebx, ecx, edx);
  return (edx & kBFloat16TilesAndInt8) == kBFloat16TilesAndInt8;
}

// Linux ends a process that uses the tiles without asking first. The permission covers all of its threads.
[[maybe_unused]] bool obtain_amx() {
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

}  // namespace

const char* npu_best_instruction_set() {
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    if (!__builtin_cpu_supports("avx512vnni")) return "avx512";
#ifdef NPU_BUILDS_AVX512_BF16
    // On the cores that have AMX, the vector product of bfloat16 is slower than that of float32.
    if (__builtin_cpu_supports("avx512bf16") && !has_amx()) return "avx512_bf16";
#ifdef NPU_BUILDS_AMX
    if (__builtin_cpu_supports("avx512bf16") && obtain_amx()) return "amx";
#endif
#endif
    return "avx512_vnni";
  }
  // Every CPU with these two also has F16C.
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") ? "avx2" : "portable";
}

#elif defined(__aarch64__)

const char* npu_best_instruction_set() {
  if (!(getauxval(AT_HWCAP) & HWCAP_ASIMDDP)) return "neon";
#ifdef NPU_BUILDS_NEON_I8MM
  // Older C libraries have no names for these bits.
  constexpr unsigned long kI8mmAndBFloat16 = 1 << 13 | 1 << 14;
  if ((getauxval(AT_HWCAP2) & kI8mmAndBFloat16) == kI8mmAndBFloat16) return "neon_i8mm";
#endif
  return "neon_dot";
}

#else

const char* npu_best_instruction_set() { return "portable"; }

#endif
