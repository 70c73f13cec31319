// The shim's state: boxes, the error slot, and the gate that keeps threads apart.
//
// Calls hold the GIL, which is all the locking that building a graph needs. A call that may take
// long gives up the GIL and closes the gate instead, so Python runs on but nothing else enters MLX.
#pragma once

#include <unistd.h>

#include <mutex>
#include <string>
#include <vector>

// A PyObject*, in the form in which it passes through cffi. Results are new references.
typedef uintptr_t Object;

// Owns one mlx-c handle of any type, for the Python objects and running calls that share it.
struct Box {
  void* ctx;
  void (*free_handle)(void*);
  uint64_t serial;  // Boxes are numbered as they are made.
  uint64_t trace;   // The newest trace whose inputs this depends on, or 0.
  uint64_t scope;   // The newest callback whose stand-ins this depends on, or 0.
  uint32_t depth;   // The longest chain of ops that leads here.
  uint32_t owners;
};

namespace shim {

// Thrown to leave a wrapper once a Python exception has been set.
struct Raised {};

inline PyObject* python(Object object) { return reinterpret_cast<PyObject*>(object); }

// A chain of ops, as the part that existed before a callback and the part that the callback added.
struct Chain {
  uint32_t before, added;
};

struct Thread {
  mlx_stream streams[2];  // By mlx_device_type. Apple's mlx-c has other ones for each thread.
  uint64_t trace;         // The serial at which the outermost running transform began, or 0.
  bool stand_ins;         // Whether the innermost transform gives its function arrays without values.
  uint64_t scope;         // The innermost running callback that was given those, or 0.
  uint64_t watch_below;   // Arrays older than this go through `on_capture`.
  PyObject* on_capture;
  Chain traced;  // The longest that the callbacks of the running native call have returned.
};

static thread_local Thread thread;

struct ThreadResources {
  std::string error;
  ~ThreadResources() {
    for (mlx_stream& stream : thread.streams) mlx_stream_free(std::exchange(stream, {}));
  }
};

static thread_local ThreadResources resources;

// Guarded by the GIL. Never destroyed, because Python may free arrays during exit.
static struct Process {
  std::mutex gate;
  Thread* inside = nullptr;  // The thread that closed the gate.
  Thread* exiting = nullptr;
  std::vector<Box*> to_free;  // Dropped by other threads while the gate was closed.
  std::vector<uint64_t> scopes;  // Those of all threads that have not ended.
  uint64_t next_serial = 1;
  size_t live = 0;
  PyObject* error_type = nullptr;
  PyTypeObject* holder_type = nullptr;
  PyTypeObject* array_type = nullptr;
  int device = -1;  // An mlx_device_type, chosen on first use because asking starts the driver.
  bool started = false;  // MLX has made its worker threads.
  bool forked = false;
}& process = *new Process;

[[noreturn]] static void refuse(const char* message) {
  PyErr_Format(process.error_type, "%s", message);
  throw Raised{};
}

// Raises the cause of the mlx-c call that has just failed: a callback's own exception, or the message.
[[noreturn]] static void fail() {
  if (PyErr_Occurred()) throw Raised{};
  // CUDA's words, the CPU's, and three of Metal's.
  for (const char* sign : {"out of memory", "std::bad_alloc", "[metal::malloc]",
                           "[malloc] Unable to allocate", "Insufficient Memory"}) {
    if (resources.error.find(sign) == std::string::npos) continue;
    PyErr_Format(PyExc_MemoryError, "%s", resources.error.c_str());
    throw Raised{};
  }
  refuse(resources.error.c_str());
}

static void succeed(int status) {
  if (status) fail();
}

// Runs something that may have to take the GIL. During exit, Python before 3.14 ends a daemon thread
// there by unwinding it, which would run our destructors without the GIL. It sleeps instead.
template <class Action> auto or_sleep(Action action) {
  struct Sleeper {
    bool returned = false;
    ~Sleeper() {
      while (!returned) pause();
    }
  } sleeper;
  auto result = action();
  sleeper.returned = true;
  return result;
}

static void take_gil(PyThreadState* state) {
  or_sleep([=] { return PyEval_RestoreThread(state), 0; });
}

static void wait_for_gate() {
  while (process.inside && process.inside != &thread) {
    PyThreadState* state = PyEval_SaveThread();
    process.gate.lock();
    process.gate.unlock();
    take_gil(state);
  }
}

static void destroy(Box* box) {
  box->free_handle(box->ctx);
  delete box;
}

static Box* retain(Box* box) {
  ++box->owners;
  return box;
}

static void release(Box* box) {
  if (!box || --box->owners) return;
  --process.live;
  if (process.forked) return;  // The parent's threads may have held MLX's locks.
  if (process.inside && process.inside != &thread) {
    process.to_free.push_back(box);
  } else {
    destroy(box);
  }
}

// Runs `work` behind the closed gate, without the GIL.
template <class Work> auto without_gil(Work work) {
  if (process.inside) return work();  // A finaliser that runs within this thread's own call.
  process.gate.lock();
  process.inside = &thread;
  PyThreadState* state = PyEval_SaveThread();
  auto result = work();
  take_gil(state);
  process.inside = nullptr;
  process.gate.unlock();
  for (Box* box : std::exchange(process.to_free, {})) destroy(box);
  return result;
}

}  // namespace shim

static void use_device(int type) { shim::process.device = type; }
static size_t live_boxes() { return shim::process.live; }
static uint64_t next_serial() { return shim::process.next_serial; }

static int current_device() {
  if (shim::process.device < 0) {
    mlx_device gpu = mlx_device_new_type(MLX_GPU, 0);
    bool available = false;
    mlx_device_is_available(&available, gpu);
    mlx_device_free(gpu);
    shim::process.device = available ? MLX_GPU : MLX_CPU;
  }
  return shim::process.device;
}

// Keeps daemon threads out of MLX while the process takes it down.
static void shut_down() {
  shim::process.exiting = &shim::thread;
  if (!shim::process.forked) shim::wait_for_gate();
}
