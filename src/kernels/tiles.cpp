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
// stored depth by depth, with padding against bank conflicts.
class PlainPanels {
 public:
  PlainPanels(const PanelStream& stream, Type type, uint32_t lines, uint32_t depth)
      : stream_(stream),
        pitch_(lines / kWidth + 1),
        size_(depth * pitch_),
        // In WGSL, threads that write different components of one vector race.
        vectors_(target().has(kVectors)),
        memory_(type, 2 * size_ * (vectors_ ? 1 : kWidth), vectors_ ? kWidth : 1) {}

  void stash(Value side, Value first_depth) const {
    for (size_t p = 0; p < stream_.pieces.size(); ++p) {
      const Values values = stream_.reader.values(stream_.take(p, first_depth));
      const Value line = stream_.pieces[p].line,
                  first = side * size_ + stream_.pieces[p].depth * pitch_ + line / kWidth;
      if (vectors_ && !stream_.reader.along_depth()) {
        memory_.store_vector(first, values);
        continue;
      }
      for (uint32_t i = 0; i < kWidth; ++i) {
        const Value entry = stream_.reader.along_depth() ? first + i * pitch_ : first,
                    component = stream_.reader.along_depth() ? line % kWidth : u32(i);
        vectors_ ? memory_.store_component(entry, component, values[i])
                 : memory_.store(entry * kWidth + component, values[i]);
      }
    }
  }

  // `count` vectors of lines, `gap` apart.
  Values read(Value side, uint32_t depth, Value first, uint32_t count, uint32_t gap) const {
    Values values;
    for (uint32_t i = 0; i < count; ++i) {
      const Value entry = side * size_ + first + (depth * pitch_ + i * gap);
      for (uint32_t j = 0; j < (vectors_ ? 1 : kWidth); ++j) {
        for (const Value x : memory_.load_vector(vectors_ ? entry : entry * kWidth + j)) values.push_back(x);
      }
    }
    return values;
  }

 private:
  const PanelStream& stream_;
  uint32_t pitch_, size_;
  bool vectors_;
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
      for (uint32_t depth = 0; depth < tile.depth; ++depth) {
        const Values of_left = a.read(step & 1, depth, y, high, down),
                     of_right = b.read(step & 1, depth, x, wide, across);
        for (size_t i = 0; i < running.size(); ++i)
          running[i] = fma(of_left[i / side], of_right[i % side], running[i]);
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
