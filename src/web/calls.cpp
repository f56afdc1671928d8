#include "web/calls.h"

#include "kernels/attention/attention.h"
#include "web/host.h"
#include "web/queue.h"

// What the module exports. A function that can fail returns its error's text, or else null.
namespace anygpu::web {
namespace {

Queue* the_queue = nullptr;
std::array<double, kMostArguments> arguments;

const char* text(std::string kept) {
  static std::string latest;
  return (latest = std::move(kept)).c_str();
}

const char* attempt(const auto& action) {
  try {
    return action(), nullptr;
  } catch (const std::exception& error) {
    return text(error.what());
  }
}

}  // namespace

// Nothing, a number, or a block's elements.
ops::Array Reader::array() {
  const auto kind = read<int>();
  if (kind == 0) return {};
  const auto dtype = read<lang::DType>();
  if (kind == 1) return {read<double>(), dtype};
  const auto* block = std::bit_cast<const Block*>(read<uintptr_t>());
  return {block, dtype, read<int64_t>(), read<kernels::Dims>(), read<kernels::Dims>()};
}

ANYGPU_EXPORT(open)
const Block* open_queue(uint32_t buffers, uint32_t shared_bytes, double max_allocation,
                        uint32_t least_subgroup, uint32_t largest_subgroup) {
  the_queue = new Queue({.max_buffers = buffers,
                         .shared_bytes = shared_bytes,
                         .subgroup_size = least_subgroup,
                         .largest_subgroup = largest_subgroup},
                        static_cast<uint64_t>(max_allocation));
  return &the_queue->status();
}

// Later kernels take these features, beside vectors.
ANYGPU_EXPORT(use) void use_features(uint32_t features) { the_queue->use(features | lang::kVectors); }

ANYGPU_EXPORT(can_attend) bool has_attention(uint32_t features) {
  return kernels::can_attend(the_queue->target(), features);
}

// A line of the operators' names, one of the formulas' names, and one of the constants as NAME=NUMBER.
ANYGPU_EXPORT(names) const char* list_names() {
  std::string all;
  for (const Operator& one : operators()) all += one.name + std::string(" ");
  all += '\n';
  for (const auto& [name, function] : formulas()) all += name + std::string(" ");
  all += '\n';
  for (const auto& [name, number] : constants()) all += name + ("=" + std::to_string(number)) + " ";
  return text(all);
}

ANYGPU_EXPORT(arguments) double* argument_space() { return arguments.data(); }

ANYGPU_EXPORT(call) const char* call_operator(uint32_t number) {
  Reader reader(arguments.data());
  return attempt([&] { operators()[number].run(reader); });
}

// The block becomes the first argument.
ANYGPU_EXPORT(allocate) const char* allocate_block(double bytes) {
  return attempt([&] {
    arguments[0] =
        static_cast<double>(std::bit_cast<uintptr_t>(the_queue->allocate(static_cast<uint64_t>(bytes))));
  });
}

ANYGPU_EXPORT(release) const char* release_block(Block* block) {
  return attempt([&] { the_queue->fusion().free(block); });
}
ANYGPU_EXPORT(flush) const char* flush_queue(const Block* read) {
  return attempt([&] { the_queue->flush(read); });
}
ANYGPU_EXPORT(hold) void hold_operations() { the_queue->fusion().begin_batch(); }
ANYGPU_EXPORT(let_go) void let_operations_go() { the_queue->fusion().end_batch(); }
ANYGPU_EXPORT(fault) const char* fault_message(uint32_t code) { return the_queue->message(code).c_str(); }

}  // namespace anygpu::web
