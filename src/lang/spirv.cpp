#include <spirv/unified1/GLSL.std.450.h>

#include "lang/group.h"
#include "lang/printers.h"
#include "lang/spirv_module.h"

namespace anygpu::lang {
namespace {

using namespace spv;

// The instruction for an operand's kind of type.
template <class Instruction>
Instruction by_kind(Type type, Instruction floating, Instruction with_sign, Instruction without_sign) {
  if (is_float(type)) return floating;
  return is_signed(type) ? with_sign : without_sign;
}

class Printer {
 public:
  Printer(const Program& program, const Target& target)
      : program_(program),
        target_(target),
        shares_buffers_(std::ranges::any_of(program.nodes, [](const Node& node) {
          return node.op == lang::Op::Barrier && node.literal != 0;
        })) {}

  Words print() {
    module_.execution_mode(ExecutionModeLocalSize, {program_.group_size, 1, 1});
    if (program_.matrices != 0) module_.require(CapabilityVulkanMemoryModel);
    begin_block(module_.fresh());
    declare_storage();
    number_threads();
    ids_.resize(program_.nodes.size());
    for (size_t i = 1; i < ids_.size(); ++i) ids_[i] = print(program_.nodes[i]);
    declare_float_controls();
    return module_.finish();
  }

 private:
  // An open If or Loop: where control goes next, and where it ends.
  struct Construct {
    Id header, next, merge;
  };

  Id word_type(uint32_t width = 1) { return module_.type(Type::U32, width); }
  Id word(uint32_t number) { return module_.constant(Type::U32, number); }
  Id arg(const Node& node, int i) const { return ids_[node.args[i]]; }
  Type arg_type(const Node& node) const { return program_.nodes[node.args[0]].type; }
  StorageClass parameter_storage() const {
    return program_.parameters > target_.inline_parameters ? StorageClassUniform : StorageClassPushConstant;
  }

  Words args(const Node& node) const {
    Words ids;
    for (const NodeId id : node.args) {
      if (id != kNoNode) ids.push_back(ids_[id]);
    }
    return ids;
  }

  void float_control(Capability capability, ExecutionMode mode, uint32_t widths) {
    for (const uint32_t bits : {16, 32, 64}) {
      if ((widths & bits) == 0) continue;
      module_.require(capability);
      module_.execution_mode(mode, {bits});
    }
  }

  // They are the same whichever types a kernel uses, because drivers let one width's controls reach
  // another's: a fused kernel would otherwise keep subnormals that its parts flush.
  void declare_float_controls() {
    const FloatControls& floats = target_.floats;
    float_control(CapabilitySignedZeroInfNanPreserve, ExecutionModeSignedZeroInfNanPreserve,
                  floats.keeps_specials);
    float_control(CapabilityDenormPreserve, ExecutionModeDenormPreserve, floats.keeps_subnormals);
    float_control(CapabilityRoundingModeRTE, ExecutionModeRoundingModeRTE, floats.rounds_to_even);
  }

  // Drivers compile narrower than their SubgroupSize says, but they count their subgroups right. Nor need a
  // subgroup hold neighbouring invocations, so threads are numbered subgroup by subgroup.
  void number_threads() {
    if (!program_.has_subgroups) {
      thread_ = module_.builtin(BuiltInLocalInvocationIndex, 1);
      return;
    }
    module_.require(CapabilityGroupNonUniform);
    subgroup_size_ =
        program_.matrices != 0
            ? word(target_.subgroup_size)
            : module_.value(OpUDiv, word_type(),
                            {word(program_.group_size), module_.builtin(BuiltInNumSubgroups, 1)});
    const Id first =
        module_.value(OpIMul, word_type(), {module_.builtin(BuiltInSubgroupId, 1), subgroup_size_});
    thread_ =
        module_.value(OpIAdd, word_type(), {first, module_.builtin(BuiltInSubgroupLocalInvocationId, 1)});
  }

  void declare_storage() {
    parameters_ = module_.global(parameter_storage(), module_.block(Words(program_.parameters, word_type())));
    if (parameter_storage() == StorageClassUniform) {
      module_.decorate(parameters_, DecorationDescriptorSet, {0});
      module_.decorate(parameters_, DecorationBinding, {0});
    }
    for (const SharedArray& array : program_.shared) {
      const Id type = module_.type(OpTypeArray, {module_.type(array.type, array.width), word(array.count)});
      shared_.push_back(module_.global(StorageClassWorkgroup, type));
    }
    for (const Type type : program_.variables) {
      variables_.push_back(module_.value(OpVariable, module_.pointer(StorageClassFunction, type_of(type)),
                                         {StorageClassFunction}));
    }
  }

  Id parameter(uint32_t slot) {
    const Id pointer = module_.pointer(parameter_storage(), word_type());
    return module_.value(OpLoad, word_type(),
                         {module_.value(OpAccessChain, pointer, {parameters_, word(slot)})});
  }

  Id memory_type(uint32_t bytes) {
    if (bytes >= 4) return word_type(bytes / 4);
    module_.require(bytes == 1 ? CapabilityStorageBuffer8BitAccess : CapabilityStorageBuffer16BitAccess);
    return module_.type(OpTypeInt, {8 * bytes, 0});
  }

  Id pair(Id low, Id high) { return module_.value(OpCompositeConstruct, word_type(2), {low, high}); }

  // Explicit arithmetic, since an access chain would take an index over 2^31 for a negative one.
  Id address(Id low, Id high, Id index, uint32_t bytes, Id type) {
    const Id pointer = module_.pointer(StorageClassPhysicalStorageBuffer, type);
    if (target_.has(kInt64)) {
      const Id wide = module_.type(Type::U64);
      const Id offset = module_.value(
          OpIMul, wide, {module_.value(OpUConvert, wide, {index}), module_.constant(Type::U64, bytes)});
      const Id base = module_.value(OpBitcast, wide, {pair(low, high)});
      return module_.value(OpConvertUToPtr, pointer, {module_.value(OpIAdd, wide, {base, offset})});
    }
    const Id sum =
        module_.value(OpIAdd, word_type(), {low, module_.value(OpIMul, word_type(), {index, word(bytes)})});
    const Id wrapped = module_.value(OpULessThan, module_.type(Type::Bool), {sum, low});
    const Id carry = module_.value(OpSelect, word_type(), {wrapped, word(1), word(0)});
    return module_.value(OpBitcast, pointer, {pair(sum, module_.value(OpIAdd, word_type(), {high, carry}))});
  }

  // SPIRV-Cross makes valid Metal of a block's member, but not of a bare pointer.
  Id element_pointer(const Node& node, Id type) {
    Id& block = blocks_[type];
    if (block == 0) {
      block = module_.block({type});
      if (shares_buffers_ && program_.matrices == 0) module_.decorate_member(block, 0, DecorationCoherent);
    }
    const Id low = parameter(node.literal), high = parameter(node.literal + 1);
    const Id cell = address(low, high, arg(node, 0), node.bytes, block);
    return module_.value(OpAccessChain, module_.pointer(StorageClassPhysicalStorageBuffer, type),
                         {cell, word(0)});
  }

  Id memory(const Node& node, spv::Op atomic = OpNop) {
    const Id type = node.type == Type::F32 ? module_.type(Type::F32) : memory_type(node.bytes);
    const Id pointer = element_pointer(node, type);
    const Id scope = word(ScopeDevice), relaxed = word(MemorySemanticsMaskNone);
    if (node.type == Type::F32) {
      module_.extension("SPV_EXT_shader_atomic_float_add");
      module_.require(CapabilityAtomicFloat32AddEXT);
    }
    const uint32_t access = MemoryAccessAlignedMask | (shares_buffers_ ? shared_access() : 0);
    if (node.op == lang::Op::Load) {
      const Id loaded = module_.value(OpLoad, type, {pointer, access, node.bytes});
      return node.bytes < 4 ? module_.value(OpUConvert, word_type(), {loaded}) : loaded;
    }
    if (node.op == lang::Op::Store) {
      const Id stored = node.bytes < 4 ? module_.value(OpUConvert, type, {arg(node, 1)}) : arg(node, 1);
      return statement(OpStore, {pointer, stored, access, node.bytes});
    }
    if (program_.matrices != 0) module_.require(CapabilityVulkanMemoryModelDeviceScope);
    if (node.op != lang::Op::CompareExchange)
      return module_.value(atomic, type, {pointer, scope, relaxed, arg(node, 1)});
    return module_.value(atomic, type, {pointer, scope, relaxed, relaxed, arg(node, 2), arg(node, 1)});
  }

  Id shared_entry(const Node& node) {
    const SharedArray& array = program_.shared[node.literal];
    const bool component = node.op <= lang::Op::SharedAdd && node.args[2] != kNoNode;
    Words chain = {shared_[node.literal], arg(node, 0)};
    if (component) chain.push_back(arg(node, 2));
    const Id entry = module_.type(array.type, component ? 1 : array.width);
    return module_.value(OpAccessChain, module_.pointer(StorageClassWorkgroup, entry), chain);
  }

  // Cooperative matrices need Vulkan's own memory model, in which shared memory must be marked as such.
  uint32_t shared_access() const {
    return program_.matrices != 0 ? MemoryAccessNonPrivatePointerMask : MemoryAccessMaskNone;
  }

  uint32_t barrier_semantics() const {
    const uint32_t explicit_flow = MemorySemanticsMakeAvailableMask | MemorySemanticsMakeVisibleMask;
    return MemorySemanticsAcquireReleaseMask | MemorySemanticsWorkgroupMemoryMask |
           (program_.matrices != 0 ? explicit_flow : 0);
  }

  Id control_barrier(const Node& node) {
    const bool is_wide = node.literal == static_cast<uint64_t>(Among::Device);
    if (is_wide && program_.matrices != 0) module_.require(CapabilityVulkanMemoryModelDeviceScope);
    const uint32_t buffers = node.literal != 0 ? uint32_t{MemorySemanticsUniformMemoryMask} : 0;
    return statement(OpControlBarrier, {word(ScopeWorkgroup), word(is_wide ? ScopeDevice : ScopeWorkgroup),
                                        word(barrier_semantics() | buffers)});
  }

  Id matrix_element() {
    if (program_.matrices == kHalfMatrices) return half_type();
    module_.require(khr::kBfloatMatrix);
    return bfloat_type();
  }

  Id type_of(Type type, uint32_t width = 1) {
    if (!is_matrix(type)) return module_.type(type, width);
    module_.extension("SPV_KHR_cooperative_matrix");
    module_.require(khr::kMatrix);
    const uint32_t rows = type == Type::RightMatrix ? target_.matrix_depth : target_.matrix_rows;
    const uint32_t columns = type == Type::LeftMatrix ? target_.matrix_depth : target_.matrix_columns;
    const uint32_t use = static_cast<uint32_t>(type) - static_cast<uint32_t>(Type::LeftMatrix);
    const Id element = type == Type::SumMatrix ? module_.type(Type::F32) : matrix_element();
    return module_.type(khr::kMatrixType,
                        {element, word(ScopeSubgroup), word(rows), word(columns), word(use)});
  }

  Id half_type() {
    module_.require(CapabilityFloat16);
    return module_.type(OpTypeFloat, {16});
  }

  Id bfloat_type() {
    module_.extension("SPV_KHR_bfloat16");
    module_.require(khr::kBfloatType);
    return module_.type(OpTypeFloat, {16, khr::kBfloatEncoding});
  }

  Id convert_half(const Node& node) {
    const Id half = node.op == lang::Op::ToBfloats ? bfloat_type() : half_type(),
             halves = module_.type(OpTypeVector, {half, 2});
    if (node.op == lang::Op::FromHalf) {
      const Id first =
          module_.value(OpCompositeExtract, half, {module_.value(OpBitcast, halves, args(node)), 0});
      return module_.value(OpFConvert, module_.type(Type::F32), {first});
    }
    const Id floats = module_.value(OpCompositeConstruct, module_.type(Type::F32, 2), args(node));
    return module_.value(OpBitcast, word_type(), {module_.value(OpFConvert, halves, {floats})});
  }

  Id dot(const Node& node) {
    const bool is_half = node.op == lang::Op::DotHalves;
    module_.extension("SPV_VALVE_mixed_float_dot_product");
    module_.require(is_half ? valve::kHalfDot : valve::kBfloatDot);
    const Id pair = module_.type(OpTypeVector, {is_half ? half_type() : bfloat_type(), 2});
    return module_.value(valve::kDot, module_.type(Type::F32),
                         {module_.value(OpBitcast, pair, {arg(node, 0)}),
                          module_.value(OpBitcast, pair, {arg(node, 1)}), arg(node, 2)});
  }

  Id insert(const Node& node, Id type) {
    const auto place = static_cast<uint32_t>(node.literal);
    if (node.type == Type::SumMatrix)
      return module_.value(OpCompositeInsert, type, {arg(node, 1), arg(node, 0), place});
    const Id both =
        module_.value(OpBitcast, module_.type(OpTypeVector, {matrix_element(), 2}), {arg(node, 1)});
    Id matrix = arg(node, 0);
    for (uint32_t i = 0; i < 2; ++i) {
      const Id element = module_.value(OpCompositeExtract, matrix_element(), {both, i});
      matrix = module_.value(OpCompositeInsert, type, {element, matrix, 2 * place + i});
    }
    return matrix;
  }

  Id statement(spv::Op op, const Words& operands) {
    module_.statement(op, operands);
    return 0;
  }

  Id begin_block(Id label) { return statement(OpLabel, {label}); }

  Id jump(Id to, Id next_block) {
    statement(OpBranch, {to});
    return begin_block(next_block);
  }

  Id control(const Node& node) {
    if (node.op == lang::Op::If || node.op == lang::Op::Loop)
      open_.push_back({module_.fresh(), module_.fresh(), module_.fresh()});
    const auto [header, next, merge] = open_.back();
    const Id body = module_.fresh();
    switch (node.op) {
      case lang::Op::If:
        statement(OpSelectionMerge, {merge, SelectionControlMaskNone});
        statement(OpBranchConditional, {arg(node, 0), body, next});
        return begin_block(body);
      case lang::Op::Else: return jump(merge, next);
      case lang::Op::EndIf: open_.pop_back(); return jump(merge, merge);
      case lang::Op::Loop:
        jump(header, header);
        // Drivers that unroll loops over matrices run out of registers. Lavapipe takes up to ten times as
        // long to compile unrolled ones.
        statement(OpLoopMerge,
                  {merge, next,
                   program_.matrices != 0 || target_.is_lavapipe ? uint32_t{LoopControlDontUnrollMask} : 0});
        return jump(body, body);
      case lang::Op::BreakUnless:
        statement(OpBranchConditional, {arg(node, 0), body, merge});
        return begin_block(body);
      default:
        open_.pop_back();
        jump(next, next);
        return jump(header, merge);
    }
  }

  Id uncontracted(const Node& node, Id id) {
    if (is_float(node.type)) module_.decorate(id, DecorationNoContraction);
    return id;
  }

  // SPIRV-Cross turns an uncontracted sum or product into a call of an unoptimised function, and loses the
  // sign of a zero product. An fma gives the same bits and cannot be contracted, as long as the compiler does
  // not see its constant: it cannot know that a launch's first group has a number below 2^31.
  Id as_fma(const Node& node) {
    const Id type = module_.type(Type::F32), a = arg(node, 0), b = arg(node, 1);
    const auto hidden = [&](float number) {
      const Id zero = module_.value(OpShiftRightLogical, word_type(), {parameter(0), word(31)});
      const Id bits = module_.value(OpBitwiseOr, word_type(), {zero, word(std::bit_cast<uint32_t>(number))});
      return module_.value(OpBitcast, type, {bits});
    };
    const Words operands = node.op == lang::Op::Mul ? Words{a, b, hidden(-0.0F)}
                                                    : Words{b, hidden(node.op == lang::Op::Add ? 1 : -1), a};
    return uncontracted(node, module_.standard(GLSLstd450Fma, type, operands));
  }

  Id print(const Node& node) {
    using enum lang::Op;
    const Id type = type_of(node.type, node.width);
    const bool logical = node.type == Type::Bool;
    const auto plain = [&](spv::Op op) { return module_.value(op, type, args(node)); };
    const auto arithmetic = [&](spv::Op floating, spv::Op integer) {
      if (target_.tuning.through_metal && node.type == Type::F32 && node.op != Div) return as_fma(node);
      return uncontracted(node, plain(is_integer(node.type) ? integer : floating));
    };
    const auto standard = [&](GLSLstd450 function) { return module_.standard(function, type, args(node)); };
    const auto component = [&](Id vector, uint32_t i) {
      return module_.value(OpCompositeExtract, type, {vector, i});
    };
    switch (node.op) {
      case Constant:
        if (node.type == Type::LeftMatrix)
          return module_.undefined(type);  // all of it is written before it is used
        return is_matrix(node.type) ? module_.zero(type) : module_.constant(node.type, node.literal);
      case Parameter: return parameter(node.literal);
      case ThreadId: return thread_;
      case GroupId: return component(module_.builtin(BuiltInWorkgroupId, 3), 0);
      case SubgroupSize: return subgroup_size_;
      case SubgroupId: return module_.builtin(BuiltInSubgroupId, 1);
      case Add: return arithmetic(OpFAdd, OpIAdd);
      case Sub: return arithmetic(OpFSub, OpISub);
      case Mul: return arithmetic(OpFMul, OpIMul);
      case Div: return arithmetic(OpFDiv, OpUDiv);
      case Rem: return plain(OpUMod);
      case MulHigh:
        return component(module_.value(OpUMulExtended, module_.type(OpTypeStruct, {type, type}), args(node)),
                         1);
      case Fma: return uncontracted(node, standard(GLSLstd450Fma));
      case Min: return standard(by_kind(node.type, GLSLstd450FMin, GLSLstd450SMin, GLSLstd450UMin));
      case Max: return standard(by_kind(node.type, GLSLstd450FMax, GLSLstd450SMax, GLSLstd450UMax));
      case Floor: return standard(GLSLstd450Floor);
      case Trunc: return standard(GLSLstd450Trunc);
      case RoundEven: return standard(GLSLstd450RoundEven);
      case InverseSqrt: return standard(GLSLstd450InverseSqrt);
      case Exp2: return standard(GLSLstd450Exp2);
      case DotHalves:
      case DotBfloats: return dot(node);
      case And: return plain(logical ? OpLogicalAnd : OpBitwiseAnd);
      case Or: return plain(logical ? OpLogicalOr : OpBitwiseOr);
      case Xor: return plain(logical ? OpLogicalNotEqual : OpBitwiseXor);
      case Not: return plain(logical ? OpLogicalNot : OpNot);
      case Shl: return plain(OpShiftLeftLogical);
      case Shr: return plain(is_signed(node.type) ? OpShiftRightArithmetic : OpShiftRightLogical);
      case Equal: return plain(is_float(arg_type(node)) ? OpFOrdEqual : OpIEqual);
      case Less: return plain(by_kind(arg_type(node), OpFOrdLessThan, OpSLessThan, OpULessThan));
      case LessEqual:
        return plain(by_kind(arg_type(node), OpFOrdLessThanEqual, OpSLessThanEqual, OpULessThanEqual));
      case Select: return plain(OpSelect);
      case Convert:
        if (is_float(node.type))
          return plain(by_kind(arg_type(node), OpFConvert, OpConvertSToF, OpConvertUToF));
        return plain(is_signed(node.type) ? OpConvertFToS : OpConvertFToU);
      case Bitcast: return plain(OpBitcast);
      case Join: return module_.value(OpBitcast, type, {pair(arg(node, 0), arg(node, 1))});
      case Low:
      case High:
        return component(module_.value(OpBitcast, word_type(2), args(node)), node.op == High ? 1 : 0);
      case FromHalf:
      case ToHalves:
      case ToBfloats: return convert_half(node);
      case Vector: return plain(OpCompositeConstruct);
      case Insert: return insert(node, type);
      case Extract: return component(arg(node, 0), node.literal);
      case Load:
      case Store: return memory(node);
      case AtomicAnd: return memory(node, OpAtomicAnd);
      case AtomicOr: return memory(node, OpAtomicOr);
      case AtomicAdd: return memory(node, node.type == Type::F32 ? OpAtomicFAddEXT : OpAtomicIAdd);
      case AtomicMax: return memory(node, OpAtomicUMax);
      case CompareExchange: return memory(node, OpAtomicCompareExchange);
      case SharedLoad: return module_.value(OpLoad, type, {shared_entry(node), shared_access()});
      case SharedStore: return statement(OpStore, {shared_entry(node), arg(node, 1), shared_access()});
      case SharedAdd:
        return module_.value(
            OpAtomicIAdd, type,
            {shared_entry(node), word(ScopeWorkgroup), word(MemorySemanticsMaskNone), arg(node, 1)});
      case MatrixLoad:
        return module_.value(khr::kMatrixLoad, type,
                             {shared_entry(node), arg(node, 2), arg(node, 1), shared_access()});
      case MatrixStore:
        return statement(khr::kMatrixStore,
                         {shared_entry(node), arg(node, 3), arg(node, 2), arg(node, 1), shared_access()});
      case MatrixMultiplyAdd: return plain(khr::kMatrixMultiplyAdd);
      case Read: return module_.value(OpLoad, type, {variables_[node.literal]});
      case Write: return statement(OpStore, {variables_[node.literal], arg(node, 0)});
      case Barrier: return control_barrier(node);
      case SubgroupBarrier:
        // Lavapipe takes a subgroup's barrier for the whole group's. Its subgroups run in step, and need
        // none.
        if (target_.is_lavapipe)
          return statement(OpMemoryBarrier, {word(ScopeSubgroup), word(barrier_semantics())});
        return statement(OpControlBarrier,
                         {word(ScopeSubgroup), word(ScopeSubgroup), word(barrier_semantics())});
      case SubgroupAny:
        module_.require(CapabilityGroupNonUniformVote);
        return module_.value(OpGroupNonUniformAny, type, {word(ScopeSubgroup), arg(node, 0)});
      case Shuffle:
        module_.require(CapabilityGroupNonUniformShuffle);
        return module_.value(OpGroupNonUniformShuffleXor, type,
                             {word(ScopeSubgroup), arg(node, 0), arg(node, 1)});
      default: return control(node);
    }
  }

  const Program& program_;
  const Target& target_;
  bool shares_buffers_;  // whether a thread may read what another has written
  SpirvModule module_;
  std::map<Id, Id> blocks_;  // by the type of their one member
  Id parameters_ = 0, thread_ = 0, subgroup_size_ = 0;
  Words ids_, shared_, variables_;
  std::vector<Construct> open_;
};

}  // namespace

std::vector<uint32_t> print_spirv(const Program& program, const Target& target) {
  return Printer(program, target).print();
}

}  // namespace anygpu::lang
