// Prints the launches of both passes of attention, as a Python tuple each, and then the results.
// Arrays are numbered as they appear, from q, k, v, first, sinks and d_out.
#include <cstdio>

#include "cuda/attention.cpp"

namespace {

namespace mx = mlx::core;
int arrays = 0;

mx::array fresh(const mx::Shape& shape, mx::Dtype dtype) { return {arrays++, shape, dtype}; }

void print(const std::vector<mx::array>& list) {
  printf("[");
  for (const auto& x : list) {
    printf("(%d, %d, [", x.number, x.type);
    for (int size : x.sizes) printf("%d, ", size);
    printf("]), ");
  }
  printf("], ");
}

}  // namespace

std::vector<mx::array> fastcuda::launch(const char*, const std::string& body,
                                        const std::vector<mx::array>& inputs,
                                        const std::vector<mx::Shape>& shapes,
                                        const std::vector<mx::Dtype>& dtypes,
                                        const std::vector<mx::fast::ScalarArg>& scalars,
                                        Geometry geometry, mx::Stream) {
  std::vector<mx::array> outputs;
  for (size_t i = 0; i < shapes.size(); ++i) outputs.push_back(fresh(shapes[i], dtypes.at(i)));
  printf("'%s', ", body.c_str());
  print(inputs);
  print(outputs);
  printf("[");
  for (const auto& scalar : scalars) {
    if (scalar.index() == 1) printf("%d, ", std::get<int>(scalar));
    else printf("%.9e, ", std::get<float>(scalar));
  }
  const auto [blocks, threads, bytes] = geometry;
  printf("], (%d, %d, %d), (%d, %d, %d), %d\n", blocks[0], blocks[1], blocks[2], threads[0],
         threads[1], threads[2], bytes);
  return outputs;
}

int main() {
  int type, batch, length, heads, kv_heads, width, window, has_sinks;
  float scale, cap;
  if (scanf("%d %d %d %d %d %d %d %d %f %f", &type, &batch, &length, &heads, &kv_heads, &width,
            &window, &has_sinks, &scale, &cap) != 10)
    return 1;
  const mx::Dtype dtype{static_cast<mx::Dtype>(type)};
  const mx::Shape wide{batch, length, heads, width}, narrow{batch, length, kv_heads, width};
  const auto q = fresh(wide, dtype), k = fresh(narrow, dtype), v = fresh(narrow, dtype);
  const auto first = fresh({batch, length}, mx::int32), sinks = fresh({heads}, mx::float32);
  const auto d_out = fresh(wide, dtype);
  std::vector inputs{q, k, v, first};
  if (has_sinks) inputs.push_back(sinks);
  const auto out = fastcuda::attend(inputs, scale, window, cap, {});
  const auto grads =
      fastcuda::attend_backward({q, k, v, first, out[0], out[1], d_out}, scale, window, cap, {});
  printf("%d, %d, %d, %d, %d\n", out[0].number, out[1].number, grads[0].number, grads[1].number,
         grads[2].number);
}
