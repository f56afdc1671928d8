#pragma once

#include "kernels/contract.h"
#include "kernels/skeletons.h"

namespace anygpu::kernels {

inline uint64_t mixed(uint64_t digest, uint64_t word) {
  return (digest ^ (digest >> 32) ^ word) * 0x9E3779B97F4A7C15;
}

// All that an operation's launches depend on, as words. Storages are only numbered, as they appear, so the
// same operation on other memory has the same words.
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

  // False if it has a function that words cannot tell from others.
  bool is_complete() const { return is_complete_; }
  const SmallVector<uint64_t, 256>& words() const { return words_; }
  uint64_t digest() const;
  const SmallVector<const Storage*, 16>& storages() const { return storages_; }

 private:
  void take(uint64_t word) { words_.push_back(word); }
  void take(const View& view);
  void take(const Operand& operand);
  void take(const Function& function);
  void take(const Expression& expression);
  void take(const Reducer& reducer);
  void take(const Reduction& reduction);
  void take(const RowProgram::Stage& stage);
  void take(const RowProgram::Statistic& statistic);
  void take(const RowProgram& program);
  void take(const Bounds& bounds);
  void take(const Factor& factor);
  void take(const Ragged& ragged);
  void take(const Contraction& contraction);

  template <class Item, size_t N>
  void take(const SmallVector<Item, N>& items) {
    take(items.size());
    for (const Item& item : items) take(item);
  }

  // A pointer, or an optional.
  template <class Maybe>
    requires requires(const Maybe& maybe) { *maybe; }
  void take(const Maybe& maybe) {
    take(maybe ? 1 : 0);
    if (maybe) take(*maybe);
  }

  SmallVector<uint64_t, 256> words_;
  SmallVector<const Storage*, 16> storages_;
  bool is_complete_ = true;
};

// Has `work` make the launches of the operation with that signature, unless the launcher remembers them.
template <class Work>
void planned(Launcher& launcher, const Signature& signature, const Work& work) {
  launcher.plan(signature, [&](Launcher& to) { return work(to), true; });
}

}  // namespace anygpu::kernels
