#include "lang/group.h"

#include "lang/trace.h"

namespace anygpu::lang {
namespace {

// Passes the values through shared memory, as many at a time as fit in a quarter of it.
Values exchange(Values values, Value partner) {
  const uint32_t threads = program().group_size;
  for (const Type type : {Type::Bool, Type::I32, Type::U32, Type::I64, Type::U64, Type::F32, Type::F64,
                          Type::C64, Type::C128}) {
    std::vector<Value*> chosen;
    for (Value& x : values) {
      if (x.type() == type) chosen.push_back(&x);
    }
    if (chosen.empty()) continue;
    const size_t fit = target().shared_bytes / 4 / (threads * size_of(type));
    const size_t batch = std::max<size_t>(1, std::min(fit, chosen.size()));
    const Shared slots(type, batch * threads);
    for (size_t first = 0; first < chosen.size(); first += batch) {
      const size_t count = std::min(batch, chosen.size() - first);
      for (size_t i = 0; i < count; ++i) slots.store(thread_id() + i * threads, *chosen[first + i]);
      barrier();
      for (size_t i = 0; i < count; ++i) *chosen[first + i] = slots.load(partner + i * threads);
      barrier();
    }
  }
  return values;
}

Feature feature_for(DType dtype) { return dtype == DType::F16 ? kHalfMatrices : kBfloatMatrices; }

NodeId access(Op op, Type type, const MatrixPlace& place, NodeId stored = kNoNode) {
  return emit({.op = op,
               .type = type,
               .args = {typed(place.index, Type::U32).node(), u32(place.pitch).node(),
                        u32(place.by_columns ? 1 : 0).node(), stored},
               .literal = place.memory.array()});
}

}  // namespace

Shared::Shared(Type type, uint32_t count, uint32_t width)
    : type_(type),
      stored_(type == Type::Bool ? Type::U32 : type),
      width_(width),
      first_(program().shared.size()) {
  for (const Type part : part_types(stored_)) program().shared.push_back({part, count, width});
}

Values Shared::stored_parts(Value x) const { return parts(convert(typed(x, type_), stored_)); }

Values Shared::load_vector(Value index) const {
  std::vector<Values> components(width_);
  uint32_t array = first_;
  for (const Type part : part_types(stored_)) {
    const NodeId loaded = emit({.op = Op::SharedLoad,
                                .type = part,
                                .args = {typed(index, Type::U32).node()},
                                .literal = array++,
                                .width = static_cast<uint8_t>(width_)});
    for (uint32_t i = 0; i < width_; ++i) components[i].emplace_back(part, extract(loaded, i));
  }
  Values values;
  for (const Values& component : components) values.push_back(convert(from_parts(stored_, component), type_));
  return values;
}

void Shared::store_vector(Value index, const Values& values) const {
  for (uint32_t part = 0; part < part_types(stored_).size(); ++part) {
    std::vector<NodeId> components;
    for (const Value x : values) components.push_back(stored_parts(x)[part].node());
    emit({.op = Op::SharedStore,
          .args = {typed(index, Type::U32).node(), gather(components)},
          .literal = first_ + part});
  }
}

void Shared::store_component(Value index, Value component, Value x) const {
  uint32_t array = first_;
  for (const Value part : stored_parts(x)) {
    emit({.op = Op::SharedStore,
          .args = {index.node(), part.node(), typed(component, Type::U32).node()},
          .literal = array++});
  }
}

void Shared::add(Value index, Value x) const {
  emit({.op = Op::SharedAdd,
        .type = Type::U32,
        .args = {index.node(), typed(x, Type::U32).node()},
        .literal = first_});
}

Value Shared::load_component(Value index, Value component) const {
  return {Type::U32, emit({.op = Op::SharedLoad,
                           .type = Type::U32,
                           .args = {index.node(), kNoNode, component.node()},
                           .literal = first_})};
}

void Shared::add_to_component(Value index, Value component, Value x) const {
  emit({.op = Op::SharedAdd,
        .type = Type::U32,
        .args = {index.node(), typed(x, Type::U32).node(), component.node()},
        .literal = first_});
}

void barrier() { emit(Op::Barrier, Type::Void); }
void buffer_barrier(Among threads) { emit({.op = Op::Barrier, .literal = static_cast<uint64_t>(threads)}); }

Value shuffle_xor(Value x, Value distance) {
  if (x.type() == Type::Bool) return shuffle_xor(convert(x, Type::U32), distance) != 0;
  if (is_complex(x.type())) return complex(shuffle_xor(real(x), distance), shuffle_xor(imag(x), distance));
  if (is_wide(x.type())) return join(x.type(), shuffle_xor(low(x), distance), shuffle_xor(high(x), distance));
  return {x.type(), emit(Op::Shuffle, x.type(), x.node(), distance.node())};
}

void butterfly(Variables& state, Value first, Value end,
               const std::function<void(Value, const Values&)>& step) {
  Variable distance(typed(first, Type::U32));
  const auto rounds_below = [&](Value limit, const std::function<Values()>& fetch) {
    repeat([&] {
      break_unless(distance < limit);
      step(distance, fetch());
      distance = distance << 1;
    });
  };
  // Vulkan promises full subgroups of a size that may vary only to groups that the largest size divides.
  if (target().has(kSubgroups) &&
      (program().matrices != 0 || program().group_size % target().largest_subgroup == 0)) {
    program().has_subgroups = true;
    const Value size =
        target().is_web ? u32(target().subgroup_size) : Value(Type::U32, emit(Op::SubgroupSize, Type::U32));
    rounds_below(min(end, size), [&] {
      Values theirs = state;
      for (Value& x : theirs) x = shuffle_xor(x, distance);
      return theirs;
    });
  }
  rounds_below(end, [&] { return exchange(state, thread_id() ^ distance); });
}

bool has_matrices(const Target& target, DType dtype) {
  return (dtype == DType::F16 || dtype == DType::BF16) && target.has(feature_for(dtype));
}
void use_matrices(DType dtype) {
  program().matrices = feature_for(dtype);
  program().has_subgroups = true;
}
Value subgroup_id() { return {Type::U32, emit(Op::SubgroupId, Type::U32)}; }

Value load_matrix(Type type, const MatrixPlace& place) { return {type, access(Op::MatrixLoad, type, place)}; }
void store_matrix(const MatrixPlace& place, Value sums) {
  access(Op::MatrixStore, Type::Void, place, sums.node());
}

Value multiply_add(Value left, Value right, Value sums) {
  return {Type::SumMatrix,
          emit(Op::MatrixMultiplyAdd, Type::SumMatrix, left.node(), right.node(), sums.node())};
}

Values elements_of(Value sums) {
  Values elements;
  for (uint32_t i = 0; i < kMatrixShare; ++i)
    elements.emplace_back(Type::F32,
                          emit({.op = Op::Extract, .type = Type::F32, .args = {sums.node()}, .literal = i}));
  return elements;
}

Value matrix_of(Type type, const Values& elements) {
  NodeId matrix = constant(type, 0).node();
  for (uint32_t i = 0; i < elements.size(); ++i)
    matrix = emit({.op = Op::Insert, .type = type, .args = {matrix, elements[i].node()}, .literal = i});
  return {type, matrix};
}

void subgroup_barrier() { emit(Op::SubgroupBarrier, Type::Void); }

Value subgroup_any(Value condition) {
  return {Type::Bool, emit(Op::SubgroupAny, Type::Bool, condition.node())};
}

}  // namespace anygpu::lang
