#include "kernels/contract/decoding.h"
#include "kernels/contract/tiling.h"
#include "lang/group.h"

// Few rows times a weight. That is limited by memory, so each element of the weight goes straight to the
// thread that uses it.
namespace anygpu::kernels {
namespace {

// The elements of a dense factor that one load brings.
uint32_t vector_length(const View& view) { return 16 / size_of(view.dtype); }

// Reads runs of a factor's lines, which are its rows or its columns.
class RunReader {
 public:
  RunReader(Launch& launch, const Contraction& contraction, const Factor& factor, const MatrixAxes& axes,
            const AxisList& lines, uint32_t run)
      : factor_(factor),
        run_(factor.decoder != nullptr && run > 1 ? run_along(contraction.shape, factor, axes.depth[0], run)
                                                  : DecodedRun()),
        streams_(launch, factor),
        of_batch_(launch, {contraction.shape, axes.batch, streams_.all}),
        of_line_(launch, {contraction.shape, lines, streams_.all}),
        of_depth_(launch, {contraction.shape, axes.depth, streams_.all}),
        line_count_(launch.count(of_line_.count())) {
    launch.specialize(run_);
  }

  // Each stream's offset. A line beyond the last repeats that one.
  Values start_of(Value batch, Value line) const {
    return of_line_.advance(of_batch_.advance(origins(streams_.all), batch), min(line, line_count_ - 1));
  }
  Values locate(const Values& start, Value depth) const { return of_depth_.advance(start, depth); }

  Values load(Value offset, uint32_t count) const {
    return streams_.all[0].bound.buffer.load_vector(offset, count);
  }

  Values read_run(const Values& offsets, uint32_t count) const {
    if (factor_.decoder == nullptr) return load(offsets[0], count);
    Loads loads(factor_.decoder->element.operands);
    Values elements = decode_run(*factor_.decoder, streams_.decoder_arguments(), loads, run_, offsets);
    for (Value& x : elements) x = factor_.decoder->rounds ? round_to(factor_.view.dtype, x) : x;
    return elements;
  }

 private:
  const Factor& factor_;
  DecodedRun run_;
  FactorStreams streams_;
  Indexer of_batch_, of_line_, of_depth_;
  Param line_count_;
};

// Adds one run's products to the sums, which lie row by row.
void add_run(Values& sums, const RunReader& inputs, const Values& rows, const std::vector<Values>& weights,
             uint32_t width) {
  const size_t columns = weights.size();
  for (uint32_t first = 0; first < weights[0].size(); first += width) {
    for (size_t row = 0; row < rows.size(); ++row) {
      const Values x = inputs.load(rows[row] + first, width);
      for (uint32_t i = 0; i < width; ++i) {
        for (size_t j = 0; j < columns; ++j)
          sums[row * columns + j] = fma(weights[j][first + i], x[i], sums[row * columns + j]);
      }
    }
  }
}

void multiply_runs(Launcher& launcher, const Contraction& contraction, const ByRuns& schedule) {
  const MatrixAxes axes(contraction);
  Launch launch(launcher, "contract by runs");
  launch.specialize(schedule);
  const RunReader inputs(launch, contraction, contraction.left, axes, axes.rows, schedule.run),
      weights(launch, contraction, contraction.right, axes, axes.columns, schedule.run);
  const TileWriter writer(launch, contraction, axes, 1);
  const uint32_t teams = kThreadsOfRuns / schedule.lanes, width = teams * schedule.columns;
  const int64_t down = ceil_div(axes.row_count, schedule.rows), across = ceil_div(axes.column_count, width);
  const Divisor groups_down = launch.divisor(down), groups_across = launch.divisor(across);
  const Param row_count = launch.count(axes.row_count), column_count = launch.count(axes.column_count),
              run_count = launch.count(axes.depth_count / schedule.run);
  launch.repeat(ceil_div(axes.depth_count, int64_t{schedule.run} * schedule.lanes));
  const int64_t bytes = axes.batch_count * down * axes.column_count * axes.depth_count *
                        (contraction.right.decoder != nullptr ? 1 : size_of(contraction.right.view.dtype));

  launch.run(axes.batch_count * down * across, kThreadsOfRuns, bytes, [&](Value group) {
    // Groups that share their weights run together.
    const auto [sheet, group_row] = groups_down.divide(group);
    const auto [batch, group_column] = groups_across.divide(sheet);
    const uint32_t side = schedule.side_by_side;
    const Value lane = thread_id() / side % schedule.lanes, first_row = group_row * schedule.rows,
                first_column = group_column * width + thread_id() % side +
                               thread_id() / (side * schedule.lanes) * (side * schedule.columns);
    std::vector<Values> rows, columns;
    for (uint32_t i = 0; i < schedule.rows; ++i) rows.push_back(inputs.start_of(batch, first_row + i));
    for (uint32_t j = 0; j < schedule.columns; ++j)
      columns.push_back(weights.start_of(batch, first_column + j * side));

    const uint32_t count = schedule.rows * schedule.columns;
    Variables sums(Values(count, constant(Type::F32, 0)));
    loop(lane, run_count, schedule.lanes, [&](Value run) {
      const Value depth = run * schedule.run;
      Values running = sums, offsets;
      std::vector<Values> elements;
      for (const Values& start : columns)
        elements.push_back(weights.read_run(weights.locate(start, depth), schedule.run));
      for (const Values& start : rows) offsets.push_back(inputs.locate(start, depth)[0]);
      add_run(running, inputs, offsets, elements,
              std::min(schedule.run, vector_length(contraction.left.view)));
      sums = running;
    });
    butterfly(sums, side, u32(side * schedule.lanes), [&](Value, const Values& theirs) {
      for (uint32_t n = 0; n < count; ++n) sums[n] = sums[n] + theirs[n];
    });

    // Every lane has all the sums by now, and finishes its share.
    const TilePlace place = {
        .batch = batch, .shift = u32(0), .rows = {0, row_count}, .columns = {0, column_count}};
    loop(lane, count, schedule.lanes, [&](Value n) {
      Value sum = sums[0];
      for (uint32_t other = 1; other < count; ++other) sum = select(n == other, sums[other], sum);
      writer.write(place, first_row + n / schedule.columns, first_column + n % schedule.columns * side,
                   {sum});
    });
  });
}

}  // namespace

uint32_t longest_run(const Contraction& contraction) {
  const AxisList depth = MatrixAxes(contraction).depth;
  if (depth.empty() || contraction.shape[depth[0]] == 0) return 1;
  const auto longest_vector = [&](const View& view) {
    if (view.strides[depth[0]] != 1) return 1U;
    uint64_t multiples = view.offset | vector_length(view) | contraction.shape[depth[0]];
    for (int axis = 0; axis < std::ssize(contraction.shape); ++axis)
      multiples |= axis != depth[0] && contraction.shape[axis] > 1 ? view.strides[axis] : 0;
    return 1U << std::countr_zero(multiples);
  };
  const Factor& weight = contraction.right;
  const uint32_t of_inputs = longest_vector(contraction.left.view);
  if (weight.decoder == nullptr) return std::min(of_inputs, longest_vector(weight.view));
  // Where the inputs are in whole vectors, a run may take several.
  const uint32_t wanted = weight.decoder->run, most = of_inputs < vector_length(contraction.left.view)
                                                          ? std::min(of_inputs, wanted)
                                                          : wanted;
  return run_along(contraction.shape, weight, depth[0], most).length;
}

void run_schedule(Launcher& launcher, const Contraction& contraction, const ByRuns& schedule) {
  multiply_runs(launcher, schedule.transposes != 0 ? transposed(contraction) : contraction, schedule);
}

}  // namespace anygpu::kernels
