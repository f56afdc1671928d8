#pragma once

#include <utility>

namespace anygpu::vulkan {

// An open file of a POSIX system, which is closed with this object. On Windows there never is one.
class FileDescriptor {
 public:
  explicit FileDescriptor(int number = -1) : number_(number) {}
  FileDescriptor(FileDescriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  FileDescriptor& operator=(FileDescriptor&& other) noexcept {
    return std::swap(number_, other.number_), *this;
  }
  ~FileDescriptor();

  // Programs that the process starts do not inherit the copy.
  static FileDescriptor copy_of(int number);

  int number() const { return number_; }
  // Waits until no other process has locked the file. The lock ends when the descriptor is closed.
  void lock() const;
  void disown() { number_ = -1; }

 private:
  int number_;
};

}  // namespace anygpu::vulkan
