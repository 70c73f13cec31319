// What Python sees of the shim, apart from the generated wrappers. Read by cffi, which checks it.

typedef int... Object;  // Any Python object; see buildlib/emit_wrappers.py.

// state.h
void use_device(int type);
int current_device(void);
void shut_down(void);
size_t live_boxes(void);
uint64_t next_serial(void);

// holders.h
void set_array_type(Object type);
bool is_live(Object holder);
Object live(Object array);
Object share(Object array);
Object assign(Object array, Object source);
void drop(Object holder);
uint64_t serial_of(Object array);
bool is_traced(Object array);
void forget_depths(Object arrays);
Object shape_of(Object array);
bool are_filled_floats(Object arrays);

// call.h
void set_tracing(bool tracing);
void set_stand_ins(bool given);
void watch(uint64_t below, Object hook);

// closures.h
void set_registry(Object dictionary);
Object new_closure(uintptr_t id);
Object new_keyword_closure(uintptr_t id);
Object new_vjp_closure(uintptr_t id);

// shim.h
Object initialise(Object error_type);
Object evaluate(Object arrays);
Object join_group(bool strict, const char* backend);
