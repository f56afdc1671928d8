#pragma once

#include "kernels/launch.h"
#include "lang/group.h"
#include "triton/analysis.h"

// How a program reaches tensors: within their storages, and in the order of its source.
namespace anygpu::triton {

// The storage behind one pointer argument.
struct Window {
  uint32_t binding;
  kernels::Param begin, size;  // in bytes
  Origins aliases;             // the arguments that share it, if any of them writes
  bool has_vectors;            // whether it is a whole number of the widest vectors
};

// A pointer's low word counts bytes from the start of a storage, and its high word says which. So a stray
// pointer leads nowhere, and a kernel may select among pointers.
Value pointer_into(size_t window, Value bytes);

// How operations report what went wrong, at the next synchronisation.
struct Reports {
  void fail_if(const Operation& op, Value condition) const;

  kernels::Bound status;
  std::map<const Operation*, kernels::Param> codes;
};

class Memory {
 public:
  explicit Memory(const std::vector<Window>& windows) : windows_(windows) {}

  // An element of one window, which is safe to read even where it is not `inside`.
  struct Element {
    Buffer buffer;
    Value index, inside;
  };
  // One for each window that `pointer` may lead into. At most one is inside, and only if `wanted` holds.
  std::vector<Element> locate(Value pointer, const Origins& origins, DType dtype, Value wanted) const;
  bool has_vectors(const Origins& origins) const;
  // Whether the kernel leaves their storages alone.
  bool is_constant(const Origins& origins) const { return aliases_of(origins).none(); }

  // Other threads than the one that wrote an element may read it, so a barrier goes in before an access that
  // could conflict with one since the last.
  void order(const Origins& origins, bool writes);
  void wait(Among threads);

  Touched unordered;

 private:
  Origins aliases_of(const Origins& origins) const;

  const std::vector<Window>& windows_;
};

}  // namespace anygpu::triton
