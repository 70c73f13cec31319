// As much of MLX as vendor/cuda/attention.cpp uses. An array is a number, a shape and a dtype.
#pragma once

#include <array>
#include <stdexcept>
#include <string>
#include <variant>
#include <vector>

namespace mlx::core {

using Shape = std::vector<int>;
enum Dtype { bfloat16, float16, float32, int32 };
struct Stream {};

struct array {
  int number;
  Shape sizes;
  Dtype type;

  const Shape& shape() const { return sizes; }
  int shape(int axis) const { return sizes.at(axis); }
  size_t ndim() const { return sizes.size(); }
  Dtype dtype() const { return type; }
  size_t size() const {
    size_t count = 1;
    for (int size : sizes) count *= size;
    return count;
  }
};

namespace fast {
using ScalarArg = std::variant<bool, int, float>;
}

}  // namespace mlx::core
