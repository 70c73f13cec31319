// What Python sees of the shim, apart from the generated wrappers. Read by cffi, which checks it.

typedef struct {
  uint64_t serial;
  ...;
} Box;

// state.h
const char* last_error(void);
void use_device(int type);
int current_device(void);
void shut_down(void);
size_t live_boxes(void);
uint64_t next_serial(void);
void release(Box* box);
Box* retain(Box* box);

// call.h
void set_tracing(bool tracing);
bool is_traced(Box* box);
void watch_below(uint64_t serial);
Box* new_vector(Box** arrays, size_t count);
extern "Python" Box* on_capture(Box* box);

// closures.h
void set_registry(void* dictionary);
Box* new_closure(uintptr_t id);
Box* new_keyword_closure(uintptr_t id);
Box* new_vjp_closure(uintptr_t id);
int set_result(void* result, Box* arrays);
extern "Python" int on_call(uintptr_t id, void* result, Box* inputs, Box* keywords);

// shim.h
void initialise(void);
Box* join_group(const char* backend);
