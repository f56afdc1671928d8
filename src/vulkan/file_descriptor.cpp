#include "vulkan/file_descriptor.h"

#include <cerrno>
#include <stdexcept>
#include <system_error>

#ifndef _WIN32
#include <fcntl.h>
#include <unistd.h>
#endif

namespace anygpu::vulkan {

#ifdef _WIN32

FileDescriptor::~FileDescriptor() = default;
FileDescriptor FileDescriptor::copy_of(int) { throw std::logic_error("Windows has no file descriptors"); }
void FileDescriptor::lock() const {}

#else

FileDescriptor::~FileDescriptor() {
  if (number_ >= 0) close(number_);
}

FileDescriptor FileDescriptor::copy_of(int number) {
  const int copy = fcntl(number, F_DUPFD_CLOEXEC, 0);
  if (copy < 0) throw std::system_error(errno, std::generic_category(), "anygpu could not share memory");
  return FileDescriptor(copy);
}

void FileDescriptor::lock() const {
  struct flock whole = {};
  whole.l_type = F_WRLCK;
  fcntl(number_, F_SETLKW, &whole);
}

#endif

}  // namespace anygpu::vulkan
