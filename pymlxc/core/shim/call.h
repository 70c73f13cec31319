// The one checked call path. Every wrapper makes a Call, which admits the thread, opens the objects
// that go in, and boxes the results with what is known about their inputs.
#pragma once

#ifdef __linux__
#include <sys/sysinfo.h>
#endif

#include <algorithm>
#include <cstdio>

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

// The most bytes that the system would grant at once. A Mac's swap grows, and Metal checks for itself.
static const double largest_host_array = [] {
#ifdef __linux__
  struct sysinfo system;
  if (sysinfo(&system) == 0) return double(system.totalram + system.totalswap) * system.mem_unit;
#endif
  return 0x1p48;
}();

// Refuses an array that could never be computed. MLX would overflow counting its elements, or on
// Apple's mlx-c, write through the null pointer that its CPU allocator returns.
static void check_size(mlx_array array) {
  double bytes = mlx_array_itemsize(array);
  const int* lengths = mlx_array_shape(array);
  for (size_t axis = mlx_array_ndim(array); axis--;) bytes *= unsigned(lengths[axis]);
  if (bytes <= (process.device == MLX_GPU ? 0x1p48 : largest_host_array)) return;
  char message[80];
  std::snprintf(message, sizeof message, "an array of %.4g GB does not fit in memory", bytes / 1e9);
  PyErr_SetString(PyExc_MemoryError, message);
  throw Raised{};
}

// Refuses an array whose stand-ins are gone. MLX would read through their null data pointers.
static Box* check_scope(Box* box) {
  if (!box->scope || std::count(process.scopes.begin(), process.scopes.end(), box->scope)) return box;
  refuse("this array was made inside a compiled, exported or mapped function, and has no value "
         "outside it; return it from that function instead of storing it");
}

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
    if (process.exiting && process.exiting != &thread_) {
      PyErr_SetNone(PyExc_SystemExit);  // Ends a daemon thread without a traceback.
      throw Raised{};
    }
    if (mode == Traces) trace_ = thread_.trace, scope_ = thread_.scope;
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
    Reference items(or_sleep([=] { return PySequence_Tuple(python(arrays)); }));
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
    return function(arguments...);
  }

  // A gradient's graph is about twice as deep as its function's.
  template <class F, class... Arguments> auto tracing(F function, Arguments... arguments) {
    stream();
    Chain outer = std::exchange(thread_.traced, {});
    auto status = function(arguments...);
    Chain inner = std::exchange(thread_.traced, outer);
    depth_ = std::max(depth_, inner.before) + 2 * inner.added;
    return status;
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
      if constexpr (is_array) check_size(result.handle);
      auto free_handle = [](void* ctx) { Free(H{ctx}); };
      uint64_t trace = thread_.trace && trace_ >= thread_.trace ? trace_ : 0;
      ++process.live;
      Box* box = new Box{std::exchange(result.handle.ctx, nullptr), free_handle,
                         process.next_serial++, trace, scope_,
                         std::min(depth_ + is_array, kDeepest), 1};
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
  static constexpr uint32_t kDeepest = 1 << 28;
  static constexpr int kMostHandles = 8;

  void inherit(const Box* box) {
    trace_ = std::max(trace_, box->trace);
    scope_ = std::max(scope_, box->scope);
    depth_ = std::max(depth_, box->depth);
  }

  // The box that stands for an array in this call, retained.
  Box* use_array(PyObject* array) {
    Box* box = open_box(array);
    if (mode_ == Peeks) return retain(box);
    if (box->serial < thread_.watch_below) return substitute(array);
    check_scope(box);
    if (box->depth > kShallow && !box->trace) {
      bool evaluated = false;
      _mlx_array_is_available(&evaluated, {box->ctx});
      if (evaluated) box->depth = 0;
    }
    return retain(box);
  }

  Box* substitute(PyObject* array) {
    uint64_t watched = std::exchange(thread_.watch_below, 0);
    PyObject* chosen =
        or_sleep([&] { return PyObject_CallFunctionObjArgs(thread_.on_capture, array, nullptr); });
    thread_.watch_below = watched;
    wait_for_gate();
    Reference held(chosen);
    return retain(check_scope(open_box(held)));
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
  uint64_t scope_ = 0;
  uint32_t depth_ = 0;
  int count_ = 0;
  Box* kept_[kMostHandles];
};

}  // namespace shim

static void set_tracing(bool tracing) { shim::thread.trace = tracing ? next_serial() : 0; }

static void set_stand_ins(bool given) { shim::thread.stand_ins = given; }

// From now on, this thread's ops use `hook(array)` in place of each array with a serial below
// `below`. The caller keeps the hook alive.
static void watch(uint64_t below, Object hook) {
  shim::thread.watch_below = below;
  shim::thread.on_capture = shim::python(hook);
}
