// Python callables as mlx closures. C holds only an ID into Python's registry.
#pragma once

#include <pthread.h>

#include "call.h"

static int on_call(uintptr_t id, void* result, Box* inputs, Box* keywords);

namespace shim {

static PyObject* registry;

// The closures' destructor, and the only place where an entry is removed. It runs no Python code of
// ours, in which a KeyboardInterrupt would be lost.
static void unregister(void* id) {
  if (!Py_IsInitialized()) return;
  PyGILState_STATE gil = PyGILState_Ensure();
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  if (PyObject* key = PyLong_FromVoidPtr(id)) {
    PyDict_DelItem(registry, key);
    Py_DECREF(key);
  }
  PyErr_Restore(type, value, traceback);
  PyGILState_Release(gil);
}

// The one trampoline. mlx-c only lends it the inputs, so their boxes live on the stack.
static int trampoline(mlx_vector_array* result, mlx_vector_array inputs,
                      mlx_map_string_to_array keywords, void* id) {
  Box lent_inputs{inputs.ctx, nullptr, process.next_serial, thread.trace, 0, 1};
  Box lent_keywords = lent_inputs;
  lent_keywords.ctx = keywords.ctx;
  int status = on_call(uintptr_t(id), result, &lent_inputs, keywords.ctx ? &lent_keywords : nullptr);
  wait_for_gate();
  return status;
}

static int call_positional(mlx_vector_array* result, mlx_vector_array inputs, void* id) {
  return trampoline(result, inputs, {}, id);
}

// A custom VJP's three lists reach Python as one.
static int call_vjp(mlx_vector_array* result, mlx_vector_array primals, mlx_vector_array cotangents,
                    mlx_vector_array outputs, void* id) {
  Vector joined{mlx_vector_array_new()};
  for (mlx_vector_array part : {primals, cotangents, outputs}) {
    for (size_t i = 0; i < mlx_vector_array_size(part); ++i) {
      Result<mlx_array, mlx_array_free> item;
      if (mlx_vector_array_get(&item.handle, part, i)) return 1;
      if (mlx_vector_array_append_value(joined.handle, item.handle)) return 1;
    }
  }
  return trampoline(result, joined.handle, {}, id);
}

template <auto New, auto Free, auto Callback> Box* closure_for(uintptr_t id) try {
  Call call(Call::Builds);
  auto handle = New(Callback, reinterpret_cast<void*>(id), unregister);
  Result<decltype(handle), Free> closure{handle};
  return call.box(closure);
} catch (const Refused&) {
  unregister(reinterpret_cast<void*>(id));
  return nullptr;
}

// How deep a graph this thread's stack can take: MLX's transforms walk it by recursion.
static uint32_t deepest_graph() {
  constexpr size_t kStackPerOp = 1024;
  static thread_local size_t stack = [] {
#ifdef __APPLE__
    return pthread_get_stacksize_np(pthread_self());
#else
    size_t size = 8 << 20;
    pthread_attr_t attributes;
    if (pthread_getattr_np(pthread_self(), &attributes) == 0) {
      pthread_attr_getstacksize(&attributes, &size);
      pthread_attr_destroy(&attributes);
    }
    return size;
#endif
  }();
  return std::min<size_t>(stack / kStackPerOp, UINT32_MAX);
}

}  // namespace shim

static void set_registry(void* dictionary) {
  shim::registry = static_cast<PyObject*>(dictionary);
  Py_INCREF(shim::registry);
}

static Box* new_closure(uintptr_t id) {
  using namespace shim;
  return closure_for<mlx_closure_new_func_payload, mlx_closure_free, call_positional>(id);
}

static Box* new_keyword_closure(uintptr_t id) {
  using namespace shim;
  return closure_for<mlx_closure_kwargs_new_func_payload, mlx_closure_kwargs_free, trampoline>(id);
}

static Box* new_vjp_closure(uintptr_t id) {
  using namespace shim;
  return closure_for<mlx_closure_custom_new_func_payload, mlx_closure_custom_free, call_vjp>(id);
}

static int set_result(void* result, Box* arrays) try {
  shim::Call call(shim::Call::Builds);
  auto outputs = call.in<mlx_vector_array>(arrays);
  if (call.depth() > shim::deepest_graph()) {
    shim::refuse("the function chains more ops than MLX can transform on this thread's stack; "
                 "shorten the chain, or raise the stack size (ulimit -s, threading.stack_size)");
  }
  return mlx_vector_array_set(static_cast<mlx_vector_array*>(result), outputs);
} catch (const shim::Refused&) {
  return 1;
}
