#include "queue/alignment.h"

namespace anygpu::queue {

bool Refinement::is_identity() const {
  int axis = 0;
  return std::ranges::all_of(parts, [&](const Part& part) { return part.axis == axis++; });
}

Dims Refinement::strides(const Dims& coarse) const {
  Dims fine;
  for (const auto [axis, step] : parts) fine.push_back(axis < 0 ? 0 : coarse[axis] * step);
  return fine;
}

kernels::AxisSet Refinement::axes(kernels::AxisSet coarse) const {
  kernels::AxisSet fine = 0;
  for (size_t i = 0; i < parts.size(); ++i) fine |= (coarse >> parts[i].axis & 1) << i;
  return fine;
}

kernels::AxisList moving_axes(const Dims& shape, const Dims& strides) {
  kernels::AxisList axes;
  for (int axis = static_cast<int>(shape.size()); axis-- > 0;) {
    if (shape[axis] > 1 && strides[axis] != 0) axes.push_back(axis);
  }
  const auto stride = [&](int axis) { return strides[axis]; };
  if (!std::ranges::is_sorted(axes, {}, stride)) std::ranges::sort(axes, {}, stride);
  return axes;
}

std::optional<Alignment> align(const Dims& writer_shape, const Dims& written, const Dims& reader_shape,
                               const Dims& read) {
  struct Piece {
    int64_t size;
    int writer_axis, reader_axis;
    int64_t writer_step, reader_step;
  };
  // Both views count through the elements in mixed radices. From the fastest digit up, cut the longer.
  const kernels::AxisList writer_axes = moving_axes(writer_shape, written),
                          reader_axes = moving_axes(reader_shape, read);
  SmallVector<Piece, 6> pieces;
  size_t w = 0, r = 0;
  int64_t writer_step = 1, reader_step = 1;
  while (w < writer_axes.size() && r < reader_axes.size()) {
    const int writer_axis = writer_axes[w], reader_axis = reader_axes[r];
    const int64_t writer_rest = writer_shape[writer_axis] / writer_step,
                  reader_rest = reader_shape[reader_axis] / reader_step;
    const int64_t size = std::min(writer_rest, reader_rest);
    if (written[writer_axis] * writer_step != read[reader_axis] * reader_step ||
        std::max(writer_rest, reader_rest) % size != 0)
      return {};
    pieces.push_back({size, writer_axis, reader_axis, writer_step, reader_step});
    writer_step = size == writer_rest ? (++w, 1) : writer_step * size;
    reader_step = size == reader_rest ? (++r, 1) : reader_step * size;
  }
  if (w < writer_axes.size() || r < reader_axes.size()) return {};

  Alignment found;
  const auto add = [&](const Piece& piece) {
    found.shape.push_back(piece.size);
    found.writer.add(piece.writer_axis, piece.writer_step);
    found.reader.add(piece.reader_axis, piece.reader_step);
  };
  for (int axis = 0; axis < static_cast<int>(reader_shape.size()); ++axis) {
    if (reader_shape[axis] > 1 && read[axis] == 0) {
      add({reader_shape[axis], -1, axis, 0, 1});
      found.repeats = true;
    }
    for (size_t i = pieces.size(); i-- > 0;) {
      if (pieces[i].reader_axis == axis) add(pieces[i]);
    }
  }
  return found;
}

}  // namespace anygpu::queue
