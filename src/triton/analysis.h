#pragma once

#include <bitset>

#include "triton/ir.h"

// What is known of a kernel's values before it runs: which accesses can be vectors, and where pointers lead.
namespace anygpu::triton {

// A set of the kernel's pointer arguments, by their order.
constexpr size_t kMostPointers = 128;
using Origins = std::bitset<kMostPointers>;

// All numbers are logarithms, and pointers count elements. An axis is cut into aligned stretches.
struct Facts {
  struct Axis {
    uint32_t run = 0;       // stretches of this length count up by one
    uint32_t multiple = 0;  // what the first of each such run is a multiple of
    uint32_t same = 0;      // stretches of this length are constant

    bool operator==(const Axis&) const = default;
  };

  // Of the first elements of stretches of this length.
  uint32_t multiple_at(size_t axis, uint32_t stretch) const;
  bool operator==(const Facts&) const = default;

  std::vector<Axis> axes;
  uint32_t multiple = 0;  // of every element
  // The remainders of negative numbers count up too, except that a run may begin with 0 in place of -divisor.
  bool first_may_differ = false;
  Origins origins;
};

// A load, a store or an atomic operation.
struct Access {
  Id pointer;
  std::optional<Id> mask;
  bool writes;
};
std::optional<Access> access_of(const Operation& op);

// Neighbours along `axis` are neighbours in memory, and 2^bits of them can be one access.
struct Vectors {
  size_t axis;
  uint32_t bits;
};

struct Touched {
  Touched& operator|=(const Touched& other) { return read |= other.read, written |= other.written, *this; }

  Origins read, written;
};

class Analysis {
 public:
  explicit Analysis(const Module& module);

  const Facts& operator[](Id value) const { return facts_[value]; }
  // Null for a region's argument.
  const Operation* definition(Id value) const { return definitions_[value]; }
  // Whether the name of any operation starts so.
  bool has(std::string_view name) const;
  bool is_used(Id value) const;
  bool is_zero(Id value) const;
  // Whether a tile is one number throughout.
  bool is_uniform(Id value) const;
  // Nothing if the addresses count up along no axis.
  std::optional<Vectors> vectors(const Operation& access) const;
  Touched touched(const Region& region) const;
  // Whether it casts a pointer to a wider type. Nothing else can misalign one.
  bool widens_pointer(const Operation& op) const;
  // The first such cast that may have led to this access, or null.
  const Operation* widening_before(const Access& access) const;

 private:
  void study(const Region& region);
  void study_loop(const Operation& loop);
  Facts of_view(const Operation& op) const;
  Facts of_elements(const Operation& op) const;
  Facts of_result(const Operation& op, Id result) const;

  const Module& module_;
  std::vector<Facts> facts_;
  std::vector<const Operation*> definitions_, widenings_;
};

}  // namespace anygpu::triton
