package main

// A small cgo binding to mlx-c in go-mlx's manner: a finaliser for each handle, and an ID registry
// for closures. It is our twin, not go-mlx, which builds only on macOS.

/*
#include "mlx/c/mlx.h"
extern int callRegistered(mlx_vector_array*, mlx_vector_array, void*);
extern void dropRegistered(void*);
static inline mlx_closure closure_for(uintptr_t id) {
  return mlx_closure_new_func_payload(callRegistered, (void*)id, dropRegistered);
}
*/
import "C"

import (
	"runtime"
	"sync"
	"sync/atomic"
	"unsafe"
)

type Array struct{ handle C.mlx_array }

var stream = C.mlx_default_cpu_stream_new()

func must(status C.int) {
	if status != 0 {
		panic("an mlx-c call failed")
	}
}

func newArray() *Array {
	a := &Array{}
	runtime.SetFinalizer(a, (*Array).release)
	return a
}

func (a *Array) release() {
	C.mlx_array_free(a.handle)
	a.handle.ctx = nil
}

func Free(arrays ...*Array) {
	for _, a := range arrays {
		a.release()
		runtime.SetFinalizer(a, nil)
	}
}

// made checks an op's status, and keeps its inputs from their finalisers until it has returned.
func made(out *Array, status C.int, inputs ...*Array) *Array {
	must(status)
	runtime.KeepAlive(inputs)
	return out
}

func FromValues(values []float32, shape ...C.int) *Array {
	a := newArray()
	a.handle = C.mlx_array_new_data(unsafe.Pointer(&values[0]), &shape[0], C.int(len(shape)), C.MLX_FLOAT32)
	return a
}

func Scalar(value float64) *Array {
	a := newArray()
	a.handle = C.mlx_array_new_float32(C.float(value))
	return a
}

func Add(a, b *Array) *Array {
	out := newArray()
	return made(out, C.mlx_add(&out.handle, a.handle, b.handle, stream), a, b)
}

func Subtract(a, b *Array) *Array {
	out := newArray()
	return made(out, C.mlx_subtract(&out.handle, a.handle, b.handle, stream), a, b)
}

func Mul(a, b *Array) *Array {
	out := newArray()
	return made(out, C.mlx_multiply(&out.handle, a.handle, b.handle, stream), a, b)
}

func Divide(a, b *Array) *Array {
	out := newArray()
	return made(out, C.mlx_divide(&out.handle, a.handle, b.handle, stream), a, b)
}

func Matmul(a, b *Array) *Array {
	out := newArray()
	return made(out, C.mlx_matmul(&out.handle, a.handle, b.handle, stream), a, b)
}

func Sqrt(a *Array) *Array {
	out := newArray()
	return made(out, C.mlx_sqrt(&out.handle, a.handle, stream), a)
}

func Square(a *Array) *Array {
	out := newArray()
	return made(out, C.mlx_square(&out.handle, a.handle, stream), a)
}

func Transpose(a *Array) *Array {
	out := newArray()
	return made(out, C.mlx_swapaxes(&out.handle, a.handle, 0, 1, stream), a)
}

func SumAll(a *Array) *Array {
	out, axes := newArray(), []C.int{0, 1}
	return made(out, C.mlx_sum_axes(&out.handle, a.handle, &axes[0], C.mlx_array_ndim(a.handle), false, stream), a)
}

func (a *Array) Float() float64 {
	Eval(a)
	defer runtime.KeepAlive(a)
	return float64(*(*float32)(unsafe.Pointer(C.mlx_array_data_uint8(a.handle))))
}

func toVector(arrays []*Array) C.mlx_vector_array {
	vector := C.mlx_vector_array_new()
	for _, a := range arrays {
		must(C.mlx_vector_array_append_value(vector, a.handle))
	}
	runtime.KeepAlive(arrays)
	return vector
}

func fromVector(vector C.mlx_vector_array) []*Array {
	arrays := make([]*Array, C.mlx_vector_array_size(vector))
	for i := range arrays {
		arrays[i] = newArray()
		must(C.mlx_vector_array_get(&arrays[i].handle, vector, C.size_t(i)))
	}
	return arrays
}

func Eval(arrays ...*Array) {
	vector := toVector(arrays)
	must(C.mlx_eval(vector))
	C.mlx_vector_array_free(vector)
}

type Function func([]*Array) []*Array

var (
	registry sync.Map
	lastID   atomic.Uintptr
)

//export callRegistered
func callRegistered(result *C.mlx_vector_array, inputs C.mlx_vector_array, id unsafe.Pointer) C.int {
	function, _ := registry.Load(uintptr(id))
	outputs := toVector(function.(Function)(fromVector(inputs)))
	defer C.mlx_vector_array_free(outputs)
	return C.mlx_vector_array_set(result, outputs)
}

//export dropRegistered
func dropRegistered(id unsafe.Pointer) { registry.Delete(uintptr(id)) }

type GradFn struct{ handle C.mlx_closure_value_and_grad }

func ValueAndGrad(function Function, argnums ...C.int) *GradFn {
	// Go's stack scanner rejects small numbers in pointer slots, so IDs start past the first page.
	id := lastID.Add(1) + 4096
	registry.Store(id, function)
	closure, grad := C.closure_for(C.uintptr_t(id)), &GradFn{}
	defer C.mlx_closure_free(closure)
	must(C.mlx_value_and_grad(&grad.handle, closure, &argnums[0], C.size_t(len(argnums))))
	return grad
}

func (g *GradFn) Apply(inputs ...*Array) (values, grads []*Array) {
	in := toVector(inputs)
	var outValues, outGrads C.mlx_vector_array
	must(C.mlx_closure_value_and_grad_apply(&outValues, &outGrads, g.handle, in))
	values, grads = fromVector(outValues), fromVector(outGrads)
	for _, vector := range []C.mlx_vector_array{in, outValues, outGrads} {
		C.mlx_vector_array_free(vector)
	}
	return values, grads
}

// UseBLAS gives the twin the same fast products as pymlxc.
func UseBLAS(path string) { must(C.pymlxc_start(C.CString(path), 0, C.CString(""))) }

func Ramp(shape ...int) *Array {
	size, dims := 1, make([]C.int, len(shape))
	for i, length := range shape {
		size, dims[i] = size*length, C.int(length)
	}
	values := make([]float32, size)
	for i := range values {
		values[i] = float32(i%7) / 70
	}
	return FromValues(values, dims...)
}
