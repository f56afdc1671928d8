#include "kernels/fourier.h"

#include "kernels/walk.h"
#include "lang/group.h"
#include "math/elementary.h"

// Stockham's passes, in place: every thread reads its inputs, and after a barrier writes its outputs.
namespace anygpu::kernels {
namespace {

using Kind = Fourier::Kind;
using math::conj;
using math::over_i;

constexpr uint32_t kLargestRadix = 127, kLargestInRegisters = 8, kLinesAcross = 8, kMostLines = 128;

Value turned(Value z, Value root) {
  return complex(fma(real(z), real(root), -(imag(z) * imag(root))),
                 fma(real(z), imag(root), imag(z) * real(root)));
}

// The transform of a few values: by halves, or for an odd count, from the sums and differences of opposites.
Values small_transform(const Values& x) {
  const size_t count = x.size();
  const auto angle = [&](size_t n) {
    return 2 * std::numbers::pi * static_cast<double>(n % count) / static_cast<double>(count);
  };
  Values y(count, x[0]);
  if (count % 2 == 0) {
    std::array<Values, 2> halves;
    for (size_t i = 0; i < count; ++i) halves[i % 2].push_back(x[i]);
    const Values even = small_transform(halves[0]), odd = small_transform(halves[1]);
    for (size_t k = 0; k < count / 2; ++k) {
      Value term = 4 * k == count ? over_i(odd[k]) : odd[k];
      if (4 * k % count != 0)
        term = turned(term, complex(like(real(term), std::cos(angle(k))), -std::sin(angle(k))));
      y[k] = even[k] + term;
      y[k + count / 2] = even[k] - term;
    }
    return y;
  }
  for (size_t k = 1; 2 * k < count; ++k) {
    Value level = x[0], slope;
    for (size_t n = 1; 2 * n < count; ++n) {
      const Value term = (x[n] - x[count - n]) * std::sin(angle(n * k));
      level = level + (x[n] + x[count - n]) * std::cos(angle(n * k));
      slope = n == 1 ? term : slope + term;
    }
    y[0] = y[0] + (x[k] + x[count - k]);
    y[k] = level + over_i(slope);
    y[count - k] = level - over_i(slope);
  }
  return y;
}

// A group's lines in shared memory, padded against bank conflicts.
class Lines {
 public:
  Lines(uint32_t count, uint32_t points, const Bound& roots, uint32_t root_step)
      : count_(count),
        points_(points),
        root_step_(root_step),
        roots_(roots),
        memory_(value_type(roots.buffer.dtype), count * pitch(points)) {}

  static uint32_t pitch(uint32_t points) { return (points + points / 32) | 1; }
  Value load(Value line, Value n) const { return memory_.load(line * pitch(points_) + n + n / 32); }
  void store(Value line, Value n, Value z) const { memory_.store(line * pitch(points_) + n + n / 32, z); }

  // Shares `items` out among the threads. All of them are made before any is kept.
  static void replace(uint32_t items, const std::function<Values(Value)>& make,
                      const std::function<void(Value, const Values&)>& keep) {
    std::vector<Values> made;
    for (uint32_t first = 0; first < items; first += kThreads)
      made.push_back(make(min(thread_id() + first, items - 1)));
    barrier();
    for (uint32_t first = 0; first < items; first += kThreads) {
      const auto store = [&] { keep(thread_id() + first, made[first / kThreads]); };
      first + kThreads <= items ? store() : when(thread_id() + first < items, store);
    }
    barrier();
  }

  // Joins `radix` transforms of length `done` into one.
  void pass(uint32_t radix, uint32_t done) const {
    if (radix > kLargestInRegisters) return looped_pass(radix, done);
    const uint32_t gap = points_ / radix;
    const auto butterfly = [&](Value item) {
      Values inputs;
      for (uint32_t r = 0; r < radix; ++r) {
        const Value x = load(item / gap, item % gap + r * gap);
        // Turning by a root of 1 would lose the sign of a zero.
        const auto twiddled = [&] {
          return select(item % done == 0, x, turned(x, root(item % done * (r * gap / done))));
        };
        inputs.push_back(r == 0 || done == 1 ? x : twiddled());
      }
      return small_transform(inputs);
    };
    replace(count_ * gap, butterfly, [&](Value item, const Values& outputs) {
      for (uint32_t r = 0; r < radix; ++r)
        store(item / gap, item % gap / done * (done * radix) + item % done + r * done, outputs[r]);
    });
  }

 private:
  Value root(Value n) const { return roots_.load(n * root_step_); }

  // One output sums `radix` inputs, each turned by a further `step` roots.
  void looped_pass(uint32_t radix, uint32_t done) const {
    const uint32_t gap = points_ / radix;
    const auto output = [&](Value item) {
      const Value line = item / points_, n = item % points_, step = n % (done * radix) * (gap / done);
      const Value first = n / (done * radix) * done + n % done;
      Variable sum(load(line, first));
      loop(1, radix, 1,
           [&](Value r) { sum = sum + turned(load(line, first + r * gap), root(r * step % points_)); });
      return Values{sum};
    };
    replace(count_ * points_, output,
            [&](Value item, const Values& z) { store(item / points_, item % points_, z[0]); });
  }

  uint32_t count_, points_, root_step_;
  const Bound& roots_;
  Shared memory_;
};

int64_t room(const Target& target, DType dtype) {
  const int64_t fitting = (target.shared_bytes - 8 * kMostLines) / size_of(dtype);
  return std::min<int64_t>(
      fitting,
      Lines::pitch(target.tuning.has_spare_registers && dtype == DType::C64 ? 4096 : 2048) + kLinesAcross);
}

// Whether the lines are nearer to each other in memory than the elements of one.
bool lies_across(const Layout& lines, size_t stream, int64_t stride) {
  return lines.sizes[0] > 1 && lines.strides[stream][0] != 0 &&
         std::abs(lines.strides[stream][0]) < std::abs(stride);
}

}  // namespace

int64_t most_points(const Target& target, DType dtype, bool across) {
  return (room(target, dtype) / (across ? kLinesAcross : 1) - 1) * 32 / 33;
}

std::vector<uint32_t> radices(int64_t points) {
  std::vector<uint32_t> found;
  const auto take = [&](uint32_t radix) {
    for (; points % radix == 0; points /= radix) found.push_back(radix);
  };
  for (uint32_t radix = 3; radix <= kLargestRadix; radix += 2) take(radix);
  // With an even radix last, the highest frequency meets no root, and a real signal's stays real.
  for (const uint32_t radix : {8, 4, 2}) take(radix);
  return points == 1 ? found : std::vector<uint32_t>();
}

// A backward transform is the forward one with real and imaginary parts exchanged, before and after.
// Conjugates would do too, but turn the signs of zeros.
void transform(Launcher& launcher, const Fourier& fourier) {
  Launch launch(launcher, "fourier");
  Streams streams = {{&fourier.input, launch.bind(fourier.input, false)},
                     {&fourier.output, launch.bind(fourier.output, true)}};
  const Layout layout(fourier.shape, order_axes(fourier.shape, kAllAxes, streams), streams);
  const Indexer indexer(launch, layout);
  const Bound roots = launch.bind(fourier.roots, false);
  const Operands constants = {fourier.scale};
  const BoundOperands scale(launch, constants, streams);
  const Kind kind = launch.specialize(fourier.kind);
  const auto points = static_cast<uint32_t>(launch.specialize(fourier.points)),
             written = static_cast<uint32_t>(launch.specialize(fourier.written));
  const int64_t read_stride = fourier.input.strides[fourier.axis],
                write_stride = fourier.output.strides[fourier.axis];
  const bool reads_across = launch.specialize(lies_across(layout, 0, read_stride)),
             writes_across = launch.specialize(lies_across(layout, 1, write_stride));
  const int64_t wanted = std::max(8 * kThreads / points, reads_across || writes_across ? kLinesAcross : 1);
  const auto count = static_cast<uint32_t>(launch.specialize(std::min<int64_t>(
      {wanted, kMostLines, room(launcher.target(), fourier.roots.dtype) / Lines::pitch(points)})));
  const Param line_count = launch.count(indexer.count()), read_step = launch.param(read_stride),
              write_step = launch.param(write_stride), forward = launch.param(fourier.forward ? 1 : 0);
  const std::vector<uint32_t> passes = radices(points);
  if (const uint32_t largest = passes.empty() ? 1 : std::ranges::max(passes); largest > kLargestInRegisters)
    launch.repeat(largest / 4);

  launch.run(ceil_div(indexer.count(), count), kThreads, indexer.count() * points * 16, [&](Value group) {
    const Type type = value_type(fourier.roots.dtype);
    const Lines lines(count, points, roots, kind == Kind::Complex ? 1 : 2);
    const Shared starts(Type::U32, 2 * count);
    when(thread_id() < count, [&] {
      const Values offsets =
          indexer.advance(origins(streams), min(group * count + thread_id(), line_count - 1));
      for (uint32_t i = 0; i < 2; ++i) starts.store(2 * thread_id() + i, offsets[i]);
    });
    barrier();
    const auto directed = [&](Value z) { return select(forward != 0, z, complex(imag(z), real(z))); };
    // The line and the place in it.
    const auto locate = [&](Value item, uint32_t length, bool across) {
      return across ? Quotient{item % count, item / count} : Quotient{item / length, item % length};
    };

    const auto point = [&](Value item) -> Values {
      const Quotient at = locate(item, points, reads_across);
      const auto read = [&](Value n) {
        return math::cast(streams[0].bound.buffer.load(starts.load(2 * at.whole) + n * read_step), type);
      };
      if (kind == Kind::Complex) return {directed(read(at.rest))};
      if (kind == Kind::FromReal) return {complex(real(read(2 * at.rest)), real(read(2 * at.rest + 1)))};
      const auto frequency = [&](Value k) {
        const Value z = read(k);
        return complex(real(z), select(at.rest == 0, 0, imag(z)));
      };
      const Value a = conj(frequency(at.rest)), b = frequency(points - at.rest);
      return {(a + b) + over_i(turned(a - b, roots.load(at.rest)))};
    };
    Lines::replace(count * points, point, [&](Value item, const Values& z) {
      const auto [line, n] = locate(item, points, reads_across);
      lines.store(line, n, z[0]);
    });
    uint32_t done = 1;
    for (const uint32_t radix : passes) lines.pass(radix, std::exchange(done, done * radix));

    const auto result = [&](Value line, Value k) {
      if (kind == Kind::Complex) return directed(lines.load(line, k));
      if (kind == Kind::ToReal) {
        const Value pair = lines.load(line, k / 2);
        return select(k % 2 == 0, real(pair), -imag(pair));
      }
      const Value own = lines.load(line, k % points), a = own * 0.5,
                  b = conj(lines.load(line, (2 * points - k) % points)) * 0.5;
      // The first and the last are plain sums, which an infinity must not turn into NaN.
      const Value end = real(own) + select(k == 0, imag(own), -imag(own));
      return select(k % points == 0, complex(end, 0), (a + b) + over_i(turned(a - b, roots.load(k))));
    };
    const Value factor = scale.arguments({}).operands[0].value;
    loop(thread_id(), u32(count * written), kThreads, [&](Value item) {
      const Quotient at = locate(item, written, writes_across);
      const Buffer& output = streams[1].bound.buffer;
      when(group * count + at.whole < line_count, [&] {
        output.store(starts.load(2 * at.whole + 1) + at.rest * write_step,
                     math::cast(result(at.whole, at.rest) * factor, output.dtype));
      });
    });
  });
}

}  // namespace anygpu::kernels
