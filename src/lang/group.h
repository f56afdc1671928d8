#pragma once

#include "lang/control.h"
#include "lang/dtype.h"

// How the threads of one workgroup work together. All of them must reach a barrier or an exchange.
namespace anygpu::lang {

// Workgroup memory: `count` entries, each a vector of `width` values.
class Shared {
 public:
  Shared(Type type, uint32_t count, uint32_t width = 1);

  Value load(Value index) const { return load_vector(index)[0]; }
  void store(Value index, Value x) const { store_vector(index, {x}); }
  Values load_vector(Value index) const;
  void store_vector(Value index, const Values& values) const;
  void store_component(Value index, Value component, Value x) const;
  // An atomic addition, for single words.
  void add(Value index, Value x) const;
  // For vectors of words, and not for the web.
  Value load_component(Value index, Value component) const;
  void add_to_component(Value index, Value component, Value x) const;
  uint32_t array() const { return first_; }

 private:
  Values stored_parts(Value x) const;

  Type type_;
  Type stored_;
  uint32_t width_;
  uint32_t first_;
};

void barrier();
// A barrier that also orders accesses to buffers, as these threads see them. It is not for the web.
enum class Among : uint8_t { Group = 1, Device };
void buffer_barrier(Among threads);

// The `x` of thread `thread_id() ^ distance`, which must be in the same subgroup.
Value shuffle_xor(Value x, Value distance);

// Calls `step(distance, theirs)` for distance = first, 2 * first, ... below `end`, where `theirs` is the
// `state` of thread `thread_id() ^ distance`. Reductions and scans are both such butterflies.
void butterfly(Variables& state, Value first, Value end,
               const std::function<void(Value, const Values&)>& step);

// Cooperative matrices: small 16-bit matrices, of the target's sizes, that a whole subgroup multiplies at
// once. They are Values of the matrix types. A SumMatrix holds float32, starts as constant(SumMatrix, 0), and
// `*` multiplies two of them element by element.

bool has_matrices(const Target& target, DType dtype);
// Sets the dtype of the kernel's factors.
void use_matrices(DType dtype);
Value subgroup_id();

// A matrix's bits in shared memory: from entry `index`, with `pitch` entries between rows or columns.
struct MatrixPlace {
  const Shared& memory;
  Value index;
  uint32_t pitch;
  bool by_columns = false;
};

Value load_matrix(Type type, const MatrixPlace& place);
void store_matrix(const MatrixPlace& place, Value sums);
Value multiply_add(Value left, Value right, Value sums);

// With kMatrixElements, a thread has this many elements of a SumMatrix. It does not know which, but they are
// the same for every one.
constexpr uint32_t kMatrixShare = 8;
Values elements_of(Value sums);
// A SumMatrix from floats, or with kMatrixLayout a LeftMatrix from words that each hold two of those
// elements.
Value matrix_of(Type type, const Values& elements);
// Only the subgroup's threads must reach these.
void subgroup_barrier();
Value subgroup_any(Value condition);

}  // namespace anygpu::lang
