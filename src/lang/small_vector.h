#pragma once

#include "standard.h"

namespace anygpu {

// A vector that holds its first N items inline, so that a typical launch allocates nothing on the host.
template <class T, size_t N>
class SmallVector {
 public:
  using value_type = T;

  SmallVector() {}  // NOLINT(modernize-use-equals-default): that would zero the inline room
  SmallVector(std::initializer_list<T> items) : SmallVector(items.begin(), items.end()) {}
  SmallVector(size_t count, const T& item) {
    while (size_ < count) push_back(item);
  }
  template <std::input_iterator Iterator>
  SmallVector(Iterator first, Iterator last) {
    for (; first != last; ++first) push_back(*first);
  }
  SmallVector(const SmallVector& other) { copy(other); }
  SmallVector(SmallVector&& other) noexcept { take(other); }
  ~SmallVector() { clear(); }

  SmallVector& operator=(const SmallVector& other) {
    if (this != &other) clear(), copy(other);
    return *this;
  }
  SmallVector& operator=(SmallVector&& other) noexcept {
    if (this != &other) clear(), take(other);
    return *this;
  }

  T& push_back(const T& item) { return emplace_back(item); }
  T& push_back(T&& item) { return emplace_back(std::move(item)); }
  template <class... Parts>
  T& emplace_back(Parts&&... parts) {
    if (size_ == capacity_) [[unlikely]]
      return grow_with(T{std::forward<Parts>(parts)...});
    return *new (static_cast<void*>(data_ + size_++)) T{std::forward<Parts>(parts)...};
  }

  size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  T* data() { return data_; }
  const T* data() const { return data_; }
  T* begin() { return data_; }
  T* end() { return data_ + size_; }
  const T* begin() const { return data_; }
  const T* end() const { return data_ + size_; }
  T& operator[](size_t i) { return data_[i]; }
  const T& operator[](size_t i) const { return data_[i]; }
  // Only for items with no destructor.
  void remove(const T& item) { size_ = std::remove(begin(), end(), item) - begin(); }
  void remove_if(const auto& is_unwanted) { size_ = std::remove_if(begin(), end(), is_unwanted) - begin(); }
  T& back() { return data_[size_ - 1]; }
  const T& back() const { return data_[size_ - 1]; }
  bool operator==(const SmallVector& other) const { return std::ranges::equal(*this, other); }

 private:
  // Copying all of a small room is quicker than counting.
  static constexpr bool kCopiesRoom = std::is_trivially_copyable_v<T> && sizeof(T) * N <= 64;

  T* room() { return reinterpret_cast<T*>(room_.data()); }
  bool is_inline() const { return static_cast<const void*>(data_) == room_.data(); }

  [[gnu::noinline]] T& grow_with(T item) {
    const uint32_t size = size_;
    T* larger = std::allocator<T>().allocate(size_t{2} * size);
    std::uninitialized_move_n(data_, size, larger);
    clear();
    data_ = larger, size_ = size + 1, capacity_ = 2 * size;
    return *std::construct_at(larger + size, std::move(item));
  }

  void clear() {
    std::destroy_n(data_, size_);
    if (!is_inline()) std::allocator<T>().deallocate(data_, capacity_);
    data_ = room(), size_ = 0, capacity_ = N;
  }

  void copy(const SmallVector& other) {
    if (kCopiesRoom && other.is_inline()) {
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
      std::memcpy(room_.data(), other.room_.data(), room_.size());
#pragma GCC diagnostic pop
      size_ = other.size_;
    } else if (other.size_ <= N) {
      std::uninitialized_copy_n(other.data_, other.size_, data_);
      size_ = other.size_;
    } else {
      for (const T& item : other) push_back(item);
    }
  }

  void take(SmallVector& other) {
    if (!other.is_inline()) {
      data_ = std::exchange(other.data_, other.room());
      size_ = std::exchange(other.size_, 0);
      capacity_ = std::exchange(other.capacity_, N);
    } else if (kCopiesRoom) {
      copy(other);
    } else {
      std::uninitialized_move_n(other.data_, size_ = other.size_, data_);
    }
  }

  alignas(T) std::array<std::byte, sizeof(T) * N> room_;
  T* data_ = room();
  uint32_t size_ = 0, capacity_ = N;
};

}  // namespace anygpu
