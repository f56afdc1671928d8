#include "kernels/contract/decoding.h"
#include "kernels/contract/kernels.h"
#include "kernels/skeletons.h"

// Products with few rows. They are limited by memory, and `reduce` runs them.
namespace anygpu::kernels {
namespace {

// A factor at one place.
class FactorReader {
 public:
  FactorReader(Operands& operands, const Factor& factor) {
    if (factor.bounds.empty()) {
      element_ = operands.add(Operand::element(factor.view));
      return;
    }
    table_ = operands.table(factor.view);
    offset_ = operands.add(Operand::position(factor.view.strides));
    for (const auto& [strides, offset, size] : factor.bounds)
      limits_.push_back(
          {operands.add(Operand::position(strides, offset)), operands.add(Operand::word(size))});
  }

  Value read() const {
    if (element_.exists()) return element_;
    Value valid = constant(Type::Bool, 1);
    for (const auto& [coordinate, size] : limits_) valid = valid && coordinate < size;
    return select(valid, table_.buffer().load(select(valid, table_.at(offset_), 0)), 0);
  }

 private:
  struct Limit {
    Input coordinate, size;
  };

  Input element_, offset_;
  Table table_;
  Few<Limit, 3> limits_;
};

// The inputs that a thread loads at once.
constexpr uint32_t kInputsPerLoad = 8;

// The fastest of some axes. If all have one place, any will do.
int fastest_of(const AxisList& ordered, AxisSet axes) {
  return ordered.empty() ? std::countr_zero(axes) : ordered[0];
}

// The products of one run of the decoded right factor with several rows of the left.
class RunProducts final : public Composite {
 public:
  // The rows are `rows` neighbours along `row_axis`, from `first_row` on.
  RunProducts(const Contraction& contraction, int row_axis, int depth_axis, uint32_t run, int64_t first_row,
              uint32_t rows)
      : decoder_(*contraction.right.decoder),
        run_(run_along(contraction.shape, contraction.right, depth_axis, run)),
        rows_(rows),
        dtype_(contraction.right.view.dtype),
        operands(decoder_.element.operands) {
    const auto position = [&](Dims strides, int64_t offset) {
      strides[depth_axis] *= run;
      return operands.add(Operand::position(strides, offset));
    };
    // The first position decides what neighbouring threads take.
    if (decoder_.interleaves_rows) {
      Dims order = decoder_.rows;
      order[depth_axis] = 2;
      position(order, 0);
    }
    const View &input = contraction.left.view, &weight = contraction.right.view;
    positions_ = {position(weight.strides, weight.offset), position(decoder_.rows, 0),
                  position(decoder_.columns, 0)};
    inputs_ = operands.table(input);
    first_input_ = position(input.strides, first_row * input.strides[row_axis]);
    row_stride_ = operands.add(Operand::word(input.strides[row_axis]));
  }

  Values call(const Arguments& arguments) const override {
    Loads loads(operands);
    Values weights = decode_run(decoder_, arguments, loads, run_, {positions_.begin(), positions_.end()});
    for (Value& weight : weights) weight = decoder_.rounds ? round_to(dtype_, weight) : weight;
    Values sums(rows_, constant(Type::F32, 0));
    const uint32_t width = std::min<uint32_t>(run_.length, kInputsPerLoad);
    for (uint32_t first = 0; first < run_.length; first += width) {
      for (uint32_t row = 0; row < rows_; ++row) {
        const Values inputs =
            inputs_.buffer().load_vector(inputs_.at(row_stride_ * row + first_input_ + first), width);
        for (uint32_t i = 0; i < width; ++i) sums[row] = fma(weights[first + i], inputs[i], sums[row]);
      }
    }
    return sums;
  }

  void identify(Signature& signature) const override {
    signature.add(reinterpret_cast<uintptr_t>(&decode_run), run_, rows_, dtype_, positions_);
    kernels::identify(signature, decoder_);
  }

  size_t length() const override { return 1; }

 private:
  const Decoder& decoder_;
  DecodedRun run_;
  uint32_t rows_;
  DType dtype_;
  std::array<Input, kPositions> positions_;
  Table inputs_;
  Input first_input_, row_stride_;

 public:
  Operands operands;  // the decoder's come first, so its handles hold
};

// A finish for one sum, applied to each of several. Each has its own copy of the operands.
class EachSum final : public Composite {
 public:
  explicit EachSum(const Expression& finish) : finish_(finish) {}

  Values call(const Arguments& arguments) const override {
    Values results;
    auto first = arguments.operands.begin();
    for (const Value sum : arguments.handed) {
      const auto end = first + std::ssize(finish_.operands);
      results.push_back(finish_.function.call({{std::exchange(first, end), end}, {sum}})[0]);
    }
    return results;
  }

  void identify(Signature& signature) const override {
    signature.add(reinterpret_cast<uintptr_t>(&fastest_of));  // tells this from other composites
    finish_.function.identify(signature);
  }

  size_t length() const override { return 1; }

 private:
  const Expression& finish_;
};

// One place of an axis that `shape` no longer has. It names only the memory that it touches, so that
// launches for different places need no barrier between them.
View at_place(View view, const Dims& shape, int axis, int64_t place) {
  view.offset += place * std::exchange(view.strides[axis], 0);
  view.end = (view.begin = view.offset) + 1;
  for (size_t i = 0; i < shape.size(); ++i)
    (view.strides[i] < 0 ? view.begin : view.end) += (shape[i] - 1) * view.strides[i];
  return view;
}

}  // namespace

void run_schedule(Launcher& launcher, const Contraction& contraction, const ByReduction&) {
  const bool left_is_larger = contraction.count_along(contraction.rows) > 1;
  Operands operands;
  // The first operand sets the way that threads walk.
  const FactorReader larger(operands, left_is_larger ? contraction.left : contraction.right),
      smaller(operands, left_is_larger ? contraction.right : contraction.left);
  reduce(launcher, {contraction.shape,
                    contraction.depth,
                    {[=] { return larger.read() * smaller.read(); }, std::move(operands)},
                    {.type = value_type(contraction.left.view.dtype)},
                    contraction.finish,
                    contraction.results.value_or(Views{contraction.output})});
}

uint32_t longest_run(const Contraction& contraction) {
  if (contraction.left.decoder != nullptr) return longest_run(transposed(contraction));
  const int axis = fastest_of(MatrixAxes(contraction).depth, contraction.depth);
  const View& input = contraction.left.view;
  if (input.strides[axis] != 1) return 1;
  uint64_t multiples = input.offset | kInputsPerLoad;
  for (int other = 0; other < std::ssize(contraction.shape); ++other)
    multiples |= other != axis && contraction.shape[other] > 1 ? input.strides[other] : 0;
  const uint32_t aligned = 1U << std::countr_zero(multiples), wanted = contraction.right.decoder->run;
  const uint32_t most = aligned < kInputsPerLoad ? std::min(aligned, wanted) : wanted;
  return run_along(contraction.shape, contraction.right, axis, most).length;
}

void run_schedule(Launcher& launcher, const Contraction& contraction, const ByRuns& schedule) {
  if (contraction.left.decoder != nullptr) return run_schedule(launcher, transposed(contraction), schedule);
  const MatrixAxes axes(contraction);
  const int row_axis = fastest_of(axes.rows, contraction.rows),
            depth_axis = fastest_of(axes.depth, contraction.depth);
  const int64_t all_rows = contraction.shape[row_axis];
  Dims shape = contraction.shape;
  shape[row_axis] = 1;
  shape[depth_axis] /= schedule.run;
  const EachSum finish(contraction.finish);
  for (int64_t first = 0; first < all_rows; first += schedule.rows_at_once) {
    const auto rows = static_cast<uint8_t>(std::min<int64_t>(schedule.rows_at_once, all_rows - first));
    const RunProducts products(contraction, row_axis, depth_axis, schedule.run, first, rows);
    // A long run has enough loads on their way by itself.
    const Function terms = schedule.run > kInputsPerLoad
                               ? Function::looping(Function(products), schedule.run / 4)
                               : Function(products);
    Reduction sums = {
        shape, contraction.depth, {terms, products.operands}, {.count = rows}, {Function(finish)}};
    for (int64_t row = first; row < first + rows; ++row) {
      for (Operand operand : contraction.finish.operands) {
        if (operand.is_walked()) operand.view = at_place(operand.view, shape, row_axis, row);
        sums.finish.operands.push_back(operand);
      }
      sums.outputs.push_back(at_place(contraction.output, shape, row_axis, row));
    }
    reduce(launcher, sums);
  }
}

}  // namespace anygpu::kernels
