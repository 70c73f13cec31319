// Runs a CUDA kernel on a CPU, with the layouts of fragments that the PTX manual gives.
//
// Each thread has its own stack. To show races, a warp runs alone until a barrier, and a copy
// spoils its target until its thread waits for it. Shared memory begins as NaN.
#include "ptx.h"

#include <setjmp.h>
#include <ucontext.h>

#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <vector>

Index threadIdx, blockIdx, gridDim;

namespace {

using WarpOp = void (*)(void** lanes);
struct Copy {
  void* to;
  char bytes[16];
};
struct Thread {
  jmp_buf place;
  bool has_begun, has_ended;
  WarpOp op;  // Null at a barrier.
  void* operands;
  std::vector<Copy> copies;
  alignas(16) char stack[1 << 16];
};

Thread threads[128];
jmp_buf scheduler;
alignas(16) char shared[99 << 10];
int shared_bytes;
void (*kernel)();
const uintptr_t* bounds;  // Where each input begins and ends, and then 0.
const char* fault;
long products;

bool check(bool holds, const char* otherwise) {
  if (!holds && !fault) fault = otherwise;
  return holds;
}

bool is_piece(const void* pointer, uintptr_t begin, uintptr_t end) {
  const auto at = reinterpret_cast<uintptr_t>(pointer);
  return at % 16 == 0 && at >= begin && at + 16 <= end;
}

bool check_shared(const void* pointer) {
  const auto begin = reinterpret_cast<uintptr_t>(shared);
  return check(is_piece(pointer, begin, begin + shared_bytes), "a bad shared address");
}

void meet(WarpOp op, void* operands) {
  Thread& self = threads[threadIdx.x];
  self.op = op, self.operands = operands;
  if (!_setjmp(self.place)) _longjmp(scheduler, 1);
}

void thread_main() {
  kernel();
  threads[threadIdx.x].has_ended = true;
  check(threads[threadIdx.x].copies.empty(), "a thread ended with copies under way");
  meet(nullptr, nullptr);
}

// Only the first switch uses a context, since each of those makes a system call.
void resume(unsigned index) {
  threadIdx = {index, 0, 0};
  if (_setjmp(scheduler)) return;
  Thread& thread = threads[threadIdx.x];
  if (thread.has_begun) _longjmp(thread.place, 1);
  thread.has_begun = true;
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = thread.stack, context.uc_stack.ss_size = sizeof thread.stack;
  makecontext(&context, thread_main, 0);
  setcontext(&context);
}

void run_to_barrier(int warp) {
  const Thread* own = threads + 32 * warp;
  while (!fault) {
    void* lanes[32];
    for (int lane = 0; lane < 32; ++lane) {
      resume(32 * warp + lane);
      lanes[lane] = own[lane].operands;
      check(own[lane].op == own[0].op, "a warp's lanes went different ways");
    }
    if (fault || !own[0].op) return;
    own[0].op(lanes);
  }
}

void run_block(bool backwards) {
  memset(shared, 0xff, sizeof shared);
  for (Thread& thread : threads) thread.has_begun = thread.has_ended = false, thread.copies.clear();
  while (!fault && !threads[0].has_ended) {
    for (int warp = 0; warp < 4; ++warp) run_to_barrier(backwards ? 3 - warp : warp);
    for (Thread& thread : threads)
      check(thread.has_ended == threads[0].has_ended, "some threads missed a barrier");
  }
}

template <typename T>
float element(unsigned both, int which) {
  const uint16_t bits = both >> 16 * which;
  if (std::is_same_v<T, pymlxc::bf16>) return __int_as_float(unsigned{bits} << 16);
  const float size = (bits & 0x7c00) == 0x7c00 ? (bits & 0x3ff ? NAN : INFINITY)
                                               : __int_as_float((bits & 0x7fff) << 13) * 0x1p112f;
  return bits >> 15 ? -size : size;
}

template <typename T>
unsigned rounded(float x) {
  if (x != x) return 0x7fff;
  const unsigned bits = __builtin_bit_cast(unsigned, x), sign = bits >> 31 << 15;
  if (std::is_same_v<T, pymlxc::bf16>) return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  if (fabsf(x) >= 65520) return sign | 0x7c00;
  const int exponent = max(ilogbf(x), -14);
  return sign | (((exponent + 14) << 10) + lrintf(ldexpf(fabsf(x), 10 - exponent)));
}

}  // namespace

namespace pymlxc {

unsigned short* shared_memory() { return reinterpret_cast<unsigned short*>(shared); }

void begin_copy(void* to, const void* from, bool is_real) {
  bool is_inside = false;
  for (auto* range = bounds; *range; range += 2) is_inside |= is_piece(from, range[0], range[1]);
  if (!check(is_inside, "a bad global address") || !check_shared(to)) return;
  Copy copy{to, {}};
  if (is_real) memcpy(copy.bytes, from, 16);
  memset(to, 0xff, 16);
  threads[threadIdx.x].copies.push_back(copy);
}

void end_copies() {
  for (const Copy& copy : threads[threadIdx.x].copies) memcpy(copy.to, copy.bytes, 16);
  threads[threadIdx.x].copies.clear();
}

void barrier() { meet(nullptr, nullptr); }

template <bool kTransposed>
void load_matrices(unsigned (&to)[4], const void* row) {
  struct Own {
    unsigned* to;
    const uint16_t* row;
  } own{to, static_cast<const uint16_t*>(row)};
  check_shared(row);
  const auto op = [](void** lanes) {
    for (int m = 0; m < 4; ++m) {
      const auto at = [&](int r, int c) -> unsigned {
        return static_cast<Own*>(lanes[8 * m + (kTransposed ? c : r)])->row[kTransposed ? r : c];
      };
      for (int lane = 0; lane < 32; ++lane) {
        const int r = lane / 4, c = lane % 4 * 2;
        static_cast<Own*>(lanes[lane])->to[m] = at(r, c) | at(r, c + 1) << 16;
      }
    }
  };
  meet(op, &own);
}

template <typename T>
void Format<T>::mma(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  struct Own {
    float* c;
    const unsigned* a;
    unsigned b[2];
  } own{c, a, {b0, b1}};
  const auto op = [](void** lanes) {
    float left[16][16], right[16][8], sums[16][8] = {};
    for (int lane = 0; lane < 32; ++lane) {
      const Own& own = *static_cast<Own*>(lanes[lane]);
      const int group = lane >> 2, pair = lane % 4 * 2;
      for (int i = 0; i < 8; ++i) {
        const int row = i < 2 || (i >= 4 && i < 6) ? group : group + 8;
        left[row][pair + (i & 1) + (i < 4 ? 0 : 8)] = element<T>(own.a[i / 2], i & 1);
      }
      for (int i = 0; i < 4; ++i)
        right[pair + (i & 1) + (i < 2 ? 0 : 8)][group] = element<T>(own.b[i / 2], i & 1);
    }
    for (int row = 0; row < 16; ++row)
      for (int k = 0; k < 16; ++k)
        for (int column = 0; column < 8; ++column)
          sums[row][column] += left[row][k] * right[k][column];
    for (int lane = 0; lane < 32; ++lane)
      for (int i = 0; i < 4; ++i)
        static_cast<Own*>(lanes[lane])->c[i] +=
            sums[(lane >> 2) + (i < 2 ? 0 : 8)][lane % 4 * 2 + (i & 1)];
    ++products;
  };
  meet(op, &own);
}

template <typename T>
unsigned Format<T>::pack(float low, float high) {
  return rounded<T>(low) | rounded<T>(high) << 16;
}

float exchange(float x, int bits) {
  struct Own {
    float given, taken;
    int bits;
  } own{x, 0, bits};
  const auto op = [](void** lanes) {
    for (int lane = 0; lane < 32; ++lane) {
      Own& own = *static_cast<Own*>(lanes[lane]);
      own.taken = static_cast<Own*>(lanes[lane ^ own.bits])->given;
    }
  };
  meet(op, &own);
  return own.taken;
}

int warp_min(int x) {
  const auto op = [](void** lanes) {
    int least = INT32_MAX;
    for (int lane = 0; lane < 32; ++lane) least = min(least, *static_cast<int*>(lanes[lane]));
    for (int lane = 0; lane < 32; ++lane) *static_cast<int*>(lanes[lane]) = least;
  };
  meet(op, &x);
  return x;
}

float power_of_2(float x) { return x < -126 ? 0 : exp2f(x); }

template void load_matrices<false>(unsigned (&)[4], const void*);
template void load_matrices<true>(unsigned (&)[4], const void*);
template struct Format<bf16>;
template struct Format<f16>;

}  // namespace pymlxc

// Runs blocks of 128 threads, and counts their mma instructions. Returns what went wrong, or null.
extern "C" const char* run_grid(void (*entry)(), unsigned across, unsigned down, int bytes,
                                const uintptr_t* inputs, bool backwards, long* count) {
  kernel = entry, gridDim = {across, down, 1}, shared_bytes = bytes, bounds = inputs;
  fault = nullptr, products = 0;
  check(bytes <= static_cast<int>(sizeof shared), "too much shared memory");
  for (unsigned block = 0; block < across * down && !fault; ++block) {
    blockIdx = {block % across, block / across, 0};
    run_block(backwards);
  }
  *count = products;
  return fault;
}
