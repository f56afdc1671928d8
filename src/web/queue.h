#pragma once

#include "queue/fusion.h"

namespace anygpu::web {

using queue::Block;

// Fuses operations and turns them into WGSL for the host. WebGPU orders commands and guards memory itself,
// and nothing here may wait, so this is all that is left of queue::Queue.
class Queue final : public kernels::Launcher {
 public:
  Queue(const lang::Target& target, uint64_t max_allocation);

  const lang::Target& target() const override { return target_; }
  std::shared_ptr<kernels::Storage> scratch(uint64_t bytes) override;
  void launch(const kernels::Launch& launch) override;
  kernels::Operand fault(const std::string& message, bool is_index) override;
  bool defer(const kernels::Dims& shape, const kernels::Views& outputs,
             const kernels::Expression& expression) override {
    return fusion_.defer(shape, outputs, expression);
  }
  bool defer(const kernels::Reduction& reduction) override { return fusion_.defer(reduction); }
  bool defer(const kernels::RowProgram& rows) override { return fusion_.defer(rows); }

  void use(uint32_t features) { fusion_.flush(), target_.features = features; }
  Block* allocate(uint64_t bytes);
  queue::Fusion& fusion() { return fusion_; }
  // Launches what is held back, and throws if `read` could not be computed.
  void flush(const Block* read);
  // Where kernels report bad data, by a code for `message`.
  const Block& status() const { return *status_; }
  const std::string& message(uint32_t code) const { return messages_.at(code - 1); }

 private:
  lang::Target target_;
  uint64_t max_allocation_;
  queue::Failures failures_;
  queue::Fusion fusion_;
  Block* status_;
  std::unordered_map<std::string, uint32_t> kernels_;
  std::vector<std::string> messages_;
};

}  // namespace anygpu::web
