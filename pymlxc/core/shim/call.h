// The one checked call path. Every wrapper makes a Call, which admits the thread, opens the boxes
// that go in, and boxes the results with what is known about their inputs.
#pragma once

#include <algorithm>

#include "state.h"

static Box* on_capture(Box* box);

namespace shim {

// Owns a result until it is boxed, so that a failure frees it.
template <class H, auto Free> struct Result {
  H handle{};
  ~Result() {
    if (handle.ctx) Free(handle);
  }
};

class Call {
 public:
  enum Mode { Builds, Traces, Peeks };

  explicit Call(Mode mode) : thread_(thread), mode_(mode) {
    if (mode == Peeks) return;
    if (process.forked) {
      refuse("MLX cannot be used in a forked child of a process that has used it; start the "
             "child with multiprocessing's 'spawn' method");
    }
    if (process.inside) wait_for_gate();
    if (process.exiting && process.exiting != &thread_) refuse("the interpreter is exiting");
    if (mode == Traces) trace_ = thread_.trace;
  }

  template <class H> H in(Box* box) {
    if (!box) refuse("a required handle is null");
    if constexpr (std::is_same_v<H, mlx_array>) {
      if (mode_ == Peeks) return H{box->ctx};
      if (box->serial < thread_.watch_below) box = captured(box);
      if (box->depth > kShallow && !box->trace) forget_depth_if_evaluated(box);
    }
    trace_ = std::max(trace_, box->trace);
    depth_ = std::max(depth_, box->depth);
    return H{box->ctx};
  }

  template <class H> H optional(Box* box) { return box ? in<H>(box) : H{}; }

  mlx_stream cpu_stream() { return stream_of(MLX_CPU, mlx_default_cpu_stream_new); }

  mlx_stream stream() {
    mlx_stream cpu = cpu_stream();  // MLX falls back on it even when the GPU is in use.
    return current_device() == MLX_GPU ? stream_of(MLX_GPU, mlx_default_gpu_stream_new) : cpu;
  }

  template <class F, class... Arguments> auto run(F function, Arguments... arguments) {
    if (mode_ == Traces) stream();
    return function(arguments...);
  }

  template <class F, class... Arguments> auto blocking(F function, Arguments... arguments) {
    stream();
    return without_gil([&] { return function(arguments...); });
  }

  template <class H, auto Free> Box* box(Result<H, Free>& result) {
    if (!result.handle.ctx) return nullptr;
    auto free_handle = [](void* ctx) { Free(H{ctx}); };
    uint64_t trace = trace_ >= thread_.trace && thread_.trace ? trace_ : 0;
    uint32_t depth = depth_ + std::is_same_v<H, mlx_array>;
    ++process.live;
    return new Box{std::exchange(result.handle.ctx, nullptr), free_handle, process.next_serial++,
                   trace, depth, 1};
  }

  uint32_t depth() const { return depth_; }

 private:
  static constexpr uint32_t kShallow = 256;

  mlx_stream stream_of(mlx_device_type type, mlx_stream (*make)()) {
    mlx_stream& stream = thread_.streams[type];
    if (!stream.ctx) {
      resources.error.clear();  // Touching it makes the thread free its streams when it ends.
      process.started = true;
      stream = make();
      if (!stream.ctx) throw Refused{};
    }
    return stream;
  }

  Box* captured(Box* box) {
    uint64_t watched = std::exchange(thread_.watch_below, 0);
    box = on_capture(box);
    thread_.watch_below = watched;
    wait_for_gate();  // Python ran, so another thread may have begun to evaluate.
    if (!box) refuse("a captured array was refused");
    return box;
  }

  static void forget_depth_if_evaluated(Box* box) {
    bool available = false;
    _mlx_array_is_available(&available, mlx_array{box->ctx});
    if (available) box->depth = 0;
  }

  Thread& thread_;
  Mode mode_;
  uint64_t trace_ = 0;
  uint32_t depth_ = 0;
};

using Vector = Result<mlx_vector_array, mlx_vector_array_free>;

}  // namespace shim

static void set_tracing(bool tracing) { shim::thread.trace = tracing ? next_serial() : 0; }
static bool is_traced(Box* box) { return shim::thread.trace && box->trace >= shim::thread.trace; }
static void watch_below(uint64_t serial) { shim::thread.watch_below = serial; }

static Box* new_vector(Box** arrays, size_t count) try {
  shim::Call call(shim::Call::Builds);
  shim::Vector vector{mlx_vector_array_new()};
  for (size_t i = 0; i < count; ++i) {
    if (mlx_vector_array_append_value(vector.handle, call.in<mlx_array>(arrays[i]))) return nullptr;
  }
  return call.box(vector);
} catch (const shim::Refused&) {
  return nullptr;
}
