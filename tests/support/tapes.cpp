// Checks vendor/cuda/tape.cpp, which needs no GPU, on seeded cases. It prints each fault.
#include <iostream>
#include <random>

#include "cuda/tape.cpp"

using namespace fastcuda;
using Arrays = std::vector<mx::array>;

std::mt19937 engine(1);
int below(int n) { return engine() % n; }

void expect(bool holds, const char* fault) {
  if (!holds) std::cout << fault << "\n";
}

void check_places() {
  std::vector<Lease> leases;
  for (int i = 0; i < 300; ++i) {
    const int first = below(200);
    leases.push_back({size_t(1 + below(40)), first, first + below(i % 10 ? 4 : 100)});
  }
  const size_t end = place(leases, 7);
  std::vector<size_t> live(300);
  for (const auto& a : leases) {
    expect(a.offset >= 7 && a.offset + a.size <= end, "a lease lies outside the block");
    for (int step = a.first; step <= a.last; ++step) live[step] += a.size;
    for (const auto& b : leases) {
      const bool together = &a != &b && a.first <= b.last && b.first <= a.last;
      expect(!together || a.offset + a.size <= b.offset || b.offset + b.size <= a.offset, "two leases overlap");
    }
  }
  expect(end - 7 <= 1.25 * std::ranges::max(live), "the block is far larger than what is in use at once");
}

void check_precedences() {
  constexpr int kSteps = 150, kBytes = 120;
  static char memory[kBytes + 4];
  std::vector<Touches> steps(kSteps);
  std::vector<std::vector<int>> use(kSteps, std::vector<int>(kBytes + 4));  // 1 reads, 2 writes.
  for (int step = 0; step < kSteps; ++step) {
    for (int kind : {1, 1, 2}) {
      const int begin = below(kBytes), end = begin + 1 + below(3);
      (kind == 1 ? steps[step].reads : steps[step].writes).emplace_back(memory + begin, memory + end);
      std::fill(&use[step][begin], &use[step][end], kind);
    }
  }
  const auto conflict = [&](int a, int b) {
    return !std::ranges::equal(use[a], use[b], [](int x, int y) { return x + y < 3; });
  };
  std::vector<std::vector<bool>> after(kSteps, std::vector<bool>(kSteps));
  for (const auto& [earlier, later] : precedences(steps)) {
    expect(earlier < later && conflict(earlier, later), "an edge joins steps that may overlap");
    expect(!after[later][earlier], "an edge follows from others");
    after[later][earlier] = true;
    for (int i = 0; i < earlier; ++i) after[later][i] = after[later][i] || after[earlier][i];
  }
  for (int later = 0; later < kSteps; ++later) {
    for (int earlier = 0; earlier < later; ++earlier) {
      expect(after[later][earlier] || !conflict(earlier, later), "two steps race");
    }
  }
}

// A seeded graph of ops with one or two results, on two inputs and a constant.
Arrays random_graph(unsigned seed, Arrays known) {
  std::mt19937 choices(seed);
  for (int i = 0; i < 40; ++i) {
    const mx::array a = known[choices() % known.size()], b = known[choices() % known.size()];
    const auto halves = mx::split(a, 2);
    known.push_back(i % 2 ? mx::tanh(a - b) : mx::concatenate({halves[1], halves[i % 4 / 2]}));
  }
  return {known.back(), known[0], known[20], known.back(), known[41]};
}

void check_tape(unsigned seed) {
  const auto draw = [] { return mx::random::normal({6}, mx::random::key(engine())); };
  const Arrays first{draw(), draw()}, second{draw(), draw()};
  mx::array constant = draw();
  constant.eval();
  const Tape tape(first, random_graph(seed, {first[0], first[1], constant}));
  std::vector<std::optional<mx::array>> values(second.begin(), second.end());
  values.resize(tape.values);
  for (const auto& [number, value] : tape.constants) values[number] = value;
  for (const auto& step : tape.steps) {
    Arrays inputs;
    for (int number : step.reads) inputs.push_back(values[number].value());
    const auto made = mx::array::make_arrays(step.shapes, step.dtypes, step.primitive, inputs);
    for (size_t i = 0; i < made.size(); ++i) values[step.writes[i]] = made[i];
    for (int number : step.ends) values[number].reset();
  }
  const Arrays wanted = random_graph(seed, {second[0], second[1], constant});
  for (size_t i = 0; i < wanted.size(); ++i) {
    expect(mx::array_equal(values[tape.results[i]].value(), wanted[i]).item<bool>(), "a result differs");
  }
  for (int number : tape.results) values[number].reset();
  expect(std::none_of(values.begin() + 2, values.end(), [](auto& v) { return v.has_value(); }), "a value is kept");
}

int main() {
  mx::set_default_device(mx::Device::cpu);
  for (unsigned seed = 0; seed < 20; ++seed) check_places(), check_precedences(), check_tape(seed);
  std::cout << "done\n";
}
