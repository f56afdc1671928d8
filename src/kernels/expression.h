#pragma once

#include <utility>

#include "kernels/launch.h"

// What an operator computes for one element, as data: a function and its operands.
namespace anygpu::kernels {

struct Operand {
  enum class Kind : uint8_t { Option, Constant, Element, Position, Table, OutputTable, Fault };

  // A number that the function sees while tracing. Each value makes its own kernel.
  static Operand option(int64_t choice);
  static Operand constant(DType dtype, const void* bytes);
  static Operand word(int64_t number);
  // The view's element at the current place, cast to `as`.
  static Operand element(View view, DType as);
  static Operand element(const View& view) { return element(view, view.dtype); }
  // The word offset + sum(place[axis] * strides[axis]).
  static Operand position(Dims strides, int64_t offset = 0);
  // A view that the function addresses itself, in elements from the view's offset.
  static Operand table(View view);
  static Operand output_table(View view);
  // Lets the function report bad data by writing `code`, a size and a 64-bit index to `status`.
  static Operand fault(View status, uint32_t code);

  bool is_walked() const { return kind == Kind::Element || kind == Kind::Position; }

  Kind kind = Kind::Option;
  DType as = DType::U32;
  std::array<uint32_t, 4> words = {};
  View view;
};

using Operands = SmallVector<Operand, 4>;

inline Operands operator+(Operands first, const Operands& second) {
  for (const Operand& operand : second) first.push_back(operand);
  return first;
}

struct Table {
  Value load(Value index) const { return bound.buffer.load(bound.offset + index); }
  void store(Value index, Value x) const { bound.buffer.store(bound.offset + index, x); }
  void update(Value index, const std::function<Value(Value)>& change) const {
    bound.buffer.update(bound.offset + index, change);
  }
  void add(Value index, Value x) const { bound.buffer.add(bound.offset + index, x); }
  void raise(Value index, Value x) const { bound.buffer.raise(bound.offset + index, x); }
  Type type() const { return value_type(bound.buffer.dtype); }

  Bound bound;
};

// One operand as the function sees it.
struct Argument {
  operator Value() const { return value; }
  // For a fault operand: the next synchronisation raises its error if `condition` held anywhere.
  // The error's message can name an index and a size.
  void fail_if(Value condition, Value index = 0, Value size = 0) const;

  Value value;
  Table table;
  int option = 0;
};

// For functions with a varying number of operands, which they take in order.
class Arguments {
 public:
  explicit Arguments(std::vector<Argument> all) : all_(std::move(all)) {}
  const Argument& operator[](size_t i) const { return all_.at(i); }
  const Argument& next() { return all_.at(taken_++); }
  bool done() const { return taken_ == all_.size(); }

 private:
  std::vector<Argument> all_;
  size_t taken_ = 0;
};

// A function that is put together at run time.
class Composite {
 public:
  virtual Values call(Arguments& arguments) const = 0;
  virtual void specialize(Launch& launch) const = 0;
  // How many plain functions it calls.
  virtual size_t length() const = 0;

 protected:
  ~Composite() = default;
};

// A function without captures, so that its address identifies its kernel. It takes `Arguments&`, or one
// Value or Argument for each operand (trailing ones may be left out), and returns Value, Values or nothing.
class Function {
 public:
  Function() : Function(&pass_on) {}
  explicit Function(const Composite& composite) : composite_(&composite) {}
  template <class Result, class... Parameters>
  Function(Result (*function)(Parameters...))
      : address_(reinterpret_cast<Address>(function)), call_(&call<Result, Parameters...>) {}
  template <class Lambda>
    requires std::is_empty_v<Lambda>
  Function(Lambda lambda) : Function(+lambda) {}

  // Marks a function whose code is too long to repeat for several elements of one thread.
  static Function lengthy(Function function) { return function.is_lengthy_ = true, function; }
  bool is_lengthy() const { return is_lengthy_; }

  Values operator()(Arguments arguments) const {
    return composite_ != nullptr ? composite_->call(arguments) : call_(address_, arguments);
  }
  void specialize(Launch& launch) const {
    if (launch.specialize(address_) == nullptr) composite_->specialize(launch);
  }
  uintptr_t identity() const { return reinterpret_cast<uintptr_t>(address_); }
  size_t length() const { return composite_ != nullptr ? composite_->length() : 1; }

 private:
  using Address = void (*)();

  static Values pass_on(Arguments& arguments);

  template <class Result, class... Parameters>
  static Values call(Address address, Arguments& arguments) {
    const auto function = reinterpret_cast<Result (*)(Parameters...)>(address);
    if constexpr (std::is_void_v<Result>) {
      invoke(function, arguments, std::index_sequence_for<Parameters...>());
      return {};
    } else {
      return {invoke(function, arguments, std::index_sequence_for<Parameters...>())};
    }
  }

  template <class Callee, size_t... I>
  static auto invoke(Callee function, Arguments& arguments, std::index_sequence<I...>) {
    if constexpr (std::is_invocable_v<Callee, Arguments&>) {
      return function(arguments);
    } else {
      return function(arguments[I]...);
    }
  }

  Address address_ = nullptr;
  Values (*call_)(Address, Arguments&) = nullptr;
  const Composite* composite_ = nullptr;
  bool is_lengthy_ = false;
};

// The default function returns its operands.
struct Expression {
  Function function;
  Operands operands;
};

// A view that a kernel steps through: an input, an output, or a position with no memory behind it.
struct Stream {
  const View* view = nullptr;
  Bound bound;

  bool in_memory() const { return view->storage != nullptr; }
};

using Streams = SmallVector<Stream, 6>;

// Consecutive entries of a launch's streams.
struct StreamRange {
  size_t first = 0, count = 0;
};

StreamRange bind_outputs(Launch& launch, const Views& outputs, Streams& streams);

// Operands inside a launch. The walked ones are appended to `streams`.
class BoundOperands {
 public:
  BoundOperands(Launch& launch, const Operands& operands, Streams& streams);

  StreamRange range() const { return range_; }
  // `walked` has a value for each stream in range(), or none outside any element. `extra` follow the
  // operands.
  Arguments arguments(const Values& walked, const Values& extra = {}) const;

 private:
  struct Place {
    Bound bound;
    Param words;
  };

  const Operands& operands_;
  SmallVector<Place, 8> places_;
  StreamRange range_;
};

}  // namespace anygpu::kernels
