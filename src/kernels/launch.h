#pragma once

#include "kernels/signature.h"
#include "lang/buffer.h"
#include "lang/control.h"

namespace anygpu::kernels {

// Negative numbers wrap, which suits strides. A number that would lose bits is refused.
inline uint32_t to_word(int64_t number) {
  if (number > int64_t{UINT32_MAX} || number < -int64_t{UINT32_MAX})
    throw Unsupported("a size or an argument does not fit in 32 bits");
  return static_cast<uint32_t>(number);
}

// A word that may change from launch to launch without a new kernel.
struct Param {
  uint32_t slot = 0;
  operator Value() const { return parameter(slot); }
};

struct Quotient {
  Value whole, rest;
};
// Of n / size, from an estimate that may be short by one. Only the low word of `n` matters.
Quotient settle(Value estimate, Value n, Value size);

// Division by a parameter, as a multiplication.
struct Divisor {
  Param size, inverse;
  Quotient divide(Value n) const { return settle(mul_high(n, inverse), n, size); }
};

// A view inside a kernel.
struct Bound {
  Value load(Value index) const { return buffer.load(offset + index); }
  void store(Value index, Value x) const { buffer.store(offset + index, x); }

  Buffer buffer;
  Param offset;
};

struct Use {
  const Storage* storage;
  uint64_t begin, end;  // bytes
  bool writes;

  bool operator==(const Use&) const = default;
};

// A storage, and the first of the two parameters that hold its address.
struct BoundStorage {
  uint32_t slot;
  const Storage* storage;
};

class Launch;
struct Attention;
struct ScheduledPass;
struct ByReduction;
struct ByRuns;
struct ByTiles;
struct ByStrips;

// With the contraction it decides the kernels, and so the order of every sum. Splits and lanes are launch
// parameters, and all the rest is in the kernel's key.
using ProductSchedule = std::variant<ByReduction, ByRuns, ByTiles, ByStrips>;
using AttentionPasses = std::vector<ScheduledPass>;

// Sends an operation's launches to the launcher that it is given. False if they might differ another time.
using Planner = std::function<bool(Launcher&)>;

// Where skeletons send their launches.
class Launcher {
 public:
  virtual ~Launcher() = default;
  virtual const Target& target() const = 0;
  // Of the storages that its launches may use.
  virtual const Launcher& owner() const { return *this; }
  // Memory for the launches that are made while the pointer lives.
  virtual std::shared_ptr<Storage> scratch(uint64_t bytes) = 0;
  virtual void launch(const Launch& launch) = 0;
  // An operand through which a kernel makes this thread's next synchronisation fail. "{index}" and "{size}"
  // in the message stand for what the kernel reports.
  virtual Operand fault(const std::string& message, bool is_index);
  // True if the launcher keeps an operation for later, to fuse it with others.
  virtual bool defer(const Dims&, const Views&, const Expression&) { return false; }
  virtual bool defer(const Reduction&) { return false; }
  virtual bool defer(const RowProgram&) { return false; }
  virtual bool defer(const Contraction&) { return false; }
  // The launcher may instead repeat what a planner did for the same signature.
  virtual void plan(const Signature&, const Planner& planner) { planner(*this); }
  // By the family's estimate, unless the launcher has measured better ones.
  virtual ProductSchedule schedule(const Contraction& contraction);
  virtual AttentionPasses schedule(const Attention& attention, bool is_backward);
  // Whether the launches of `work` would wait for no compiler. If they would, it starts in the background.
  virtual bool has_kernels(const std::function<void(Launcher&)>& /*work*/) { return true; }
};

// Has `work` make the launches of the operation with that signature, unless the launcher remembers them.
template <class Work>
void planned(Launcher& launcher, const Signature& signature, const Work& work) {
  launcher.plan(signature, [&](Launcher& to) { return work(to), true; });
}

inline void expect_owner(const Launcher& owner, const Storage& storage) {
  if (storage.owner != &owner)
    throw std::runtime_error("Expected all tensors to be on the same device, but found two anygpu devices");
}

// Collects one launch's parameters and the key of its kernel. The body is traced only when the key is new,
// so every C++ value that the body depends on must pass through `specialize`.
class Launch {
 public:
  Launch(Launcher& launcher, const char* name);

  template <Plain T>
  T specialize(T choice) {
    return key_.add(choice), choice;
  }
  Signature& key() { return key_; }
  const Signature& key() const { return key_; }

  Param param(int64_t word) {
    parameters_.push_back(to_word(word));
    return {static_cast<uint32_t>(parameters_.size() - 1)};
  }
  // The low word, which the high one follows.
  Param long_param(uint64_t bits) {
    const Param first = param(static_cast<uint32_t>(bits));
    return param(static_cast<uint32_t>(bits >> 32)), first;
  }
  // A number of items, which must fit in a word.
  Param count(int64_t items);
  Divisor divisor(int64_t size);
  Bound bind(const View& view, bool writes);

  // `work` is roughly the bytes moved, or their equivalent in arithmetic. `body` gets the group's number.
  template <class Body>
  void run(int64_t groups, uint32_t group_size, int64_t work, const Body& body) {
    submit(groups, group_size, work, std::cref(body));
  }

  // Says that each thread runs most of the kernel's code this often.
  void repeat(int64_t rounds) { rounds_ = rounds; }

  const Target& target() const { return launcher_.target(); }
  const char* name() const { return name_; }
  const SmallVector<Use, 8>& uses() const { return uses_; }
  const SmallVector<BoundStorage, 8>& buffers() const { return buffers_; }
  // The first is the number of the first group, for launches that take several dispatches.
  const SmallVector<uint32_t, 64>& parameters() const { return parameters_; }
  uint32_t groups() const { return groups_; }
  // `effort` is the work of one thread's pass through the code, which counts if it exceeds the bytes'.
  int64_t work(int64_t effort = 0) const {
    return std::max(work_, int64_t{groups_} * group_size_ * rounds_ * effort);
  }
  Program trace() const;

 private:
  void submit(int64_t groups, uint32_t group_size, int64_t work, std::function<void(Value)> body);

  Launcher& launcher_;
  const char* name_;
  Signature key_;
  SmallVector<uint32_t, 64> parameters_;
  SmallVector<Use, 8> uses_;
  SmallVector<BoundStorage, 8> buffers_;
  uint32_t groups_ = 0, group_size_ = 0;
  int64_t work_ = 0, rounds_ = 1;
  std::function<void(Value)> body_;
};

// A temporary array, and a view of all of it.
struct Scratch {
  Scratch(Launcher& launcher, DType dtype, int64_t count, const Dims& strides);

  std::shared_ptr<Storage> storage;
  View view;
};

}  // namespace anygpu::kernels
