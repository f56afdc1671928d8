#include "triton/lowering.h"

// Operations along an axis. Reductions and scans take one bit of its index at a time.
namespace anygpu::triton {
namespace {

// More registers than this are not filled for the sake of fewer exchanges.
constexpr uint32_t kRegistersForPartials = 16;

// The operands of one fold, element by element.
struct Tuples {
  Tuples(Layout layout, const std::vector<Values>& columns) : layout(std::move(layout)) {
    for (size_t slot = 0; slot < columns[0].size(); ++slot) {
      rows.emplace_back();
      for (const Values& column : columns) rows.back().push_back(column[slot]);
    }
  }

  Values column(size_t operand) const {
    Values values;
    for (const Values& row : rows) values.push_back(row[operand]);
    return values;
  }

  Layout layout;
  std::vector<Values> rows;
};

Tuples operands_of(Lowering& lowering, const Operation& op) {
  const Layout layout = lowering.layout_of(op.operands);
  std::vector<Values> columns;
  for (const Id operand : op.operands) columns.push_back(lowering.values(operand, layout));
  return {layout, columns};
}

Tuples moved(Threads& threads, const Tuples& tuples, const Layout& to) {
  std::vector<Values> columns;
  for (size_t i = 0; i < tuples.rows[0].size(); ++i)
    columns.push_back(threads.move({tuples.layout, tuples.column(i)}, to));
  return {to, columns};
}

bool is_lane(const Threads& threads, int source) {
  return source >= 0 && std::cmp_less(source, threads.lane_bits());
}

Value thread_has(int bit) { return (thread_id() >> bit & 1) != 0; }

// The elements whose index has a 0 at `bit`, and those with a 1. Every thread that held either gets both, in
// the same order, so their results agree to the bit.
std::pair<Tuples, Tuples> halves(Threads& threads, const Tuples& tuples, uint32_t bit) {
  const int source = tuples.layout.sources[bit];
  const Layout rest = tuples.layout.with(bit, Layout::kZero);
  std::pair both(tuples, tuples);
  if (is_lane(threads, source)) {
    const Value is_upper = thread_has(source);
    for (size_t slot = 0; slot < tuples.rows.size(); ++slot) {
      for (size_t i = 0; i < tuples.rows[slot].size(); ++i) {
        const Value own = tuples.rows[slot][i], theirs = shuffle_xor(own, u32(1U << source));
        both.first.rows[slot][i] = select(is_upper, theirs, own);
        both.second.rows[slot][i] = select(is_upper, own, theirs);
      }
    }
  } else {
    const Tuples paired = moved(threads, tuples, rest.with(bit, Layout::kRegister));
    both = {moved(threads, paired, rest), moved(threads, paired, rest.with(bit, Layout::kOne))};
  }
  both.first.layout = both.second.layout = rest;
  return both;
}

Values combine(Lowering& lowering, const Operation& op, Values first, const Values& second) {
  first.insert(first.end(), second.begin(), second.end());
  return lowering.call(op.regions[0], first);
}

Tuples combine(Lowering& lowering, const Operation& op, Tuples first, const Tuples& second) {
  for (size_t slot = 0; slot < first.rows.size(); ++slot)
    first.rows[slot] = combine(lowering, op, first.rows[slot], second.rows[slot]);
  return first;
}

// Brings bits that tell subgroups apart into the lanes that hold copies, and then into registers.
Layout within_reach(const Threads& threads, Layout layout, const std::vector<uint32_t>& bits) {
  for (const uint32_t bit : bits) {
    const int free_lane = std::countr_one(layout.thread_mask());
    if (is_lane(threads, free_lane)) {
      layout.sources[bit] = free_lane;
    } else if (bit == bits[0] || layout.registers() < kRegistersForPartials) {
      layout.sources[bit] = Layout::kRegister;
    }
  }
  return layout;
}

std::vector<uint32_t> bits_of_axis(const Lowering& lowering, const Operation& op) {
  const TileType& type = lowering.type(op.operands[0]);
  return bit_range(type.first_bit(op.number("axis")), type.axes.at(op.number("axis")));
}

void set_results(Lowering& lowering, const Operation& op, const Tuples& tuples) {
  for (size_t i = 0; i < op.results.size(); ++i)
    lowering.tile_of[op.results[i]] = lowering.tiles.held({tuples.layout, tuples.column(i)});
}

Placement in_index_order(uint32_t bits) { return Placement::rows(bits, bit_range(0, bits), {}, 0); }

}  // namespace

void lower_reduce(Lowering& lowering, const Operation& op) {
  Threads& threads = lowering.threads;
  Tuples tuples = operands_of(lowering, op);
  for (std::vector<uint32_t> left = bits_of_axis(lowering, op); !left.empty();) {
    // Registers come first, and lanes next.
    const auto next =
        std::ranges::min_element(left, {}, [&](uint32_t bit) { return tuples.layout.sources[bit]; });
    if (const int source = tuples.layout.sources[*next]; source >= 0 && !is_lane(threads, source)) {
      tuples = moved(threads, tuples, within_reach(threads, tuples.layout, left));
      continue;
    }
    const auto [lower, upper] = halves(threads, tuples, *next);
    tuples = combine(lowering, op, lower, upper);
    left.erase(next);
  }
  std::erase(tuples.layout.sources, Layout::kZero);
  set_results(lowering, op, tuples);
}

// After each bit, `sums` holds the running sums within stretches twice as long, and `totals` their totals.
void lower_scan(Lowering& lowering, const Operation& op) {
  const bool is_reversed = op.attribute("reverse").starts_with("true");
  Tuples sums = operands_of(lowering, op), totals = sums;
  for (const uint32_t bit : bits_of_axis(lowering, op)) {
    auto [earlier, later] = halves(lowering.threads, totals, bit);
    if (is_reversed) std::swap(earlier, later);
    const int source = sums.layout.sources[bit];
    for (uint32_t slot = 0; slot < sums.rows.size(); ++slot) {
      const uint32_t index = sums.layout.index_of(slot);
      if (source < 0 && has_bit(index, bit) == is_reversed) continue;
      Values& own = sums.rows[slot];
      const Values longer = combine(lowering, op, earlier.rows[earlier.layout.slot_of(index)], own);
      for (size_t i = 0; i < own.size(); ++i)
        own[i] = source < 0 ? longer[i] : select(thread_has(source) ^ is_reversed, longer[i], own[i]);
    }
    totals = combine(lowering, op, earlier, later);
  }
  set_results(lowering, op, sums);
}

// An index outside the axis wraps.
void lower_gather(Lowering& lowering, const Operation& op) {
  Threads& threads = lowering.threads;
  const TileType &from = lowering.type(op.operands[0]), &to = lowering.module.type_of(op);
  const size_t axis = op.number("axis");
  const uint32_t first = from.first_bit(axis);
  const Layout source = lowering.layout_of({op.operands[0]}), layout = lowering.layout_of({op.operands[1]});
  const Values values = lowering.values(op.operands[0], source),
               indices = lowering.values(op.operands[1], layout);
  const Placement placement = in_index_order(from.bits());
  const auto gather_words = [&](uint32_t word) {
    threads.claim(placement.words);
    threads.write({source, to_words(values, word)}, placement, u32(0));
    barrier();
    Values words;
    for (uint32_t slot = 0; slot < indices.size(); ++slot) {
      const Value index = layout.index_in(thread_id()) + layout.index_of(slot);
      const Value along = convert(indices[slot], Type::U32) & ((1U << from.axes[axis]) - 1);
      const Value outer = index >> (first + to.axes[axis]), inner = index & ((1U << first) - 1);
      words.push_back(threads.load((outer << from.axes[axis] | along) << first | inner));
    }
    return words;
  };
  lowering.tile_of[op.results[0]] = lowering.tiles.held({layout, from_words(values[0].type(), gather_words)});
}

void lower_histogram(Lowering& lowering, const Operation& op) {
  Threads& threads = lowering.threads;
  const TileType& type = lowering.module.type_of(op);
  const Layout source = lowering.layout_of(op.operands), layout = lowering.usual_layout(type);
  const Values values = lowering.values(op.operands[0], source);
  const Values masks =
      op.operands.size() > 1 ? lowering.values(op.operands[1], source) : Values(values.size(), 1);
  const Placement placement = in_index_order(type.bits());
  threads.claim(placement.words);
  threads.write({layout, Values(layout.registers(), u32(0))}, placement, u32(0));
  barrier();
  for (size_t slot = 0; slot < values.size(); ++slot) {
    const Value x = values[slot], bin = convert(x, Type::U32);
    when(threads.is_owner(source) && masks[slot] && x >= 0 && x < (1U << type.bits()),
         [&] { threads.memory().add_to_component(bin >> 2, bin & 3, 1); });
  }
  barrier();
  const auto counts = [&](uint32_t) { return threads.read(layout, placement, u32(0)); };
  lowering.tile_of[op.results[0]] = lowering.tiles.held({layout, from_words(Type::I32, counts)});
}

}  // namespace anygpu::triton
