#include "queue/recorder.h"

namespace anygpu::queue {

Recorder::Recorder(const Block& status, const Block& nothing, Reader read) : read_(std::move(read)) {
  recording_.memory[add(status, -1)].contents = std::string(status.bytes, '\0');
  states_[0].block = nullptr;
  indices_[&nothing] = 0;
}

void Recorder::begin_call(bool lenient) {
  recording_.calls.emplace_back();
  is_lenient_ = lenient;
}

void Recorder::obstruct(const std::string& reason) {
  if (!is_lenient_) throw std::runtime_error("The function cannot be exported: " + reason);
  if (recording_.obstacle.empty()) recording_.obstacle = reason;
}

int64_t Recorder::add(const Block& block, int64_t call) {
  recording_.memory.push_back({block.bytes, call});
  states_.push_back({&block});
  return indices_[&block] = std::ssize(states_) - 1;
}

int64_t Recorder::index_of(const Block& block) {
  const auto known = indices_.find(&block);
  return known != indices_.end() ? known->second : add(block, -1);
}

void Recorder::allocated(const Block& block) {
  written_elsewhere_.erase(&block);
  add(block, current_call());
}

void Recorder::allocated_elsewhere(const Block& block) { indices_.erase(&block); }

// Its index stays, for the launches that Fusion still holds.
void Recorder::freed(const Block& block) {
  if (const auto known = indices_.find(&block); known != indices_.end())
    states_[known->second].block = nullptr;
}

void Recorder::filled(const Block& block, std::string_view contents, bool is_constant) {
  recording_.memory[index_of(block)] = {block.bytes, -1, is_constant, std::string(contents)};
}

void Recorder::launched(const LaunchRecord& launch, int64_t most_groups) {
  Recording::Step step = {.parameters = {launch.parameters.begin(), launch.parameters.end()}};
  // WebGPU forbids binding a buffer twice if either binding writes, so operands share a binding.
  lang::Bindings bindings;
  for (const auto& [slot, storage] : launch.buffers) {
    const auto& block = static_cast<const Block&>(*storage);
    const int64_t index = index_of(block);
    is_disturbed_ |= written_elsewhere_.contains(&block);
    Recording::Memory& memory = recording_.memory[index];
    if (memory.call < current_call() && !memory.contents) memory.contents = read_(block);
    const size_t binding = bindings[slot] = std::ranges::find(step.bound, index) - step.bound.begin();
    if (binding == step.bound.size()) step.bound.push_back(index);
    step.parameters[slot] = step.parameters[slot + 1] = 0;
  }
  for (const kernels::Use& use : launch.uses) {
    if (!use.writes) continue;
    const int64_t index = step.written.emplace_back(index_of(static_cast<const Block&>(*use.storage)));
    states_[index].has_changed |= recording_.memory[index].contents.has_value();
  }
  const auto [known, is_new] = kernels_.try_emplace({launch.kernel, bindings});
  if (is_new) {
    std::string source = lang::print_wgsl(launch.kernel->program, bindings);
    known->second = std::ranges::find(recording_.kernels, source) - recording_.kernels.begin();
    if (known->second == std::ssize(recording_.kernels)) recording_.kernels.push_back(std::move(source));
  }
  step.kernel = known->second;
  for (int64_t first = 0; first < launch.groups; first += most_groups) {
    step.parameters[0] = first;
    step.groups = std::min(most_groups, launch.groups - first);
    step.work = launch.work / launch.groups * step.groups;
    recording_.calls.back().push_back(step);
  }
}

void Recorder::undo(const std::function<void(const Block&, std::string_view)>& write) const {
  for (size_t i = 0; i < states_.size(); ++i) {
    if (states_[i].block != nullptr && states_[i].has_changed)
      write(*states_[i].block, recording_.memory[i].contents.value());
  }
}

Recording Recorder::take() {
  if (is_disturbed_) {
    throw std::runtime_error(
        "The function cannot be exported: it uses a tensor that another thread wrote meanwhile, and only the "
        "calling thread is recorded.");
  }
  return std::move(recording_);
}

}  // namespace anygpu::queue
