#include "kernels/tiles.h"

#include "lang/group.h"
#include "lang/trace.h"

namespace anygpu::kernels {
namespace {

constexpr uint32_t kWidth = 4;

uint32_t shared_bytes(const Tile& tile, Type type) {
  return 2 * tile.depth * (tile.rows + tile.columns + 2 * kWidth) * size_of(type);
}

bool is_ragged(const Contraction& contraction, AxisSet axes) {
  return contraction.ragged && has_axis(axes, contraction.ragged->axis);
}

// Two panels of one factor in shared memory, so that the next can be filled while one is read. A panel is
// stored depth by depth, with padding against bank conflicts. WGSL cannot write a vector's components apart,
// so there a factor that is read along the depth keeps its vectors.
class PlainPanels {
 public:
  PlainPanels(const PanelStream& stream, Type type, uint32_t lines, uint32_t depth)
      : holds_depths(stream.reader.along_depth() && target().is_web),
        stream_(stream),
        squares_(lines / kWidth),
        pitch_(holds_depths ? lines + kWidth : squares_ + 1),
        size_(depth * (squares_ + 1)),
        memory_(type, 2 * size_, kWidth) {}

  void stash(Value side, Value first_depth) const {
    for (size_t p = 0; p < stream_.pieces.size(); ++p) {
      const Values values = stream_.reader.values(stream_.take(p, first_depth));
      const Value line = stream_.pieces[p].line, depth = stream_.pieces[p].depth,
                  start = side * size_ + line / kWidth;
      if (holds_depths) {
        memory_.store_vector(start + depth / kWidth * pitch_ + line % kWidth * (squares_ + 1), values);
      } else if (!stream_.reader.along_depth()) {
        memory_.store_vector(start + depth * pitch_, values);
      } else {
        for (uint32_t i = 0; i < kWidth; ++i)
          memory_.store_component(start + depth * pitch_ + i * pitch_, line % kWidth, values[i]);
      }
    }
  }

  // A thread's lines are kWidth neighbours from each of several squares, `gap` apart. This is the vector that
  // has line `line` of them at `depth`, and its place in that.
  std::pair<uint32_t, uint32_t> locate(uint32_t line, uint32_t depth, uint32_t gap) const {
    const uint32_t square = line / kWidth * gap;
    if (!holds_depths) return {depth * pitch_ + square, line % kWidth};
    return {depth / kWidth * pitch_ + line % kWidth * (squares_ + 1) + square, depth % kWidth};
  }

  // Gives the elements of one panel, and reads each vector once, when it is first needed.
  auto reader(Value side, Value first_square, uint32_t gap) const {
    return [=, this, known = std::map<uint32_t, Values>()](uint32_t line, uint32_t depth) mutable {
      const auto [entry, component] = locate(line, depth, gap);
      Values& vector = known[entry];
      if (vector.empty()) vector = memory_.load_vector(side * size_ + first_square + entry);
      return vector[component];
    };
  }

  const bool holds_depths;

 private:
  const PanelStream& stream_;
  uint32_t squares_, pitch_, size_;
  Shared memory_;
};

}  // namespace

Tiling::Tiling(Launch& launch, const Contraction& contraction, const MatrixAxes& axes, const Tile& tile,
               uint32_t width, int64_t splits, int64_t split_stride)
    : tile(tile),
      left(launch, contraction.shape, contraction.left, axes, axes.rows,
           {tile.rows, tile.depth, width, tile.threads, is_ragged(contraction, contraction.depth)}),
      right(launch, contraction.shape, contraction.right, axes, axes.columns,
            {tile.columns, tile.depth, width, tile.threads, is_ragged(contraction, contraction.depth)}),
      writer(launch, contraction, axes, width) {
  const int64_t wide = ceil_div(axes.column_count, launch.specialize(tile.columns)),
                high = ceil_div(axes.row_count, launch.specialize(tile.rows)),
                deep = ceil_div(axes.depth_count, splits * launch.specialize(tile.depth));
  groups = wide * high * splits * axes.batch_count;
  work = groups * tile.rows * tile.columns * (4 + deep * tile.depth * 12 / static_cast<int64_t>(tile.speed));
  // Most GPUs do float64 at a sixteenth of float32's rate, or less.
  const Type type = value_type(contraction.left.view.dtype);
  work *= (is_wide(real_type(type)) ? 16 : 1) * (is_complex(type) ? 4 : 1);
  across = launch.divisor(wide);
  down = launch.divisor(high);
  parts = launch.divisor(splits);
  steps = launch.count(deep);
  part_stride = launch.param(split_stride);
  rows = launch.count(axes.row_count);
  columns = launch.count(axes.column_count);
  depth = launch.count(axes.depth_count);
  if (contraction.ragged) {
    ends = launch.bind(contraction.ragged->ends, false);
    ragged = is_ragged(contraction, contraction.rows)      ? Along::Rows
             : is_ragged(contraction, contraction.columns) ? Along::Columns
                                                           : Along::Depth;
  }
  launch.specialize(ragged);
}

void Tiling::at(Value group, const std::function<void(const TilePlace&)>& work) const {
  const auto [strip, column] = across.divide(group);
  const auto [sheet, row] = down.divide(strip);
  const auto [batch, split] = parts.divide(sheet);
  TilePlace place = {batch,       row * tile.rows, column * tile.columns, split * steps * tile.depth,
                     depth,       steps,           split * part_stride,   {0, rows},
                     {0, columns}};
  if (ragged == Along::None) return work(place);
  // Whatever the ends are, no range leaves its axis.
  TilePlace::Range whole_depth = {0, depth};
  TilePlace::Range& range = ragged == Along::Rows      ? place.rows
                            : ragged == Along::Columns ? place.columns
                                                       : whole_depth;
  range.end = min(ends.load(batch), range.end);
  range.begin = select(batch == 0, 0, min(ends.load(max(batch, 1) - 1), range.end));
  if (ragged == Along::Depth) {
    place.first_depth = range.begin;
    place.depth_end = range.end;
    place.steps = (range.end - range.begin + (tile.depth - 1)) / tile.depth;
    return work(place);
  }
  const Value first = ragged == Along::Rows ? place.row : place.column;
  when(max(first, range.begin) < min(first + (ragged == Along::Rows ? tile.rows : tile.columns), range.end),
       [&] { work(place); });
}

SmallVector<Tile, 4> plain_tiles(const Target& target, Type type) {
  SmallVector<Tile, 4> tiles;
  for (Tile tile : {Tile{128, 128, 16, 256, 94}, Tile{64, 128, 8, 128, 82}, Tile{128, 64, 8, 128, 82},
                    Tile{128, 64, 16, 256, 82}, Tile{64, 64, 8, 128, 74}, Tile{64, 64, 16, 256, 68},
                    Tile{32, 32, 16, 64, 45}}) {
    // The small tiles suit every GPU and dtype. A family takes the large ones that fill its registers.
    const uint32_t sums = tile.rows * tile.columns / tile.threads;
    if (sums > kWidth * kWidth && (type != Type::F32 || sums != target.tuning.plain_sums)) continue;
    if (shared_bytes(tile, type) > target.shared_bytes) tile.depth = 8;
    const bool every_thread_reads = std::min(tile.rows, tile.columns) * tile.depth >= kWidth * tile.threads;
    if (shared_bytes(tile, type) <= target.shared_bytes && every_thread_reads) tiles.push_back(tile);
  }
  if (tiles.empty()) throw Unsupported("the GPU has too little shared memory for matrices of this dtype");
  return tiles;
}

void multiply_plain(Launcher& launcher, const Contraction& contraction, const MatrixAxes& axes,
                    const Tile& tile, int64_t splits, int64_t split_stride) {
  Launch launch(launcher, "contract");
  const Tiling tiled(launch, contraction, axes, tile, kWidth, splits, split_stride);

  const auto multiply = [&](const TilePlace& place) {
    const Type type = value_type(contraction.left.view.dtype);
    // A thread has up to 2 x 2 squares of kWidth x kWidth sums. 32 neighbouring threads cover 4 rows by 8
    // columns of squares, which keeps their reads of shared memory few.
    const uint32_t squares = tile.rows * tile.columns / tile.threads / (kWidth * kWidth);
    const uint32_t high = std::min(squares, 2U), wide = squares / high, side = wide * kWidth;
    const uint32_t down = tile.rows / (high * kWidth), across = tile.columns / side;
    const Value x = thread_id() % 8 + thread_id() / 32 % (across / 8) * 8,
                y = thread_id() / 8 % 4 + thread_id() / (4 * across) * 4;
    PanelStream of_rows(tiled.left, place, place.row), of_columns(tiled.right, place, place.column);
    const PlainPanels a(of_rows, type, tile.rows, tile.depth), b(of_columns, type, tile.columns, tile.depth);
    Variables sums(Values(size_t{squares} * kWidth * kWidth, constant(type, 0)));

    loop(place.steps, [&](Value step) {
      const Value first_depth = place.first_depth + step * tile.depth;
      a.stash(step & 1, first_depth);
      b.stash(step & 1, first_depth);
      // Asked for before the barrier, or compilers move the loads down to their use, and then wait for them.
      of_rows.request(first_depth + tile.depth);
      of_columns.request(first_depth + tile.depth);
      barrier();
      Values running = sums;
      auto of_left = a.reader(step & 1, y, down), of_right = b.reader(step & 1, x, across);
      // Each vector of the right factor is used up before the next is read, which spares registers.
      const uint32_t run = b.holds_depths ? kWidth : 1;
      for (uint32_t first = 0; first < tile.depth; first += run) {
        for (uint32_t n = 0; n < running.size() * run; ++n) {
          const uint32_t rows = high * kWidth, depth = first + n / rows % run;
          const uint32_t row = run > 1 ? n % rows : n / side, column = run > 1 ? n / (rows * run) : n % side;
          const Value left = of_left(row, depth), right = of_right(column, depth);
          running[row * side + column] = fma(left, right, running[row * side + column]);
        }
      }
      sums = running;
    });

    const Values totals = sums;
    for (uint32_t i = 0; i < totals.size(); i += kWidth) {
      const uint32_t row = i / side, column = i % side;
      tiled.writer.write(place, place.row + (y + row / kWidth * down) * kWidth + row % kWidth,
                         place.column + (x + column / kWidth * across) * kWidth,
                         Values(&totals[i], &totals[i] + kWidth));
    }
  };
  launch.run(tiled.groups, tile.threads, tiled.work, [&](Value group) { tiled.at(group, multiply); });
}

}  // namespace anygpu::kernels
