#include "lang/opaque.h"
#include "lang/trace.h"
#include "triton/lowering.h"

// Matrix products. Both factors go to shared memory, in pieces of their depth if they must. Each subgroup
// then sums a block of cooperative matrices, or each thread its own elements.
namespace anygpu::triton {
namespace {

// A thread takes four steps of the depth at once, which is one vector of the left factor.
constexpr uint32_t kStepBits = 2;
constexpr uint32_t kMostUnrolledSteps = 4;
// A driver may unroll a loop whose count it sees, so it does not see one that would give more products.
constexpr uint32_t kMostUnrolledProducts = 512;
// Products leave their matrices through no more shared memory than this, so that several groups fit a core.
constexpr uint32_t kMostStagedWords = 5000;

uint32_t bits_in(uint32_t length) { return std::countr_zero(length); }

// One factor, with `depth` and `across` as ranges of its index's bits.
struct Factor {
  Factor(Lowering& lowering, Id value, bool is_left) : type(lowering.type(value)) {
    const size_t last = type.axes.size() - 1;
    depth = bit_range(0, type.axes[last]);
    across = bit_range(type.axes[last], type.axes[last - 1]);
    batch = bit_range(depth.size() + across.size(), type.bits() - depth.size() - across.size());
    if (!is_left) std::swap(depth, across);
    along_depth = is_left;
    share.layout = lowering.layout_of({value});
    share.values = lowering.values(value, share.layout);
  }

  // Two 16-bit neighbours in each word, along whichever axis a thread holds both.
  void pair_up(Threads& threads) {
    const auto is_paired = [&](bool deep) { return share.layout.sources[(deep ? depth : across)[0]] < 0; };
    if (!is_paired(along_depth) && is_paired(!along_depth)) along_depth = !along_depth;
    const uint32_t bit = (along_depth ? depth : across)[0];
    const Layout pairs = share.layout.with(bit, Layout::kRegister), words = pairs.with(bit, Layout::kZero);
    const Share both = {pairs, threads.move(share, pairs)};
    const Values seconds = threads.move(both, pairs.with(bit, Layout::kOne));
    share = {words, threads.move(both, words)};
    for (size_t i = 0; i < seconds.size(); ++i) share.values[i] = share.values[i] | seconds[i] << 16;
    has_pairs = true;
  }

  // With the lowest `depth_bits` in each piece.
  void place(uint32_t depth_bits) {
    std::vector<uint32_t> columns = along_depth ? depth : across, rows = along_depth ? across : depth;
    if (has_pairs) columns.erase(columns.begin());
    rows.insert(rows.end(), batch.begin(), batch.end());
    uint32_t piece_mask = 0;
    for (size_t i = depth_bits; i < depth.size(); ++i) piece_mask |= 1U << depth[i];
    placement = Placement::rows(type.bits(), columns, rows, piece_mask);
  }

  // The layout in which a thread reads it for the result's `layout`, where `across` starts at bit `first`.
  Layout layout_for(const Layout& result, uint32_t first, uint32_t step_bits) const {
    Layout layout = {std::vector(type.bits(), Layout::kZero)};
    for (size_t i = 0; i < across.size(); ++i) layout.sources[across[i]] = result.sources[first + i];
    for (size_t i = 0; i < batch.size(); ++i)
      layout.sources[batch[i]] = result.sources[result.sources.size() - batch.size() + i];
    for (size_t i = 0; i < step_bits; ++i) layout.sources[depth[i]] = Layout::kRegister;
    return layout;
  }

  // The index of its element for the result's `index`, at a step of the depth.
  uint32_t index_for(uint32_t index, uint32_t result_bits, uint32_t first, uint32_t step) const {
    uint32_t own = 0;
    for (size_t i = 0; i < across.size(); ++i) own |= (index >> (first + i) & 1) << across[i];
    for (size_t i = 0; i < depth.size(); ++i) own |= (step >> i & 1) << depth[i];
    return own | index >> (result_bits - batch.size()) << (type.bits() - batch.size());
  }

  // In words, for 2^bits steps of the depth.
  uint32_t stride(uint32_t bits) const { return bits < depth.size() ? placement.weights[depth[bits]] : 0; }

  const TileType& type;
  std::vector<uint32_t> depth, across, batch;
  bool along_depth, has_pairs = false;  // how it lies in shared memory
  Share share;
  Placement placement;
  uint32_t base = 0;
};

// Calls `multiply` with the number of steps of 2^step_bits, whenever a piece of both is in shared memory.
// Factors of 64 bits lie there twice, with the high words after all the low ones.
void for_pieces(Threads& threads, Factor& left, Factor& right, uint32_t step_bits,
                const std::function<void(uint32_t steps)>& multiply) {
  const uint32_t planes = size_of(left.share.values[0].type()) / 4;
  const auto words = [&] { return left.placement.words + right.placement.words; };
  uint32_t depth_bits = left.depth.size() + 1;
  do {
    left.place(--depth_bits);
    right.place(depth_bits);
  } while (depth_bits > step_bits && planes * words() > threads.capacity());
  right.base = left.placement.words;
  for (uint32_t piece = 0; piece < 1U << (left.depth.size() - depth_bits); ++piece) {
    threads.claim(planes * words());
    for (Factor* factor : {&left, &right}) {
      factor->placement.piece = piece == 0 ? 0 : piece << factor->depth[depth_bits];
      for (uint32_t plane = 0; plane < planes; ++plane)
        threads.write({factor->share.layout, to_words(factor->share.values, plane)}, factor->placement,
                      u32(factor->base + plane * words()));
      factor->placement.piece = 0;
    }
    barrier();
    multiply(1U << (depth_bits - step_bits));
  }
}

Values multiply_in_registers(Lowering& lowering, const Operation& op, const Layout& layout, Values sums) {
  Factor left(lowering, op.operands[0], true), right(lowering, op.operands[1], false);
  for (Factor* factor : {&left, &right}) {
    for (Value& x : factor->share.values) x = convert(number_in(factor->type.dtype, x), sums[0].type());
  }
  const uint32_t step_bits = std::min<uint32_t>(kStepBits, left.depth.size()), bits = layout.sources.size();
  const uint32_t first_row_bit = right.across.size();
  const Layout of_left = left.layout_for(layout, first_row_bit, step_bits),
               of_right = right.layout_for(layout, 0, step_bits);
  Variables running(sums);
  const auto take_step = [&](Value step) {
    const auto read = [&](const Factor& factor, const Layout& wanted) {
      return from_words(sums[0].type(), [&](uint32_t plane) {
        const uint32_t base = factor.base + plane * (left.placement.words + right.placement.words);
        return lowering.threads.read(wanted, factor.placement, step * factor.stride(step_bits) + base);
      });
    };
    const Values a = read(left, of_left), b = read(right, of_right);
    Values next = running;
    for (uint32_t k = 0; k < 1U << step_bits; ++k) {
      for (uint32_t slot = 0; slot < next.size(); ++slot) {
        const uint32_t index = layout.index_of(slot);
        next[slot] = fma(a[of_left.slot_of(left.index_for(index, bits, first_row_bit, k))],
                         b[of_right.slot_of(right.index_for(index, bits, 0, k))], next[slot]);
      }
    }
    running = next;
  };
  for_pieces(lowering.threads, left, right, step_bits, [&](uint32_t steps) {
    const bool is_short = steps == 1 || (steps << step_bits) * sums.size() <= kMostUnrolledProducts;
    loop(is_short ? u32(steps) : opaque(u32(steps)), take_step);
  });
  return running;
}

// A matrix is where its subgroup's first thread says.
Value first_of_subgroup() { return subgroup_id() * target().subgroup_size; }

Share multiply_matrices(Lowering& lowering, const Operation& op, Share sums) {
  Threads& threads = lowering.threads;
  Factor left(lowering, op.operands[0], true), right(lowering, op.operands[1], false);
  left.pair_up(threads);
  right.pair_up(threads);
  const uint32_t step_bits = bits_in(target().matrix_depth), bits = sums.layout.sources.size();
  const uint32_t first_row_bit = right.across.size();
  const Layout of_left = left.layout_for(sums.layout, first_row_bit, 0),
               of_right = right.layout_for(sums.layout, 0, 0);
  Variables running(sums.values);
  const auto take_step = [&](Value step) {
    const auto load = [&](const Factor& factor, const Layout& layout, Type type) {
      const Placement& placement = factor.placement;
      const Value own = layout.weigh(first_of_subgroup(), placement.weights) +
                        step * factor.stride(step_bits) + factor.base;
      Values matrices;
      for (uint32_t slot = 0; slot < layout.registers(); ++slot)
        matrices.push_back(
            load_matrix(type, {threads.memory(), (own >> 2) + placement.weigh(layout.index_of(slot)) / 4,
                               placement.pitch / 4, factor.along_depth == (type == Type::RightMatrix)}));
      return matrices;
    };
    const Values a = load(left, of_left, Type::LeftMatrix), b = load(right, of_right, Type::RightMatrix);
    Values next = running;
    for (uint32_t slot = 0; slot < next.size(); ++slot) {
      const uint32_t index = sums.layout.index_of(slot);
      next[slot] = multiply_add(a[of_left.slot_of(left.index_for(index, bits, first_row_bit, 0))],
                                b[of_right.slot_of(right.index_for(index, bits, 0, 0))], next[slot]);
    }
    running = next;
  };
  for_pieces(threads, left, right, step_bits, [&](uint32_t steps) {
    unroll_if(steps <= kMostUnrolledSteps && !target().is_lavapipe, steps, 1, take_step);
  });
  return {sums.layout, running};
}

// A thread cannot know which sums of a matrix it holds, so they leave through shared memory.
Values read_matrices(Threads& threads, const TileType& type, const Share& matrices, const Layout& to) {
  const Layout& layout = matrices.layout;
  const auto place = [&](uint32_t piece_mask) {
    return Placement::rows(type.bits(), bit_range(0, type.axes[1]), bit_range(type.axes[1], type.axes[0]),
                           piece_mask);
  };
  Placement placement = place(0);
  uint32_t between_matrices = ((1U << type.bits()) - 1) & ~layout.mask(Layout::kZero);
  while (placement.words > std::min(threads.capacity(), kMostStagedWords) && between_matrices != 0) {
    placement = place(placement.piece_mask | std::bit_floor(between_matrices));
    between_matrices &= ~placement.piece_mask;
  }
  const uint32_t copies = ((1U << threads.bits()) - 1) & ~layout.thread_mask();
  const Value first = first_of_subgroup(), own = layout.weigh(first, placement.weights);
  Values words;
  placement.for_pieces([&] {
    threads.claim(placement.words);
    when((first & copies) == 0 && thread_is_in_piece(layout, placement, first), [&] {
      for (uint32_t slot = 0; slot < layout.registers(); ++slot) {
        const uint32_t index = layout.index_of(slot);
        if (index_is_in_piece(layout, placement, index))
          store_matrix({threads.memory(), (own >> 2) + placement.weigh(index) / 4, placement.pitch / 4},
                       matrices.values[slot]);
      }
    });
    barrier();
    threads.read_piece(words, to, placement);
  });
  return from_words(Type::F32, [&](uint32_t) { return words; });
}

}  // namespace

bool suits_matrices(const Target& target, const Module& module, const Operation& op) {
  if (op.name != "tt.dot") return false;
  const TileType &left = module.types[op.operands[0]], &result = module.type_of(op);
  return has_matrices(target, left.dtype) && module.types[op.operands[1]].dtype == left.dtype &&
         result.dtype == DType::F32 && result.axes.size() == 2 &&
         result.axes[0] >= bits_in(target.matrix_rows) && result.axes[1] >= bits_in(target.matrix_columns) &&
         left.axes[1] >= bits_in(target.matrix_depth);
}

// The bits within a matrix are fixed. Each subgroup gets a block of matrices that is as square as can be.
std::optional<Share> zero_matrices(const Lowering& lowering, const Operation& op) {
  if (!suits_matrices(target(), lowering.module, op) ||
      lowering.schedule.matrices != lowering.type(op.operands[0]).dtype)
    return std::nullopt;
  const TileType& type = lowering.module.type_of(op);
  Layout layout = {std::vector(type.bits(), Layout::kRegister)};
  const uint32_t column_end = type.axes[1], row_end = type.bits();
  uint32_t column = bits_in(target().matrix_columns), row = column_end + bits_in(target().matrix_rows);
  std::fill_n(layout.sources.begin(), column, Layout::kZero);
  std::fill(layout.sources.begin() + column_end, layout.sources.begin() + row, Layout::kZero);
  for (uint32_t bit = lowering.threads.lane_bits(); bit < lowering.threads.bits(); ++bit) {
    if (row == row_end && column == column_end) break;
    layout.sources[row_end - row > column_end - column ? row++ : column++] = static_cast<int>(bit);
  }
  return Share{layout, Values(layout.registers(), constant(Type::SumMatrix, 0))};
}

Tile matrix_tile(Lowering& lowering, const TileType& type, const Share& matrices) {
  const auto compute = [&threads = lowering.threads, type, matrices](const Layout& to) {
    return read_matrices(threads, type, matrices, to);
  };
  return std::make_shared<TileValue>(TileValue{compute, lowering.usual_layout(type), matrices});
}

// Every precision that Triton offers for float32 is met by float32 itself.
void lower_dot(Lowering& lowering, const Operation& op) {
  const TileType& type = lowering.module.type_of(op);
  const Tile addend = lowering.tile_of[op.operands[2]];
  Tile& result = lowering.tile_of[op.results[0]];
  if (const std::optional<Share> zeros = zero_matrices(lowering, op)) {
    result = matrix_tile(lowering, type, multiply_matrices(lowering, op, addend->matrices.value_or(*zeros)));
    if (!addend->matrices && !lowering.analysis.is_zero(op.operands[2]))
      result = lowering.tiles.apply([](const Values& x) { return x[0] + x[1]; }, {addend, result});
    return;
  }
  const Layout layout = lowering.layout_of({op.operands[2]});
  Values sums = lowering.tiles.values(addend, layout);
  for (Value& x : sums) x = number_in(type.dtype, x);
  sums = multiply_in_registers(lowering, op, layout, sums);
  for (Value& x : sums) x = to_register(type.dtype, x);
  result = lowering.tiles.held({layout, sums});
}

}  // namespace anygpu::triton
