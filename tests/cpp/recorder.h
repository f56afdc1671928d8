#pragma once

#include "kernels/launch.h"

namespace anygpu {

// A launcher that keeps what it is given instead of running it.
class Recorder final : public kernels::Launcher {
 public:
  struct Record {
    std::string key;
    lang::Program program;
    std::vector<uint32_t> parameters;
    uint32_t groups;
    size_t bindings;
  };

  explicit Recorder(const lang::Target& target = {}) : target_(target) {}

  const lang::Target& target() const override { return target_; }
  std::shared_ptr<kernels::Storage> scratch(uint64_t) override {
    return std::make_shared<kernels::Storage>(kernels::Storage{this});
  }

  void launch(kernels::Launch& launch) override {
    records.push_back({std::string(launch.key()),
                       launch.trace(),
                       {launch.parameters().begin(), launch.parameters().end()},
                       launch.groups(),
                       launch.bindings().size()});
  }

  std::vector<Record> records;

 private:
  lang::Target target_;
};

}  // namespace anygpu
