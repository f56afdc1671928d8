#include "lang/trace.h"
#include "triton/lowering.h"

// Loads, stores and atomic operations.
namespace anygpu::triton {
namespace {

using Slots = std::vector<uint32_t>;

// A thread loads at most this many elements again rather than get them from other threads.
constexpr uint32_t kMostReloaded = 16;

// That of `held` if it is coalesced, since no elements then have to move.
Layout layout_for_access(const Lowering& lowering, const Operation& op, const Ids& held) {
  Layout layout = lowering.layout_of(held);
  const std::optional<Vectors> vectors = lowering.analysis.vectors(op);
  if (!vectors) return layout;
  const TileType& type = lowering.type(op.operands[0]);
  const uint32_t first = type.first_bit(vectors->axis);
  const uint32_t run = std::countr_one(layout.mask(Layout::kRegister) >> first);
  const bool is_coalesced = run < type.axes[vectors->axis] && run <= 4 && layout.sources[first + run] == 0;
  return is_coalesced ? layout : lowering.usual_layout(type, vectors->axis);
}

// One thread's part of an access, and how it falls into vectors.
struct Addresses {
  Addresses(Lowering& lowering, const Operation& op, Layout chosen) : layout(std::move(chosen)) {
    const Access access = access_of(op).value();
    const TileType& type = lowering.type(access.pointer);
    dtype = type.dtype;
    origins = lowering.analysis[access.pointer].origins;
    if (const auto vectors = lowering.analysis.vectors(op); vectors && lowering.memory.has_vectors(origins)) {
      first_bit = type.first_bit(vectors->axis);
      const uint32_t in_registers = std::countr_one(layout.mask(Layout::kRegister) >> first_bit);
      width = 1U << std::min(vectors->bits, in_registers);
    }
    pointers = lowering.values(access.pointer, layout);
    masks = access.mask ? lowering.values(*access.mask, layout)
                        : Values(pointers.size(), constant(Type::Bool, 1));
    if (const Operation* cast = lowering.analysis.widening_before(access))
      lowering.inputs.reports.fail_if(*cast, mask_misaligned());
  }

  // Returns whether any was wanted.
  Value mask_misaligned() {
    Value any = constant(Type::Bool, 0);
    for (size_t slot = 0; slot < pointers.size(); ++slot) {
      const Value is_aligned = (low(pointers[slot]) & (size_of(dtype) - 1)) == 0;
      any = any || (masks[slot] && !is_aligned);
      masks[slot] = masks[slot] && is_aligned;
    }
    return any;
  }

  // The registers of each vector.
  std::vector<Slots> vectors() const {
    std::vector<Slots> all;
    for (uint32_t slot = 0; slot < layout.registers(); ++slot) {
      const uint32_t index = layout.index_of(slot);
      if ((index >> first_bit) % width != 0) continue;
      all.emplace_back();
      for (uint32_t i = 0; i < width; ++i) all.back().push_back(layout.slot_of(index | i << first_bit));
    }
    return all;
  }

  DType dtype;
  Origins origins;
  Layout layout;
  uint32_t first_bit = 0, width = 1;
  Values pointers, masks;
};

// Registers as they lie in memory, and back.
Values packed(DType dtype, const Values& elements) {
  Values words;
  for (size_t i = 0; i < elements.size(); ++i) {
    const Values own = to_memory(dtype, elements[i]);
    if (const size_t byte = i * size_of(dtype) % 4; byte == 0) {
      words.insert(words.end(), own.begin(), own.end());
    } else {
      words.back() = words.back() | own[0] << 8 * byte;
    }
  }
  return words;
}

Value unpacked(DType dtype, const Values& words, size_t element) {
  const size_t byte = element * size_of(dtype);
  if (size_of(dtype) == 8) return from_memory(dtype, {words[byte / 4], words[byte / 4 + 1]});
  return from_memory(dtype, {words[byte / 4] >> byte % 4 * 8});
}

void store_packed(const Memory::Element& element, uint32_t count, const Values& words) {
  const auto& [binding, dtype] = element.buffer;
  const uint32_t unit = std::min(count * size_of(dtype), 4U);
  const Value index = unit < size_of(dtype) ? element.index * 2 : element.index / (unit / size_of(dtype));
  if (unit == 4) return Buffer{binding, DType::U32}.store_vector(index, words);
  Buffer{binding, unit == 2 ? DType::U16 : DType::U8}.store(index, bitcast(words[0], Type::I32));
}

// Runs `access` where the element is inside a storage, and returns whether it was wanted and is not.
Value where_inside(const Memory& memory, const Addresses& at, uint32_t slot, Value is_owner,
                   const std::function<void(const Memory::Element&)>& access) {
  Value is_stray = at.masks[slot] && is_owner;
  for (const Memory::Element& element : memory.locate(at.pointers[slot], at.origins, at.dtype, is_stray)) {
    when(element.inside, [&] { access(element); });
    is_stray = is_stray && !element.inside;
  }
  return is_stray;
}

Value atomic_result(std::string_view kind, DType dtype, Value old, Value x) {
  if (kind == "exch") return x;
  if (kind == "and" || kind == "or" || kind == "xor")
    return kind == "and" ? old & x : kind == "or" ? old | x : old ^ x;
  const auto number = kind.starts_with('u') ? unsigned_in : number_in;
  const Value a = number(dtype, old), b = number(dtype, x);
  if (kind.ends_with("add")) return to_register(dtype, a + b);
  return to_register(dtype, kind.ends_with("max") ? max(a, b) : min(a, b));
}

// Returns the element as it was. `expected` is for a compare-and-swap.
Value change_atomically(const Memory::Element& element, std::string_view kind, Value x, Value expected) {
  const auto& [binding, dtype] = element.buffer;
  const auto instruction = [&, binding = binding](Op op, Type type, Value first, NodeId second = kNoNode) {
    const NodeId old = emit({.op = op,
                             .type = type,
                             .args = {element.index.node(), bitcast(first, type).node(), second},
                             .literal = binding});
    return bitcast(Value(type, old), x.type());
  };
  static const std::map<std::string_view, Op> kOfWords = {
      {"add", Op::AtomicAdd}, {"and", Op::AtomicAnd}, {"or", Op::AtomicOr}, {"umax", Op::AtomicMax}};
  if (size_of(dtype) == 8) return element.buffer.add(element.index, x), x;
  if (dtype == DType::I32 && kOfWords.contains(kind)) return instruction(kOfWords.at(kind), Type::U32, x);
  if (dtype == DType::F32 && kind == "fadd" && target().has(kFloatAtomics))
    return instruction(Op::AtomicAdd, Type::F32, x);
  if (size_of(dtype) == 4 && !expected.is_literal())
    return instruction(Op::CompareExchange, Type::U32, expected, bitcast(x, Type::U32).node());
  Variable old(x);
  const DType bits = size_of(dtype) == 4 ? DType::I32 : size_of(dtype) == 2 ? DType::U16 : DType::U8;
  Buffer{binding, bits}.update(element.index, [&, dtype = dtype](Value word) {
    const Value seen = from_memory(dtype, {bitcast(word, Type::U32)});
    old = seen;
    const Value next =
        expected.is_literal() ? atomic_result(kind, dtype, seen, x) : select(seen == expected, x, seen);
    return bitcast(to_memory(dtype, next)[0], Type::I32);
  });
  return old;
}

// Every thread loads something, from the storage's start if need be, so that no branch keeps loads apart.
Values load_in(Lowering& lowering, const Operation& op, const Layout& layout) {
  const Addresses at(lowering, op, layout);
  const Values others = op.operands.size() > 2 ? lowering.values(op.operands[2], layout)
                                               : Values(at.pointers.size(), constant_of(at.dtype, {}));
  const auto load = [&](Value pointer, const Slots& slots) {
    Values elements;
    for (const uint32_t slot : slots) elements.push_back(others[slot]);
    Values words = packed(at.dtype, elements);
    for (const auto& element : lowering.memory.locate(pointer, at.origins, at.dtype, at.masks[slots[0]])) {
      const Values loaded = element.buffer.load_bits(element.index, slots.size());
      for (size_t i = 0; i < words.size(); ++i) words[i] = select(element.inside, loaded[i], words[i]);
    }
    for (size_t i = 0; i < slots.size(); ++i) elements[i] = unpacked(at.dtype, words, i);
    return elements;
  };
  const bool checks_first = lowering.analysis[op.operands[0]].first_may_differ && at.width > 1;
  const auto start_of = [&](const Slots& slots) {
    return checks_first ? at.pointers[slots[1]] - size_of(at.dtype) : at.pointers[slots[0]];
  };
  Values values(at.pointers.size());
  for (const Slots& slots : at.vectors()) {
    const Values elements = load(start_of(slots), slots);
    for (size_t i = 0; i < slots.size(); ++i) values[slots[i]] = elements[i];
  }
  if (!checks_first) return values;
  for (const Slots& slots : at.vectors()) {
    Value& first = values[slots[0]];
    const Value pointer = at.pointers[slots[0]];
    first = choose(
        pointer == start_of(slots), [&] { return first; }, [&] { return load(pointer, {slots[0]})[0]; });
  }
  return values;
}

// What is broadcast from memory that nothing writes comes sooner from the cache than from other threads.
Tile reloadable(Lowering& lowering, const Operation& op, const Tile& loaded) {
  const auto compute = [&lowering, &op, loaded](const Layout& to) {
    const bool is_near = to == loaded->layout || !lowering.threads.has_copies(to);
    return is_near || to.registers() > kMostReloaded ? lowering.tiles.values(loaded, to)
                                                     : load_in(lowering, op, to);
  };
  return std::make_shared<TileValue>(TileValue{compute, loaded->layout});
}

}  // namespace

void lower_load(Lowering& lowering, const Operation& op) {
  const Origins& origins = lowering.analysis[op.operands[0]].origins;
  const bool is_volatile = op.attribute("isVolatile").starts_with("true");
  const bool is_constant = !is_volatile && lowering.memory.is_constant(origins);
  if (is_volatile) lowering.memory.wait(Among::Device);
  lowering.memory.order(origins, false);
  Share share = {layout_for_access(lowering, op, {op.operands[0]})};
  share.values = load_in(lowering, op, share.layout);
  // Threads must agree on what they branch by, also while other programs change it.
  const bool may_change = is_volatile || (!is_constant && lowering.analysis.has("tt.atomic"));
  if (may_change) share.values = lowering.threads.from_owners(share);
  const Tile loaded = lowering.tiles.held(std::move(share));
  const auto is_held = [&](Id operand) { return lowering.tile_of[operand]->layout.has_value(); };
  lowering.tile_of[op.results[0]] =
      is_constant && std::ranges::none_of(op.operands, is_held) ? reloadable(lowering, op, loaded) : loaded;
}

void lower_store(Lowering& lowering, const Operation& op) {
  const Addresses at(lowering, op, layout_for_access(lowering, op, {op.operands[1], op.operands[0]}));
  const Values values = lowering.values(op.operands[1], at.layout);
  lowering.memory.order(at.origins, true);
  const Value is_owner = lowering.threads.is_owner(at.layout);
  Value is_stray = constant(Type::Bool, 0);
  for (const Slots& slots : at.vectors()) {
    Values elements;
    for (const uint32_t slot : slots) elements.push_back(values[slot]);
    const auto store = [&, words = packed(at.dtype, elements)](const Memory::Element& element) {
      store_packed(element, slots.size(), words);
    };
    is_stray = is_stray || where_inside(lowering.memory, at, slots[0], is_owner, store);
  }
  lowering.inputs.reports.fail_if(op, is_stray);
}

void lower_atomic(Lowering& lowering, const Operation& op) {
  const bool swaps = op.name == "tt.atomic_cas", has_result = lowering.analysis.is_used(op.results[0]);
  const Id operand = op.operands[swaps ? 2 : 1];
  const Addresses at(lowering, op, layout_for_access(lowering, op, {operand, op.operands[0]}));
  if (size_of(at.dtype) == 8 && (op.keyword() != "add" || has_result))
    throw Unsupported("a 64-bit atomic operation other than an integer addition whose result is unused");
  const Values values = lowering.values(operand, at.layout);
  const Values expected = swaps ? lowering.values(op.operands[1], at.layout) : Values(values.size());

  // A kernel that only sums into memory has nothing to release.
  const auto says = [&](const char* word) { return op.text.find(word) != std::string::npos; };
  const Touched all = lowering.analysis.touched(lowering.module.body);
  const bool guards_data = lowering.analysis.has("tt.store") || (all.written & all.read).any() || has_result;
  if (guards_data && (says("acq_rel,") || says("release,"))) lowering.memory.wait(Among::Device);
  lowering.memory.order(at.origins, true);

  const Value is_owner = lowering.threads.is_owner(at.layout);
  Value is_stray = constant(Type::Bool, 0);
  Variables old(Values(values.size(), constant_of(at.dtype, {})));
  for (uint32_t slot = 0; slot < values.size(); ++slot) {
    const auto change = [&](const Memory::Element& element) {
      old[slot] = change_atomically(element, op.keyword(), values[slot], expected[slot]);
    };
    is_stray = is_stray || where_inside(lowering.memory, at, slot, is_owner, change);
  }
  lowering.inputs.reports.fail_if(op, is_stray);
  if (!has_result) return;
  if (says("acq_rel,") || says("acquire,")) lowering.memory.wait(Among::Device);
  lowering.tile_of[op.results[0]] =
      lowering.tiles.held({at.layout, lowering.threads.from_owners({at.layout, old})});
}

}  // namespace anygpu::triton
