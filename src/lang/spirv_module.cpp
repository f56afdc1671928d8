#include "lang/spirv_module.h"

namespace anygpu::lang {
namespace {

using Id = SpirvModule::Id;

// Under MSVC an enum is signed, and does not narrow to a word by itself.
template <class Enum>
uint32_t word(Enum value) {
  return static_cast<uint32_t>(value);
}

Words operator+(Words a, const Words& b) {
  a.insert(a.end(), b.begin(), b.end());
  return a;
}

void append(Words& section, spv::Op op, const Words& operands) {
  section.push_back(static_cast<uint32_t>(operands.size() + 1) << spv::WordCountShift | op);
  section.insert(section.end(), operands.begin(), operands.end());
}

Words text(std::string_view string) {
  Words words(string.size() / 4 + 1);
  std::memcpy(words.data(), string.data(), string.size());
  return words;
}

}  // namespace

void SpirvModule::decorate(Id id, spv::Decoration decoration, const Words& operands) {
  append(decorations_, spv::OpDecorate, Words{id, word(decoration)} + operands);
}

void SpirvModule::decorate_member(Id block, uint32_t member, spv::Decoration decoration) {
  append(decorations_, spv::OpMemberDecorate, {block, member, word(decoration)});
}

Id SpirvModule::type(spv::Op op, const Words& operands) {
  Id& id = declared_[Words{word(op)} + operands];
  if (id == 0) append(declarations_, op, Words{id = fresh()} + operands);
  return id;
}

Id SpirvModule::type(Type scalar, uint32_t width) {
  if (width > 1) return type(spv::OpTypeVector, {type(scalar), width});
  if (scalar == Type::Void) return type(spv::OpTypeVoid);
  if (scalar == Type::Bool) return type(spv::OpTypeBool);
  if (is_wide(scalar)) require(is_float(scalar) ? spv::CapabilityFloat64 : spv::CapabilityInt64);
  const uint32_t bits = 8 * size_of(scalar);
  return is_float(scalar) ? type(spv::OpTypeFloat, {bits})
                          : type(spv::OpTypeInt, {bits, is_signed(scalar) ? 1U : 0U});
}

Id SpirvModule::pointer(spv::StorageClass storage, Id pointee) {
  return type(spv::OpTypePointer, {word(storage), pointee});
}

Id SpirvModule::block(const Words& words_of_members) {
  const Id id = fresh();
  append(declarations_, spv::OpTypeStruct, Words{id} + words_of_members);
  decorate(id, spv::DecorationBlock);
  for (uint32_t i = 0; i < words_of_members.size(); ++i) {
    append(decorations_, spv::OpMemberDecorate, {id, i, spv::DecorationOffset, 4 * i});
  }
  return id;
}

Id SpirvModule::constant(Type scalar, uint64_t bits) {
  const Id type_id = type(scalar);
  Words operands = {static_cast<uint32_t>(bits), static_cast<uint32_t>(bits >> 32)};
  operands.resize(scalar == Type::Bool ? 0 : size_of(scalar) / 4);
  const spv::Op truth = bits != 0 ? spv::OpConstantTrue : spv::OpConstantFalse;
  const spv::Op op = scalar == Type::Bool ? truth : spv::OpConstant;
  Id& id = declared_[Words{word(op), type_id} + operands];
  if (id == 0) append(declarations_, op, Words{type_id, id = fresh()} + operands);
  return id;
}

Id SpirvModule::zero(Id matrix_type) {
  const Id element = constant(Type::F32, 0), id = fresh();
  append(declarations_, spv::OpConstantComposite, {matrix_type, id, element});
  return id;
}

Id SpirvModule::global(spv::StorageClass storage, Id pointee) {
  const Id id = fresh();
  append(declarations_, spv::OpVariable, {pointer(storage, pointee), id, word(storage)});
  interface_.push_back(id);
  return id;
}

Id SpirvModule::builtin(spv::BuiltIn which, uint32_t width) {
  const Id type_id = type(Type::U32, width);
  Id& id = builtins_[which];
  if (id == 0) decorate(id = global(spv::StorageClassInput, type_id), spv::DecorationBuiltIn, {word(which)});
  return value(spv::OpLoad, type_id, {id});
}

Id SpirvModule::value(spv::Op op, Id result_type, const Words& operands) {
  const Id id = fresh();
  append(code_, op, Words{result_type, id} + operands);
  return id;
}

Id SpirvModule::standard(uint32_t function, Id result_type, const Words& operands) {
  return value(spv::OpExtInst, result_type, Words{kStandardLibrary, function} + operands);
}

void SpirvModule::statement(spv::Op op, const Words& operands) { append(code_, op, operands); }

Words SpirvModule::finish() {
  const Id nothing = type(Type::Void), signature = type(spv::OpTypeFunction, {nothing});
  require(spv::CapabilityShader);
  require(spv::CapabilityPhysicalStorageBufferAddresses);
  constexpr uint32_t kVersion = 0x00010500;  // what Vulkan 1.2 guarantees
  Words module = {spv::MagicNumber, kVersion, 0, next_, 0};
  for (const spv::Capability capability : capabilities_)
    append(module, spv::OpCapability, {word(capability)});
  for (const std::string& name : extensions_) append(module, spv::OpExtension, text(name));
  append(module, spv::OpExtInstImport, Words{kStandardLibrary} + text("GLSL.std.450"));
  const uint32_t model = capabilities_.contains(spv::CapabilityVulkanMemoryModel) ? spv::MemoryModelVulkan
                                                                                  : spv::MemoryModelGLSL450;
  append(module, spv::OpMemoryModel, {spv::AddressingModelPhysicalStorageBuffer64, model});
  append(module, spv::OpEntryPoint, Words{spv::ExecutionModelGLCompute, kMain} + text("main") + interface_);
  for (const auto& [mode, operands] : modes_)
    append(module, spv::OpExecutionMode, Words{kMain, word(mode)} + operands);
  module = module + decorations_ + declarations_;
  append(module, spv::OpFunction, {nothing, kMain, spv::FunctionControlMaskNone, signature});
  module = module + code_;
  append(module, spv::OpReturn, {});
  append(module, spv::OpFunctionEnd, {});
  return module;
}

}  // namespace anygpu::lang
