#include "kernels/attention/tile.h"
#include "lang/trace.h"

namespace anygpu::kernels {
namespace {

using Home = AttentionSchedule::Home;

// A thread's elements of a matrix whose rows, or columns, are each one number from memory.
Values broadcast(const Shared& memory, Value first, bool for_each_row) {
  return elements_of(load_matrix(Type::SumMatrix, {memory, first, 0, for_each_row}));
}

// No specification says where a thread's elements of a matrix lie, so it loads their coordinates as matrices.
// A subgroup needs no other until the next block or slice.
class MatrixTile final : public Tile {
 public:
  MatrixTile(const BoundPass& pass, const BoundPass::Place& place, Blocks& blocks)
      : Tile(pass, blocks),
        schedule_(pass.schedule),
        width_(target().matrix_columns),
        across_(schedule_.step / width_),
        own_(subgroup_id() * target().matrix_rows),
        top_(place.first_row + own_),
        lane_(thread_id() % target().subgroup_size),
        interleaves_(!schedule_.shares_layout && across_ % 2 == 0),
        stage_({DType::F32, schedule_.rows, width_}),
        of_rows_(Type::F32, schedule_.rows),
        counting_(Type::U32, width_) {
    when(thread_id() < width_, [&] { counting_.store(thread_id(), thread_id()); });
    schedule_.home == Home::Registers ? keep_in_registers() : barrier();
    for (const Side side : {kKeySide, kValueSide})
      results_.emplace_back(
          Values(has_result(pass.kind, side) ? schedule_.held / width_ : 0, constant(Type::SumMatrix, 0)));
  }

  void for_steps(const Head& head, Value first_column, const Block& step) override {
    const auto step_if_seen = [&](Value within) {
      within_ = within;
      region_ = {head, top_, target().matrix_rows, first_column + within, schedule_.step};
      // All subgroups take part in loading slices.
      if (schedule_.home == Home::Slices) return step();
      when(top_ < pass_.row_count && region_.first_column < pass_.end && pass_.coverage(region_).any, step);
    };
    unroll_if(schedule_.step == schedule_.columns, schedule_.columns, schedule_.step, step_if_seen);
  }

  Values product(Side side) override {
    Variables sums(Values(across_, constant(Type::SumMatrix, 0)));
    const auto add = [&](Value left, const SharedBlock& streamed, Value feature) {
      for (uint32_t j = 0; j < across_; ++j) {
        MatrixPlace place = streamed.place(within_ + first_column_of(j), feature, true);
        place.pitch *= interleaves_ ? 2 : 1;
        sums[j] = multiply_add(left, load_matrix(Type::RightMatrix, place), sums[j]);
      }
    };
    blocks_.for_slices(side, [&](const SharedBlock& kept, const SharedBlock& streamed) {
      if (schedule_.home == Home::Registers) {
        for (uint32_t k = 0; k < kept_[side].size(); ++k) add(kept_[side][k], streamed, u32(k * width_));
        return;
      }
      unroll_if(schedule_.unrolls, schedule_.slice, width_, [&](Value feature) {
        add(load_matrix(Type::LeftMatrix, kept.place(own_, feature)), streamed, feature);
      });
    });
    Values elements;
    for (const Value sum : Values(sums)) {
      for (const Value x : elements_of(sum)) elements.push_back(x);
    }
    return elements;
  }

  void accumulate(const Values& weights, Side side) override {
    const Values lefts = as_left_factors(weights);
    const bool is_sliced = schedule_.home == Home::Slices;
    const uint32_t count = (is_sliced ? schedule_.slice : schedule_.held) / width_;
    blocks_.for_held_slices(side, [&](uint32_t slice, const SharedBlock& streamed) {
      const auto add = [&](uint32_t j, uint32_t k) {
        const Value feature =
            is_sliced ? u32(j * width_) : min(first_feature_of(j), schedule_.slice - width_);
        Variable& sum = results_[side][slice * count + j];
        sum = multiply_add(
            lefts[k], load_matrix(Type::RightMatrix, streamed.place(within_ + k * width_, feature)), sum);
      };
      // Independent products overlap best. But Intel's compiler holds an unfinished sum twice.
      for (uint32_t k = 0; k < across_ && schedule_.unrolls; ++k) {
        for (uint32_t j = 0; j < count; ++j) add(j, k);
      }
      for (uint32_t j = 0; j < count && !schedule_.unrolls; ++j) {
        for (uint32_t k = 0; k < across_; ++k) add(j, k);
      }
    });
  }

  void rescale(const Values& factors) override { results_[kValueSide] = scaled(kValueSide, factors); }

  void if_needed(Value is_needed, const Block& action) const override {
    when(subgroup_any(is_needed), action);
  }

  Values of_queries(const Shared& memory, uint32_t first) const override {
    Values all, matrix;
    for (uint32_t j = 0; j < across_; ++j) {
      if (pass_.by_keys || j == 0)
        matrix = broadcast(memory, first + (pass_.by_keys ? within_ + j * width_ : own_), !pass_.by_keys);
      all.insert(all.end(), matrix.begin(), matrix.end());
    }
    return all;
  }

  Value place_of_query(Value query) const override {
    if (!pass_.by_keys || !interleaves_) return query;
    return (query & ~(2 * width_ - 1)) + query % 2 * width_ + query % (2 * width_) / 2;
  }

  size_t slots() const override { return kMatrixShare; }

  Values rows() const override {
    Values all = coordinates(true);
    for (Value& row : all) row = top_ + row;
    return all;
  }

  Values across_rows(const Values& slots, Value (*combine)(Value, Value)) const override {
    store_matrix(stage(), matrix_of(Type::SumMatrix, slots));
    subgroup_barrier();
    when(lane_ < target().matrix_rows, [&] {
      const Values row = stage_.read(own_ + lane_, u32(0), width_);
      of_rows_.store(own_ + lane_, std::accumulate(row.begin() + 1, row.end(), row[0], combine));
    });
    subgroup_barrier();
    return broadcast(of_rows_, own_, true);
  }

  void for_rows(const Values& slots, const std::function<void(Value, Value)>& visit) const override {
    const Values down = rows(), across = coordinates(false);
    for (size_t n = 0; n < slots.size(); ++n)
      when(across[n] == 0 && down[n] < pass_.row_count, [&] { visit(down[n], slots[n]); });
  }

  // The sums go through shared memory, so that a thread has neighbours in a row.
  void store(Side side, const Head& head, const Values& factors, const Values& earlier_shares) override {
    const Value earlier_share = pass_.continues ? in_rows(matrix_of(Type::SumMatrix, earlier_shares))[0] : 0;
    for (uint32_t j = 0; const Value matrix : scaled(side, factors))
      pass_.store(side, head, top_ + row_of_lane(), first_feature_of(j++) + column_of_lane(), in_rows(matrix),
                  earlier_share);
  }

 private:
  void keep_in_registers() {
    std::vector<Variables> kept;
    while (kept.size() < count_products(pass_.kind))
      kept.emplace_back(Values(schedule_.slice / width_, constant(Type::LeftMatrix, 0)));
    loop(0, schedule_.rows, schedule_.columns, [&](Value passed) {
      const std::vector<SharedBlock>& shown = blocks_.show_kept(passed);
      when(own_ - passed < schedule_.columns, [&] {
        for (size_t side = 0; side < kept.size(); ++side) {
          for (uint32_t k = 0; k < schedule_.slice / width_; ++k)
            kept[side][k] = load_matrix(Type::LeftMatrix, shown[side].place(own_ - passed, u32(k * width_)));
        }
      });
    });
    kept_.assign(kept.begin(), kept.end());
  }

  // Of each element within its matrix.
  Values coordinates(bool rows) const {
    Values all = broadcast(counting_, u32(0), rows);
    for (Value& x : all) x = bitcast(x, Type::U32);
    return all;
  }

  Values columns() const override {
    const Values within = coordinates(false);
    Values all;
    for (uint32_t j = 0; j < across_; ++j) {
      for (const Value column : within)
        all.push_back(region_.first_column + first_column_of(j) + column * (interleaves_ ? 2 : 1));
    }
    return all;
  }

  uint32_t first_column_of(uint32_t matrix) const {
    return interleaves_ ? matrix / 2 * 2 * width_ + matrix % 2 : matrix * width_;
  }

  Value first_feature_of(uint32_t matrix) const {
    return (schedule_.held < pass_.features ? pass_.first_feature : u32(0)) + matrix * width_;
  }

  MatrixPlace stage(uint32_t column = 0) const { return stage_.place(own_, u32(column)); }

  Values scaled(Side side, const Values& factors) const {
    const Value matrix = matrix_of(Type::SumMatrix, factors);
    Values sums = results_[side];
    for (Value& sum : sums) sum = sum * matrix;
    return sums;
  }

  // Gives each thread neighbours in a row of the matrix, at these coordinates.
  Value row_of_lane() const { return lane_ / (width_ / kMatrixShare); }
  Value column_of_lane() const { return lane_ % (width_ / kMatrixShare) * kMatrixShare; }
  Values in_rows(Value matrix) const {
    store_matrix(stage(), matrix);
    subgroup_barrier();
    Values values = stage_.read(own_ + row_of_lane(), column_of_lane(), kMatrixShare);
    subgroup_barrier();
    return values;
  }

  Values as_left_factors(const Values& elements) const {
    const DType dtype = pass_.streamed[kKeySide].bound.buffer.dtype;
    Values factors;
    for (auto first = elements.begin(); first != elements.end();
         first += interleaves_ ? 2 * kMatrixShare : kMatrixShare) {
      Values own(first, first + kMatrixShare), words;
      if (!schedule_.shares_layout && !interleaves_) own = in_rows(matrix_of(Type::SumMatrix, own));
      for (size_t n = 0; n < kMatrixShare; n += interleaves_ ? 1 : 2)
        words.push_back(
            encode_pair_roughly(dtype, own[n], interleaves_ ? first[kMatrixShare + n] : own[n + 1]));
      if (schedule_.shares_layout) {
        factors.push_back(matrix_of(Type::LeftMatrix, words));
        continue;
      }
      for (Value& word : words) word = bitcast(word, Type::F32);
      interleaves_ ? store_matrix(stage(), matrix_of(Type::SumMatrix, words))
                   : stage_.write(own_ + row_of_lane(), column_of_lane() / 2, words);
      subgroup_barrier();
      factors.push_back(load_matrix(Type::LeftMatrix, stage()));
      if (interleaves_) factors.push_back(load_matrix(Type::LeftMatrix, stage(width_ / 2)));
      subgroup_barrier();
    }
    return factors;
  }

  const AttentionSchedule& schedule_;
  uint32_t width_, across_;  // a matrix's columns and depth, and the matrices of a step
  Value own_, top_;          // the subgroup's first row, in the group and in the sequence
  Value lane_;
  Value within_;  // the step's first column in the block
  // Where sums cannot become a factor in registers, they go through shared memory. One trip is enough if two
  // matrices hold the even and the odd columns, since their elements then pair up into words.
  bool interleaves_;
  SharedBlock stage_;
  Shared of_rows_, counting_;
  std::vector<Values> kept_;        // by side
  std::vector<Variables> results_;  // by side
};

}  // namespace

std::unique_ptr<Tile> make_matrix_tile(const BoundPass& pass, const BoundPass::Place& place, Blocks& blocks) {
  return std::make_unique<MatrixTile>(pass, place, blocks);
}

}  // namespace anygpu::kernels
