#pragma once

#include "queue/memo.h"
#include "torch/operands.h"

namespace anygpu::backend {

// A call of a pointwise operator. Its checks, its promotion and its map follow from its tensors' layouts and
// its numbers, so one that recurs on other memory takes them from the first.
class PointwiseCall {
 public:
  template <class Result, class... Parameters>
  explicit PointwiseCall(Result (*kernel)(Parameters...),
                         std::type_identity_t<const Parameters&>... arguments)
      : signature_("call", reinterpret_cast<uintptr_t>(kernel)) {
    (take(arguments), ...);
    look_up();
  }
  PointwiseCall(const PointwiseCall&) = delete;
  ~PointwiseCall();

  bool is_known() const { return known_ != nullptr; }
  // With ANYGPU_CHECK_KEYS=1 a known call's kernel runs too, but its map is only compared with the known one.
  bool needs_check() const { return is_listening_; }
  void check(const Tensor& result) const;
  // Returns the result, or nothing if the call is in place.
  Tensor repeat() const;

  // An unknown call hears of the maps that its kernel makes, and is remembered if one of them was all it did.
  // False if the map is not to run.
  static bool hear(const Dims& shape, const Views& outputs, const Expression& expression);
  void remember(const Tensor& result);
  static void forget_all();

 private:
  struct Known;
  static queue::Memo<Known>& all_known();

  void take(Tensor& self) { is_in_place_ = true, take(self, true); }
  void take(const Tensor& tensor, bool writes = false);
  void take(const Scalar& number);
  void take(std::string_view text);
  void take(double number) { signature_.add(std::bit_cast<uint64_t>(number)); }
  void take(std::integral auto number) { signature_.add(static_cast<uint64_t>(number)); }
  template <class Value>
  void take(const std::optional<Value>& maybe) {
    take(maybe.has_value());
    if (maybe) take(*maybe);
  }
  void look_up();
  std::optional<Known> lesson(const Tensor& result) const;

  Signature signature_;
  bool is_plain_ = true, is_in_place_ = false, is_listening_ = false;
  Known* known_ = nullptr;
  PointwiseCall* outer_ = nullptr;
  uint64_t began_ = 0;
  int maps_ = 0;
  std::optional<std::tuple<Dims, Views, Expression>> heard_;
};

template <class Result, class... Parameters>
Result recalled(Result (*kernel)(Parameters...), std::type_identity_t<Parameters>... arguments) {
  PointwiseCall call(kernel, arguments...);
  if (!call.is_known()) {
    Result result = kernel(arguments...);
    call.remember(result);
    return result;
  }
  if (call.needs_check()) call.check(kernel(arguments...));
  if constexpr (std::is_reference_v<Result>) {
    return call.repeat(), std::get<0>(std::tie(arguments...));
  } else {
    return call.repeat();
  }
}

}  // namespace anygpu::backend
