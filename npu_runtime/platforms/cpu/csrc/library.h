// The C interface that library.py loads.
#pragma once

#include <cstdint>

#define NPU_EXPORT extern "C" __attribute__((visibility("default")))

// The fastest build of this library that the CPU can run. Ask the portable build.
NPU_EXPORT const char* npu_best_instruction_set();

NPU_EXPORT void* npu_create_pool(int threads);
NPU_EXPORT void npu_destroy_pool(void* pool);

// About the most that the kernels allocate for themselves, if no weight has more inputs than this.
NPU_EXPORT int64_t npu_scratch_bytes(int64_t threads, int64_t in_features);

// A kernel's index, or -1 if none has this name and takes this many eight-byte arguments.
NPU_EXPORT int64_t npu_find_kernel(const char* name, int64_t num_arguments);

// Runs a program: eight-byte words, each kernel's index followed by its arguments.
// Stops at the first kernel that fails and returns its message; returns null on success.
NPU_EXPORT const char* npu_run(void* pool, const char* program, int64_t num_bytes);
