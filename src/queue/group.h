#pragma once

#include "kernels/chain.h"
#include "kernels/contract/contract.h"
#include "kernels/skeletons.h"
#include "queue/alignment.h"

namespace anygpu::queue {

using kernels::Storage;
using kernels::Use;
using kernels::View;

inline bool conflict(const Use& a, const Use& b) {
  return a.storage == b.storage && (a.writes || b.writes) && a.begin < b.end && b.begin < a.end;
}

// Pending operations that one kernel can run: maps over one shape, perhaps after a contraction, or else
// before a reduction or a row program, which is then the group's tail. Wherever two of them touch the same
// memory and one writes it, they do so at the same place of the shape.
class Group {
 public:
  Group(const Dims& shape, const kernels::Views& outputs, const kernels::Expression& expression,
        kernels::Caller caller);
  Group(const kernels::Reduction& reduction, kernels::Caller caller);
  Group(const kernels::RowProgram& rows, kernels::Caller caller);
  Group(const kernels::Contraction& product, const kernels::ProductSchedule& schedule,
        kernels::Caller caller);

  bool has_product() const { return product_ != nullptr; }

  // The memory that it touches.
  const SmallVector<Use, 6>& uses() const { return uses_; }
  bool conflicts_with(const Use& use) const;
  bool writes(const Storage* storage) const;

  // Takes in `earlier` if the two conflict only at equal places, and run through memory in the same order.
  bool absorb(Group& earlier, const lang::Target& target);
  // Takes in `earlier`, whose results nothing else will read, even across a transpose or a broadcast.
  bool splice(Group& earlier, const lang::Target& target);
  // Stops using a storage of `bytes` that nothing else will read, unless this group reads its old contents.
  bool release(const Storage* storage, uint64_t bytes);

  // Nothing is written to a storage that `is_needed` turns down. `may_fuse` is asked before several
  // operations run as one kernel; if it refuses, they run one by one, unless memory is too short for that.
  void run(kernels::Launcher& launcher, const std::function<bool(const Storage*)>& is_needed,
           const std::function<bool(const kernels::Chain&)>& may_fuse) const;
  kernels::Signature signature(const std::function<bool(const Storage*)>& is_needed) const;
  // The same for groups whose links have the same functions.
  uint64_t digest() const;
  // These are of the part that is running.
  std::string label() const;
  kernels::Caller last_caller() const { return has_tail() ? tail_caller_ : running_links().back().caller; }

 private:
  // Stands for a released storage. It has memory only if the operations run apart.
  struct Temporary : Storage {
    uint64_t bytes = 0;
  };

  // Its axes are the group's and then more. The first link is its finish.
  struct Product : kernels::Contraction {
    Product(const Contraction& contraction, const kernels::ProductSchedule& schedule);
    Product(const Product&) = delete;

    // The memory behind its factors.
    SmallVector<const View*, 6> inputs() const;

    kernels::ProductSchedule schedule;
    kernels::Decoder decoder;  // of the right factor, if that has one
  };

  using Scratches = std::vector<std::shared_ptr<Storage>>;

  template <class Self, class Visit>
  static void for_each_view(Self& self, const Visit& visit);
  std::span<const kernels::Link> running_links() const {
    return running_.empty() ? std::span(links_.begin(), links_.end()) : running_;
  }
  bool has_tail() const { return reduction_ || rows_; }
  // Whether `other` writes what this group's contraction reads.
  bool is_spoilt_by(const Group& other) const;
  void add_use(const Use& use);
  void list_uses();
  // Whether it needs any of what the storage held before the group.
  bool reads_from_memory(const Storage* storage) const;
  bool has_room_for(const Group& other, const lang::Target& target) const;
  // The views through which the two conflict, as (the other's, this one's).
  SmallVector<std::pair<const View*, const View*>, 6> shared_views(const Group& other) const;
  std::optional<Alignment> alignment_with(const Group& earlier, const lang::Target& target) const;
  void refine(const Dims& shape, const Refinement& refinement);
  void prepend(Group& earlier, const Alignment& alignment);
  // Memory for each temporary, shared by those that are never alive together. Empty if there is too little.
  std::optional<Scratches> temporary_memory(kernels::Launcher& launcher) const;
  void run_product(kernels::Launcher& launcher, const std::function<bool(const Storage*)>& is_needed,
                   const std::function<bool(const kernels::Chain&)>& may_fuse) const;
  // Its arguments are over the group's shape.
  void contract(kernels::Launcher& launcher, const View& output, const kernels::Expression& finish,
                std::optional<kernels::Views> results = {}) const;
  // The product, and then its epilogue as one map. False, with nothing done, if memory is too short.
  bool run_epilogue_apart(kernels::Launcher& launcher,
                          const std::function<bool(const Storage*)>& is_needed) const;
  void run_rows(kernels::Launcher& launcher,
                const std::function<bool(const kernels::Chain&)>& may_fuse) const;
  void run_apart(kernels::Launcher& launcher, const Scratches& memory) const;

  Dims shape_;
  SmallVector<kernels::Link, 2> links_;
  mutable std::span<const kernels::Link> running_;  // while a contraction and its epilogue run apart
  std::unique_ptr<kernels::Reduction> reduction_;
  std::unique_ptr<kernels::RowProgram> rows_;
  std::unique_ptr<Product> product_;
  kernels::Caller tail_caller_;
  std::vector<std::unique_ptr<Temporary>> temporaries_;
  SmallVector<Use, 6> uses_;
};

}  // namespace anygpu::queue
