#include "kernels/panels.h"

#include "lang/trace.h"
#include "math/bits.h"

namespace anygpu::kernels {
namespace {

int64_t count(const Dims& shape, const AxisList& axes) {
  int64_t total = 1;
  for (const int axis : axes) total *= shape[axis];
  return total;
}

// Whether stream `i` can move in vectors along the fastest axis of `along`.
bool takes_vectors(const Streams& streams, size_t i, uint32_t width, const Layout& along,
                   const Layout& across, const Layout& batch) {
  return along.strides[i][0] == 1 && along.sizes[0] % width == 0 && streams[i].view->offset % width == 0 &&
         along.steps_by(i, width, 1) && across.steps_by(i, width) && batch.steps_by(i, width);
}

}  // namespace

MatrixAxes::MatrixAxes(const Contraction& contraction) {
  const auto order = [&](AxisSet axes, const View& lead, const View& second) {
    return order_axes(contraction.shape, axes, {{&lead, {}}, {&second, {}}});
  };
  const View &left = contraction.left.view, &right = contraction.right.view, &output = contraction.output;
  batch = order(~(contraction.rows | contraction.columns | contraction.depth), output, left);
  rows = order(contraction.rows, output, left);
  columns = order(contraction.columns, output, right);
  // The depth follows a factor whose neighbours in memory lie along it; the larger, if both do.
  const auto claim = [&](const View& view) {
    const AxisList own = order(contraction.depth, view, view);
    return std::pair(!own.empty() && view.strides[own[0]] == 1, view.end - view.begin);
  };
  depth = claim(left) >= claim(right) ? order(contraction.depth, left, right)
                                      : order(contraction.depth, right, left);
  batch_count = count(contraction.shape, batch);
  row_count = count(contraction.shape, rows);
  column_count = count(contraction.shape, columns);
  depth_count = count(contraction.shape, depth);
}

Streams PanelReader::bind(Launch& launch, const Factor& factor) {
  Streams streams = {{&factor.view, launch.bind(factor.view, false)}};
  launch.specialize(factor.bounds.size());
  for (const Bounds& within : factor.bounds) {
    coordinates_.push_back({.strides = within.strides});
    limits_.push_back(launch.count(within.size));
  }
  for (size_t i = 0; i < coordinates_.size(); ++i)
    streams.push_back({&coordinates_[i], {.offset = launch.param(factor.bounds[i].offset)}});
  return streams;
}

PanelReader::PanelReader(Launch& launch, const Dims& shape, const Factor& factor, const MatrixAxes& axes,
                         const AxisList& lines, Shape panel)
    : panel_(panel),
      streams_(bind(launch, factor)),
      batch_layout_(shape, axes.batch, streams_),
      line_layout_(shape, lines, streams_),
      depth_layout_(shape, axes.depth, streams_),
      batches_(launch, batch_layout_),
      lines_(launch, line_layout_),
      depths_(launch, depth_layout_),
      line_count_(launch.count(lines_.count())) {
  const auto distance = [](const Layout& layout) {
    return layout.strides[0][0] == 0 || layout.sizes[0] == 1 ? INT64_MAX : std::abs(layout.strides[0][0]);
  };
  along_depth_ = launch.specialize(distance(depth_layout_) < distance(line_layout_));
  const Layout& along = along_depth_ ? depth_layout_ : line_layout_;
  vectors_ = takes_vectors(streams_, 0, panel.width, along, along_depth_ ? line_layout_ : depth_layout_,
                           batch_layout_);
  for (size_t i = 1; i < streams_.size(); ++i) vectors_ &= along.strides[i][0] == 0;
  vectors_ &= !(along_depth_ && panel.has_ragged_depth);
  launch.specialize(vectors_);
}

std::vector<PanelReader::Piece> PanelReader::pieces(Value batch, Value first_line) const {
  const Values bases = batches_.advance(origins(streams_), batch);
  const uint32_t per_run = (along_depth_ ? panel_.depth : panel_.lines) / panel_.width;
  std::vector<Piece> all;
  for (uint32_t first = 0; first < panel_.lines * panel_.depth / panel_.width; first += panel_.threads) {
    const Value fast = thread_id() % per_run * panel_.width, slow = thread_id() / per_run + first / per_run;
    Piece piece = {along_depth_ ? slow : fast, along_depth_ ? fast : slow, {}};
    const Value last = line_count_ - (vectors_ && !along_depth_ ? panel_.width : 1);
    for (uint32_t i = 0; i < (along_depth_ || vectors_ ? 1 : panel_.width); ++i) {
      piece.offsets.push_back(lines_.advance(bases, min(first_line + piece.line + i, last)));
    }
    all.push_back(piece);
  }
  return all;
}

Values PanelReader::fetch(const Piece& piece, Value first_depth, Value depth_end) const {
  Values fetched;
  for (uint32_t i = 0; i < (vectors_ ? 1 : panel_.width); ++i) {
    const Value depth = first_depth + piece.depth + (along_depth_ ? i : 0);
    const Values moves = depths_.advance(Values(streams_.size(), u32(0)), depth);
    const Values& offsets = piece.offsets[along_depth_ ? 0 : i];
    Value valid = depth < depth_end;
    for (size_t within = 0; within < limits_.size(); ++within)
      valid = valid && offsets[within + 1] + moves[within + 1] < limits_[within];
    fetched.push_back(valid);
    for (const Value word : streams_[0].bound.buffer.load_bits(select(valid, offsets[0] + moves[0], 0),
                                                               vectors_ ? panel_.width : 1))
      fetched.push_back(word);
  }
  return fetched;
}

std::vector<Values> PanelReader::accesses(const Values& fetched) const {
  std::vector<Values> all;
  Value valid;
  for (const Value x : fetched) {
    if (x.type() == Type::Bool) {
      valid = x;
      all.emplace_back();
    } else {
      all.back().push_back(select(valid, x, 0));
    }
  }
  return all;
}

Values PanelReader::values(const Values& fetched) const {
  Values all;
  for (const Values& words : accesses(fetched)) {
    for (const Value x : streams_[0].bound.buffer.unpack(words, vectors_ ? panel_.width : 1))
      all.push_back(x);
  }
  return all;
}

Values PanelReader::bits(const Values& fetched) const {
  const std::vector<Values> all = accesses(fetched);
  if (vectors_) return all[0];
  Values pairs;
  for (size_t i = 0; i < all.size(); i += 2) pairs.push_back((all[i][0] & 0xffff) | (all[i + 1][0] << 16));
  return pairs;
}

PanelStream::PanelStream(const PanelReader& reader, const TilePlace& place, Value first_line)
    : reader(reader), pieces(reader.pieces(place.batch, first_line)), depth_end(place.depth_end) {
  if (!target().tuning.prefetches) return;
  for (const PanelReader::Piece& piece : pieces)
    fetched.emplace_back(reader.fetch(piece, place.first_depth, depth_end));
}

void PanelStream::request(Value first_depth) {
  for (size_t i = 0; i < fetched.size(); ++i) fetched[i] = reader.fetch(pieces[i], first_depth, depth_end);
}

Values PanelStream::take(size_t piece, Value first_depth) const {
  return fetched.empty() ? reader.fetch(pieces[piece], first_depth, depth_end) : fetched[piece];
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
  const bool has_ragged_columns =
      contraction.ragged && has_axis(contraction.columns, contraction.ragged->axis);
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

}  // namespace anygpu::kernels
