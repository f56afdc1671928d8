#include "queue/group.h"

#include "queue/device.h"
#include "queue/lazy_memory.h"

namespace anygpu::queue {
namespace {

using kernels::Link;
using kernels::Operand;

// Beyond these a kernel compiles slowly, runs out of registers, or has too many parameters.
constexpr size_t kMostLinks = 24, kMostViews = 12, kMostOperands = 64, kMostAxes = 6;
// A compiled function's chains are large and recur, and one that is cut needs memory for all that is alive.
constexpr size_t kRoomForCompiledChains = 2;
// A broadcast repeats the arithmetic of its source, which pays only where a launch costs more.
constexpr size_t kMostRepeatedLinks = 4;
constexpr int64_t kMostRepeatedPlaces = 1 << 22;

Use use_of(const View& view, bool writes) {
  const uint64_t size = size_of(view.dtype);
  return {view.storage, view.begin * size, view.end * size, writes};
}

bool is_real(const View& view) { return view.storage != nullptr && view.storage->owner != nullptr; }

int fastest_axis(const Dims& shape, const Dims& strides) {
  const kernels::AxisList axes = moving_axes(shape, strides);
  return axes.empty() ? -1 : axes[0];
}

}  // namespace

// In the order in which they are read and written. Positions count as views with no storage.
template <class Self, class Visit>
void Group::for_each_view(Self& self, const Visit& visit) {
  const auto of_expression = [&](auto& expression) {
    for (auto& operand : expression.operands) {
      if (operand.is_walked()) visit(operand.view, false);
    }
  };
  for (auto& link : self.links_) {
    of_expression(link.expression);
    for (auto& output : link.outputs) visit(output, true);
  }
  if (self.rows_) {
    of_expression(*self.rows_);
    for (auto& output : self.rows_->outputs) visit(output, true);
    for (auto& statistic : self.rows_->statistics) visit(statistic.output, true);
  }
  if (!self.reduction_) return;
  of_expression(self.reduction_->element);
  of_expression(self.reduction_->finish);
  for (auto& output : self.reduction_->outputs) visit(output, true);
}

Group::Group(const Dims& shape, const kernels::Views& outputs, const kernels::Expression& expression,
             kernels::Caller caller)
    : shape_(shape) {
  links_.emplace_back(outputs, expression, caller);
  list_uses();
}

Group::Group(const kernels::Reduction& reduction, kernels::Caller caller)
    : shape_(reduction.shape),
      reduction_(std::make_unique<kernels::Reduction>(reduction)),
      tail_caller_(caller) {
  list_uses();
}

Group::Group(const kernels::RowProgram& rows, kernels::Caller caller)
    : shape_(rows.shape), rows_(std::make_unique<kernels::RowProgram>(rows)), tail_caller_(caller) {
  list_uses();
}

Group::Group(const kernels::Contraction& product, const kernels::ProductSchedule& schedule,
             kernels::Caller caller)
    : shape_(kernels::without_axes(product.shape, product.depth)),
      product_(std::make_unique<Product>(product, schedule)) {
  links_.emplace_back(kernels::Views{product.output}, product.finish, caller, true);
  list_uses();
}

Group::Product::Product(const Contraction& contraction, const kernels::ProductSchedule& schedule)
    : Contraction(contraction), schedule(schedule) {
  if (right.decoder != nullptr) right.decoder = &(decoder = *right.decoder);
}

SmallVector<const View*, 6> Group::Product::inputs() const {
  SmallVector<const View*, 6> views = {&left.view};
  if (right.decoder == nullptr) views.push_back(&right.view);
  for (const Operand& operand : decoder.element.operands) {
    if (operand.view.storage != nullptr) views.push_back(&operand.view);
  }
  return views;
}

bool Group::is_spoilt_by(const Group& other) const {
  return product_ && std::ranges::any_of(product_->inputs(), [&](const View* view) {
           return other.conflicts_with(use_of(*view, false));
         });
}

void Group::add_use(const Use& use) {
  const auto same = std::ranges::find_if(uses_, [&](const Use& known) {
    return known.storage == use.storage && known.begin == use.begin && known.end == use.end;
  });
  (same == uses_.end() ? uses_.push_back(use) : *same).writes |= use.writes;
}

void Group::list_uses() {
  const auto add = [&](const View& view, bool writes) {
    if (is_real(view)) add_use(use_of(view, writes));
  };
  for_each_view(*this, add);
  if (!product_) return;
  for (const View* view : product_->inputs()) add(*view, false);
}

bool Group::conflicts_with(const Use& use) const {
  return std::ranges::any_of(uses_, [&](const Use& own) { return conflict(own, use); });
}

bool Group::writes(const Storage* storage) const {
  return std::ranges::any_of(uses_, [&](const Use& use) { return use.storage == storage && use.writes; });
}

bool Group::has_room_for(const Group& other, const lang::Target& target) const {
  const size_t room = lazy_memory::is_on && !other.product_ ? kRoomForCompiledChains : 1;
  if (other.has_tail() || links_.size() + other.links_.size() > room * kMostLinks ||
      uses_.size() + other.uses_.size() > room * kMostViews)
    return false;
  size_t operands = reduction_ ? reduction_->element.operands.size() : rows_ ? rows_->operands.size() : 0;
  SmallVector<const View*, kMostViews * 2> views;
  for (const Group* group : {this, &other}) {
    for (const Link& link : group->links_) operands += link.expression.operands.size();
    for_each_view(*group, [&](const View& view, bool) {
      const auto same = [&](const View* known) { return kernels::same_places(*known, view); };
      if ((is_real(view) || view.storage == nullptr) && std::ranges::none_of(views, same))
        views.push_back(&view);
    });
  }
  // A reduction's partial results take a buffer more, and a contraction's factors two.
  return operands <= room * kMostOperands &&
         views.size() <= std::min<size_t>(room * kMostViews, target.max_buffers - (other.product_ ? 2 : 1));
}

SmallVector<std::pair<const View*, const View*>, 6> Group::shared_views(const Group& other) const {
  SmallVector<std::pair<const View*, const View*>, 6> pairs;
  for_each_view(*this, [&](const View& own, bool own_writes) {
    if (!is_real(own) || !other.conflicts_with(use_of(own, own_writes))) return;
    for_each_view(other, [&](const View& theirs, bool they_write) {
      if (theirs.storage == own.storage && conflict(use_of(own, own_writes), use_of(theirs, they_write)))
        pairs.push_back({&theirs, &own});
    });
  });
  return pairs;
}

// One under which every conflict between the two is at equal places.
std::optional<Alignment> Group::alignment_with(const Group& earlier, const lang::Target& target) const {
  const auto pairs = shared_views(earlier);
  if (pairs.empty() || !has_room_for(earlier, target)) return {};
  const auto [written, read] = pairs[0];
  std::optional<Alignment> found = align(earlier.shape_, written->strides, shape_, read->strides);
  // The earlier group must visit each shared element once.
  if (!found || found->shape.size() > kMostAxes ||
      std::ssize(moving_axes(earlier.shape_, written->strides)) !=
          std::ranges::count_if(earlier.shape_, [](int64_t size) { return size > 1; }))
    return {};
  for (const auto& [theirs, own] : pairs) {
    if (theirs->offset != own->offset || size_of(theirs->dtype) != size_of(own->dtype) ||
        found->writer.strides(theirs->strides) != found->reader.strides(own->strides))
      return {};
  }
  return found;
}

bool Group::absorb(Group& earlier, const lang::Target& target) {
  if (has_tail() || product_ || earlier.is_spoilt_by(*this)) return false;
  const std::optional<Alignment> alignment = alignment_with(earlier, target);
  if (!alignment || alignment->repeats) return false;
  const auto order = [&](const Group& group, const Refinement& refinement) {
    return fastest_axis(alignment->shape, refinement.strides(group.links_.back().outputs[0].strides));
  };
  if (order(earlier, alignment->writer) != order(*this, alignment->reader)) return false;
  prepend(earlier, *alignment);
  return true;
}

bool Group::splice(Group& earlier, const lang::Target& target) {
  if (product_ || earlier.product_) return false;
  for (const Use& use : uses_) {
    if (use.writes && earlier.conflicts_with(use)) return false;
  }
  // What the earlier group writes will exist only as values inside the kernel.
  bool from_memory = false;
  for_each_view(*this, [&](const View& view, bool) {
    from_memory |= earlier.writes(view.storage) && !earlier.conflicts_with(use_of(view, false));
  });
  for (const Use& use : earlier.uses_) from_memory |= use.writes && earlier.reads_from_memory(use.storage);
  if (from_memory) return false;
  if (reduction_ && std::ranges::any_of(reduction_->finish.operands, &Operand::is_walked)) return false;
  const std::optional<Alignment> alignment = alignment_with(earlier, target);
  if (!alignment) return false;
  if (alignment->repeats && (has_tail() || earlier.links_.size() > kMostRepeatedLinks ||
                             kernels::product(shape_) > kMostRepeatedPlaces))
    return false;
  prepend(earlier, *alignment);
  return true;
}

void Group::refine(const Dims& shape, const Refinement& refinement) {
  if (!product_ && shape == shape_ && refinement.is_identity()) return;
  for_each_view(*this, [&](View& view, bool) { view.strides = refinement.strides(view.strides); });
  shape_ = shape;
  if (rows_) rows_->shape = shape, rows_->axes = refinement.axes(rows_->axes);
  if (product_) {
    kernels::Contraction& product = *product_;
    Refinement whole = refinement;
    Dims sizes = shape;
    for (int axis = 0; axis < std::ssize(product.shape); ++axis) {
      if (kernels::has_axis(product.depth, axis)) whole.add(axis, 1), sizes.push_back(product.shape[axis]);
    }
    product.shape = sizes;
    for (kernels::AxisSet* axes : {&product.rows, &product.columns, &product.depth})
      *axes = whole.axes(*axes);
    for (kernels::Factor* factor : {&product.left, &product.right}) {
      factor->view.strides = whole.strides(factor->view.strides);
      for (kernels::Bounds& bounds : factor->bounds) bounds.strides = whole.strides(bounds.strides);
    }
    if (product.right.decoder != nullptr) {
      for (Dims* strides : {&product_->decoder.rows, &product_->decoder.columns})
        *strides = whole.strides(*strides);
    }
  }
  if (!reduction_) return;
  reduction_->shape = shape;
  reduction_->axes = refinement.axes(reduction_->axes);
}

void Group::prepend(Group& earlier, const Alignment& alignment) {
  earlier.refine(alignment.shape, alignment.writer);
  refine(alignment.shape, alignment.reader);
  std::ranges::move(links_, std::back_inserter(earlier.links_));
  links_ = std::move(earlier.links_);
  if (earlier.product_) product_ = std::move(earlier.product_);
  std::ranges::move(earlier.temporaries_, std::back_inserter(temporaries_));
  for (const Use& use : std::exchange(uses_, earlier.uses_)) add_use(use);
}

bool Group::reads_from_memory(const Storage* storage) const {
  SmallVector<const View*, 4> written;
  bool found = product_ && std::ranges::count(product_->inputs(), storage, &View::storage) > 0;
  for_each_view(*this, [&](const View& view, bool writes) {
    if (view.storage != storage) return;
    if (writes) written.push_back(&view);
    found |=
        std::ranges::none_of(written, [&](const View* known) { return kernels::same_places(*known, view); });
  });
  return found;
}

bool Group::release(const Storage* storage, uint64_t bytes) {
  const auto is_in_storage = [&](const View& view) { return view.storage == storage; };
  if (reads_from_memory(storage) || (reduction_ && std::ranges::any_of(reduction_->outputs, is_in_storage)))
    return false;
  if (rows_ && (std::ranges::any_of(rows_->outputs, is_in_storage) ||
                std::ranges::any_of(rows_->statistics, is_in_storage, &kernels::RowStatistic::output)))
    return false;
  Temporary& temporary = *temporaries_.emplace_back(std::make_unique<Temporary>());
  temporary.bytes = bytes;
  for_each_view(*this, [&](View& view, bool) {
    if (view.storage == storage) view.storage = &temporary;
  });
  uses_.remove_if([&](const Use& use) { return use.storage == storage; });
  return true;
}

void Group::run(kernels::Launcher& launcher, const std::function<bool(const Storage*)>& is_needed,
                const std::function<bool(const kernels::Chain&)>& may_fuse) const {
  if (links_.empty())
    return rows_ ? kernels::run_rows(launcher, *rows_) : kernels::reduce(launcher, *reduction_);
  if (rows_) return run_rows(launcher, may_fuse);
  if (product_) return run_product(launcher, is_needed, may_fuse);
  const auto is_kept = [&](const View& view) { return is_real(view) && is_needed(view.storage); };
  if (!reduction_ && links_.size() == 1 && std::ranges::all_of(links_[0].outputs, is_kept))
    return kernels::map(launcher, shape_, links_[0].outputs, links_[0].expression);
  const kernels::Chain chain(links_, is_kept, reduction_ ? &reduction_->element : nullptr);
  if (chain.length() == 0) return;
  std::optional<kernels::Reduction> fused;
  if (reduction_) {
    fused = *reduction_;
    fused->element = chain.expression();
    fused->model = &reduction_->element.operands;
    if (!kernels::follows_model(launcher.target(), *fused)) fused->model = nullptr;
  }
  if ((fused && fused->model == nullptr) || !may_fuse(chain)) {
    if (const auto memory = temporary_memory(launcher)) return run_apart(launcher, *memory);
  }
  fused ? kernels::reduce(launcher, *fused)
        : kernels::map(launcher, shape_, chain.outputs(), chain.expression());
}

void Group::run_product(kernels::Launcher& launcher, const std::function<bool(const Storage*)>& is_needed,
                        const std::function<bool(const kernels::Chain&)>& may_fuse) const {
  const auto is_kept = [&](const View& view) { return is_real(view) && is_needed(view.storage); };
  View output = links_[0].outputs[0];
  if (links_.size() == 1 && is_kept(output)) return contract(launcher, output, links_[0].expression);
  const kernels::Chain chain(links_, is_kept);
  if (chain.outputs().empty() || (!may_fuse(chain) && run_epilogue_apart(launcher, is_needed))) return;
  // It may be a temporary by now, and only its strides matter.
  output.storage = product_->left.view.storage;
  contract(launcher, output, chain.expression(), chain.outputs());
}

void Group::contract(kernels::Launcher& launcher, const View& output, const kernels::Expression& finish,
                     std::optional<kernels::Views> results) const {
  kernels::Contraction whole = *product_;
  const auto extend = [&](View& view) {
    while (view.strides.size() < whole.shape.size()) view.strides.push_back(0);
  };
  extend(whole.output = output);
  whole.finish = finish;
  for (Operand& operand : whole.finish.operands) {
    if (operand.is_walked()) extend(operand.view);
  }
  if (results) std::ranges::for_each(whole.results.emplace(std::move(*results)), extend);
  kernels::contract(launcher, whole, product_->schedule);
}

bool Group::run_epilogue_apart(kernels::Launcher& launcher,
                               const std::function<bool(const Storage*)>& is_needed) const {
  Group epilogue(shape_, {}, {}, {});
  epilogue.links_ = links_;
  const Storage* sums = links_[0].outputs[0].storage;
  std::shared_ptr<Storage> memory;
  if (!is_real(links_[0].outputs[0])) {
    try {
      memory = launcher.scratch(static_cast<const Temporary*>(sums)->bytes);
    } catch (const OutOfMemory&) {
      return false;
    }
    for_each_view(epilogue, [&](View& view, bool) {
      if (view.storage == sums) view.storage = memory.get();
    });
  }
  running_ = {links_.begin(), 1};
  contract(launcher, epilogue.links_[0].outputs[0], links_[0].expression);
  running_ = {links_.begin() + 1, links_.end()};
  epilogue.links_ = {epilogue.links_.begin() + 1, epilogue.links_.end()};
  epilogue.run(
      launcher, [&](const Storage* storage) { return storage != memory.get() && is_needed(storage); },
      [](const kernels::Chain&) { return true; });
  return true;
}

// Each pass over a row computes the links again. All its functions get the same operands.
void Group::run_rows(kernels::Launcher& launcher,
                     const std::function<bool(const kernels::Chain&)>& may_fuse) const {
  kernels::RowProgram fused = *rows_;
  std::deque<kernels::Expression> parts;
  std::deque<kernels::Chain> chains;
  const auto prefix = [&](kernels::Function& function) -> kernels::Chain& {
    kernels::Chain& chain = chains.emplace_back(
        links_, [](const View&) { return false; }, &parts.emplace_back(function, rows_->operands));
    function = chain.expression().function;
    return chain;
  };
  for (kernels::RowStage& stage : fused.stages) prefix(stage.element), prefix(stage.finish).skip_links();
  fused.operands = prefix(fused.element).expression().operands;
  fused.model = &rows_->operands;
  const bool keeps_order = kernels::is_one_launch(launcher.target(), fused);
  if (!keeps_order || !may_fuse(chains.back())) {
    if (const auto memory = temporary_memory(launcher)) return run_apart(launcher, *memory);
  }
  if (!keeps_order) fused.model = nullptr;
  kernels::run_rows(launcher, fused);
}

// All of it is taken before the first launch, so that running out changes nothing.
std::optional<Group::Scratches> Group::temporary_memory(kernels::Launcher& launcher) const {
  struct Life {
    size_t temporary = 0, first = SIZE_MAX, last = 0;
  };
  std::vector<Life> lives(temporaries_.size());
  for (size_t i = 0; i < lives.size(); ++i) {
    // A link's reads and writes count as one moment.
    size_t moment = 0;
    bool was_writing = false;
    lives[i].temporary = i;
    for_each_view(*this, [&](const View& view, bool writes) {
      moment += std::exchange(was_writing, writes) && !writes ? 1 : 0;
      if (view.storage == temporaries_[i].get()) lives[i] = {i, std::min(lives[i].first, moment), moment};
    });
  }
  std::ranges::sort(lives, {}, &Life::first);
  Scratches memory(lives.size());
  std::vector<Life> tenants;  // the latest of each allocation
  for (const Life& life : lives) {
    const uint64_t bytes = temporaries_[life.temporary]->bytes;
    const auto former = std::ranges::find_if(tenants, [&](const Life& one) {
      return one.last < life.first && temporaries_[one.temporary]->bytes >= bytes;
    });
    if (former != tenants.end()) {
      memory[life.temporary] = memory[former->temporary];
      former->last = life.last;
      continue;
    }
    try {
      memory[life.temporary] = launcher.scratch(bytes);
    } catch (const OutOfMemory&) {
      return {};
    }
    tenants.push_back(life);
  }
  return memory;
}

void Group::run_apart(kernels::Launcher& launcher, const Scratches& memory) const {
  Group apart = rows_ ? Group(*rows_, {}) : reduction_ ? Group(*reduction_, {}) : Group(shape_, {}, {}, {});
  apart.links_ = links_;
  for_each_view(apart, [&](View& view, bool) {
    for (size_t i = 0; i < memory.size(); ++i) {
      if (view.storage == temporaries_[i].get()) view.storage = memory[i].get();
    }
  });
  for (const Link& link : apart.links_) {
    // A link that was broadcast runs over its own axes again.
    Dims shape = shape_;
    for (size_t axis = 0; axis < shape.size(); ++axis)
      shape[axis] = link.outputs[0].strides[axis] == 0 ? 1 : shape[axis];
    kernels::map(launcher, shape, link.outputs, link.expression);
  }
  if (reduction_) kernels::reduce(launcher, *apart.reduction_);
  if (rows_) kernels::run_rows(launcher, *apart.rows_);
}

kernels::Signature Group::signature(const std::function<bool(const Storage*)>& is_needed) const {
  kernels::Signature signature("group", shape_, reduction_, rows_, links_.size(), has_product());
  if (product_) signature.add(static_cast<const kernels::Contraction&>(*product_), product_->schedule);
  for (const Link& link : links_) signature.add(link.outputs, link.expression, link.is_handed_a_sum);
  for (const Storage* storage : signature.storages()) {
    const bool is_temporary = storage->owner == nullptr;
    signature.add(is_temporary ? ~static_cast<const Temporary*>(storage)->bytes
                               : uint64_t{is_needed(storage)});
  }
  return signature;
}

uint64_t Group::digest() const {
  kernels::Signature functions("functions");
  for (const Link& link : links_)
    functions.add(link.outputs[0].dtype), link.expression.function.identify(functions);
  return functions.digest();
}

std::string Group::label() const {
  std::string text;
  const auto add = [&](const char* name) {
    text += (text.empty() ? "" : " + ") + std::string(name == nullptr ? "?" : name);
  };
  for (const Link& link : running_links()) add(link.caller.name);
  if (has_tail()) add(tail_caller_.name);
  return text;
}

}  // namespace anygpu::queue
