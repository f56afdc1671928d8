#include "lang/matrix.h"

#include "lang/trace.h"

namespace anygpu::lang {
namespace {

Feature feature_for(DType dtype) { return dtype == DType::F16 ? kHalfMatrices : kBfloatMatrices; }

NodeId access(Op op, Type type, const MatrixPlace& place, NodeId stored = kNoNode) {
  return emit({.op = op,
               .type = type,
               .args = {typed(place.index, Type::U32).node(), u32(place.pitch).node(),
                        u32(place.by_columns ? 1 : 0).node(), stored},
               .literal = place.memory.array()});
}

}  // namespace

bool has_matrices(const Target& target, DType dtype) {
  return (dtype == DType::F16 || dtype == DType::BF16) && target.has(feature_for(dtype));
}
void use_matrices(DType dtype) { program().matrices = feature_for(dtype); }
Value subgroup_id() { return {Type::U32, emit(Op::SubgroupId, Type::U32)}; }

Value load_matrix(Type type, const MatrixPlace& place) { return {type, access(Op::MatrixLoad, type, place)}; }
void store_matrix(const MatrixPlace& place, Value sums) {
  access(Op::MatrixStore, Type::Void, place, sums.node());
}

Value multiply_add(Value left, Value right, Value sums) {
  return {Type::SumMatrix,
          emit(Op::MatrixMultiplyAdd, Type::SumMatrix, left.node(), right.node(), sums.node())};
}

}  // namespace anygpu::lang
