// Python callables as mlx closures. C holds only an ID into Python's registry.
#pragma once

#include <pthread.h>

#include "call.h"

namespace shim {

static PyObject* registry;

// The closures' destructor, and the only place where an entry is removed. It runs no Python code of
// ours, in which a KeyboardInterrupt would be lost.
static void unregister(void* id) {
  if (!Py_IsInitialized()) return;
  PyGILState_STATE gil = or_sleep(PyGILState_Ensure);
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  if (PyObject* key = PyLong_FromVoidPtr(id)) {
    or_sleep([=] { return PyDict_DelItem(registry, key); });
    Py_DECREF(key);
  }
  PyErr_Restore(type, value, traceback);
  PyGILState_Release(gil);
}

static size_t stack_bytes() {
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
  return stack;
}

// Whether this thread's stack can take a chain of about `ops`: MLX's transforms walk it by recursion.
template <class Vector> bool fits_stack(uint32_t ops, Vector outputs) {
  // A node of the graph took 210 to 235 bytes on x86-64, and most ops make up to four nodes.
  constexpr size_t kStackPerOp = 1024, kStackPerNode = 384;
  if (ops <= stack_bytes() / kStackPerOp) return true;
  // A model's ops make far fewer, so its nodes are counted, if the provider can.
  size_t nodes = 0;
  if constexpr (requires { pymlxc_graph_depth(&nodes, outputs); }) {
    return pymlxc_graph_depth(&nodes, outputs) == 0 && nodes <= stack_bytes() / kStackPerNode;
  }
  return false;
}

// The span of a callback that is given stand-ins. What depends on them is refused once it has ended.
class Scope {
 public:
  Scope() : outer_(thread.scope) {
    if (thread.stand_ins) process.scopes.push_back(thread.scope = process.next_serial++);
  }
  ~Scope() {
    if (thread.scope != outer_) std::erase(process.scopes, std::exchange(thread.scope, outer_));
  }

 private:
  uint64_t outer_;
};

// The one trampoline: it calls entry `id` with the arguments that `arguments` makes of what mlx-c
// lends. An exception stays set while MLX unwinds, and so reaches the caller as it is.
template <class Arguments> int trampoline(mlx_vector_array* result, void* id, Arguments arguments) {
  int status = 1;
  try {
    Scope scope;
    Call entering(Call::Traces);
    Reference function(PyObject_GetItem(registry, Reference(PyLong_FromVoidPtr(id))));
    Reference given(arguments(entering));
    uint64_t first = process.next_serial;
    Reference outputs(or_sleep([&] { return PyObject_CallObject(function, given); }));
    Call leaving(Call::Builds);
    OwnedVector vector = leaving.vector(Object(static_cast<PyObject*>(outputs)));
    if (!fits_stack(leaving.depth(), vector.handle)) {
      refuse("the function chains more ops than MLX can transform on this thread's stack; "
             "shorten the chain, or raise the stack size (ulimit -s, threading.stack_size)");
    }
    uint32_t added = std::min<uint64_t>(leaving.depth(), process.next_serial - first);
    thread.traced = {std::max(thread.traced.before, leaving.depth() - added),
                     std::max(thread.traced.added, added)};
    status = mlx_vector_array_set(result, vector.handle);
  } catch (const Raised&) {
  }
  wait_for_gate();
  return status;
}

template <class... Vectors> PyObject* lists(Call& call, Vectors... vectors) {
  return PyTuple_Pack(sizeof...(vectors), static_cast<PyObject*>(Reference(call.list_of(vectors)))...);
}

static int call_plainly(mlx_vector_array* result, mlx_vector_array inputs, void* id) {
  return trampoline(result, id, [&](Call& call) { return lists(call, inputs); });
}

static int call_vjp(mlx_vector_array* result, mlx_vector_array primals, mlx_vector_array cotangents,
                    mlx_vector_array outputs, void* id) {
  return trampoline(result, id, [&](Call& call) { return lists(call, primals, cotangents, outputs); });
}

static int call_with_keywords(mlx_vector_array* result, mlx_vector_array inputs,
                              mlx_map_string_to_array keywords, void* id) {
  return trampoline(result, id, [&](Call& call) {
    Owned<mlx_map_string_to_array, mlx_map_string_to_array_free> copy;
    succeed(mlx_map_string_to_array_set(&copy.handle, keywords));
    Reference list(call.list_of(inputs)), map(python(call.give(copy)));
    return PyTuple_Pack(2, static_cast<PyObject*>(list), static_cast<PyObject*>(map));
  });
}

template <auto New, auto Free, auto Callback> Object closure_for(uintptr_t id) try {
  Call call(Call::Builds);
  auto handle = New(Callback, reinterpret_cast<void*>(id), unregister);
  Owned<decltype(handle), Free> closure(handle);
  return call.give(closure);
} catch (const Raised&) {
  unregister(reinterpret_cast<void*>(id));
  return 0;
}

}  // namespace shim

static void set_registry(Object dictionary) { shim::registry = Py_NewRef(shim::python(dictionary)); }

static Object new_closure(uintptr_t id) {
  using namespace shim;
  return closure_for<mlx_closure_new_func_payload, mlx_closure_free, call_plainly>(id);
}

static Object new_keyword_closure(uintptr_t id) {
  using namespace shim;
  return closure_for<mlx_closure_kwargs_new_func_payload, mlx_closure_kwargs_free, call_with_keywords>(id);
}

static Object new_vjp_closure(uintptr_t id) {
  using namespace shim;
  return closure_for<mlx_closure_custom_new_func_payload, mlx_closure_custom_free, call_vjp>(id);
}
