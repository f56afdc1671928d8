#include "kernels/skeletons.h"
#include "kernels/walk.h"
#include "lang/group.h"
#include "math/bits.h"

namespace anygpu::kernels {
namespace {

struct Map {
  Map(Launcher& launcher, const Dims& shape, const Views& views, const Expression& expression,
      const char* name = "map")
      : launch(launcher, name),
        function(expression.function),
        outputs(bind_outputs(launch, views, streams)),
        operands(launch, expression.operands, streams),
        layout(shape, order_axes(shape, kAllAxes, streams), streams),
        work(product(shape) * bytes_per_element(streams, function.trips())) {
    function.specialize(launch);
  }

  Launch launch;
  Streams streams;
  const Function& function;
  StreamRange outputs;
  BoundOperands operands;
  Layout layout;
  int64_t work;
};

// A large GPU reaches its memory's speed with about 64 bytes a thread on their way. Each chunk repeats the
// function's code, so small GPUs, the slow wide types and long chains get fewer.
uint32_t chunks_per_thread(const Map& map, uint32_t width) {
  if (map.launch.target().is_web || !map.launch.target().has(kVectors)) return 1;
  uint32_t bytes = 0;
  for (size_t i = map.outputs.count; i < map.streams.size(); ++i)
    bytes += map.streams[i].in_memory() ? width * size_of(map.streams[i].view->dtype) : 0;
  const uint32_t most = map.launch.target().cores < 8 || width < 4 || bytes == 0 ? 2 : 4;
  const auto affordable = static_cast<uint32_t>(std::max<size_t>(24 / map.function.length(), 1));
  return std::clamp(64 / std::max(bytes, 1U), 1U, std::min(most, affordable));
}

void map_lines(Map& map, bool is_scalar) {
  const Walk walk(map.launch, map.layout, map.streams,
                  {.width = is_scalar ? 1 : vector_width(map.launch.target(), map.streams)});
  const uint32_t unroll = map.launch.specialize(is_scalar ? 1 : chunks_per_thread(map, walk.width()));
  map.launch.run(ceil_div(walk.chunks(), kThreads * unroll), kThreads, map.work, [&](Value group) {
    const Value first = group * (kThreads * unroll) + thread_id();
    when(first < walk.count(), [&] {
      std::vector<Chunk> chunks;
      for (uint32_t i = 0; i < unroll; ++i)
        chunks.push_back(walk.locate(first + i * kThreads, origins(map.streams)));
      const std::vector<Values> loaded = walk.load(chunks, map.operands.range());
      for (uint32_t i = 0; i < unroll; ++i) {
        when(first + i * kThreads < walk.count(), [&] {
          std::vector<Values> results;
          for (uint32_t lane = 0; lane < walk.width(); ++lane)
            results.push_back(map.function.call(map.operands.arguments(loaded[i * walk.width() + lane])));
          walk.store(chunks[i], map.outputs, results);
        });
      }
    });
  });
}

// Whether a stream's neighbours in memory lie along `axis` rather than along the output's fastest axis.
bool runs_along(const Map& map, size_t stream, size_t axis) {
  const Dims& strides = map.layout.strides[stream];
  return stream >= map.outputs.count && map.streams[stream].in_memory() && strides[axis] == 1 &&
         strides[0] > 1;
}

// The axis to tile against the fastest one, or 0 if tiles would not pay or fit.
size_t transposed_axis(const Map& map) {
  constexpr int64_t kShortest = 12;
  for (size_t axis = 1; axis < map.layout.rank() && map.layout.sizes[0] >= kShortest; ++axis) {
    for (size_t stream = 0; stream < map.streams.size(); ++stream) {
      if (runs_along(map, stream, axis) && map.layout.sizes[axis] >= kShortest) return axis;
    }
  }
  return 0;
}

// Reads transposed inputs along their fast axis into shared memory, and takes them out along the output's.
class Tiles {
 public:
  Tiles(Map& map, size_t axis, uint32_t columns, uint32_t rows)
      : map_(map),
        columns_(map.launch.specialize(columns)),
        rows_(map.launch.specialize(rows)),
        planes_(map.launch, map.layout, 1 | AxisSet{1} << axis) {
    Launch& launch = map.launch;
    for (size_t i = 0; i < map.streams.size(); ++i) {
      sides_.push_back({launch.specialize(runs_along(map, i, axis)), launch.param(map.layout.strides[i][0]),
                        launch.param(map.layout.strides[i][axis])});
    }
    const int64_t across = ceil_div(map.layout.sizes[0], columns),
                  down = ceil_div(map.layout.sizes[axis], rows);
    width_ = launch.count(map.layout.sizes[0]);
    height_ = launch.count(map.layout.sizes[axis]);
    across_ = launch.divisor(across);
    down_ = launch.divisor(down);
    launch.run(across * down * planes_.count(), kThreads, map.work, [&](Value group) { body(group); });
  }

 private:
  struct Side {
    bool transposed = false;
    Param column_stride, row_stride;
  };

  void body(Value group) const {
    const auto [rest, tile_column] = across_.divide(group);
    const auto [plane, tile_row] = down_.divide(rest);
    const Value left = tile_column * columns_, top = tile_row * rows_;
    const Values bases = planes_.advance(origins(map_.streams), plane);
    const auto offset = [&](size_t i, Value column, Value row) {
      return bases[i] + min(left + column, width_ - 1) * sides_[i].column_stride +
             min(top + row, height_ - 1) * sides_[i].row_stride;
    };
    const uint32_t passes = columns_ * rows_ / kThreads;
    // Padded against bank conflicts.
    const auto slot = [&](Value column, Value row) { return column * (rows_ + 1) + row; };
    const Value column = thread_id() % columns_;
    const auto row = [&](uint32_t pass) { return thread_id() / columns_ + pass * (kThreads / columns_); };
    const Value read_row = thread_id() % rows_;
    const auto read_column = [&](uint32_t pass) { return thread_id() / rows_ + pass * (kThreads / rows_); };

    const size_t first = map_.outputs.count;
    std::vector<Values> inputs(passes);
    for (uint32_t pass = 0; pass < passes; ++pass) {
      for (size_t i = first; i < sides_.size(); ++i) {
        const Value index =
            sides_[i].transposed ? offset(i, read_column(pass), read_row) : offset(i, column, row(pass));
        inputs[pass].push_back(map_.streams[i].in_memory() ? map_.streams[i].bound.buffer.load(index)
                                                           : index);
      }
    }
    for (size_t i = first; i < sides_.size(); ++i) {
      if (!sides_[i].transposed) continue;
      const Shared tile(inputs[0][i - first].type(), columns_ * (rows_ + 1));
      for (uint32_t pass = 0; pass < passes; ++pass)
        tile.store(slot(read_column(pass), read_row), inputs[pass][i - first]);
      barrier();
      for (uint32_t pass = 0; pass < passes; ++pass)
        inputs[pass][i - first] = tile.load(slot(column, row(pass)));
    }
    for (uint32_t pass = 0; pass < passes; ++pass) {
      const Values results = map_.function.call(map_.operands.arguments(inputs[pass]));
      when(left + column < width_ && top + row(pass) < height_, [&] {
        for (size_t i = 0; i < first; ++i) {
          const Buffer& output = map_.streams[i].bound.buffer;
          output.store(offset(i, column, row(pass)), math::cast(results.at(i), output.dtype));
        }
      });
    }
  }

  Map& map_;
  uint32_t columns_, rows_;
  Indexer planes_;
  SmallVector<Side, 6> sides_;
  Param width_, height_;
  Divisor across_, down_;
};

uint32_t tile_bytes(const Map& map, size_t axis, uint32_t columns, uint32_t rows) {
  uint32_t bytes = 0;
  for (size_t i = 0; i < map.streams.size(); ++i) {
    if (runs_along(map, i, axis))
      bytes += size_of(value_type(map.streams[i].view->dtype)) * columns * (rows + 1);
  }
  return bytes;
}

void launch_map(Launcher& launcher, const Dims& shape, const Views& outputs, const Expression& expression) {
  Map map(launcher, shape, outputs, expression);
  // Functions that address memory themselves are long, and gain nothing from vectors.
  const bool is_lengthy = expression.function.is_lengthy() ||
                          std::ranges::any_of(expression.operands, [](const Operand& operand) {
                            return operand.kind >= Operand::Kind::Table;
                          });
  const Target& target = launcher.target();
  const int64_t few = target.tuning.scalar_places_per_core;
  const bool is_scalar = is_lengthy || (!target.is_web && product(shape) <= few * target.cores);
  const size_t axis = is_scalar ? 0 : transposed_axis(map);
  const uint32_t rows = 32, columns = tile_bytes(map, axis, 64, rows) <= 16384 ? 64 : 32;
  if (map.launch.specialize(axis != 0 && tile_bytes(map, axis, columns, rows) <= target.shared_bytes)) {
    Tiles(map, axis, columns, rows);
  } else {
    map_lines(map, is_scalar);
  }
}

void launch_groups(Launcher& launcher, const Dims& shape, const Expression& expression) {
  const Views none;
  Map map(launcher, shape, none, expression, "map by groups");
  const Walk walk(map.launch, map.layout, map.streams, {});
  map.launch.repeat(expression.function.trips());
  map.launch.run(walk.chunks(), kThreads, map.work * kThreads, [&](Value group) {
    const Chunk place = walk.locate(group, origins(map.streams));
    map.function.call(map.operands.arguments(walk.load({place}, map.operands.range())[0]));
  });
}

}  // namespace

void map(Launcher& launcher, const Dims& shape, const Views& outputs, const Expression& expression) {
  if (product(shape) == 0 || launcher.defer(shape, outputs, expression)) return;
  planned(launcher, Signature("map", shape, outputs, expression),
          [&](Launcher& to) { launch_map(to, shape, outputs, expression); });
}

void map_groups(Launcher& launcher, const Dims& shape, const Expression& expression) {
  if (product(shape) == 0) return;
  planned(launcher, Signature("map by groups", shape, expression),
          [&](Launcher& to) { launch_groups(to, shape, expression); });
}

}  // namespace anygpu::kernels
