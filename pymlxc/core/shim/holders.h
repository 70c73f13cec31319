// The Python objects that hold boxes. Their destructor is C, so a Ctrl-C cannot be lost in it.
#pragma once

#include <algorithm>
#include <utility>

#include "state.h"

namespace shim {

struct Holder {
  PyObject_HEAD
  Box* box;  // Null once freed.
};

inline Box*& box_of(PyObject* holder) { return reinterpret_cast<Holder*>(holder)->box; }

// Owns a Python reference.
class Reference {
 public:
  // Takes the result of a Python API call, which is null if that raised.
  explicit Reference(PyObject* object) : object_(object) {
    if (!object) throw Raised{};
  }
  Reference(const Reference&) = delete;
  ~Reference() { Py_XDECREF(object_); }
  operator PyObject*() const { return object_; }
  PyObject* give() { return std::exchange(object_, nullptr); }

 private:
  PyObject* object_;
};

static PyTypeObject* make_holder_type() {
  destructor deallocate = [](PyObject* self) {
    PyTypeObject* type = Py_TYPE(self);
    release(box_of(self));
    reinterpret_cast<freefunc>(PyType_GetSlot(type, Py_tp_free))(self);
    Py_DECREF(type);
  };
  PyType_Slot slots[] = {{Py_tp_dealloc, reinterpret_cast<void*>(deallocate)}, {}};
  PyType_Spec spec{"pymlxc.core.Handle", sizeof(Holder), 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
                   slots};
  return process.holder_type = reinterpret_cast<PyTypeObject*>(PyType_FromSpec(&spec));
}

// A new holder, which takes over one of the box's owners.
static PyObject* hold(Box* box, PyTypeObject* type) {
  PyObject* holder = PyType_GenericAlloc(type, 0);
  if (!holder) {
    release(box);
    throw Raised{};
  }
  box_of(holder) = box;
  return holder;
}

[[noreturn]] static void wrong_type(const char* expected, PyObject* object) {
  Reference name(PyObject_GetAttrString(reinterpret_cast<PyObject*>(Py_TYPE(object)), "__name__"));
  PyErr_Format(PyExc_TypeError, "expected %s, got %S", expected, static_cast<PyObject*>(name));
  throw Raised{};
}

static Box* open_box(PyObject* object, bool is_array = true) {
  if (!PyObject_TypeCheck(object, is_array ? process.array_type : process.holder_type)) {
    wrong_type(is_array ? "an Array" : "a native handle", object);
  }
  if (Box* box = box_of(object)) return box;
  PyErr_SetString(PyExc_ValueError, "this Array has been freed");
  throw Raised{};
}

// Runs `use` on a live array's box. These only peek, so they need not wait for an evaluation.
template <class Use> auto with_box(Object array, Use use) -> decltype(use(nullptr)) try {
  return use(open_box(python(array)));
} catch (const Raised&) {
  return {};
}

static bool is_holder(Object object) { return PyObject_TypeCheck(python(object), process.holder_type); }

}  // namespace shim

static void set_array_type(Object type) {
  shim::process.array_type = reinterpret_cast<PyTypeObject*>(Py_NewRef(shim::python(type)));
}

static bool is_live(Object holder) {
  return shim::is_holder(holder) && shim::box_of(shim::python(holder));
}

// The array itself. It raises for anything else, and for a freed one.
static Object live(Object array) {
  return shim::with_box(array, [&](Box*) { return Object(Py_NewRef(shim::python(array))); });
}

// Another Array for the same box.
static Object share(Object array) {
  using namespace shim;
  return with_box(array, [](Box* box) { return Object(hold(retain(box), process.array_type)); });
}

static Object assign(Object array, Object source) {
  using namespace shim;
  return with_box(source, [&](Box* box) {
    if (!is_holder(array)) wrong_type("an Array", python(array));
    release(std::exchange(box_of(python(array)), retain(box)));
    return Object(Py_NewRef(Py_None));
  });
}

static void drop(Object holder) {
  using namespace shim;
  if (is_holder(holder)) release(std::exchange(box_of(python(holder)), nullptr));
}

static uint64_t serial_of(Object array) {
  return shim::with_box(array, [](Box* box) { return box->serial; });
}

static bool is_traced(Object array) {
  uint64_t trace = shim::thread.trace;
  return shim::with_box(array, [=](Box* box) { return trace && box->trace >= trace; });
}

// For a list of arrays that MLX has scheduled, and so has cut from their graphs.
static void forget_depths(Object arrays) {
  using namespace shim;
  for (Py_ssize_t i = 0; i < PyList_Size(python(arrays)); ++i) {
    Box* box = box_of(PyList_GetItem(python(arrays), i));
    if (box && !box->trace) box->depth = 0;
  }
}

static Object shape_of(Object array) {
  using namespace shim;
  return with_box(array, [](Box* box) {
    // Copied first: making the tuple can run the collector, and with it code that frees the array.
    const int* lengths = mlx_array_shape({box->ctx});
    std::vector<int> dims(lengths, lengths + mlx_array_ndim({box->ctx}));
    Reference shape(PyTuple_New(dims.size()));
    for (size_t i = 0; i < dims.size(); ++i) {
      PyTuple_SetItem(shape, i, Reference(PyLong_FromLong(dims[i])).give());
    }
    return Object(shape.give());
  });
}

// Whether each of a tuple is None, or has axes, elements and floats of at most 32 bits.
static bool are_filled_floats(Object arrays) {
  using namespace shim;
  for (Py_ssize_t i = 0; i < PyTuple_Size(python(arrays)); ++i) {
    PyObject* item = PyTuple_GetItem(python(arrays), i);
    auto suits = [](Box* box) {
      const mlx_array array{box->ctx};
      const mlx_dtype dtype = mlx_array_dtype(array);
      const bool is_float = dtype == MLX_FLOAT32 || dtype == MLX_FLOAT16 || dtype == MLX_BFLOAT16;
      const int *lengths = mlx_array_shape(array), *end = lengths + mlx_array_ndim(array);
      return is_float && lengths < end && !std::count(lengths, end, 0);
    };
    if (item != Py_None && !with_box(Object(item), suits)) return false;
  }
  return true;
}
