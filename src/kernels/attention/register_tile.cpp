#include "kernels/attention/tile.h"
#include "lang/trace.h"

namespace anygpu::kernels {
namespace {

constexpr uint32_t kFloatsPerEntry = 4;

// A product of two blocks, summed in the registers of a grid of threads. A thread's rows and columns are
// spread over the product, so that neighbouring threads read neighbouring entries of shared memory.
class BlockProduct {
 public:
  // With `transposes` it is left * right^T, and else a thread's columns come four at a time.
  BlockProduct(uint32_t rows, uint32_t columns, bool transposes)
      : transposes_(transposes),
        threads_down_(program().group_size / kThreadsAcross),
        rows_(rows / threads_down_),
        columns_(columns / kThreadsAcross),
        sums_(Values(size_t{rows_} * columns_, constant(Type::F32, 0))) {}

  // Each entry of the right factor is used up before the next is read, which spares registers.
  void add(const SharedBlock& left, const SharedBlock& right) {
    loop(0, left.columns(), kFloatsPerEntry, [&](Value depth) {
      Values sums = sums_;
      std::vector<Values> of_left;
      for (uint32_t i = 0; i < rows_; ++i) of_left.push_back(left.read(row(i), depth, kFloatsPerEntry));
      const auto add_term = [&](uint32_t i, uint32_t j, uint32_t k, Value of_right) {
        sums[i * columns_ + j] = fma(of_left[i][k], of_right, sums[i * columns_ + j]);
      };
      for (uint32_t j = 0; j < columns_ && transposes_; ++j) {
        const Values by_depth = right.read(column(j), depth, kFloatsPerEntry);
        for (uint32_t i = 0; i < rows_; ++i) {
          for (uint32_t k = 0; k < kFloatsPerEntry; ++k) add_term(i, j, k, by_depth[k]);
        }
      }
      for (uint32_t j = 0; j < columns_ && !transposes_; j += kFloatsPerEntry) {
        for (uint32_t k = 0; k < kFloatsPerEntry; ++k) {
          const Values by_column = right.read(depth + k, column(j), kFloatsPerEntry);
          for (uint32_t i = 0; i < rows_; ++i) {
            for (uint32_t n = 0; n < kFloatsPerEntry; ++n) add_term(i, j + n, k, by_column[n]);
          }
        }
      }
      sums_ = sums;
    });
  }

  // `factors` has a float32 for each row.
  void scale_rows(const Shared& factors) {
    Values sums = sums_;
    for (uint32_t i = 0; i < rows_; ++i) {
      const Value factor = factors.load(row(i));
      for (uint32_t j = 0; j < columns_; ++j) sums[i * columns_ + j] = sums[i * columns_ + j] * factor;
    }
    sums_ = sums;
  }

  // Stores as many columns from `first_column` on as the block has.
  void store(const SharedBlock& block, uint32_t first_column = 0) const {
    const Values sums = sums_;
    const uint32_t first = first_column / kThreadsAcross,
                   count = std::min(columns_ - first, block.columns() / kThreadsAcross);
    for (uint32_t i = 0; i < rows_; ++i) {
      const Value* own = &sums[i * columns_ + first];
      for (uint32_t j = 0; j < count && transposes_; ++j) {
        const MatrixPlace place = block.place(row(i), column(j));
        place.memory.store_component(place.index, column(j) % kFloatsPerEntry, bitcast(own[j], Type::U32));
      }
      for (uint32_t j = 0; j < count && !transposes_; j += kFloatsPerEntry)
        block.write(row(i), column(j), Values(own + j, own + j + kFloatsPerEntry));
    }
  }

 private:
  static constexpr uint32_t kThreadsAcross = 8;

  Value row(uint32_t i) const { return thread_id() / kThreadsAcross + i * threads_down_; }
  Value column(uint32_t j) const {
    return thread_id() % kThreadsAcross * (transposes_ ? 1 : kFloatsPerEntry) + j * kThreadsAcross;
  }

  bool transposes_;
  uint32_t threads_down_, rows_, columns_;
  Variables sums_;
};

class RegisterTile final : public Tile {
 public:
  RegisterTile(const BoundPass& pass, const BoundPass::Place& place, Blocks& blocks)
      : Tile(pass, blocks),
        schedule_(pass.schedule),
        threads_of_a_row_(schedule_.threads / schedule_.rows),
        count_(schedule_.columns / threads_of_a_row_),
        first_row_(place.first_row),
        row_(thread_id() % apart() + thread_id() / kBand * apart()),
        first_(thread_id() / apart() % threads_of_a_row_ * count_) {
    while (scores_.size() < count_products(pass.kind))
      scores_.emplace_back(DType::F32, schedule_.rows, schedule_.columns);
    for (const Side side : {kKeySide, kValueSide}) {
      while (has_result(pass.kind, side) && results_[side].size() < schedule_.held / schedule_.slice)
        results_[side].emplace_back(schedule_.rows, schedule_.slice, false);
    }
  }

  // All products come before the step and all sums after it, so that it needs only two barriers.
  void for_steps(const Head& head, Value first_column, const Block& step) override {
    region_ = {head, first_row_, schedule_.rows, first_column, schedule_.columns};
    for (size_t side = 0; side < scores_.size(); ++side) {
      BlockProduct product(schedule_.rows, schedule_.columns, true);
      blocks_.for_slices(static_cast<Side>(side), [&](const SharedBlock& kept, const SharedBlock& streamed) {
        product.add(kept, streamed);
      });
      product.store(scores_[side]);
    }
    barrier();
    step();
    barrier();
    for (const Side side : {kKeySide, kValueSide}) {
      if (!has_result(pass_.kind, side)) continue;
      blocks_.for_held_slices(side, [&](uint32_t slice, const SharedBlock& streamed) {
        if (factors_) results_[side][slice].scale_rows(*factors_);
        results_[side][slice].add(weights(side), streamed);
      });
    }
  }

  Values product(Side side) override { return scores_[side].read(row_, first_, count_); }
  void accumulate(const Values& elements, Side side) override { weights(side).write(row_, first_, elements); }

  void rescale(const Values& factors) override {
    const Shared& memory = factors_.emplace(Type::F32, schedule_.rows);
    when(first_ == 0, [&] { memory.store(row_, factors[0]); });
  }

  void if_needed(Value, const Block& action) const override { action(); }

  Values of_queries(const Shared& memory, uint32_t first) const override {
    if (!pass_.by_keys) return Values(count_, memory.load(first + row_));
    Values all;
    for (uint32_t n = 0; n < count_; ++n) all.push_back(memory.load(first_ + (first + n)));
    return all;
  }

  size_t slots() const override { return 1; }
  Values rows() const override { return {first_row_ + row_}; }

  Values across_rows(const Values& slots, Value (*combine)(Value, Value)) const override {
    Variables both(slots);
    butterfly(both, apart(), u32(kBand),
              [&](Value, const Values& theirs) { both[0] = combine(both[0], theirs[0]); });
    return both;
  }

  void for_rows(const Values& slots, const std::function<void(Value, Value)>& visit) const override {
    when(first_ == 0 && rows()[0] < pass_.row_count, [&] { visit(rows()[0], slots[0]); });
  }

  // The sums go through the block of scores, so that a thread has neighbours in a row.
  void store(Side side, const Head& head, const Values& factors, const Values& earlier_shares) override {
    const uint32_t width = 16 / size_of(pass_.results[side].bound.buffer.dtype);
    const Value first_feature = schedule_.held < pass_.features ? pass_.first_feature : u32(0);
    for (uint32_t slice = 0; slice < results_[side].size(); ++slice) {
      for (uint32_t within = 0; within < schedule_.slice; within += schedule_.columns) {
        barrier();
        results_[side][slice].store(scores_[0], within);
        barrier();
        for (uint32_t i = 0; i < count_; i += width) {
          const Value feature = first_ + (within + i);
          Values values = scores_[0].read(row_, first_ + i, width);
          for (Value& x : values) x = x * factors[0];
          when(feature < schedule_.slice, [&] {
            pass_.store(side, head, rows()[0], first_feature + slice * schedule_.slice + feature, values,
                        earlier_shares[0]);
          });
        }
      }
    }
  }

 private:
  // The threads of a row lie within this many, as far apart as can be, so that neighbours meet different
  // banks.
  static constexpr uint32_t kBand = 32;
  uint32_t apart() const { return kBand / threads_of_a_row_; }

  Values columns() const override {
    Values all;
    for (uint32_t n = 0; n < count_; ++n) all.push_back(region_.first_column + first_ + n);
    return all;
  }

  // P takes the place of S, and dS that of dP.
  const SharedBlock& weights(Side side) const { return scores_[side == kValueSide ? 0 : 1]; }

  const AttentionSchedule& schedule_;
  uint32_t threads_of_a_row_, count_;
  // This thread has `count_` scores of the block's row `row_`, from column `first_` on.
  Value first_row_, row_, first_;
  std::vector<SharedBlock> scores_;                   // by side
  std::array<std::vector<BlockProduct>, 2> results_;  // by side and slice
  std::optional<Shared> factors_;
};

}  // namespace

std::unique_ptr<Tile> make_register_tile(const BoundPass& pass, const BoundPass::Place& place,
                                         Blocks& blocks) {
  return std::make_unique<RegisterTile>(pass, place, blocks);
}

}  // namespace anygpu::kernels
