#pragma once

#include "kernels/view.h"

namespace anygpu::kernels {

struct Operand;
class Function;
struct Expression;
struct Reduction;
struct RowStage;
struct RowStatistic;
struct RowProgram;
struct Bounds;
struct Decoder;
struct Factor;
struct Ragged;
struct Contraction;

// Numbers, or a struct of them with no padding. It is taken whole, so a new member cannot be forgotten.
template <class T>
concept Plain = (std::has_unique_object_representations_v<T> || std::is_empty_v<T>) &&
                !requires(const T& maybe) { *maybe; };

// An identity, spelled out in words: of a kernel, of an operation's launches, or of a call. Storages are only
// numbered, as they appear, so the same operation on other memory has the same words.
class Signature {
 public:
  template <class... Parts>
  explicit Signature(const char* name, const Parts&... parts) {
    add(reinterpret_cast<uintptr_t>(name), parts...);
  }

  template <class... Parts>
  void add(const Parts&... parts) {
    (take(parts), ...);
  }
  // Without their count.
  void add_bytes(const void* bytes, size_t count) {
    for (size_t i = 0; i < count; i += 8)
      std::memcpy(&words_.push_back(0), static_cast<const char*>(bytes) + i, std::min<size_t>(8, count - i));
  }

  // Whether it has a function that was put together for one call.
  bool is_transient() const { return is_transient_; }
  std::string_view bytes() const {
    return {reinterpret_cast<const char*>(words_.data()), words_.size() * sizeof(uint64_t)};
  }
  uint64_t digest() const;
  const SmallVector<const Storage*, 16>& storages() const { return storages_; }

 private:
  template <Plain T>
  void take(const T& plain) {
    std::array<uint64_t, std::is_empty_v<T> ? 0 : ceil_div(sizeof(T), 8)> words = {};
    if constexpr (!std::is_empty_v<T>) std::memcpy(words.data(), &plain, sizeof plain);
    for (const uint64_t word : words) words_.push_back(word);
  }
  void take(const View& view);
  void take(const Operand& operand);
  void take(const Function& function);
  void take(const Expression& expression);
  void take(const Reduction& reduction);
  void take(const RowStage& stage);
  void take(const RowStatistic& statistic);
  void take(const RowProgram& program);
  void take(const Bounds& bounds);
  void take(const Decoder& decoder);
  void take(const Factor& factor);
  void take(const Ragged& ragged);
  void take(const Contraction& contraction);

  template <class Item, size_t N>
  void take(const SmallVector<Item, N>& items) {
    take(items.size());
    for (const Item& item : items) take(item);
  }

  template <class... Kinds>
  void take(const std::variant<Kinds...>& choice) {
    std::visit([&](const auto& kind) { add(choice.index(), kind); }, choice);
  }

  // A pointer, or an optional.
  template <class Maybe>
    requires requires(const Maybe& maybe) { *maybe; }
  void take(const Maybe& maybe) {
    take(static_cast<bool>(maybe));
    if (maybe) take(*maybe);
  }

  SmallVector<uint64_t, 256> words_;
  SmallVector<const Storage*, 16> storages_;
  bool is_transient_ = false;
};

}  // namespace anygpu::kernels
