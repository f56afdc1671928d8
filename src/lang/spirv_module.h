#pragma once

#include <spirv/unified1/spirv.hpp>

#include "lang/ir.h"

namespace anygpu::lang {

// From SPV_KHR_cooperative_matrix and SPV_KHR_bfloat16, which older headers lack.
namespace khr {
constexpr auto kMatrix = spv::Capability(6022), kBfloatType = spv::Capability(5116),
               kBfloatMatrix = spv::Capability(5118);
constexpr auto kMatrixType = spv::Op(4456), kMatrixLoad = spv::Op(4457), kMatrixStore = spv::Op(4458),
               kMatrixMultiplyAdd = spv::Op(4459);
constexpr uint32_t kBfloatEncoding = 0;
}  // namespace khr

// From SPV_VALVE_mixed_float_dot_product.
namespace valve {
constexpr auto kHalfDot = spv::Capability(6912), kBfloatDot = spv::Capability(6914);
constexpr auto kDot = spv::Op(6916);
}  // namespace valve

using Words = std::vector<uint32_t>;

// The sections of a SPIR-V module with one compute entry point, each type and constant declared once.
class SpirvModule {
 public:
  using Id = uint32_t;

  Id fresh() { return next_++; }
  void require(spv::Capability capability) { capabilities_.insert(capability); }
  void extension(const char* name) { extensions_.insert(name); }
  void execution_mode(spv::ExecutionMode mode, const Words& operands) { modes_.insert({mode, operands}); }
  void decorate(Id id, spv::Decoration decoration, const Words& operands = {});
  void decorate_member(Id block, uint32_t member, spv::Decoration decoration);

  Id type(spv::Op op, const Words& operands = {});
  Id type(Type scalar, uint32_t width = 1);
  Id pointer(spv::StorageClass storage, Id pointee);
  Id block(const Words& words_of_members);
  Id constant(Type scalar, uint64_t bits);
  Id zero(Id matrix_type);
  Id undefined(Id type) { return value(spv::OpUndef, type, {}); }
  Id global(spv::StorageClass storage, Id pointee);
  Id builtin(spv::BuiltIn which, uint32_t width);

  // Instructions of the entry point, with and without a result.
  Id value(spv::Op op, Id result_type, const Words& operands);
  Id standard(uint32_t function, Id result_type, const Words& operands);
  void statement(spv::Op op, const Words& operands = {});

  Words finish();

 private:
  static constexpr Id kMain = 1, kStandardLibrary = 2;

  Id next_ = 3;
  std::set<spv::Capability> capabilities_;
  std::set<std::pair<spv::ExecutionMode, Words>> modes_;
  std::set<std::string> extensions_;
  std::map<Words, Id> declared_;
  std::map<spv::BuiltIn, Id> builtins_;
  Words interface_, decorations_, declarations_, code_;
};

}  // namespace anygpu::lang
