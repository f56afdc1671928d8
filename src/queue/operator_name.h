#pragma once

#include <utility>

namespace anygpu::queue {

// The outermost operator that this thread is in, or null. It names kernels in profiles.
inline const char*& current_operator() {
  static thread_local const char* name = nullptr;
  return name;
}

class OperatorScope {
 public:
  // `name` must live for good.
  explicit OperatorScope(const char* name) : outer_(current_operator()) {
    if (outer_ == nullptr) current_operator() = name;
  }
  OperatorScope(const OperatorScope&) = delete;
  ~OperatorScope() { current_operator() = outer_; }

 private:
  const char* outer_;
};

}  // namespace anygpu::queue
