#include "lang/trace.h"
#include "triton/lowering.h"

// Branches and loops. Their conditions are scalars, so all of a program's threads take the same way.
namespace anygpu::triton {
namespace {

// One variable of a loop, in the cheapest form that its change allows.
class LoopVariable {
 public:
  LoopVariable(Lowering& lowering, Id variable, Id first, Id next)
      : lowering_(lowering), variable_(variable), next_(next), first_(lowering.tile_of[first]) {
    const Analysis& analysis = lowering.analysis;
    const TileType& type = lowering.type(variable);
    const Operation* change = analysis.definition(next);
    const auto changes_by = [&](std::string_view name, size_t operand) {
      return change != nullptr && change->name == name && change->operands[operand] == variable;
    };
    std::optional<Share> start;
    if (type.bits() > 0 && (changes_by("tt.addptr", 0) || changes_by("arith.addi", 0)) &&
        type.dtype != DType::Bool && analysis.is_uniform(change->operands[1])) {
      step_ = change;
      start = Share{{}, {constant(register_type(type), 0)}};
    } else if (changes_by("tt.dot", 2)) {
      const std::optional<Share> zeros = zero_matrices(lowering, *change);
      is_matrices_ = zeros && (first_->matrices || analysis.is_zero(first));
      if (is_matrices_) start = first_->matrices ? first_->matrices : zeros;
    }
    if (!start) {
      const Layout layout =
          lowering.loop_layouts.try_emplace(variable, lowering.layout_of({first})).first->second;
      start = Share{layout, lowering.values(first, layout)};
    }
    layout_ = start->layout;
    state_.emplace(start->values);
  }

  Tile read() const {
    const Share share = {layout_, state_.value()};
    if (is_matrices_) return matrix_tile(lowering_, lowering_.type(variable_), share);
    if (step_ == nullptr) return lowering_.tiles.held(share);
    return lowering_.tiles.apply(formula_of(lowering_.module, *step_),
                                 {first_, Tiles::uniform(share.values[0])});
  }

  Values next() const {
    if (is_matrices_) return lowering_.tile_of[next_]->matrices.value().values;
    if (step_ == nullptr) return lowering_.values(next_, layout_);
    const Value sum = Values(state_.value())[0];
    const Layout corner = {std::vector(lowering_.type(variable_).bits(), Layout::kZero)};
    return {sum + convert(lowering_.values(step_->operands[1], corner)[0], sum.type())};
  }

  void write(const Values& values) { state_.value() = values; }

  // Takes the layout in which the body leaves it. False if that is the one that it had.
  bool adapt() {
    const std::optional<Layout>& left_in = lowering_.tile_of[next_]->layout;
    if (is_matrices_ || step_ != nullptr || !left_in || *left_in == layout_) return false;
    lowering_.loop_layouts[variable_] = *left_in;
    return true;
  }

 private:
  Lowering& lowering_;
  Id variable_, next_;
  Tile first_;
  const Operation* step_ = nullptr;  // if it moves as a whole. Only the sum of its steps is then kept.
  bool is_matrices_ = false;
  Layout layout_;
  std::optional<Variables> state_;
};

// Returns false, and leaves a useless trace, if it `may_adapt` and other layouts would suit its variables.
bool trace_loop(Lowering& lowering, const Operation& op, bool may_adapt) {
  const bool counts = op.name == "scf.for";
  const Region &first = op.regions.front(), &body = op.regions.back();
  const Ids names(first.arguments.begin() + (counts ? 1 : 0), first.arguments.end());
  std::deque<LoopVariable> variables;
  for (size_t i = 0; i < names.size(); ++i)
    variables.emplace_back(lowering, names[i], op.operands[i + (counts ? 3 : 0)], body.results[i]);
  Variable counter(counts ? lowering.scalar(op.operands[0]) : u32(0));
  const auto read_variables = [&](const Ids& into) {
    for (size_t i = 0; i < into.size(); ++i) lowering.tile_of[into[i]] = variables[i].read();
  };
  const auto is_below_end = [&] {
    const auto number = op.keyword() == "unsigned" ? unsigned_in : number_in;
    const DType dtype = lowering.type(op.operands[1]).dtype;
    return number(dtype, counter) < number(dtype, lowering.scalar(op.operands[1]));
  };

  // A trip follows the accesses of the one before.
  for (const Region& region : op.regions) lowering.memory.unordered |= lowering.analysis.touched(region);
  const Touched unordered = lowering.memory.unordered;
  std::vector<std::pair<Layout, Variables>> results;  // of a `while`, which its test gives
  const auto take_trip = [&] {
    read_variables(names);
    if (counts) {
      lowering.tile_of[first.arguments[0]] = lowering.tiles.held(counter);
    } else {
      lowering.run(first);
      for (size_t i = 0; i < op.results.size(); ++i) {
        const Id passed = first.results[i + 1];
        const Layout layout = lowering.layout_of({passed});
        results.emplace_back(layout, lowering.values(passed, layout));
        lowering.tile_of[body.arguments[i]] = lowering.tile_of[passed];
      }
    }
    break_unless(counts ? is_below_end() : lowering.scalar(first.results[0]));
    lowering.run(body);
    std::vector<Values> nexts;
    for (const LoopVariable& variable : variables) nexts.push_back(variable.next());
    for (size_t i = 0; i < nexts.size(); ++i) variables[i].write(nexts[i]);
    if (counts) counter = counter + lowering.scalar(op.operands[2]);
  };
  repeat([&] { lowering.tiles.scoped(take_trip); });
  lowering.memory.unordered = unordered;

  if (counts) read_variables(op.results);
  for (size_t i = 0; i < results.size(); ++i)
    lowering.tile_of[op.results[i]] = lowering.tiles.held({results[i].first, results[i].second});
  return !may_adapt ||
         std::ranges::count_if(variables, [](LoopVariable& variable) { return variable.adapt(); }) == 0;
}

}  // namespace

void lower_if(Lowering& lowering, const Operation& op) {
  const Touched before = lowering.memory.unordered;
  Touched after;
  std::vector<std::pair<Layout, Variables>> results;
  const auto take = [&](size_t side) {
    lowering.memory.unordered = before;
    if (side < op.regions.size())
      lowering.tiles.scoped([&] {
        const Region& region = op.regions[side];
        lowering.run(region);
        for (size_t i = 0; i < region.results.size(); ++i) {
          const Layout layout = side == 0 ? lowering.layout_of({region.results[i]}) : results[i].first;
          const Values values = lowering.values(region.results[i], layout);
          side == 0 ? void(results.emplace_back(layout, values)) : void(results[i].second = values);
        }
      });
    after |= lowering.memory.unordered;
  };
  when(lowering.scalar(op.operands[0]), [&] { take(0); }, [&] { take(1); });
  lowering.memory.unordered = after;
  for (size_t i = 0; i < results.size(); ++i)
    lowering.tile_of[op.results[i]] = lowering.tiles.held({results[i].first, results[i].second});
}

// Only the body shows which layouts its variables should have, so a loop may be traced twice.
void lower_loop(Lowering& lowering, const Operation& op) {
  const size_t nodes = program().nodes.size(), variables = program().variables.size();
  bool is_settled = false;
  lowering.tiles.scoped([&] { is_settled = trace_loop(lowering, op, true); });
  if (is_settled) return;
  program().nodes.resize(nodes);
  program().variables.resize(variables);
  trace_loop(lowering, op, false);
}

}  // namespace anygpu::triton
