#pragma once

#include "kernels/operand.h"

namespace anygpu::kernels {

// The bytes of a lambda. They join its kernel's key, so the key has all that the kernel depends on.
class Captures {
 public:
  Captures() = default;
  template <class Lambda>
  explicit Captures(const Lambda& lambda) {
    // That rules out references, and sizes, which would make a kernel each.
    static_assert(
        alignof(Lambda) == 1 && (std::is_empty_v<Lambda> || std::has_unique_object_representations_v<Lambda>),
        "a kernel may capture only its operands' handles and one-byte choices, by value");
    if constexpr (!std::is_empty_v<Lambda>) keep(&lambda, sizeof lambda);
  }

  template <class Lambda>
  Lambda as() const {
    std::array<std::byte, sizeof(Lambda)> bytes = {};
    std::memcpy(bytes.data(), words_.data(), std::min(sizeof bytes, 8 * words_.size()));
    return std::bit_cast<Lambda>(bytes);
  }

  void identify(Signature& signature) const { signature.add(words_); }

 private:
  void keep(const void* bytes, size_t count);

  SmallVector<uint64_t, 3> words_;  // without trailing zeros
};

// A function that is put together at run time.
class Composite {
 public:
  virtual Values call(const Arguments& arguments) const = 0;
  // Adds all that `call` depends on.
  virtual void identify(Signature& signature) const = 0;
  // How many plain functions it calls.
  virtual size_t length() const = 0;

 protected:
  ~Composite() = default;
};

// The most steps, each waiting for memory, that one thread may take. Lavapipe ends its loops at 65,535.
constexpr int64_t kMostTrips = 1 << 14;

// What a kernel computes at one place. It returns Value, Values or nothing, and reaches its operands through
// the handles that it captures. Its parameters, which are Values, get what the skeleton hands it, or else the
// first operands, which suits a formula such as `pow`. The default function returns all of those.
class Function {
 public:
  Function() = default;
  explicit Function(const Composite& composite) : composite_(&composite) {}
  template <class Result, class... Parameters>
  Function(Result (*function)(Parameters...))
      : Function(reinterpret_cast<Address>(function), [](const Function& self, const Values& given) {
          return invoke<sizeof...(Parameters)>(reinterpret_cast<Result (*)(Parameters...)>(self.address_),
                                               given);
        }) {}
  template <class Lambda>
    requires requires { &Lambda::operator(); }
  Function(const Lambda& lambda)
      : Function(reinterpret_cast<Address>(&call_lambda<Lambda>), call_lambda<Lambda>) {
    captures_ = Captures(lambda);
  }

  // Marks a function whose code is too long to repeat for several elements of one thread.
  static Function lengthy(Function function) { return function.is_lengthy_ = true, function; }
  bool is_lengthy() const { return is_lengthy_; }
  // Marks a function that loops about `trips` times for an element, so that its launches are cut to fit the
  // watchdog. One thread's loop cannot be cut: split any that could pass kMostTrips.
  static Function looping(Function function, int64_t trips) {
    return function.trips_ = std::max<int64_t>(trips, 1), lengthy(function);
  }
  int64_t trips() const { return trips_; }

  Values call(const Arguments& arguments) const;
  // Adds the words that tell this function's code from all others'.
  void identify(Signature& signature) const;
  void specialize(Launch& launch) const { identify(launch.key()); }
  bool is_composite() const { return composite_ != nullptr; }
  size_t length() const { return composite_ != nullptr ? composite_->length() : 1; }

 private:
  using Address = void (*)();
  using Caller = Values (*)(const Function&, const Values&);

  Function(Address address, Caller caller) : address_(address), caller_(caller) {}

  template <class Lambda, class Result, class... Parameters>
  static constexpr size_t arity(Result (Lambda::*)(Parameters...) const) {
    return sizeof...(Parameters);
  }

  template <class Lambda>
  static Values call_lambda(const Function& self, const Values& given) {
    return invoke<arity(&Lambda::operator())>(self.captures_.as<Lambda>(), given);
  }

  template <size_t count, class Callee>
  static Values invoke(const Callee& callee, const Values& given) {
    return [&]<size_t... I>(std::index_sequence<I...>) -> Values {
      if constexpr (std::is_void_v<decltype(callee(given.at(I)...))>) {
        return callee(given.at(I)...), Values();
      } else {
        return {callee(given.at(I)...)};
      }
    }(std::make_index_sequence<count>());
  }

  Address address_ = nullptr;
  Caller caller_ = nullptr;
  Captures captures_;
  const Composite* composite_ = nullptr;
  bool is_lengthy_ = false;
  int64_t trips_ = 1;
};

}  // namespace anygpu::kernels
