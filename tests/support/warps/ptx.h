// What CUDA, prelude.cuh and ptx.cuh give a kernel, for a CPU. machine.cpp runs it.
#pragma once

#define __device__
#define __forceinline__ inline

struct Index {
  unsigned x, y, z;
};
extern Index threadIdx, blockIdx, gridDim;

inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }
inline float __int_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
extern "C" float fmaxf(float, float) noexcept;
extern "C" float log2f(float) noexcept;

namespace pymlxc {

struct bf16 {
  unsigned short bits;
};
struct f16 {
  unsigned short bits;
};

unsigned short* shared_memory();
void begin_copy(void* to, const void* from, bool is_real);
void end_copies();
void barrier();
template <bool kTransposed>
void load_matrices(unsigned (&to)[4], const void* row);
template <typename T>
struct Format {
  static void mma(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1);
  static unsigned pack(float low, float high);
};
float exchange(float x, int bits);
int warp_min(int x);
float power_of_2(float x);
inline float reciprocal(float x) { return 1 / x; }

}  // namespace pymlxc
