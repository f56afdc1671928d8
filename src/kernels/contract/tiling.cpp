#include "kernels/contract/tiling.h"

#include "kernels/skeletons.h"
#include "math/bits.h"

namespace anygpu::kernels {

bool takes_vectors(const Streams& streams, size_t i, uint32_t width, const Layout& along,
                   const Layout& across, const Layout& batch) {
  return along.strides[i][0] == 1 && along.sizes[0] % width == 0 && streams[i].view->offset % width == 0 &&
         along.steps_by(i, width, 1) && across.steps_by(i, width) && batch.steps_by(i, width);
}

TileWriter::TileWriter(Launch& launch, const Contraction& contraction, const MatrixAxes& axes, uint32_t width)
    : finish_(contraction.finish.function),
      views_(contraction.results.value_or(Views{contraction.output})),
      outputs_(bind_outputs(launch, views_, streams_)),
      operands_(launch, contraction.finish.operands, streams_),
      batch_layout_(contraction.shape, axes.batch, streams_),
      row_layout_(contraction.shape, axes.rows, streams_),
      column_layout_(contraction.shape, axes.columns, streams_),
      batches_(launch, batch_layout_),
      rows_(launch, row_layout_),
      columns_(launch, column_layout_) {
  const bool has_ragged_columns = contraction.is_ragged_along(contraction.columns);
  for (size_t i = 0; i < streams_.size(); ++i) {
    vectors_.push_back(
        launch.specialize(!has_ragged_columns && streams_[i].in_memory() && (i == 0 || vectors_[0]) &&
                          takes_vectors(streams_, i, width, column_layout_, row_layout_, batch_layout_)));
  }
  finish_.specialize(launch);
}

void TileWriter::write(const TilePlace& place, Value row, Value column, const Values& sums) const {
  const Values bases = rows_.advance(batches_.advance(origins(streams_), place.batch), row);
  const size_t width = vectors_[0] ? sums.size() : 1;
  for (size_t first = 0; first < sums.size(); first += width) {
    const auto offset = [&](size_t stream, size_t lane) {
      return columns_.advance(bases, column + (first + lane))[stream];
    };
    when(place.rows.has(row) && place.columns.has(column + first), [&] {
      std::vector<Values> walked(width), results(outputs_.count);
      for (size_t i = outputs_.count; i < streams_.size(); ++i) {
        const Buffer& buffer = streams_[i].bound.buffer;
        const Values vector = vectors_[i] ? buffer.load_vector(offset(i, 0), width) : Values();
        for (size_t lane = 0; lane < width; ++lane)
          walked[lane].push_back(vectors_[i]               ? vector[lane]
                                 : streams_[i].in_memory() ? buffer.load(offset(i, lane))
                                                           : offset(i, lane));
      }
      for (size_t lane = 0; lane < width; ++lane) {
        const Values finished = finish_.call(operands_.arguments(walked[lane], {sums[first + lane]}));
        for (size_t i = 0; i < results.size(); ++i)
          results[i].push_back(math::cast(finished[i], views_[i].dtype));
      }
      for (size_t i = 0; i < results.size(); ++i) {
        const Buffer& buffer = streams_[i].bound.buffer;
        if (vectors_[i]) buffer.store_vector(offset(i, 0) + place.shift, results[i]);
        for (size_t lane = 0; !vectors_[i] && lane < width; ++lane)
          buffer.store(offset(i, lane) + place.shift, results[i][lane]);
      }
    });
  }
}

TileGrid::TileGrid(Launch& launch, const TilePass& pass, const ByTiles& schedule)
    : tile_(schedule.tile), as_halves_(schedule.as_halves) {
  const auto& [contraction, axes, split_stride, exponents] = pass;
  if (launch.specialize(exponents != nullptr)) exponents_ = launch.bind(*exponents, false);
  ByTiles for_any_split = schedule;
  for_any_split.splits = 0;
  launch.specialize(for_any_split);
  const int64_t across = ceil_div(axes.column_count, tile_.columns),
                down = ceil_div(axes.row_count, tile_.rows),
                steps = ceil_div(axes.depth_count, int64_t{schedule.splits} * tile_.depth);
  groups_ = across * down * schedule.splits * axes.batch_count;
  work_ = groups_ * tile_.rows * tile_.columns * (4 + steps * tile_.depth * 12 / tile_.speed);
  // Most GPUs do float64 at a sixteenth of float32's rate, or less.
  const Type type = value_type(contraction.left.view.dtype);
  work_ *= (is_wide(real_type(type)) ? 16 : 1) * (is_complex(type) ? 4 : 1);
  // Groups that run together share a panel of the larger factor, and the smaller one stays in the cache.
  const bool goes_down = down < across;
  goes_down_ = launch.param(goes_down ? 1 : 0);
  fewer_ = launch.divisor(goes_down ? down : across);
  more_ = launch.divisor(goes_down ? across : down);
  splits_ = launch.divisor(schedule.splits);
  steps_ = launch.count(steps);
  split_stride_ = launch.param(split_stride);
  rows_ = launch.count(axes.row_count);
  columns_ = launch.count(axes.column_count);
  depth_ = launch.count(axes.depth_count);
  if (contraction.ragged) {
    ends_ = launch.bind(contraction.ragged->ends, false);
    ragged_ = contraction.is_ragged_along(contraction.rows)      ? Along::Rows
              : contraction.is_ragged_along(contraction.columns) ? Along::Columns
                                                                 : Along::Depth;
  }
  launch.specialize(ragged_);
}

void TileGrid::run(Launch& launch, const std::function<void(const TilePlace&)>& multiply) const {
  launch.run(groups_, tile_.threads, work_, [&](Value group) { at(group, multiply); });
}

void TileGrid::at(Value group, const std::function<void(const TilePlace&)>& multiply) const {
  const auto [band, fast] = fewer_.divide(group);
  const auto [sheet, slow] = more_.divide(band);
  const Value row = select(goes_down_ != 0, fast, slow), column = select(goes_down_ != 0, slow, fast);
  const auto [batch, split] = splits_.divide(sheet);
  TilePlace place = {.batch = batch,
                     .row = row * tile_.rows,
                     .column = column * tile_.columns,
                     .first_depth = split * steps_ * tile_.depth,
                     .depth_end = depth_,
                     .steps = steps_,
                     .shift = split * split_stride_,
                     .rows = {0, rows_},
                     .columns = {0, columns_}};
  if (exponents_) {
    const Value are_exact = place.halves.emplace(*exponents_).are_exact();
    return when(as_halves_ ? are_exact : !are_exact, [&] { multiply(place); });
  }
  if (ragged_ == Along::None) return multiply(place);
  // Whatever the ends are, no range leaves its axis.
  TilePlace::Range whole_depth = {0, depth_};
  TilePlace::Range& range = ragged_ == Along::Rows      ? place.rows
                            : ragged_ == Along::Columns ? place.columns
                                                        : whole_depth;
  range.end = min(ends_.load(batch), range.end);
  range.begin = select(batch == 0, 0, min(ends_.load(max(batch, 1) - 1), range.end));
  if (ragged_ == Along::Depth) {
    place.first_depth = range.begin;
    place.depth_end = range.end;
    place.steps = (range.end - range.begin + (tile_.depth - 1)) / tile_.depth;
    return multiply(place);
  }
  const Value first = ragged_ == Along::Rows ? place.row : place.column;
  when(
      max(first, range.begin) < min(first + (ragged_ == Along::Rows ? tile_.rows : tile_.columns), range.end),
      [&] { multiply(place); });
}

void run_schedule(Launcher& launcher, const Contraction& contraction, const ByTiles& schedule) {
  Contraction oriented = schedule.transposes ? transposed(contraction) : contraction;
  // The depth keeps the order that it has without the transpose.
  MatrixAxes axes(contraction);
  if (schedule.transposes) std::swap(axes.rows, axes.columns), std::swap(axes.row_count, axes.column_count);
  const auto multiply = [&](int64_t split_stride) {
    TilePass pass = {oriented, axes, split_stride, nullptr};
    if (!schedule.as_halves)
      return (schedule.has_matrices ? multiply_matrix_tiles : multiply_register_tiles)(launcher, pass,
                                                                                       schedule);
    const Scratch exponents = find_exponents(launcher, oriented);
    pass.exponents = &exponents.view;
    multiply_matrix_tiles(launcher, pass, schedule);
    ByTiles otherwise = choose_register_tiles(launcher.target(), contraction);
    otherwise.splits = schedule.splits;
    multiply_register_tiles(launcher, pass, otherwise);
  };
  if (schedule.splits == 1) return multiply(0);

  // Each split leaves its sums in scratch memory, and a reduction adds those up and finishes them.
  AxisList order = axes.columns;
  for (const AxisList* list : {&axes.rows, &axes.batch}) {
    for (const int axis : *list) order.push_back(axis);
  }
  const Type type = value_type(contraction.left.view.dtype);
  Reduction sum = {.shape = without_axes(contraction.shape, contraction.depth),
                   .axes = contraction.depth,
                   .reducer = {.type = type},
                   .finish = std::exchange(oriented.finish, {}),
                   .outputs = {contraction.output}};
  const int64_t stride = ceil_div(product(sum.shape), 8) * 8;
  Scratch partial(launcher, storage_type(type), stride * schedule.splits, dense_strides(sum.shape, order));
  oriented.output = partial.view;
  multiply(stride);
  const int split_axis = std::countr_zero(contraction.depth);
  sum.shape[split_axis] = schedule.splits;
  partial.view.strides[split_axis] = stride;
  sum.element.operands.push_back(Operand::element(partial.view));
  reduce(launcher, sum);
}

}  // namespace anygpu::kernels
