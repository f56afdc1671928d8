#include "kernels/contract/panels.h"
#include "lang/group.h"
#include "lang/trace.h"

// Tiles of cooperative matrices, for the 16-bit floats that has_matrices allows.
namespace anygpu::kernels {
namespace {

// Shared memory is in entries of 16 bytes: eight elements of a factor, or four sums.
constexpr uint32_t kWidth = kMatrixTileWidth, kSumsPerEntry = 4;

// A panel lies as its factor does in memory, with padding after each run.
uint32_t panel_entries(const ByTiles& schedule, uint32_t lines, bool along_depth) {
  const uint32_t depth = schedule.tile.depth;
  return along_depth ? lines * (depth / kWidth + schedule.padding)
                     : depth * (lines / kWidth + schedule.padding);
}

class MatrixPanel {
 public:
  MatrixPanel(const PanelStream& stream, const ByTiles& schedule, uint32_t lines)
      : stream_(stream),
        pitch_((stream.along_depth() ? schedule.tile.depth : lines) / kWidth + schedule.padding),
        entries_(panel_entries(schedule, lines, stream.along_depth())) {}

  uint32_t entries() const { return entries_; }

  void fill(const Shared& memory, Value base, Value first_depth, const std::optional<Halves>& halves,
            size_t factor) const {
    stream_.for_pairs(first_depth, [&](Value line, Value depth, const Values& words) {
      memory.store_vector(base + entry(line, depth), halves ? halves->narrowed(factor, words) : words);
    });
  }

  Value load(Type type, const Shared& memory, Value base, Value line, Value depth) const {
    return load_matrix(type, {memory, base + entry(line, depth), pitch_,
                              stream_.along_depth() == (type == Type::RightMatrix)});
  }

 private:
  Value entry(Value line, Value depth) const {
    return stream_.along_depth() ? line * pitch_ + depth / kWidth : depth * pitch_ + line / kWidth;
  }

  const PanelStream& stream_;
  uint32_t pitch_, entries_;
};

// How a tile is divided among subgroups, each with a block of matrices that is as square as can be.
struct SubgroupTile {
  SubgroupTile(const Target& target, const ProductTile& tile) : rows(tile.rows), columns(tile.columns) {
    for (uint32_t subgroups = tile.threads / target.subgroup_size; subgroups > 1; subgroups /= 2)
      (rows > columns ? rows : columns) /= 2;
  }

  uint32_t rows, columns;
};

// What write_sums needs of shared memory.
uint32_t staged_entries(const Target& gpu, const ProductTile& tile) {
  return tile.rows / SubgroupTile(gpu, tile).rows * gpu.matrix_rows * (tile.columns / kSumsPerEntry + 1);
}

// A thread cannot know which sums it holds, so they leave through shared memory, a row of matrices at a time.
void write_sums(const TileWriter& writer, const Shared& memory, const ProductTile& tile,
                const TilePlace& place, Value block_row, Value block_column, const Values& sums) {
  const Target& gpu = target();
  const SubgroupTile share(gpu, tile);
  const uint32_t across = share.columns / gpu.matrix_columns, pitch = tile.columns / kSumsPerEntry + 1;
  // Without vectors, neighbours in memory must go to neighbouring threads.
  const uint32_t width = writer.has_vectors() ? kWidth : 1, per_row = tile.columns / width;
  const uint32_t pieces = tile.rows / share.rows * gpu.matrix_rows * per_row;
  for (uint32_t band = 0; band < sums.size() / across; ++band) {
    for (uint32_t i = 0; i < across; ++i) {
      const Value index = block_row / share.rows * (gpu.matrix_rows * pitch) +
                          (block_column + i * gpu.matrix_columns) / kSumsPerEntry;
      store_matrix({memory, index, pitch}, sums[band * across + i]);
    }
    barrier();
    loop(thread_id(), pieces, tile.threads, [&](Value piece) {
      const Value row = piece / per_row, column = piece % per_row * width,
                  first = row * pitch + column / kSumsPerEntry;
      Values values;
      if (width == 1)
        values.push_back(bitcast(memory.load_component(first, column % kSumsPerEntry), Type::F32));
      for (uint32_t entry = 0; entry < width / kSumsPerEntry; ++entry) {
        for (const Value word : memory.load_vector(first + entry)) values.push_back(bitcast(word, Type::F32));
      }
      for (Value& sum : values) sum = place.halves ? place.halves->restored(sum) : sum;
      writer.write(
          place,
          place.row + row / gpu.matrix_rows * share.rows + band * gpu.matrix_rows + row % gpu.matrix_rows,
          place.column + column, values);
    });
    barrier();
  }
}

}  // namespace

uint32_t shared_bytes_of_matrix_tile(const Target& target, const ByTiles& schedule) {
  const ProductTile& tile = schedule.tile;
  return 16 * std::max(panel_entries(schedule, tile.rows, true) + panel_entries(schedule, tile.columns, true),
                       staged_entries(target, tile));
}

void multiply_matrix_tiles(Launcher& launcher, const TilePass& pass, const ByTiles& schedule) {
  const Contraction& contraction = pass.contraction;
  const ProductTile& tile = schedule.tile;
  Launch launch(launcher, "contract with matrices");
  const PanelReader left(launch, contraction, pass.axes, PanelReader::Side::Left, tile, kWidth),
      right(launch, contraction, pass.axes, PanelReader::Side::Right, tile, kWidth);
  const TileWriter writer(launch, contraction, pass.axes, kWidth);

  TileGrid(launch, pass, schedule).run(launch, [&](const TilePlace& place) {
    use_matrices(schedule.as_halves ? DType::F16 : contraction.left.view.dtype);
    const Target& gpu = target();
    const SubgroupTile share(gpu, tile);
    const uint32_t down = share.rows / gpu.matrix_rows, across = share.columns / gpu.matrix_columns,
                   per_row = tile.columns / share.columns;
    const Value block_row = subgroup_id() / per_row * share.rows,
                block_column = subgroup_id() % per_row * share.columns;
    PanelStream of_rows(left, place, place.row, schedule.prefetches),
        of_columns(right, place, place.column, schedule.prefetches);
    const MatrixPanel a(of_rows, schedule, tile.rows), b(of_columns, schedule, tile.columns);
    // A second pair of panels would save a barrier, but costs more: fewer groups would fit on a core.
    const Shared memory(Type::U32, std::max(a.entries() + b.entries(), staged_entries(gpu, tile)), 4);

    Variables sums(Values(size_t{down} * across, constant(Type::SumMatrix, 0)));
    loop(place.steps, [&](Value step) {
      const Value first_depth = place.first_depth + step * tile.depth;
      a.fill(memory, 0, first_depth, place.halves, 0);
      b.fill(memory, a.entries(), first_depth, place.halves, 1);
      of_rows.request(first_depth + tile.depth);
      of_columns.request(first_depth + tile.depth);
      barrier();
      unroll_if(schedule.unrolls, tile.depth, gpu.matrix_depth, [&](Value depth) {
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
    write_sums(writer, memory, tile, place, block_row, block_column, sums);
  });
}

}  // namespace anygpu::kernels
