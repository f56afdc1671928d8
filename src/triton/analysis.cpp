#include "triton/analysis.h"

#include "triton/arithmetic.h"

namespace anygpu::triton {
namespace {

constexpr uint32_t kAnyMultiple = 30, kVectorBytes = 16;

uint32_t multiple_of(uint64_t number) { return std::min<uint32_t>(std::countr_zero(number), kAnyMultiple); }

Facts unknown(const TileType& type) { return {.axes = std::vector<Facts::Axis>(type.axes.size())}; }

Facts uniform(const TileType& type, uint32_t multiple) {
  Facts facts = {.multiple = multiple};
  for (const uint32_t length : type.axes) facts.axes.push_back({.same = length});
  return facts;
}

// For a result that is a multiple of whatever both are.
void set_run(Facts& result, size_t axis, uint32_t run, const Facts& a, const Facts& b) {
  result.axes[axis].run = run;
  result.axes[axis].multiple = run == 0 ? 0 : std::min(a.multiple_at(axis, run), b.multiple_at(axis, run));
}

// What holds of both.
Facts common(const Facts& a, const Facts& b) {
  Facts both = {a.axes, std::min(a.multiple, b.multiple), a.first_may_differ || b.first_may_differ,
                a.origins | b.origins};
  for (size_t axis = 0; axis < a.axes.size(); ++axis) {
    both.axes[axis].same = std::min(a.axes[axis].same, b.axes[axis].same);
    set_run(both, axis, std::min(a.axes[axis].run, b.axes[axis].run), a, b);
  }
  return both;
}

// The stretches in which `counter` counts up, and passes no multiple of a constant `bound`.
uint32_t stretch_below(const Facts& counter, const Facts& bound, size_t axis) {
  const Facts::Axis& along = counter.axes[axis];
  return counter.first_may_differ
             ? 0
             : std::min({along.run, along.multiple, bound.axes[axis].same, bound.multiple});
}

}  // namespace

uint32_t Facts::multiple_at(size_t axis, uint32_t stretch) const {
  const Axis& along = axes[axis];
  return std::max(multiple, stretch >= along.run ? along.multiple : std::min(along.multiple, stretch));
}

std::optional<Access> access_of(const Operation& op) {
  const auto with_mask_at = [&](size_t place, bool writes) -> Access {
    return {op.operands[0], place < op.operands.size() ? std::optional(op.operands[place]) : std::nullopt,
            writes};
  };
  if (op.name == "tt.load") return with_mask_at(1, false);
  if (op.name == "tt.store" || op.name == "tt.atomic_rmw") return with_mask_at(2, true);
  if (op.name == "tt.atomic_cas") return with_mask_at(3, true);
  return std::nullopt;
}

Analysis::Analysis(const Module& module)
    : module_(module), facts_(module.types.size()), definitions_(module.types.size()) {
  size_t pointers = 0;
  for (const Id argument : module.body.arguments) {
    const TileType& type = module.types[argument];
    if (const auto divisor = module.divisors.find(argument); divisor != module.divisors.end())
      facts_[argument].multiple =
          multiple_of(std::max(divisor->second / (type.is_pointer ? size_of(type.dtype) : 1), 1U));
    if (!type.is_pointer) continue;
    if (pointers == kMostPointers)
      throw Unsupported(module.describe({}) + " has over " + std::to_string(kMostPointers) + " pointers");
    facts_[argument].origins.set(pointers++);
  }
  study(module.body);
  walk(module.body, [&](const Operation& op) {
    if (widens_pointer(op)) widenings_.push_back(&op);
  });
}

bool Analysis::has(std::string_view name) const {
  bool found = false;
  walk(module_.body, [&](const Operation& op) { found |= op.name.starts_with(name); });
  return found;
}

bool Analysis::is_used(Id value) const {
  bool found = false;
  walk(module_.body, [&](const Operation& op) {
    found |= std::ranges::count(op.operands, value) != 0;
    for (const Region& region : op.regions) found |= std::ranges::count(region.results, value) != 0;
  });
  return found;
}

bool Analysis::is_zero(Id value) const {
  const Operation* op = definition(value);
  return op != nullptr && op->name == "arith.constant" && literal_of(*op).is_zero();
}

bool Analysis::is_uniform(Id value) const {
  return std::ranges::equal(facts_[value].axes, module_.types[value].axes, {}, &Facts::Axis::same);
}

std::optional<Vectors> Analysis::vectors(const Operation& op) const {
  const Access access = access_of(op).value();
  const Facts& pointer = facts_[access.pointer];
  const auto longest = std::ranges::max_element(pointer.axes, {}, &Facts::Axis::run);
  if (longest == pointer.axes.end() || longest->run == 0) return std::nullopt;
  const size_t axis = longest - pointer.axes.begin();
  if (access.writes && (op.name != "tt.store" || pointer.first_may_differ)) return Vectors{axis, 0};
  const uint32_t widest = multiple_of(kVectorBytes / size_of(module_.types[access.pointer].dtype));
  return Vectors{axis, std::min({longest->run, longest->multiple, widest,
                                 access.mask ? facts_[*access.mask].axes[axis].same : widest})};
}

Touched Analysis::touched(const Region& region) const {
  Touched touched;
  walk(region, [&](const Operation& op) {
    if (const auto access = access_of(op))
      (access->writes ? touched.written : touched.read) |= facts_[access->pointer].origins;
  });
  return touched;
}

bool Analysis::widens_pointer(const Operation& op) const {
  return op.name == "tt.bitcast" && module_.type_of(op).is_pointer &&
         size_of(module_.type_of(op).dtype) > size_of(module_.types[op.operands[0]].dtype);
}

const Operation* Analysis::widening_before(const Access& access) const {
  const auto found = std::ranges::find_if(widenings_, [&](const Operation* cast) {
    return (facts_[cast->results[0]].origins & facts_[access.pointer].origins).any() &&
           size_of(module_.types[cast->operands[0]].dtype) < size_of(module_.types[access.pointer].dtype);
  });
  return found != widenings_.end() ? *found : nullptr;
}

void Analysis::study(const Region& region) {
  for (const Operation& op : region.operations) {
    for (const Id result : op.results) definitions_[result] = &op;
    if (op.name == "scf.for" || op.name == "scf.while") {
      study_loop(op);
      continue;
    }
    for (const Region& inner : op.regions) study(inner);
    for (size_t i = 0; i < op.results.size(); ++i) {
      const Id result = op.results[i];
      facts_[result] = op.name == "scf.if"
                           ? common(facts_[op.regions[0].results[i]], facts_[op.regions[1].results[i]])
                           : of_result(op, result);
    }
  }
}

// Facts only ever get weaker, so they settle.
void Analysis::study_loop(const Operation& loop) {
  const bool counts = loop.name == "scf.for";
  const Region &first = loop.regions.front(), &last = loop.regions.back();
  const Ids variables(first.arguments.begin() + (counts ? 1 : 0), first.arguments.end());
  if (counts)
    facts_[first.arguments[0]].multiple =
        std::min(facts_[loop.operands[0]].multiple, facts_[loop.operands[2]].multiple);
  for (size_t i = 0; i < variables.size(); ++i)
    facts_[variables[i]] = facts_[loop.operands[i + (counts ? 3 : 0)]];
  const Ids results = counts ? variables : Ids(first.results.begin() + 1, first.results.end());
  for (bool has_changed = true; std::exchange(has_changed, false);) {
    study(first);
    for (size_t i = 0; !counts && i < results.size(); ++i) facts_[last.arguments[i]] = facts_[results[i]];
    if (!counts) study(last);
    for (size_t i = 0; i < variables.size(); ++i) {
      Facts weaker = common(facts_[variables[i]], facts_[last.results[i]]);
      has_changed |= weaker != facts_[variables[i]];
      facts_[variables[i]] = std::move(weaker);
    }
  }
  for (size_t i = 0; i < results.size(); ++i) facts_[loop.results[i]] = facts_[results[i]];
}

Facts Analysis::of_result(const Operation& op, Id result) const {
  const TileType& type = module_.types[result];
  Facts facts = unknown(type);
  if (op.name == "arith.constant") {
    facts = uniform(type, is_floating(type.dtype) ? 0 : multiple_of(literal_of(op).bits.value_or(1)));
  } else if (op.name == "tt.make_range") {
    const uint32_t start = multiple_of(op.number("start"));
    (type.bits() == 0 ? facts.multiple : facts.axes[0].multiple) = start;
    facts.axes[0].run = type.bits();
  } else if (op.name == "tt.splat") {
    facts = uniform(type, facts_[op.operands[0]].multiple);
  } else if (op.name == "tt.expand_dims" || op.name == "tt.broadcast" || op.name == "tt.trans") {
    facts = of_view(op);
  } else if (is_elementwise(op)) {
    facts = of_elements(op);
  }
  for (const Id operand : op.operands) {
    if (type.is_pointer) facts.origins |= facts_[operand].origins;
  }
  return facts;
}

Facts Analysis::of_view(const Operation& op) const {
  const Facts& source = facts_[op.operands[0]];
  Facts facts = source;
  if (op.name == "tt.expand_dims") facts.axes.emplace(facts.axes.begin() + op.number("axis"));
  for (size_t axis = 0; axis < facts.axes.size(); ++axis) {
    if (op.name == "tt.trans") facts.axes[axis] = source.axes[op.numbers("order")[axis]];
    if (op.name == "tt.broadcast" && module_.types[op.operands[0]].axes[axis] == 0)
      facts.axes[axis] = {.same = module_.type_of(op).axes[axis]};
  }
  return facts;
}

Facts Analysis::of_elements(const Operation& op) const {
  const TileType &type = module_.type_of(op), &from = module_.types[op.operands[0]];
  const Facts &a = facts_[op.operands[0]], &b = facts_[op.operands.back()];
  const std::string_view name = op.name;
  // Narrow integers may wrap within a run.
  const bool widens = (name == "arith.extsi" || name == "arith.trunci") && size_of(type.dtype) >= 4;
  if (widens || (name == "tt.bitcast" && type.is_pointer && size_of(type.dtype) == size_of(from.dtype)))
    return a;

  const bool adds = name == "arith.addi" || name == "tt.addptr", subtracts = name == "arith.subi";
  const bool wraps = name == "arith.remsi", selects = name == "arith.select";
  Facts facts = selects ? common(facts_[op.operands[1]], b) : uniform(type, 0);
  if (adds || subtracts || wraps || name == "arith.minsi" || name == "arith.maxsi")
    facts.multiple = std::min(a.multiple, b.multiple);
  if (name == "arith.muli") facts.multiple = std::min(a.multiple + b.multiple, kAnyMultiple);
  if (name == "arith.andi") facts.multiple = std::max(a.multiple, b.multiple);
  if (name == "arith.shli" || name == "arith.extui") facts.multiple = a.multiple;
  facts.first_may_differ |= wraps || ((adds || subtracts) && (a.first_may_differ || b.first_may_differ));

  for (size_t axis = 0; axis < type.axes.size(); ++axis) {
    Facts::Axis& along = facts.axes[axis];
    for (const Id operand : op.operands) {
      if (!facts_[operand].axes.empty()) along.same = std::min(along.same, facts_[operand].axes[axis].same);
    }
    if (a.axes.empty()) continue;  // a scalar condition
    const Facts::Axis &left = a.axes[axis], &right = b.axes[axis];
    const uint32_t shifted = std::min(left.run, right.same);
    if (adds) set_run(facts, axis, std::max(shifted, std::min(left.same, right.run)), a, b);
    if (subtracts) set_run(facts, axis, shifted, a, b);
    if (wraps) set_run(facts, axis, stretch_below(a, b, axis), a, b);
    if (selects) set_run(facts, axis, std::min(along.run, left.same), facts_[op.operands[1]], b);
    if (name != "arith.cmpi") continue;
    const std::string_view order = op.keyword().substr(1);
    if (order == "lt" || order == "ge") along.same = std::max(along.same, stretch_below(a, b, axis));
    if (order == "gt" || order == "le") along.same = std::max(along.same, stretch_below(b, a, axis));
  }
  if (std::ranges::all_of(facts.axes, [](const Facts::Axis& along) { return along.run == 0; }))
    facts.first_may_differ = false;
  return facts;
}

}  // namespace anygpu::triton
