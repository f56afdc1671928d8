#include "kernels/contract/panels.h"
#include "lang/group.h"
#include "lang/trace.h"

// Tiles of ordinary multiply-adds, for any dtype and any GPU.
namespace anygpu::kernels {
namespace {

constexpr uint32_t kWidth = kRegisterTileWidth;

// Two panels of one factor in shared memory, so that the next can be filled while one is read. A panel is
// stored depth by depth, with padding against bank conflicts. WGSL cannot write a vector's components apart,
// so there a factor that is read along the depth keeps its vectors.
class SharedPanels {
 public:
  SharedPanels(const PanelStream& stream, DType dtype, const ByTiles& schedule, uint32_t lines)
      : holds_depths(stream.along_depth() && target().is_web),
        stream_(stream),
        run_(lines / kWidth + schedule.padding),
        pitch_(holds_depths ? kWidth * run_ : run_),
        size_(schedule.tile.depth * run_),
        memory_(value_type(dtype), 2 * size_, kWidth) {}

  void fill(Value which, Value first_depth) const {
    stream_.for_values(first_depth, [&](Value line, Value depth, const Values& values) {
      const Value start = which * size_ + line / kWidth;
      if (holds_depths) {
        memory_.store_vector(start + depth / kWidth * pitch_ + line % kWidth * run_, values);
      } else if (!stream_.along_depth()) {
        memory_.store_vector(start + depth * pitch_, values);
      } else {
        for (uint32_t i = 0; i < kWidth; ++i)
          memory_.store_component(start + depth * pitch_ + i * pitch_, line % kWidth, values[i]);
      }
    });
  }

  // Gives the elements of one panel, and reads each vector once, when it is first needed. A thread's lines
  // are kWidth neighbours from each of several squares, `gap` apart.
  auto reader(Value which, Value first_square, uint32_t gap) const {
    return [=, this, known = std::map<uint32_t, Values>()](uint32_t line, uint32_t depth) mutable {
      const uint32_t square = line / kWidth * gap;
      const uint32_t entry =
          square + (holds_depths ? depth / kWidth * pitch_ + line % kWidth * run_ : depth * pitch_);
      Values& vector = known[entry];
      if (vector.empty()) vector = memory_.load_vector(which * size_ + first_square + entry);
      return vector[(holds_depths ? depth : line) % kWidth];
    };
  }

  const bool holds_depths;

 private:
  const PanelStream& stream_;
  uint32_t run_, pitch_, size_;
  Shared memory_;
};

// The same for a 16-bit factor, in half the memory: a word holds two elements that are neighbours in the
// factor. An entry has kWidth lines, by two depths if the factor is read along the depth.
class PairedPanels {
 public:
  PairedPanels(const PanelStream& stream, DType dtype, const ByTiles& schedule, uint32_t lines)
      : stream_(stream),
        dtype_(dtype),
        depths_(stream.along_depth() ? 2 : 1),
        pitch_(lines / kWidth + schedule.padding),
        size_(schedule.tile.depth / depths_ * pitch_),
        memory_(Type::U32, 2 * size_, depths_ * kWidth / 2) {}

  void fill(Value which, Value first_depth) const {
    stream_.for_pairs(first_depth, [&](Value line, Value depth, const Values& words) {
      const Value entry = which * size_ + depth / depths_ * pitch_ + line / kWidth;
      if (!stream_.along_depth()) return memory_.store_vector(entry, words);
      for (uint32_t i = 0; i < words.size(); ++i)
        memory_.store_component(entry + i * pitch_, line % kWidth, words[i]);
    });
  }

  auto reader(Value which, Value first_square, uint32_t gap) const {
    using Place = std::pair<uint32_t, uint32_t>;
    return [=, this, loaded = std::map<uint32_t, Values>(), widened = std::map<Place, Value>()](
               uint32_t line, uint32_t depth) mutable {
      if (const auto known = widened.find({line, depth}); known != widened.end()) return known->second;
      const uint32_t entry = line / kWidth * gap + depth / depths_ * pitch_,
                     element = line % kWidth * depths_ + depth % depths_;
      Values& words = loaded[entry];
      if (words.empty()) words = memory_.load_vector(which * size_ + first_square + entry);
      const Value x = decode(dtype_, {words[element / 2] >> (element % 2 * 16)});
      widened.emplace(Place(line, depth), x);
      return x;
    };
  }

  // Likewise, but gives a word with a line's elements at an even depth and the next.
  auto pair_reader(Value which, Value first_square, uint32_t gap) const {
    return [=, this, loaded = std::map<uint32_t, Values>()](uint32_t line, uint32_t depth) mutable {
      const auto word = [&](uint32_t own) {
        const uint32_t entry = line / kWidth * gap + own / depths_ * pitch_;
        Values& words = loaded[entry];
        if (words.empty()) words = memory_.load_vector(which * size_ + first_square + entry);
        return words[line % kWidth * depths_ / 2];
      };
      if (depths_ == 2) return word(depth);
      const Value first = word(depth), second = word(depth + 1);
      return line % 2 == 0 ? (first & 0xffff) | second << 16 : first >> 16 | (second & 0xffff0000U);
    };
  }

  DType dtype() const { return dtype_; }

  static constexpr bool holds_depths = false;

 private:
  const PanelStream& stream_;
  DType dtype_;
  uint32_t depths_, pitch_, size_;
  Shared memory_;
};

// A thread's sums: up to 2 x 2 squares of kWidth x kWidth. 32 neighbouring threads cover 4 rows by 8 columns
// of squares, and four of them 2 by 2, which keeps their reads of shared memory few.
class ThreadTile {
 public:
  ThreadTile(const ProductTile& tile, Type type)
      : depth_(tile.depth),
        rows_(std::min(tile.sums_per_thread() / kWidth, 2 * kWidth)),
        columns_(tile.sums_per_thread() / rows_),
        threads_down_(tile.rows / rows_),
        threads_across_(tile.columns / columns_),
        x_(thread_id() / 2 % 8 + thread_id() / 32 % (threads_across_ / 8) * 8),
        y_(thread_id() % 2 + thread_id() / 16 % 2 * 2 + thread_id() / (4 * threads_across_) * 4),
        sums_(Values(tile.sums_per_thread(), constant(type, 0))) {}

  // Each vector of the right panel is used up before the next is read, which spares registers.
  template <class Panels>
  void add_product(const Panels& left_panels, const Panels& right_panels, Value which) {
    Values sums = sums_;
    auto left = left_panels.reader(which, y_, threads_down_),
         right = right_panels.reader(which, x_, threads_across_);
    const auto add = [&](uint32_t row, uint32_t column, uint32_t k) {
      const Value a = left(row, k), b = right(column, k);
      sums[row * columns_ + column] = fma(a, b, sums[row * columns_ + column]);
    };
    for (uint32_t k = 0; k < depth_ && !right_panels.holds_depths; ++k) {
      for (uint32_t row = 0; row < rows_; ++row) {
        for (uint32_t column = 0; column < columns_; ++column) add(row, column, k);
      }
    }
    for (uint32_t first = 0; first < depth_ && right_panels.holds_depths; first += kWidth) {
      for (uint32_t column = 0; column < columns_; ++column) {
        for (uint32_t k = first; k < first + kWidth; ++k) {
          for (uint32_t row = 0; row < rows_; ++row) add(row, column, k);
        }
      }
    }
    sums_ = sums;
  }

  void add_dots(const PairedPanels& left_panels, const PairedPanels& right_panels, Value which) {
    Values sums = sums_;
    auto left = left_panels.pair_reader(which, y_, threads_down_),
         right = right_panels.pair_reader(which, x_, threads_across_);
    for (uint32_t k = 0; k < depth_; k += 2) {
      for (uint32_t n = 0; n < sums.size(); ++n) {
        const Value a = left(n / columns_, k), b = right(n % columns_, k);
        sums[n] = add_dot(left_panels.dtype(), a, b, sums[n]);
      }
    }
    sums_ = sums;
  }

  void write(const TileWriter& writer, const TilePlace& place) const {
    const Values sums = sums_;
    for (uint32_t row = 0; row < rows_; ++row) {
      for (uint32_t column = 0; column < columns_; column += kWidth) {
        const Value* first = &sums[row * columns_ + column];
        writer.write(place, place.row + (y_ + row / kWidth * threads_down_) * kWidth + row % kWidth,
                     place.column + (x_ + column / kWidth * threads_across_) * kWidth,
                     Values(first, first + kWidth));
      }
    }
  }

 private:
  uint32_t depth_, rows_, columns_, threads_down_, threads_across_;
  Value x_, y_;
  Variables sums_;
};

template <class Panels>
void add_steps(ThreadTile& sums, PanelStream& of_rows, PanelStream& of_columns, DType dtype,
               const ByTiles& schedule, const TilePlace& place) {
  const ProductTile& tile = schedule.tile;
  const Panels a(of_rows, dtype, schedule, tile.rows), b(of_columns, dtype, schedule, tile.columns);
  loop(place.steps, [&](Value step) {
    const Value first_depth = place.first_depth + step * tile.depth, which = step & 1;
    a.fill(which, first_depth);
    b.fill(which, first_depth);
    // Asked for before the barrier, or compilers move the loads down to their use, and then wait for them.
    of_rows.request(first_depth + tile.depth);
    of_columns.request(first_depth + tile.depth);
    barrier();
    if constexpr (std::is_same_v<Panels, PairedPanels>) {
      if (schedule.has_dots) return sums.add_dots(a, b, which);
    }
    sums.add_product(a, b, which);
  });
}

}  // namespace

uint32_t shared_bytes_of_register_tile(const ByTiles& schedule, Type type) {
  const ProductTile& tile = schedule.tile;
  return 2 * tile.depth * (tile.rows + tile.columns + 2 * kWidth * schedule.padding) * size_of(type) /
         schedule.elements_per_word;
}

void multiply_register_tiles(Launcher& launcher, const TilePass& pass, const ByTiles& schedule) {
  const Contraction& contraction = pass.contraction;
  const ProductTile& tile = schedule.tile;
  Launch launch(launcher, "contract");
  const PanelReader left(launch, contraction, pass.axes, PanelReader::Side::Left, tile, kWidth),
      right(launch, contraction, pass.axes, PanelReader::Side::Right, tile, kWidth);
  const TileWriter writer(launch, contraction, pass.axes, kWidth);

  TileGrid(launch, pass, schedule).run(launch, [&](const TilePlace& place) {
    const DType dtype = contraction.left.view.dtype;
    PanelStream of_rows(left, place, place.row, schedule.prefetches),
        of_columns(right, place, place.column, schedule.prefetches);
    ThreadTile sums(tile, value_type(dtype));
    const auto add = schedule.elements_per_word == 2 ? add_steps<PairedPanels> : add_steps<SharedPanels>;
    add(sums, of_rows, of_columns, dtype, schedule, place);
    sums.write(writer, place);
  });
}

}  // namespace anygpu::kernels
