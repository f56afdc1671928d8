#pragma once

#include "ops/array.h"

// JavaScript calls an operator with a row of numbers, which web/package/src/core.ts writes.
namespace anygpu::web {

constexpr int64_t kMostArguments = 1 << 14;

// A list of axes.
struct Axes {
  operator kernels::AxisSet() const { return set; }
  kernels::AxisSet set = 0;
};

class Reader {
 public:
  explicit Reader(const double* numbers) : next_(numbers) {}

  template <class T>
  T read() {
    if constexpr (std::is_enum_v<T>) {
      return static_cast<T>(read<int64_t>());
    } else if constexpr (std::is_arithmetic_v<T>) {
      return static_cast<T>(*next_++);
    } else if constexpr (std::is_base_of_v<ops::Array, T>) {
      return array();
    } else if constexpr (std::is_same_v<T, Axes>) {
      Axes axes;
      for (const int64_t axis : read<kernels::Dims>()) axes.set |= kernels::only_axis(axis);
      return axes;
    } else {
      T list;
      for (auto count = read<int64_t>(); count > 0; --count)
        list.push_back(read<std::ranges::range_value_t<T>>());
      return list;
    }
  }

 private:
  ops::Array array();

  const double* next_;
};

struct Operator {
  template <class Lambda>
  Operator(const char* name, Lambda lambda) : Operator(name, +lambda, 0) {}

  const char* name;
  std::function<void(Reader&)> run;

 private:
  template <class... Parameters>
  Operator(const char* name, void (*function)(Parameters...), int)
      : name(name), run([function](Reader& reader) {
          // Braces read the arguments from left to right.
          std::apply(function,
                     std::tuple<std::decay_t<Parameters>...>{reader.read<std::decay_t<Parameters>>()...});
        }) {}
};

const std::vector<Operator>& operators();
const std::vector<std::pair<const char*, kernels::Function>>& formulas();
const std::vector<std::pair<const char*, int64_t>>& constants();

}  // namespace anygpu::web
