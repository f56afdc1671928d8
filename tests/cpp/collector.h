#pragma once

#include "kernels/operand.h"
#include "lang/printers.h"

namespace anygpu {

// A launcher that keeps what it is given instead of running it.
class Collector final : public kernels::Launcher {
 public:
  struct Record {
    std::string key;
    lang::Program program;
    uint32_t groups;
    lang::Bindings bindings;  // one for each operand
  };

  explicit Collector(const lang::Target& target = {}) : target_(target) {}

  const lang::Target& target() const override { return target_; }
  std::shared_ptr<kernels::Storage> scratch(uint64_t) override {
    return std::make_shared<kernels::Storage>(kernels::Storage{this});
  }
  kernels::Operand fault(const std::string&, bool) override { return {}; }

  void launch(const kernels::Launch& launch) override {
    lang::Bindings bindings;
    for (const auto& [slot, storage] : launch.buffers()) bindings.emplace(slot, bindings.size());
    records.push_back({std::string(launch.key().bytes()), launch.trace(), launch.groups(), bindings});
  }

  std::vector<Record> records;

 private:
  lang::Target target_;
};

}  // namespace anygpu
