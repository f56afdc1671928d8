#include "kernels/attention/tile.h"
#include "lang/opaque.h"

namespace anygpu::kernels {
namespace {

// The floats of an entry of shared memory.
constexpr uint32_t kWidth = 4;

// The threads form a grid. Each has the same rows of the scores and of the results, and of both some runs of
// kWidth columns.
class RegisterTile final : public Tile {
 public:
  RegisterTile(const BoundPass& pass, const BoundPass::Place& place, Blocks& blocks)
      : Tile(pass, blocks),
        schedule_(pass.schedule),
        across_(schedule_.threads_across),
        down_(schedule_.threads / across_),
        rows_(schedule_.rows / down_),
        columns_(schedule_.columns / across_),
        features_(schedule_.held / across_),
        first_row_(place.first_row),
        // Four neighbouring threads are a square, which NVIDIA's shared memory serves in half the time.
        x_(thread_id() / 2 % across_),
        y_(thread_id() % 2 + thread_id() / (2 * across_) * 2) {
    for (const Side side : {kKeySide, kValueSide})
      results_.emplace_back(zeros(has_result(pass.kind, side) ? features_ : 0));
  }

  void for_steps(const Head& head, Value first_column, const Block& step) override {
    region_ = {head, first_row_, schedule_.rows, first_column, schedule_.columns};
    step();
  }

  Values product(Side side) override {
    Variables sums(zeros(columns_));
    blocks_.for_slices(side, [&](const SharedBlock& kept, const SharedBlock& streamed) {
      loop(trips(schedule_.slice / kWidth), [&](Value entry) {
        Values running = sums;
        const std::vector<Values> left = read_rows(kept, entry * kWidth);
        for (uint32_t j = 0; j < columns_; ++j) {
          const Values right = streamed.read(column(j), entry * kWidth, kWidth);
          for (uint32_t k = 0; k < kWidth; ++k) add_column(running, j, left, k, right[k]);
        }
        sums = running;
      });
    });
    return sums;
  }

  // The weights pass through shared memory, one run of each thread at a time.
  void accumulate(const Values& weights, Side side) override {
    const SharedBlock shown = blocks_.exchange();
    barrier();
    for (uint32_t j = 0; j < columns_; j += kWidth) {
      for (uint32_t i = 0; i < rows_; ++i) {
        Values run;
        for (uint32_t k = 0; k < kWidth; ++k) run.push_back(weights[(j + k) * rows_ + i]);
        shown.write(row(i), column(0), run);
      }
      blocks_.for_panels(side, j * across_, [&](Value passed, const SharedBlock& panel) {
        loop(trips(panel.rows() / kWidth), [&](Value entry) {
          add_to_result(side, read_rows(shown, passed + entry * kWidth), panel, entry * kWidth);
        });
      });
    }
  }

  void rescale(const Values& factors) override { results_[kValueSide] = scaled(kValueSide, factors); }

  void if_needed(Value, const Block& action) const override { action(); }

  Values of_queries(const Shared& memory, uint32_t first) const override {
    Values own, all;
    for (uint32_t n = 0; n < (pass_.by_keys ? columns_ : rows_); ++n)
      own.push_back(memory.load(first + (pass_.by_keys ? column(n) : row(n))));
    for (uint32_t n = 0; n < rows_ * columns_; ++n) all.push_back(own[pass_.by_keys ? n / rows_ : n % rows_]);
    return all;
  }

  size_t slots() const override { return rows_; }

  Values rows() const override {
    Values all;
    for (uint32_t i = 0; i < rows_; ++i) all.push_back(first_row_ + row(i));
    return all;
  }

  // An entry holds one thread's slots for kWidth rows.
  Values across_rows(const Values& slots, Value (*combine)(Value, Value)) const override {
    const SharedBlock shown = blocks_.exchange();
    barrier();
    for (uint32_t i = 0; i < rows_; i += kWidth) {
      Values own;
      for (uint32_t k = 0; k < kWidth; ++k) own.push_back(slots[std::min(i + k, rows_ - 1)]);
      shown.write(row(i), column(0), own);
    }
    barrier();
    const auto slots_of = [&](Value x) {
      Values all;
      for (uint32_t i = 0; i < rows_; i += kWidth) {
        for (const Value slot : shown.read(row(i), x * kWidth, kWidth)) all.push_back(slot);
      }
      return all.resize(rows_), all;
    };
    Variables combined(slots_of(u32(0)));
    loop(1, trips(across_), 1, [&](Value x) {
      for (uint32_t i = 0; const Value slot : slots_of(x)) combined[i] = combine(combined[i], slot), ++i;
    });
    return combined;
  }

  void for_rows(const Values& slots, const std::function<void(Value, Value)>& visit) const override {
    const Values down = rows();
    for (uint32_t i = 0; i < rows_; ++i)
      when(x_ == 0 && down[i] < pass_.row_count, [&] { visit(down[i], slots[i]); });
  }

  void store(Side side, const Head& head, const Values& factors, const Values& earlier_shares) override {
    const Value first_feature = schedule_.held < pass_.features ? pass_.first_feature : u32(0);
    const Values sums = scaled(side, factors), down = rows();
    for (uint32_t i = 0; i < rows_; ++i) {
      for (uint32_t j = 0; j < features_; j += kWidth) {
        Values run;
        for (uint32_t k = 0; k < kWidth; ++k) run.push_back(sums[(j + k) * rows_ + i]);
        pass_.store(side, head, down[i], first_feature + column(j), run, earlier_shares[i]);
      }
    }
    // The first thread of a row may go on to replace the log-sum that the others have read.
    if (pass_.continues) barrier();
  }

 private:
  // This thread's, within the group's block.
  Value row(uint32_t i) const {
    return y_ * std::min(rows_, kWidth) + (i / kWidth * kWidth * down_ + i % kWidth);
  }
  Value column(uint32_t j) const { return x_ * kWidth + (j / kWidth * kWidth * across_ + j % kWidth); }

  Values columns() const override {
    Values all;
    for (uint32_t n = 0; n < rows_ * columns_; ++n) all.push_back(region_.first_column + column(n / rows_));
    return all;
  }

  // A compiler writes out a loop whose length it sees, and then loads far ahead, which takes registers.
  Value trips(uint32_t count) const { return schedule_.unrolls ? u32(count) : opaque(u32(count)); }

  Values zeros(uint32_t columns) const { return Values(size_t{rows_} * columns, constant(Type::F32, 0)); }

  std::vector<Values> read_rows(const SharedBlock& block, Value first_column) const {
    std::vector<Values> entries;
    for (uint32_t i = 0; i < rows_; ++i) entries.push_back(block.read(row(i), first_column, kWidth));
    return entries;
  }

  void add_column(Values& sums, uint32_t j, const std::vector<Values>& left, uint32_t k, Value right) const {
    for (uint32_t i = 0; i < rows_; ++i) sums[j * rows_ + i] = fma(left[i][k], right, sums[j * rows_ + i]);
  }

  // Each entry of the panel is used up before the next is read, which spares registers.
  void add_to_result(Side side, const std::vector<Values>& left, const SharedBlock& panel, Value first_row) {
    Values running = results_[side];
    for (uint32_t j = 0; j < features_; j += kWidth) {
      for (uint32_t k = 0; k < kWidth; ++k) {
        const Values right = panel.read(first_row + k, column(j), kWidth);
        for (uint32_t n = 0; n < kWidth; ++n) add_column(running, j + n, left, k, right[n]);
      }
    }
    results_[side] = running;
  }

  Values scaled(Side side, const Values& factors) const {
    Values sums = results_[side];
    for (size_t n = 0; n < sums.size(); ++n) sums[n] = sums[n] * factors[n % rows_];
    return sums;
  }

  const AttentionSchedule& schedule_;
  uint32_t across_, down_;              // the grid's threads
  uint32_t rows_, columns_, features_;  // that each has
  Value first_row_, x_, y_;
  std::vector<Variables> results_;  // by side
};

}  // namespace

std::unique_ptr<Tile> make_register_tile(const BoundPass& pass, const BoundPass::Place& place,
                                         Blocks& blocks) {
  return std::make_unique<RegisterTile>(pass, place, blocks);
}

}  // namespace anygpu::kernels
