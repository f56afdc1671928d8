#include "queue/faults.h"

#include <thread>

namespace anygpu::queue {
namespace {

constexpr size_t kMostSlots = 64, kMostMessages = 1024;

struct Status {
  uint32_t code, size;
  int64_t index;
};
static_assert(sizeof(Status) == Faults::kStatusBytes);

Status& status_in(const Block* block) { return *reinterpret_cast<Status*>(block->mapped()); }

}  // namespace

uint64_t (*Faults::caller)() = []() -> uint64_t {
  return std::hash<std::thread::id>()(std::this_thread::get_id());
};

Faults::Slot& Faults::own_slot() {
  auto slot = std::ranges::find(slots_, caller(), &Slot::caller);
  if (slot == slots_.end() && slots_.size() < kMostSlots) {
    Block* status = allocate_();
    status_in(status) = {};
    status->faults.slot = static_cast<int>(slots_.size());
    slot = slots_.insert(slot, {status, caller()});
  } else if (slot == slots_.end()) {
    // The thread that has been quiet longest has most likely ended. Its readers can still hear of its fault.
    finish_();
    for (Slot& other : slots_) collect(other);
    slot = std::ranges::min_element(
        slots_, {}, [](const Slot& one) { return std::pair(one.unreported.has_value(), one.last_use); });
    *slot = {.status = slot->status, .caller = caller(), .cleared = latest_};
  }
  slot->last_use = ++clock_;
  return *slot;
}

kernels::Operand Faults::operand(const std::string& message, bool is_index, bool may_forget,
                                 bool is_captured) {
  auto known = places_.find(message);
  if (known == places_.end()) {
    if (places_.size() >= kMostMessages && may_forget && !is_captured) forget_messages();
    if (spare_places_.empty()) {
      spare_places_.push_back(messages_.size());
      messages_.emplace_back();
    }
    known = places_.emplace(message, spare_places_.back()).first;
    spare_places_.pop_back();
    messages_[known->second] = {message, is_index};
  }
  messages_[known->second].is_captured |= is_captured;
  messages_[known->second].last_use = ++clock_;
  return kernels::Operand::fault({.storage = &status(), .end = kStatusBytes / 4}, known->second + 1);
}

// Frees the codes of the older half, once no kernel can report them.
void Faults::forget_messages() {
  finish_();
  for (Slot& slot : slots_) collect(slot);
  std::vector<uint64_t> uses;
  for (const auto& [text, place] : places_) uses.push_back(messages_[place].last_use);
  std::ranges::sort(uses);
  std::erase_if(places_, [&](const auto& entry) {
    const Message& message = messages_[entry.second];
    const bool is_old = !message.is_captured && message.last_use < uses[uses.size() / 2];
    if (is_old) spare_places_.push_back(entry.second);
    return is_old;
  });
}

std::vector<std::string> Faults::messages() const {
  std::vector<std::string> texts;
  for (const Message& message : messages_) texts.push_back(message.text);
  return texts;
}

void Faults::adopt(LaunchRecord& record) {
  for (auto& [slot, storage] : record.buffers) {
    if (block_of(storage).faults.slot < 0) continue;
    const Storage* const own = &status();
    for (Use& use : record.uses) use.storage = use.storage == storage ? own : use.storage;
    storage = own;
  }
}

Suspicion Faults::of_caller() const {
  const auto slot = std::ranges::find(slots_, caller(), &Slot::caller);
  return slot == slots_.end() ? Suspicion() : Suspicion{uint64_t{1} << (slot - slots_.begin()), latest_};
}

uint64_t Faults::open_slots(const Suspicion& suspicion) const {
  uint64_t open = 0;
  for (size_t i = 0; i < slots_.size() && suspicion.slots >> i != 0; ++i)
    open |= uint64_t{suspicion.launch > slots_[i].cleared} << i;
  return open & suspicion.slots;
}

void Faults::follow(std::span<const kernels::Use> uses) {
  Suspicion joint;
  for (const kernels::Use& use : uses) {
    const Block& block = block_of(use.storage);
    if (const uint64_t open = open_slots(block.faults.suspicion); open != 0)
      joint = {joint.slots | open, std::max(joint.launch, block.faults.suspicion.launch)};
    if (block.faults.slot >= 0) joint = {joint.slots | uint64_t{1} << block.faults.slot, ++latest_};
  }
  for (const kernels::Use& use : uses) {
    if (use.writes && block_of(use.storage).faults.slot < 0) block_of(use.storage).faults.suspicion = joint;
  }
}

void Faults::collect(Slot& slot) {
  if (status_in(slot.status).code == 0) return;
  finish_();  // kernels that are still to run could report the same again
  const Status status = std::exchange(status_in(slot.status), {});
  const Message& message = messages_.at(status.code - 1);
  std::string text = message.text;
  for (const auto& [field, number] :
       {std::pair<std::string_view, int64_t>("{index}", status.index), {"{size}", status.size}}) {
    if (const size_t at = text.find(field); at != std::string::npos)
      text.replace(at, field.size(), std::to_string(number));
  }
  if (!slot.unreported) slot.unreported.emplace(text, message.is_index);
}

void Faults::raise(uint64_t done, const Suspicion& read) {
  const uint64_t suspects = open_slots(read), asker = caller();
  for (size_t i = 0; i < slots_.size(); ++i) {
    Slot& slot = slots_[i];
    const bool is_own = slot.caller == asker;
    if (!is_own && (suspects >> i & 1) == 0) continue;
    collect(slot);
    std::optional<Fault> fault = std::exchange(slot.unreported, {});
    slot.cleared = std::max(slot.cleared, fault ? latest_ : done);
    if (fault && !is_own) slot.owed = fault;
    if (is_own && slot.owed) fault = std::exchange(slot.owed, {});
    if (fault) throw Fault(fault.value());
  }
}

}  // namespace anygpu::queue
