#include "queue/fusion.h"

#include "lang/trace.h"
#include "math/bits.h"
#include "queue/lazy_memory.h"
#include "queue/profiler.h"
#include "queue/settings.h"

namespace anygpu::queue {
namespace {

using kernels::Operand;

// A group runs once this many later calls are waiting too, or this many other launches have passed it.
constexpr size_t kPatience = 6;
constexpr uint64_t kMostOvertaken = 3;
constexpr size_t kMostGroups = 4096;
// Each new group is compared with all that share a block with it.
constexpr size_t kMostSharers = 256;

// The first chains are fused on sight, and later ones only if they recur.
constexpr size_t kEagerChains = 192;
constexpr int kRecurrences = 7;
// A contraction's kernel is slow to compile, and has a copy of its epilogue for many sums of a thread.
constexpr int kEpilogueRecurrences = 32;
constexpr size_t kLongestEpilogue = 160;
// With fewer, the host is the limit, and holding a contraction back costs it more than a launch.
constexpr int64_t kFewestTerms = 1 << 18;
constexpr size_t kMostSightings = 1 << 16;

// Whether no two places of the shape share an element.
bool is_injective(const Dims& shape, const Dims& strides) {
  int64_t reach = 0, places = 1;
  for (const int axis : moving_axes(shape, strides)) {
    if (strides[axis] <= reach) return false;
    reach += strides[axis] * (shape[axis] - 1);
    places *= shape[axis];
  }
  return places == kernels::product(shape);
}

// Another process may read or change shared memory as soon as a call has returned.
bool is_private_to(const kernels::Launcher& launcher, const View& view) {
  return view.storage->owner == &launcher && !block_of(view.storage).is_shared;
}

bool is_pending(const Operand& operand) {
  return operand.kind == Operand::Kind::Element &&
         std::ranges::any_of(block_of(operand.view.storage).fusion.users, [&](const Pending* group) {
           return !group->has_product() && group->writes(operand.view.storage);
         });
}

// The instructions of an operation at one place.
size_t traced_length(kernels::Launcher& launcher, const kernels::Views& outputs,
                     const kernels::Expression& expression, const kernels::Reduction* reduction) {
  kernels::Launch unsent(launcher, "rehearsal");
  const auto evaluate = [&](const kernels::Expression& part, const lang::Values& handed) {
    kernels::Streams streams;
    const kernels::BoundOperands operands(unsent, part.operands, streams);
    lang::Values walked;
    for (const kernels::Stream& stream : streams)
      walked.push_back(stream.in_memory() ? stream.bound.buffer.load(0) : lang::u32(0));
    return part.function.call(operands.arguments(walked, handed));
  };
  const lang::Program program = lang::trace(launcher.target(), 1, 0, [&] {
    lang::Values results = evaluate(expression, {});
    if (reduction != nullptr) {
      const kernels::Reducer& reducer = reduction->reducer;
      results = evaluate(reduction->finish,
                         reducer.result(reducer.combine(reducer.identity(), reducer.lift(results))));
    }
    for (size_t i = 0; i < outputs.size(); ++i) math::cast(results.at(i), outputs[i].dtype);
  });
  const auto is_arithmetic = [](const lang::Node& node) {
    return node.op >= lang::Op::Add && node.op <= lang::Op::Convert;
  };
  return std::ranges::count_if(program.nodes, is_arithmetic);
}

}  // namespace

Fusion::Fusion(kernels::Launcher& launcher, Failures& failures, std::function<void(Block*)> recycle)
    : launcher_(launcher), failures_(failures), recycle_(std::move(recycle)) {
  forget();
}

void Fusion::forget() {
  is_bounded_ = word_in("ANYGPU_FUSION") != "unbounded";
  enabled_ = !is_bounded_ || is_on("ANYGPU_FUSION", true);
  fused_.clear();
  sightings_.clear();
  forget_schedules();
}

// Whatever a launch could refuse must be refused now, while the operator can still hand its call to the CPU.
bool Fusion::can_defer(const Dims& shape, const kernels::Views& outputs,
                       const kernels::Expression& expression) const {
  const bool has_float64 = launcher_.target().has(lang::kFloat64);
  const auto is_usable = [&](lang::DType dtype) {
    return has_float64 || real_type(value_type(dtype)) != lang::Type::F64;
  };
  const auto is_ours = [&](const View& view) {
    return is_private_to(launcher_, view) && is_usable(view.dtype);
  };
  const auto is_plain = [&](const Operand& operand) {
    return operand.kind != Operand::Kind::Table && operand.kind != Operand::Kind::OutputTable &&
           is_usable(operand.as) && (operand.view.storage == nullptr || is_ours(operand.view));
  };
  const int64_t places = kernels::product(shape);
  return enabled_ && running_ == nullptr && !outputs.empty() && shape.size() <= 6 && places > 0 &&
         places <= INT32_MAX && expression.operands.size() <= 16 && !expression.function.is_lengthy() &&
         std::ranges::all_of(outputs, is_ours) && std::ranges::all_of(expression.operands, is_plain);
}

// Traces each new kind of operation once, so that one that cannot be traced fails in its own call.
size_t Fusion::rehearse(const kernels::Views& outputs, const kernels::Expression& expression,
                        const kernels::Reduction* reduction) {
  kernels::Signature kind("rehearsal", launcher_.target().features, outputs.size());
  const auto add = [&](const kernels::Expression& part) {
    part.function.identify(kind);
    kind.add(part.operands.size());
    for (const Operand& operand : part.operands) kind.add(operand.form());
  };
  add(expression);
  for (const View& output : outputs) kind.add(output.dtype);
  if (reduction != nullptr) add(reduction->finish), kind.add(reduction->reducer);
  return rehearsed_.recall(kind, [&] { return traced_length(launcher_, outputs, expression, reduction); });
}

bool Fusion::defer(const Dims& shape, const kernels::Views& outputs, const kernels::Expression& expression) {
  if (!can_defer(shape, outputs, expression) ||
      !std::ranges::all_of(outputs, [&](const View& output) { return is_injective(shape, output.strides); }))
    return false;
  const size_t code = rehearse(outputs, expression);
  Pending& group = window_.emplace_back(shape, outputs, expression, current_caller());
  group.order = ++order_;
  // One that can report a fault must run even if nothing keeps its result.
  const bool may_fault = std::ranges::count(expression.operands, Operand::Kind::Fault, &Operand::kind) > 0;
  group.code = may_fault ? kLongestEpilogue + 1 : code;
  // A group that nothing waits for can move to the end of the window, and so into the new one.
  for (Pending* earlier : neighbours(group, false)) {
    if (!neighbours(*earlier, true).empty() ||
        (earlier->has_product() && earlier->code + group.code > kLongestEpilogue))
      continue;
    const auto uses = earlier->uses();
    if (!group.absorb(*earlier, launcher_.target())) continue;
    group.code += earlier->code;
    detach(*earlier, uses);
    window_.erase(earlier->place);
  }
  group.has_recurred = group.has_product() && has_recurred(group);
  enter(group);
  return true;
}

// A reduction waits only in the hope that its input is a temporary, and will be freed.
bool Fusion::defer(const kernels::Reduction& reduction) {
  if (window_.empty() || !can_defer(reduction.shape, reduction.outputs, reduction.element) ||
      !can_defer(reduction.shape, reduction.outputs, reduction.finish) ||
      std::ranges::none_of(reduction.element.operands, is_pending))
    return false;
  rehearse(reduction.outputs, reduction.element, &reduction);
  Pending& group = window_.emplace_back(reduction, current_caller());
  group.order = ++order_;
  enter(group);
  return true;
}

bool Fusion::defer(const kernels::RowProgram& rows) {
  const auto is_ours = [&](const kernels::RowStatistic& one) { return is_private_to(launcher_, one.output); };
  if (window_.empty() || running_ != nullptr || std::ranges::none_of(rows.operands, is_pending) ||
      !can_defer(rows.shape, rows.outputs, {rows.element, rows.operands}) ||
      !std::ranges::all_of(rows.statistics, is_ours) || !kernels::is_one_launch(launcher_.target(), rows))
    return false;
  Pending& group = window_.emplace_back(rows, current_caller());
  group.order = ++order_;
  enter(group);
  return true;
}

// On the web, a kernel for each epilogue would cost more than it saves.
bool Fusion::defer(const kernels::Contraction& product) {
  if (is_bounded_ && !is_repeatable_ && kernels::product(product.shape) < kFewestTerms) return false;
  const Dims shape = kernels::without_axes(product.shape, product.depth);
  const auto is_ours = [&](const Operand& part) {
    return part.view.storage == nullptr || is_private_to(launcher_, part.view);
  };
  const auto is_plain = [&](const kernels::Factor& factor) {
    return size_of(value_type(factor.view.dtype)) == 4 &&
           (factor.decoder == nullptr ? is_private_to(launcher_, factor.view)
                                      : &factor == &product.right &&
                                            std::ranges::all_of(factor.decoder->element.operands, is_ours));
  };
  Dims moving;
  std::ranges::copy_if(shape, std::back_inserter(moving), [](int64_t size) { return size > 1; });
  if (!can_defer(moving, {product.output}, product.finish) || launcher_.target().is_web ||
      !is_plain(product.left) || !is_plain(product.right) || !is_injective(shape, product.output.strides))
    return false;
  const kernels::ProductSchedule& schedule =
      schedules_.recall(kernels::Signature("schedule", product), [&] { return launcher_.schedule(product); });
  if (!kernels::takes_epilogue(product, schedule)) return false;
  Pending& group = window_.emplace_back(product, schedule, current_caller());
  group.order = ++order_;
  enter(group);
  return true;
}

// An epilogue joins its product at first sight, and runs apart until it has a kernel. If it joined later, the
// chains around it would then be cut in other places, and a step would wait for their kernels.
bool Fusion::has_recurred(const Group& product) {
  if (sightings_.size() >= kMostSightings) sightings_.clear();
  int& seen = sightings_[product.digest()];
  seen = std::min(seen + 1, kEpilogueRecurrences);
  return seen == kEpilogueRecurrences;
}

void Fusion::enter(Pending& group) {
  group.place = std::prev(window_.end());
  group.turn = batch_depth_ > 0 ? turn_ + 1 : ++turn_;
  group.launches = launches_;
  attach(group);
  const auto is_crowded = [](const Use& use) {
    return block_of(use.storage).fusion.users.size() > kMostSharers;
  };
  while (std::ranges::any_of(group.uses(), is_crowded)) run_oldest();
  run_stale();
}

void Fusion::end_batch() {
  if (--batch_depth_ > 0) return;
  ++turn_;
  run_stale();
}

void Fusion::attach(Pending& group) {
  for (const Use& use : group.uses()) {
    auto& users = block_of(use.storage).fusion.users;
    if (std::ranges::find(users, &group) == users.end()) users.push_back(&group);
  }
}

void Fusion::detach(Pending& group, std::span<const Use> uses) {
  for (const Use& use : uses) block_of(use.storage).fusion.users.remove(&group);
}

SmallVector<Pending*, 4> Fusion::neighbours(const Pending& group, bool later) const {
  SmallVector<Pending*, 4> found;
  for (const Use& use : group.uses()) {
    for (Pending* other : block_of(use.storage).fusion.users) {
      if (other != &group && (other->order > group.order) == later && other->conflicts_with(use) &&
          std::ranges::find(found, other) == found.end())
        found.push_back(other);
    }
  }
  return found;
}

void Fusion::free(Block* block) {
  if (block->fusion.users.empty()) return recycle_(block);
  block->fusion.is_freed = true;
  if (running_ != nullptr) return;
  // Its writer may have other results, and be spliced only now that the last of them is freed.
  const auto writer =
      std::ranges::find_if(block->fusion.users, [&](const Pending* group) { return group->writes(block); });
  if (writer == block->fusion.users.end()) return;
  Pending& group = **writer;
  try_release(block);
  try_splice(group);
}

bool Fusion::try_release(Block* block) {
  if (!block->fusion.is_freed || block->fusion.users.size() != 1 ||
      !block->fusion.users[0]->release(block, block->bytes))
    return false;
  block->fusion.users = {};
  recycle_(block);
  return true;
}

void Fusion::try_splice(Pending& writer) {
  SmallVector<Block*, 4> results;
  for (const Use& use : writer.uses()) {
    Block& block = block_of(use.storage);
    if (use.writes && (!block.fusion.is_freed || block.fusion.users.size() != 2)) return;
    if (use.writes && std::ranges::find(results, &block) == results.end()) results.push_back(&block);
  }
  const auto readers = neighbours(writer, true);
  if (results.empty() || readers.size() != 1) return;
  Pending& reader = *readers[0];
  const auto is_read = [&](const Block* block) {
    return std::ranges::find(block->fusion.users, &reader) != block->fusion.users.end();
  };
  const auto uses = writer.uses();
  if (!std::ranges::all_of(results, is_read) || !reader.splice(writer, launcher_.target())) return;
  reader.code += writer.code;
  detach(writer, uses);
  window_.erase(writer.place);
  attach(reader);
  for (Block* block : results) {
    if (!try_release(block)) throw std::logic_error("a spliced result is still in memory");
  }
}

void Fusion::make_way(std::span<const Use> uses, bool overtakes) {
  if (window_.empty() || running_ != nullptr) return;
  uint64_t last = 0;
  for (const Use& use : uses) {
    for (const Pending* group : block_of(use.storage).fusion.users)
      last = group->conflicts_with(use) ? std::max(last, group->order) : last;
  }
  launches_ += overtakes ? 1 : 0;
  while (!window_.empty() &&
         (window_.front().order <= last || launches_ - window_.front().launches > kMostOvertaken))
    run_oldest();
}

void Fusion::flush() {
  while (!window_.empty() && running_ == nullptr) run_oldest();
}

void Fusion::run_stale() {
  while (window_.size() > kMostGroups) run_oldest();
  if (batch_depth_ > 0 || window_.size() <= kPatience) return;
  auto group = window_.rbegin();
  for (size_t turns = 1; turns <= kPatience;) {
    const uint64_t turn = group->turn;
    if (++group == window_.rend()) return;
    turns += group->turn != turn ? 1 : 0;
  }
  for (const uint64_t last = group->order; !window_.empty() && window_.front().order <= last;) run_oldest();
}

void Fusion::run_oldest() {
  Pending& group = window_.front();
  running_ = &group;
  runner_.store(std::this_thread::get_id(), std::memory_order_relaxed);
  const auto is_needed = [](const Storage* storage) {
    return !block_of(storage).fusion.is_freed || block_of(storage).fusion.users.size() > 1;
  };
  const auto has_kernel = [&] {
    return launcher_.has_kernels(
        [&](kernels::Launcher& to) { group.run(to, is_needed, [](const kernels::Chain&) { return true; }); });
  };
  // A chain that is refused a kernel now may get one later.
  const auto run = [&](kernels::Launcher& launcher) {
    bool is_refused = false;
    group.run(launcher, is_needed, [&](const kernels::Chain& chain) {
      if (!is_bounded_ || is_repeatable_) return true;
      // Apart, a chain would need the memory that was kept from its temporaries.
      if (lazy_memory::is_on && !group.has_product()) return true;
      is_refused = group.has_product() ? !group.has_recurred || !has_kernel() : !may_fuse(chain, has_kernel);
      return !is_refused;
    });
    return !is_refused;
  };
  try {
    launcher_.plan(group.signature(is_needed), std::cref(run));
  } catch (const std::exception&) {
    failures_.spoil(group.uses(), std::current_exception());
  }
  running_ = nullptr;
  runner_.store({}, std::memory_order_relaxed);
  SmallVector<Block*, 6> finished;
  for (const Use& use : group.uses()) {
    Block& block = block_of(use.storage);
    if (block.fusion.is_freed && block.fusion.users == SmallVector<Pending*, 3>{&group})
      finished.push_back(&block);
    block.fusion.users.remove(&group);
  }
  window_.pop_front();
  for (Block* block : finished) recycle_(block);
}

bool Fusion::may_fuse(const kernels::Chain& chain, const std::function<bool()>& has_kernel) {
  const uint64_t digest = chain.signature().digest();
  if (fused_.contains(digest)) return true;
  if (fused_.size() >= kMostSightings) fused_.clear();
  if (sightings_.size() >= kMostSightings) sightings_.clear();
  if (fused_.size() >= kEagerChains && (++sightings_[digest] < kRecurrences || !has_kernel())) return false;
  fused_.insert(digest);
  return true;
}

}  // namespace anygpu::queue
