// The Go contender. workers/protocol.py describes how it talks to the benchmark.
package main

import (
	"bufio"
	"encoding/json"
	"math"
	"os"
	"runtime"
)

type Work struct {
	Task, Blas                         string
	Calls, Width, Rank, Params, Tokens int
	Lr                                 float64
}

// scope frees a step's intermediate arrays by hand, which is Go's faster way.
type scope []*Array

func (s *scope) keep(a *Array) *Array { *s = append(*s, a); return a }

func (s *scope) times(a *Array, factor float64) *Array {
	return s.keep(Mul(a, s.keep(Scalar(factor))))
}

type AdamW struct {
	lr, step float64
	m, v     []*Array
}

// Step updates one parameter at a time, as go-mlx does, and frees what it replaces.
func (o *AdamW) Step(params, grads []*Array) {
	const beta1, beta2, eps, decay = 0.9, 0.999, 1e-8, 0.01
	o.step++
	for i, g := range grads {
		if i == len(o.m) {
			o.m, o.v = append(o.m, Scalar(0)), append(o.v, Scalar(0))
		}
		s := scope{o.m[i], o.v[i], params[i]}
		o.m[i] = Add(s.times(o.m[i], beta1), s.times(g, 1-beta1))
		o.v[i] = Add(s.times(o.v[i], beta2), s.times(s.keep(Square(g)), 1-beta2))
		root := s.keep(Sqrt(s.times(o.v[i], 1/(1-math.Pow(beta2, o.step)))))
		mean := s.times(o.m[i], o.lr/(1-math.Pow(beta1, o.step)))
		move := s.keep(Divide(mean, s.keep(Add(root, s.keep(Scalar(eps))))))
		params[i] = Subtract(s.times(params[i], 1-o.lr*decay), move)
		Free(s...)
	}
}

// prepare returns the call to time, and the values that the contenders must agree on.
func prepare(work Work) (func(), []float64) {
	optimizer := &AdamW{lr: work.Lr}
	switch work.Task {
	case "op":
		x := Ramp(16)
		return func() { Free(Add(x, x)) }, []float64{SumAll(Add(x, x)).Float()}
	case "gradient":
		x := Ramp(16)
		grad := ValueAndGrad(func(p []*Array) []*Array { return []*Array{SumAll(Mul(p[0], p[0]))} }, 0)
		_, first := grad.Apply(x)
		return func() {
			values, grads := grad.Apply(x)
			Eval(values[0], grads[0])
			Free(values[0], grads[0])
		}, []float64{SumAll(first[0]).Float()}
	case "adamw":
		var params, grads []*Array
		for i := 0; i < work.Params; i++ {
			params, grads = append(params, Ramp(work.Rank, work.Width)), append(grads, Ramp(work.Rank, work.Width))
		}
		call := func() { optimizer.Step(params, grads); Eval(params...) }
		call()
		return call, []float64{SumAll(params[0]).Float()}
	}
	return loraStep(work, optimizer)
}

func loraStep(work Work, optimizer *AdamW) (func(), []float64) {
	weight, x := Ramp(work.Width, work.Width), Ramp(work.Tokens, work.Width)
	params := []*Array{Ramp(work.Rank, work.Width), Ramp(work.Width, work.Rank)}
	grad := ValueAndGrad(func(p []*Array) []*Array {
		var s scope
		project := func(x, w *Array) *Array { return s.keep(Matmul(x, s.keep(Transpose(w)))) }
		y := s.keep(Add(project(x, weight), s.times(project(project(x, p[0]), p[1]), 2)))
		loss := Mul(s.keep(SumAll(s.keep(Square(s.keep(Subtract(y, x)))))), s.keep(Scalar(1/float64(work.Tokens*work.Width))))
		Free(s...)
		return []*Array{loss}
	}, 0, 1)
	step := func() float64 {
		values, grads := grad.Apply(params...)
		optimizer.Step(params, grads)
		Eval(values[0], params[0], params[1])
		defer Free(values[0], grads[0], grads[1])
		return values[0].Float()
	}
	return func() { step() }, []float64{step(), step()}
}

// MLX keeps some state for each thread, so the goroutine must stay on one.
func init() { runtime.LockOSThread() }

func main() {
	var work Work
	text, err := os.ReadFile(os.Args[1])
	if err == nil {
		err = json.Unmarshal(text, &work)
	}
	if err != nil {
		panic(err)
	}
	UseBLAS(work.Blas)
	call, check := prepare(work)
	output := json.NewEncoder(os.Stdout)
	output.Encode(map[string]any{"check": check})
	for input := bufio.NewScanner(os.Stdin); input.Scan(); {
		for i := 0; i < work.Calls; i++ {
			call()
		}
		output.Encode(map[string]int{"units": work.Calls, "memory": 0})
	}
}
