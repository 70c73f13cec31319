// The C++ between cffi and mlx-c. It is the same for both providers.
#pragma once

#include <unistd.h>

#include <chrono>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <utility>

#include "mlx/c/mlx.h"

#include "closures.h"

// cffi drops the GIL and saves errno around every call. Here only blocking calls drop it (state.h).
#undef Py_BEGIN_ALLOW_THREADS
#undef Py_END_ALLOW_THREADS
#undef _cffi_restore_errno
#undef _cffi_save_errno
#define Py_BEGIN_ALLOW_THREADS {
#define Py_END_ALLOW_THREADS }
#define _cffi_restore_errno()
#define _cffi_save_errno()

namespace shim {

// cffi would return a value even when the function has raised.
static PyObject* unless_raised(PyObject* result) {
  if (!PyErr_Occurred()) return result;
  Py_XDECREF(result);
  return nullptr;
}

static void after_fork() {
  if (!process.started) return;
  process.forked = true;
#ifdef __GLIBC__
  // MLX's static destructors would wait for worker threads that the child does not have.
  on_exit([](int status, void*) { std::fflush(nullptr), _exit(status); }, nullptr);
#endif
}

// mlx_eval, but it polls for a moment before it sleeps: a small graph takes less than waking up.
static int eval_polling(mlx_vector_array arrays) {
  using namespace std::chrono;
  if (int status = mlx_async_eval(arrays)) return status;
  auto deadline = steady_clock::now() + microseconds(150);
  for (size_t i = 0, count = mlx_vector_array_size(arrays); i < count; ++i) {
    OwnedArray array;
    if (int status = mlx_vector_array_get(&array.handle, arrays, i)) return status;
    for (bool done = false;; std::this_thread::yield()) {
      if (int status = _mlx_array_is_available(&done, array.handle)) return status;
      if (done) break;
      if (steady_clock::now() > deadline) return mlx_eval(arrays);
    }
  }
  return 0;
}

// mlx-c v0.6.0 returns the group, and later revisions take a result parameter.
template <class Init> mlx_distributed_group init_group(Init init, bool strict, const char* backend) {
  if constexpr (std::is_invocable_v<Init, bool, const char*>) {
    return init(strict, backend);
  } else {
    mlx_distributed_group group{};
    init(&group, strict, backend);
    return group;
  }
}

// MPI is finalised when its group dies. v0.6.0 cannot free one.
template <class Group> void free_group(Group group) {
  if constexpr (requires { mlx_distributed_group_free(group); }) mlx_distributed_group_free(group);
}

}  // namespace shim

// Returns the type of all holders, which Array extends.
static Object initialise(Object error_type) {
  shim::process.error_type = Py_NewRef(shim::python(error_type));
  auto remember = [](const char* message, void*) { shim::resources.error = message; };
  mlx_set_error_handler(remember, nullptr, nullptr);
  pthread_atfork(nullptr, nullptr, shim::after_fork);
  return Object(Py_XNewRef(shim::make_holder_type()));
}

// MLX refuses to start an evaluation early within a transform.
static Object evaluate(Object arrays) try {
  using namespace shim;
  Call call(Call::Builds);
  bool polls = !thread.trace && current_device() == MLX_CPU;
  succeed(call.blocking(polls ? eval_polling : mlx_eval, call.vector(arrays).handle));
  return call.give();
} catch (const shim::Raised&) {
  return 0;
}

static Object join_group(bool strict, const char* backend) try {
  using namespace shim;
  Call call(Call::Builds);
  Owned<mlx_distributed_group, free_group<mlx_distributed_group>> group{
      call.blocking([&] { return init_group(mlx_distributed_init, strict, backend); })};
  return call.give(group);
} catch (const shim::Raised&) {
  return 0;
}
