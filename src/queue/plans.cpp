#include "queue/plans.h"

#include "kernels/contract/contract.h"
#include "queue/block.h"
#include "queue/memo.h"

namespace anygpu::queue {
namespace {

constexpr size_t kMostPlans = 1 << 13;

using Storages = SmallVector<const Storage*, 16>;

}  // namespace

// Takes down launches instead of making them.
class Plans::Drafter final : public kernels::Launcher {
 public:
  Drafter(Plans& plans, Plan& plan, Storages storages)
      : plans_(plans), plan_(plan), storages_(std::move(storages)) {}

  const lang::Target& target() const override { return plans_.queue_.target(); }
  const Launcher& owner() const override { return plans_.queue_; }
  using Launcher::schedule;
  kernels::ProductSchedule schedule(const kernels::Contraction& product) override {
    return plans_.queue_.schedule(product);
  }

  std::shared_ptr<Storage> scratch(uint64_t bytes) override {
    plan_.scratch_bytes.push_back(bytes);
    storages_.push_back(scratches_.emplace_back(std::make_shared<Storage>(Storage{&plans_.queue_})).get());
    return scratches_.back();
  }

  void launch(const kernels::Launch& launch) override {
    Step& step = plan_.steps.emplace_back(Step{plans_.kernels_.record_of(launch, Need::Now)});
    for (const Use& use : launch.uses()) step.used.push_back(number_of(use.storage));
    for (const auto& [slot, storage] : launch.buffers()) step.bound.push_back(number_of(storage));
  }

 private:
  uint32_t number_of(const Storage* storage) const {
    const auto found = std::ranges::find(storages_, storage);
    if (found == storages_.end()) throw std::logic_error("a signature lacks a storage of its operation");
    return found - storages_.begin();
  }

  Plans& plans_;
  Plan& plan_;
  Storages storages_;
  std::vector<std::shared_ptr<Storage>> scratches_;
};

bool Plans::Plan::does_the_same(const Plan& other) const {
  const auto without_addresses = [](LaunchRecord record) {
    for (const auto& [slot, storage] : record.buffers)
      record.parameters[slot] = record.parameters[slot + 1] = 0;
    for (Use& use : record.uses) use.storage = nullptr;
    return std::tuple(record.kernel, record.parameters, record.uses, record.groups, record.work);
  };
  return scratch_bytes == other.scratch_bytes &&
         std::ranges::equal(steps, other.steps, [&](const Step& a, const Step& b) {
           return a.used == b.used && a.bound == b.bound &&
                  without_addresses(a.record) == without_addresses(b.record);
         });
}

Plans::Plans(kernels::Launcher& queue, KernelCache& kernels, Issue issue)
    : queue_(queue), kernels_(kernels), issue_(std::move(issue)), checks_keys_(checks_keys()) {}

// What makes way for a launch comes through here too, and may clear the plans meanwhile.
void Plans::run(const kernels::Signature& signature, const kernels::Planner& planner) {
  const uint64_t digest = signature.digest();
  const auto known = plans_.find(digest);
  if (known == plans_.end()) {
    if (plans_.size() >= kMostPlans) clear();
    if (planner(queue_)) plans_.try_emplace(digest);
    return;
  }
  std::shared_ptr<Plan> plan = known->second;
  if (!plan || plan->signature != signature.bytes()) {
    plan = draft(signature, planner);
    plans_[digest] = plan;
  } else if (checks_keys_) {
    const std::shared_ptr<Plan> again = draft(signature, planner);
    if (again && !again->does_the_same(*plan))
      throw std::logic_error("two different plans share a signature");
  }
  if (plan && follow(*plan, signature)) return;
  plans_.erase(digest);
  planner(queue_);
}

std::shared_ptr<Plans::Plan> Plans::draft(const kernels::Signature& signature,
                                          const kernels::Planner& planner) {
  auto plan = std::make_shared<Plan>(Plan{std::string(signature.bytes())});
  Drafter drafter(*this, *plan, signature.storages());
  return planner(drafter) ? plan : nullptr;
}

bool Plans::follow(const Plan& plan, const kernels::Signature& signature) {
  if (!std::ranges::all_of(plan.steps, [&](const Step& step) { return kernels_.reuse(*step.record.kernel); }))
    return false;
  std::vector<std::shared_ptr<Storage>> scratches;
  try {
    for (const uint64_t bytes : plan.scratch_bytes) scratches.push_back(queue_.scratch(bytes));
  } catch (const OutOfMemory&) {
    return false;
  }
  const Storages& given = signature.storages();
  const auto storage = [&](size_t i) {
    return i < given.size() ? given[i] : scratches[i - given.size()].get();
  };
  for (const auto& [model, used, bound] : plan.steps) {
    LaunchRecord record = model;
    for (size_t i = 0; i < used.size(); ++i) record.uses[i].storage = storage(used[i]);
    for (size_t i = 0; i < bound.size(); ++i) {
      auto& [slot, memory] = record.buffers[i];
      memory = storage(bound[i]);
      kernels::expect_owner(queue_, *memory);
    }
    issue_(record);
  }
  return true;
}

}  // namespace anygpu::queue
