
#include "ops/domain.h"
#include "ops/resampling.h"

// Non-maximum suppression, over blocks of boxes in the order of their scores. One thread settles a block from
// the overlaps inside it, and the boxes that it keeps then strike out later ones.
namespace anygpu::ops {
namespace {

constexpr uint32_t kWords = 8, kBlock = 32 * kWords;
// A thread compares a later box with this many of a block, so that its loop is short.
constexpr uint32_t kShare = 16;

struct Box {
  Box(Table boxes, Value i)
      : left(boxes.load(4 * i)),
        top(boxes.load(4 * i + 1)),
        right(boxes.load(4 * i + 2)),
        bottom(boxes.load(4 * i + 3)) {}

  Value area() const { return (right - left) * (bottom - top); }

  // As on the CPU, a comparison with NaN picks its first operand.
  Value suppresses(const Box& later, Value threshold) const {
    const auto larger = [](Value a, Value b) { return select(less(a, b), b, a); };
    const auto smaller = [](Value a, Value b) { return select(less(b, a), b, a); };
    const Value zero = like(left, 0);
    const Value shared = larger(zero, smaller(right, later.right) - larger(left, later.left)) *
                         larger(zero, smaller(bottom, later.bottom) - larger(top, later.top));
    return less(threshold, divide(shared, area() + later.area() - shared));
  }

  Value left, top, right, bottom;
};

// A bit for each of 32 earlier boxes of the block that would suppress box `i`.
Value find_rivals(Table boxes, Value i, Value word, Value threshold) {
  const Box box(boxes, i);
  const Value first = (i & ~(kBlock - 1)) + 32 * word;
  Variable bits(u32(0));
  loop(first, min(first + 32, i), 1, [&](Value other) {
    bits = bits | convert(Box(boxes, other).suppresses(box, threshold), Type::U32) << (other - first);
  });
  return bitcast(bits, Type::I32);
}

void settle_block(Table rivals, OutputTable alive, Value first, Value end) {
  Variables kept(Values(kWords, u32(0)));
  for (uint32_t word = 0; word < kWords; ++word) {
    loop(first + 32 * word, min(first + 32 * (word + 1), end), 1, [&](Value i) {
      Value beaten = u32(0);
      for (uint32_t earlier = 0; earlier <= word; ++earlier)
        beaten = beaten | (bitcast(rivals.load(i * kWords + earlier), Type::U32) & kept[earlier]);
      const Value stays = alive.load(i) != 0 && beaten == 0;
      kept[word] = kept[word] | convert(stays, Type::U32) << (i & 31);
      alive.store(i, convert(stays, Type::I32));
    });
  }
}

void strike_out(Table boxes, OutputTable alive, Value i, Value first, Value threshold) {
  when(alive.load(i) != 0, [&] {
    const Box box(boxes, i);
    loop(first, first + kShare, 1, [&](Value other) {
      when(alive.load(other) != 0,
           [&] { when(Box(boxes, other).suppresses(box, threshold), [&] { alive.store(i, 0); }); });
    });
  });
}

// The CPU compares with the threshold in double. Rounding it down gives a float the same verdicts.
double rounded_down(double threshold, DType dtype) {
  const auto near = static_cast<float>(threshold);
  if (dtype == DType::F64) return threshold;
  return near > threshold ? std::nextafter(near, -INFINITY) : near;
}

}  // namespace

void suppress(const Output& alive, const Array& boxes, double threshold) {
  const int64_t count = boxes.size(0);
  const double limit = rounded_down(threshold, boxes.dtype);
  const Array rivals = empty(boxes.launcher(), {count, kWords}, DType::I32);
  Domain each(rivals);
  const auto find = [all = each.table(boxes), i = each.coordinate(0), word = each.coordinate(1),
                     most = each.number(limit, boxes.dtype)] { return find_rivals(all, i, word, most); };
  each.map({rivals}, Function::looping(find, 32));
  for (int64_t block = 0; block < count; block += kBlock) {
    const int64_t block_end = std::min(block + kBlock, count);
    Domain once(each.launcher, {}), later(each.launcher, {kBlock / kShare, count - block_end});
    const auto settle = [bits = once.table(rivals), flags = once.output_table(alive),
                         first = once.word(block),
                         end = once.word(block_end)] { settle_block(bits, flags, first, end); };
    once.map({}, Function::looping(settle, kBlock));
    const auto strike = [all = later.table(boxes), flags = later.output_table(alive),
                         i = later.coordinate(1, block_end), first = later.position({kShare, 0}, block),
                         most = later.number(limit, boxes.dtype)] { strike_out(all, flags, i, first, most); };
    later.map({}, Function::looping(strike, kShare));
  }
}

}  // namespace anygpu::ops
