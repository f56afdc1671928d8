#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <initializer_list>
#include <iterator>
#include <vector>

namespace anygpu {

// A vector that holds its first N items inline, so that a typical launch allocates nothing on the host.
template <class T, size_t N>
class SmallVector {
 public:
  using value_type = T;

  SmallVector() = default;
  SmallVector(std::initializer_list<T> items) : SmallVector(items.begin(), items.end()) {}
  SmallVector(size_t count, const T& item) {
    while (size_ < count) push_back(item);
  }
  template <std::input_iterator Iterator>
  SmallVector(Iterator first, Iterator last) {
    for (; first != last; ++first) push_back(*first);
  }

  T& push_back(T item) {
    if (size_ < N) return inline_[size_++] = std::move(item);
    if (size_++ == N) spilled_.assign(inline_.begin(), inline_.end());
    return spilled_.emplace_back(std::move(item));
  }

  size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  T* data() { return size_ <= N ? inline_.data() : spilled_.data(); }
  const T* data() const { return size_ <= N ? inline_.data() : spilled_.data(); }
  T* begin() { return data(); }
  T* end() { return data() + size_; }
  const T* begin() const { return data(); }
  const T* end() const { return data() + size_; }
  T& operator[](size_t i) { return data()[i]; }
  const T& operator[](size_t i) const { return data()[i]; }
  T& back() { return data()[size_ - 1]; }
  const T& back() const { return data()[size_ - 1]; }
  bool operator==(const SmallVector& other) const { return std::ranges::equal(*this, other); }

 private:
  std::array<T, N> inline_{};
  std::vector<T> spilled_;
  size_t size_ = 0;
};

}  // namespace anygpu
