// The one checked call path. Every wrapper makes a Call, which admits the thread, opens the objects
// that go in, and boxes the results with what is known about their inputs.
#pragma once

#include <algorithm>

#include "holders.h"

namespace shim {

// Owns a handle until it is boxed, so that a failure frees it.
template <class H, auto Free> struct Owned {
  H handle{};

  Owned() = default;
  explicit Owned(H made) : handle(made) {}
  Owned(Owned&& other) : handle(std::exchange(other.handle, {})) {}
  ~Owned() {
    if (handle.ctx) Free(handle);
  }
};

using OwnedArray = Owned<mlx_array, mlx_array_free>;
using OwnedVector = Owned<mlx_vector_array, mlx_vector_array_free>;

class Call {
 public:
  enum Mode { Builds, Traces, Peeks };

  explicit Call(Mode mode) : thread_(thread), mode_(mode) {
    if (mode == Peeks) return;
    if (process.forked) {
      refuse("MLX cannot be used in a forked child of a process that has used it; start the "
             "child with multiprocessing's 'spawn' method");
    }
    wait_for_gate();
    if (process.exiting && process.exiting != &thread_) refuse("the interpreter is exiting");
    if (mode == Traces) trace_ = thread_.trace;
  }

  ~Call() {
    while (count_) release(kept_[--count_]);
  }

  // The handle stays valid for the whole call, even if another thread frees its holder.
  template <class H> H in(Object object) {
    constexpr bool is_array = std::is_same_v<H, mlx_array>;
    Box* box = is_array ? use_array(python(object)) : retain(open_box(python(object), false));
    kept_[count_++] = box;
    inherit(box);
    return H{box->ctx};
  }

  template <class H> H optional(Object object) {
    return python(object) == Py_None ? H{} : in<H>(object);
  }

  // A vector of any iterable of Arrays.
  OwnedVector vector(Object arrays) {
    if (is_holder(arrays)) wrong_type("a list of Arrays", python(arrays));
    Reference items(PySequence_Tuple(python(arrays)));
    wait_for_gate();  // An iterator runs Python, so another thread may have begun to evaluate.
    OwnedVector vector(mlx_vector_array_new());
    for (Py_ssize_t i = 0; i < PyTuple_Size(items); ++i) {
      Box* box = use_array(PyTuple_GetItem(items, i));
      inherit(box);
      int status = mlx_vector_array_append_value(vector.handle, {box->ctx});
      release(box);
      succeed(status);
    }
    return vector;
  }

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

  // The wrapper's result: None, an Array, a list of Arrays, another holder, or a pair of those.
  Object give() { return Object(Py_NewRef(Py_None)); }

  template <class H, auto Free> Object give(Owned<H, Free>& result) {
    if (!result.handle.ctx) fail();
    if constexpr (std::is_same_v<H, mlx_vector_array>) {
      return Object(list_of(result.handle));
    } else {
      constexpr bool is_array = std::is_same_v<H, mlx_array>;
      auto free_handle = [](void* ctx) { Free(H{ctx}); };
      uint64_t trace = thread_.trace && trace_ >= thread_.trace ? trace_ : 0;
      ++process.live;
      Box* box = new Box{std::exchange(result.handle.ctx, nullptr), free_handle,
                         process.next_serial++, trace, depth_ + is_array, 1};
      return Object(hold(box, is_array ? process.array_type : process.holder_type));
    }
  }

  template <class A, class B> Object give(A& first, B& second) {
    Reference one(python(give(first))), two(python(give(second)));
    return Object(PyTuple_Pack(2, static_cast<PyObject*>(one), static_cast<PyObject*>(two)));
  }

  PyObject* list_of(mlx_vector_array arrays) {
    size_t count = mlx_vector_array_size(arrays);
    Reference list(PyList_New(0));
    for (size_t i = 0; i < count; ++i) {
      OwnedArray item;
      succeed(mlx_vector_array_get(&item.handle, arrays, i));
      if (PyList_Append(list, Reference(python(give(item))))) throw Raised{};
    }
    return list.give();
  }

  uint32_t depth() const { return depth_; }

 private:
  static constexpr uint32_t kShallow = 256;
  static constexpr int kMostHandles = 8;

  void inherit(const Box* box) {
    trace_ = std::max(trace_, box->trace);
    depth_ = std::max(depth_, box->depth);
  }

  // The box that stands for an array in this call, retained.
  Box* use_array(PyObject* array) {
    Box* box = open_box(array);
    if (mode_ == Peeks) return retain(box);
    if (box->serial < thread_.watch_below) return substitute(array);
    if (box->depth > kShallow && !box->trace) {
      bool evaluated = false;
      _mlx_array_is_available(&evaluated, {box->ctx});
      if (evaluated) box->depth = 0;
    }
    return retain(box);
  }

  Box* substitute(PyObject* array) {
    uint64_t watched = std::exchange(thread_.watch_below, 0);
    PyObject* chosen = PyObject_CallFunctionObjArgs(thread_.on_capture, array, nullptr);
    thread_.watch_below = watched;
    wait_for_gate();
    return retain(open_box(Reference(chosen)));
  }

  mlx_stream stream_of(mlx_device_type type, mlx_stream (*make)()) {
    mlx_stream& stream = thread_.streams[type];
    if (!stream.ctx) {
      resources.error.clear();  // Touching it makes the thread free its streams when it ends.
      process.started = true;
      stream = make();
      if (!stream.ctx) fail();
    }
    return stream;
  }

  Thread& thread_;
  Mode mode_;
  uint64_t trace_ = 0;
  uint32_t depth_ = 0;
  int count_ = 0;
  Box* kept_[kMostHandles];
};

}  // namespace shim

static void set_tracing(bool tracing) { shim::thread.trace = tracing ? next_serial() : 0; }

// From now on, this thread's ops use `hook(array)` in place of each array with a serial below
// `below`. The caller keeps the hook alive.
static void watch(uint64_t below, Object hook) {
  shim::thread.watch_below = below;
  shim::thread.on_capture = shim::python(hook);
}
