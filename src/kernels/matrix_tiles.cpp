#include "kernels/blocks.h"
#include "kernels/tiles.h"
#include "lang/trace.h"

namespace anygpu::kernels {
namespace {

// Shared memory is in entries of 16 bytes: eight elements of a factor, or four sums.
constexpr uint32_t kWidth = 8, kSumsPerEntry = 4;

// A panel lies as its factor does in memory, with an entry of padding after each run against bank conflicts.
uint32_t panel_entries(uint32_t lines, uint32_t depth, bool along_depth) {
  return along_depth ? lines * (depth / kWidth + 1) : depth * (lines / kWidth + 1);
}

class MatrixPanel {
 public:
  MatrixPanel(const PanelStream& stream, uint32_t lines, uint32_t depth)
      : stream_(stream),
        pitch_((stream.reader.along_depth() ? depth : lines) / kWidth + 1),
        entries_(panel_entries(lines, depth, stream.reader.along_depth())) {}

  uint32_t entries() const { return entries_; }

  void stash(const Shared& memory, Value base, Value first_depth) const {
    for (size_t i = 0; i < stream_.pieces.size(); ++i)
      memory.store_vector(base + entry(stream_.pieces[i].line, stream_.pieces[i].depth),
                          stream_.reader.bits(stream_.take(i, first_depth)));
  }

  Value load(Type type, const Shared& memory, Value base, Value line, Value depth) const {
    return load_matrix(type, {memory, base + entry(line, depth), pitch_,
                              stream_.reader.along_depth() == (type == Type::RightMatrix)});
  }

 private:
  Value entry(Value line, Value depth) const {
    return stream_.reader.along_depth() ? line * pitch_ + depth / kWidth : depth * pitch_ + line / kWidth;
  }

  const PanelStream& stream_;
  uint32_t pitch_, entries_;
};

// How a tile is divided among subgroups, each with a block of matrices that is as square as can be.
struct Blocks {
  Blocks(const Target& target, const Tile& tile) : rows(tile.rows), columns(tile.columns) {
    for (uint32_t subgroups = tile.threads / target.subgroup_size; subgroups > 1; subgroups /= 2)
      (rows > columns ? rows : columns) /= 2;
  }

  uint32_t rows, columns;
};

// A thread cannot know which sums it holds, so they leave through shared memory, a row of matrices at a time.
void write_sums(const TileWriter& writer, const Shared& memory, const Tile& tile, const TilePlace& place,
                Value block_row, Value block_column, const Values& sums) {
  const Target& gpu = target();
  const Blocks blocks(gpu, tile);
  const uint32_t across = blocks.columns / gpu.matrix_columns, pitch = tile.columns / kSumsPerEntry + 1,
                 per_row = tile.columns / kWidth;
  const uint32_t pieces = tile.rows / blocks.rows * gpu.matrix_rows * per_row;
  for (uint32_t strip = 0; strip < sums.size() / across; ++strip) {
    for (uint32_t i = 0; i < across; ++i) {
      const Value index = block_row / blocks.rows * (gpu.matrix_rows * pitch) +
                          (block_column + i * gpu.matrix_columns) / kSumsPerEntry;
      store_matrix({memory, index, pitch}, sums[strip * across + i]);
    }
    barrier();
    loop(thread_id(), pieces, tile.threads, [&](Value piece) {
      const Value row = piece / per_row, column = piece % per_row * kWidth;
      Values values;
      for (uint32_t entry = 0; entry < kWidth / kSumsPerEntry; ++entry) {
        for (const Value word : memory.load_vector(row * pitch + column / kSumsPerEntry + entry))
          values.push_back(bitcast(word, Type::F32));
      }
      writer.write(
          place,
          place.row + row / gpu.matrix_rows * blocks.rows + strip * gpu.matrix_rows + row % gpu.matrix_rows,
          place.column + column, values);
    });
    barrier();
  }
}

}  // namespace

SmallVector<Tile, 4> matrix_tiles(const Target& target) {
  SmallVector<Tile, 4> tiles;
  for (Tile tile : {Tile{128, 128, 32, 128, 500}, Tile{64, 128, 32, 128, 400}, Tile{128, 64, 32, 128, 400},
                    Tile{64, 64, 32, 128, 320}}) {
    tile.threads = std::max(tile.threads, tile.rows * tile.columns / target.tuning.matrix_sums);
    if (tile.threads <= 256 &&
        16 * (panel_entries(tile.rows, tile.depth, true) + panel_entries(tile.columns, tile.depth, true)) <=
            target.shared_bytes)
      tiles.push_back(tile);
  }
  return tiles;
}

void multiply_matrices(Launcher& launcher, const Contraction& contraction, const MatrixAxes& axes,
                       const Tile& tile, int64_t splits, int64_t split_stride) {
  Launch launch(launcher, "contract with matrices");
  const Tiling tiled(launch, contraction, axes, tile, kWidth, splits, split_stride);

  const auto multiply = [&](const TilePlace& place) {
    use_matrices(contraction.left.view.dtype);
    const Target& gpu = target();
    const Blocks blocks(gpu, tile);
    const uint32_t down = blocks.rows / gpu.matrix_rows, across = blocks.columns / gpu.matrix_columns,
                   per_row = tile.columns / blocks.columns;
    const Value block_row = subgroup_id() / per_row * blocks.rows,
                block_column = subgroup_id() % per_row * blocks.columns;
    PanelStream of_rows(tiled.left, place, place.row), of_columns(tiled.right, place, place.column);
    const MatrixPanel a(of_rows, tile.rows, tile.depth), b(of_columns, tile.columns, tile.depth);
    // A second pair of panels would save a barrier, but costs more: fewer groups would fit on a core.
    const uint32_t staged = tile.rows / blocks.rows * gpu.matrix_rows * (tile.columns / kSumsPerEntry + 1);
    const Shared memory(Type::U32, std::max(a.entries() + b.entries(), staged), 4);

    Variables sums(Values(size_t{down} * across, constant(Type::SumMatrix, 0)));
    loop(place.steps, [&](Value step) {
      const Value first_depth = place.first_depth + step * tile.depth;
      a.stash(memory, 0, first_depth);
      b.stash(memory, a.entries(), first_depth);
      of_rows.request(first_depth + tile.depth);
      of_columns.request(first_depth + tile.depth);
      barrier();
      unroll_if_roomy(tile.depth, gpu.matrix_depth, [&](Value depth) {
        Values running = sums, of_right;
        for (uint32_t j = 0; j < across; ++j)
          of_right.push_back(
              b.load(Type::RightMatrix, memory, a.entries(), block_column + j * gpu.matrix_columns, depth));
        for (uint32_t i = 0; i < down; ++i) {
          const Value of_left = a.load(Type::LeftMatrix, memory, 0, block_row + i * gpu.matrix_rows, depth);
          for (uint32_t j = 0; j < across; ++j)
            running[i * across + j] = multiply_add(of_left, of_right[j], running[i * across + j]);
        }
        sums = running;
      });
      barrier();
    });
    write_sums(tiled.writer, memory, tile, place, block_row, block_column, sums);
  };
  launch.run(tiled.groups, tile.threads, tiled.work, [&](Value group) { tiled.at(group, multiply); });
}

}  // namespace anygpu::kernels
