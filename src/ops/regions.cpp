#include "ops/domain.h"
#include "ops/resampling.h"

namespace anygpu::ops {
namespace {

// One region's samples along one axis of the image, in one bin.
class Samples {
 public:
  struct Tap {
    Value pixel, weight, inside;
  };

  Samples(Value from, Value to, Value bin, Value bins, Value size, Value ratio, Value aligned)
      : size_(convert(size, from.type())) {
    const Value extent = select(aligned, to - from, maximum(to - from, 1));
    width_ = divide(extent, convert(bins, from.type()));
    start_ = from + convert(bin, from.type()) * width_;
    per_bin = select(ratio > 0, convert(ratio, from.type()), ceil(width_));
    // Only those near the image, at least half a pixel apart, are listed, so a huge region costs no more.
    const Value density = divide(per_bin, width_), trims = ratio <= 0 && less(1, per_bin);
    const auto bounded = [&](Value x) { return select(less(0, x), minimum(x, per_bin), 0); };
    first_ = select(trims, bounded(floor((-2 - start_) * density)), 0);
    const Value end = bounded(select(trims, ceil((size_ + 1 - start_) * density), per_bin));
    count = convert(select(trims, minimum(bounded(end - first_), 2 * size_ + 8), end), Type::U32);
    count = select(is_finite(start_) && is_finite(width_), count, 0);
  }

  // The pixel before sample `i`, or after it.
  Tap tap(Value i, Value after) const {
    const Value x = start_ + divide((first_ + convert(i, size_.type()) + 0.5) * width_, per_bin);
    const Value inside = less_equal(-1, x) && less_equal(x, size_);
    const Value near = select(inside, minimum(maximum(x, 0), size_ - 1), 0), whole = floor(near);
    return {convert(select(after, minimum(whole + 1, size_ - 1), whole), Type::U32),
            select(after, near - whole, 1 - (near - whole)), inside};
  }

  Value per_bin, count;

 private:
  Value size_, start_, width_, first_;
};

struct Bins {
  Bins(Domain& each, const Regions& regions)
      : boxes(each.table(regions.boxes)),
        scale(each.number(regions.scale, regions.boxes.dtype)),
        ratio(each.number(std::max<int64_t>(regions.ratio, 0), DType::I32)),
        aligned(each.flag(regions.aligned)),
        rows(each.word(regions.rows)),
        columns(each.word(regions.columns)),
        height(each.word(regions.height)),
        width(each.word(regions.width)) {}

  Value field(Value bin, int i) const { return boxes.load(bin / (rows * columns) * 5 + i); }
  Value edge(Value bin, int i) const { return field(bin, i) * scale - select(aligned, like(scale, 0.5), 0); }
  Samples down(Value bin) const {
    return {edge(bin, 2), edge(bin, 4), bin / columns % rows, rows, height, ratio, aligned};
  }
  Samples across(Value bin) const {
    return {edge(bin, 1), edge(bin, 3), bin % columns, columns, width, ratio, aligned};
  }

  Table boxes;
  Input scale, ratio, aligned, rows, columns, height, width;
};

}  // namespace

void count_taps(const Output& counts, const Regions& regions) {
  Domain each(counts);
  each.map({counts}, [bins = Bins(each, regions), bin = each.coordinate(0)] {
    return 4 * convert(bins.down(bin).count, Type::I64) * convert(bins.across(bin).count, Type::I64);
  });
}

void list_taps(const Output& pixels, const Output& weights, const Array& owners, const Array& places,
               const Regions& regions) {
  Domain each(pixels);
  const Bins bins(each, regions);
  const Input bin = each.element(owners, DType::U32), i = each.element(places, DType::U32),
              images = each.word(regions.images);
  const Check check = each.check("roi_align: image {index} is not in a batch of {size}", true);
  each.map({pixels, weights}, [=] {
    const Samples down = bins.down(bin), across = bins.across(bin);
    const Value image = cast(bins.field(bin, 0), Type::I32), is_known = bitcast(image, Type::U32) < images;
    check.fail_if(!is_known, convert(image, Type::I64), images);
    const Samples::Tap y = down.tap(i / 4 / max(across.count, 1), (i & 2) != 0),
                       x = across.tap(i / 4 % max(across.count, 1), (i & 1) != 0);
    const Value counts = is_known && y.inside && x.inside && down.count > 0 && across.count > 0;
    const Value row = (bitcast(image, Type::U32) * bins.height + y.pixel) * bins.width + x.pixel;
    return Values{select(counts, row, images * bins.height * bins.width),
                  divide(y.weight * x.weight, down.per_bin * across.per_bin)};
  });
}

void deformed_places(const Output& points, const Array& shifts, const Sliding& down, const Sliding& across) {
  for (const int64_t coordinate : {0, 1}) {
    const Sliding& axis = coordinate == 0 ? across : down;
    const Array out = points.select(5, coordinate);
    Dims steps(5, 0);
    steps[2 - coordinate] = axis.dilation;
    steps[4 - coordinate] = axis.stride;
    Domain each(out);
    const Input place = each.position(steps, -axis.padding),
                shift = each.element(shifts.select(3, 1 - coordinate));
    each.map({out}, [=] { return convert(bitcast(place, Type::I32), shift.type()) + shift; });
  }
}

}  // namespace anygpu::ops
