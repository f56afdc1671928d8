#include "triton/lowering.h"

#include "triton/kernel.h"
#include "triton/syntax.h"

namespace anygpu::triton {
namespace {

// For tiles that are never loaded or stored: the words of one entry of shared memory.
constexpr uint32_t kUsualVectorBits = 2;

// An error that already names its line.
template <class Error>
struct Placed : Error {
  using Error::Error;
};

void lower_constant(Lowering& lowering, const Operation& op) {
  const TileType& type = lowering.module.type_of(op);
  const Value x =
      op.name == "ub.poison" ? from_bits(register_type(type), 0) : constant_of(type.dtype, literal_of(op));
  lowering.tile_of[op.results[0]] = type.bits() == 0 ? lowering.tiles.held(x) : Tiles::uniform(x);
}

void lower_range(Lowering& lowering, const Operation& op) {
  lowering.tile_of[op.results[0]] = Tiles::range(op.number("start"));
}

void lower_grid(Lowering& lowering, const Operation& op) {
  const auto& sizes = op.name == "tt.get_program_id" ? lowering.inputs.program_id : lowering.inputs.programs;
  lowering.tile_of[op.results[0]] = lowering.tiles.held(bitcast(sizes.at(op.keyword()[0] - 'x'), Type::I32));
}

// These only rename the bits of an index.
void lower_view(Lowering& lowering, const Operation& op) {
  const TileType &from = lowering.type(op.operands[0]), &to = lowering.module.type_of(op);
  std::vector<int> bits(from.bits());
  std::iota(bits.begin(), bits.end(), op.name == "tt.split" ? -1 : 0);
  const bool permutes = op.name == "tt.trans";
  for (size_t axis = 0; (permutes || op.name == "tt.broadcast") && axis < to.axes.size(); ++axis) {
    const size_t source = permutes ? op.numbers("order")[axis] : axis;
    const auto first = bits.begin() + from.first_bit(source);
    std::iota(first, first + from.axes[source], to.first_bit(axis));
  }
  for (size_t i = 0; i < op.results.size(); ++i) {
    if (op.name == "tt.split") bits[0] = i == 0 ? Layout::kZero : Layout::kOne;
    lowering.tile_of[op.results[i]] = lowering.tiles.view(lowering.tile_of[op.operands[0]], bits, to.bits());
  }
}

void lower_join(Lowering& lowering, const Operation& op) {
  const uint32_t bit = op.name == "tt.cat" ? lowering.type(op.operands[0]).bits() : 0;
  lowering.tile_of[op.results[0]] =
      lowering.tiles.joined(lowering.tile_of[op.operands[0]], lowering.tile_of[op.operands[1]], bit);
}

void lower_elementwise(Lowering& lowering, const Operation& op) {
  const uint32_t bits = lowering.module.type_of(op).bits();
  std::vector<Tile> operands;
  for (const Id operand : op.operands) {
    const Tile& tile = lowering.tile_of[operand];
    operands.push_back(lowering.type(operand).bits() == bits ? tile : lowering.tiles.view(tile, {}, bits));
  }
  lowering.tile_of[op.results[0]] = lowering.tiles.apply(formula_of(lowering.module, op), operands);
}

void lower_assert(Lowering& lowering, const Operation& op) {
  Value holds = constant(Type::Bool, 1);
  for (const Value x : lowering.values(op.operands[0], lowering.layout_of(op.operands))) holds = holds && x;
  lowering.inputs.reports.fail_if(op, !holds);
}

void lower_barrier(Lowering& lowering, const Operation&) { lowering.memory.wait(Among::Group); }

using Rule = void (*)(Lowering&, const Operation&);

Rule rule_for(const Operation& op) {
  // clang-format off
  static const std::map<std::string_view, Rule> kRules = {
      {"arith.constant", lower_constant}, {"ub.poison", lower_constant}, {"tt.make_range", lower_range},
      {"tt.get_program_id", lower_grid}, {"tt.get_num_programs", lower_grid},
      {"tt.splat", lower_view}, {"tt.unsplat", lower_view}, {"tt.expand_dims", lower_view},
      {"tt.broadcast", lower_view}, {"tt.reshape", lower_view}, {"tt.trans", lower_view}, {"tt.split", lower_view},
      {"tt.join", lower_join}, {"tt.cat", lower_join},
      {"tt.load", lower_load}, {"tt.store", lower_store},
      {"tt.atomic_rmw", lower_atomic}, {"tt.atomic_cas", lower_atomic},
      {"tt.reduce", lower_reduce}, {"tt.scan", lower_scan}, {"tt.gather", lower_gather},
      {"tt.histogram", lower_histogram}, {"tt.dot", lower_dot},
      {"scf.if", lower_if}, {"scf.for", lower_loop}, {"scf.while", lower_loop},
      {"gpu.barrier", lower_barrier}, {"ttg.barrier", lower_barrier}, {"tt.assert", lower_assert},
      {"llvm.intr.assume", [](Lowering&, const Operation&) {}}};
  // clang-format on
  const auto known = kRules.find(op.name);
  return known != kRules.end() ? known->second : is_elementwise(op) ? lower_elementwise : nullptr;
}

}  // namespace

void check_coverage(const Module& module) {
  walk(module.body, [&](const Operation& op) {
    if (rule_for(op) != nullptr && (!is_elementwise(op) || formula_of(module, op))) return;
    const std::string symbol = syntax::unquoted(op.attribute("symbol"));
    throw Unsupported(module.describe(op) + " uses `" + (symbol.empty() ? op.name : symbol) +
                      "`, which anygpu does not support");
  });
}

Lowering::Lowering(const Module& module, const Analysis& analysis, const Schedule& schedule,
                   const Inputs& inputs)
    : module(module),
      analysis(analysis),
      schedule(schedule),
      inputs(inputs),
      threads(schedule.thread_bits, schedule.lane_bits),
      tiles(threads),
      memory(inputs.windows),
      tile_of(module.types.size()) {
  for (size_t i = 0; i < inputs.arguments.size(); ++i)
    tile_of[module.body.arguments[i]] = tiles.held(inputs.arguments[i]);
  walk(module.body, [&](const Operation& op) {
    if (const std::optional<Vectors> vectors = access_of(op) ? analysis.vectors(op) : std::nullopt) {
      uint32_t& widest = vector_bits[type(op.operands[0]).bits()];
      if (memory.has_vectors(analysis[op.operands[0]].origins)) widest = std::max(widest, vectors->bits);
    }
  });
}

void Lowering::run(const Region& region) {
  for (const Operation& op : region.operations) {
    try {
      rule_for(op)(*this, op);
    } catch (const Placed<TooLarge>&) {
      throw;
    } catch (const Placed<Unsupported>&) {
      throw;
    } catch (const TooLarge& error) {
      throw Placed<TooLarge>(module.describe(op) + " has a tile that does not fit: `" + op.name + "` needs " +
                             error.what());
    } catch (const Unsupported& error) {
      throw Placed<Unsupported>(module.describe(op) + " cannot run `" + op.name +
                                "` on anygpu: " + error.what());
    }
  }
}

Values Lowering::call(const Region& region, const Values& arguments) {
  Values results;
  tiles.scoped([&] {
    for (size_t i = 0; i < arguments.size(); ++i) tile_of[region.arguments[i]] = tiles.held(arguments[i]);
    run(region);
    for (const Id result : region.results) results.push_back(scalar(result));
  });
  return results;
}

Layout Lowering::usual_layout(const TileType& type, std::optional<size_t> axis) const {
  const auto widest = vector_bits.find(type.bits());
  return coalesced(type, axis.value_or(type.axes.size() - 1),
                   widest != vector_bits.end() ? widest->second : kUsualVectorBits, threads.bits());
}

Layout Lowering::layout_of(const Ids& values) const {
  std::vector<Tile> held;
  for (const Id value : values) held.push_back(tile_of[value]);
  return shared_layout(held).value_or(usual_layout(type(values[0])));
}

}  // namespace anygpu::triton
