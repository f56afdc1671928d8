#pragma once

#include "kernels/signature.h"
#include "queue/settings.h"

namespace anygpu::queue {

// With ANYGPU_CHECK_KEYS=1, whatever a signature finds is worked out again, and compared.
inline bool checks_keys() { return is_on("ANYGPU_CHECK_KEYS"); }

// What has been worked out for each signature. It is emptied when it is full.
template <class Known>
class Memo {
 public:
  explicit Memo(size_t capacity) : capacity_(capacity) {}

  Known* find(const kernels::Signature& signature) {
    const auto found = entries_.find(signature.digest());
    const bool is_known = found != entries_.end() && found->second.signature == signature.bytes();
    return is_known ? &found->second.known : nullptr;
  }

  Known& insert(const kernels::Signature& signature, Known known) {
    if (entries_.size() >= capacity_) entries_.clear();
    Entry entry = {std::string(signature.bytes()), std::move(known)};
    return entries_.insert_or_assign(signature.digest(), std::move(entry)).first->second.known;
  }

  void clear() { entries_.clear(); }

  template <class WorkOut>
  const Known& recall(const kernels::Signature& signature, const WorkOut& work_out) {
    const Known* known = find(signature);
    if (known == nullptr) return insert(signature, work_out());
    if (checks_keys_ && work_out() != *known)
      throw std::logic_error("two different results share a signature");
    return *known;
  }

 private:
  struct Entry {
    std::string signature;
    Known known;
  };

  size_t capacity_;
  bool checks_keys_ = checks_keys();
  std::unordered_map<uint64_t, Entry> entries_;
};

}  // namespace anygpu::queue
