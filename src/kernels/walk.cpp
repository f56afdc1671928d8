#include "kernels/walk.h"

#include "math/bits.h"

namespace anygpu::kernels {

Walk::Walk(Launch& launch, const Layout& layout, const Streams& streams, const Options& options)
    : streams_(streams),
      width_(launch.specialize(options.width)),
      neighbours_(launch.specialize(options.lanes == Lanes::Neighbours)),
      lines_(launch, layout, 1) {
  for (size_t i = 0; i < streams.size(); ++i) {
    const int64_t stride = layout.strides[i][0];
    Step step = Step::Other;
    // Without vectors there is nothing to gain from knowing the stride.
    if (width_ > 1 && streams[i].in_memory() && (stride == 0 || stride == 1))
      step = stride == 0 ? Step::Zero : Step::Unit;
    steps_.push_back(launch.specialize(step));
    strides_.push_back(step == Step::Other ? launch.param(stride) : Param{});
    has_vectors_ &= step != Step::Other || !streams[i].in_memory();
  }
  has_vectors_ &= width_ > 1;
  const int64_t per_line = ceil_div(layout.sizes[0], width_);
  chunks_ = per_line * lines_.count();
  per_line_ = launch.divisor(per_line);
  count_ = launch.count(chunks_);
  if (width_ > 1) size_ = launch.count(layout.sizes[0]);
  if (has_vectors_)
    aligned_ = launch.param(options.lanes != Lanes::Spread && is_aligned(layout, streams, options) ? 1 : 0);
}

bool Walk::is_aligned(const Layout& layout, const Streams& streams, const Options& options) {
  for (size_t i = 0; i < streams.size(); ++i) {
    const int64_t stride = layout.strides[i][0];
    if (!streams[i].in_memory() || stride == 0) continue;
    if (stride != 1 || streams[i].view->offset % options.width != 0 ||
        !layout.steps_by(i, options.width, 1) ||
        (options.across != nullptr && !options.across->steps_by(i, options.width)))
      return false;
  }
  return true;
}

Chunk Walk::locate(Value item, const Values& bases) const {
  item = min(item, count_ - 1);
  if (lines_.empty()) return {bases, item};
  const auto [line, index] = per_line_.divide(item);
  return {lines_.advance(bases, line), index};
}

Value Walk::place(const Chunk& chunk, uint32_t lane) const {
  const Value neighbour = chunk.index * width_ + lane, spread = chunk.index + per_line_.size * lane;
  if (neighbours_) return neighbour;
  return has_vectors_ ? select(aligned_ != 0, neighbour, spread) : spread;
}

Value Walk::inside(const Chunk& chunk, uint32_t lane) const {
  return lane == 0 ? constant(Type::Bool, 1) : place(chunk, lane) < size_;
}

Value Walk::offset(const Chunk& chunk, size_t stream, Value place) const {
  if (steps_[stream] == Step::Zero) return chunk.bases[stream];
  return chunk.bases[stream] + (steps_[stream] == Step::Unit ? place : place * strides_[stream]);
}

Values Walk::offsets(const Chunk& chunk, uint32_t lane) const {
  const Value clamped = lane == 0 ? place(chunk, 0) : min(place(chunk, lane), size_ - 1);
  Values all;
  for (size_t stream = 0; stream < streams_.size(); ++stream) all.push_back(offset(chunk, stream, clamped));
  return all;
}

Value Walk::is_vector(const Chunk& chunk) const {
  return aligned_ != 0 && chunk.index * width_ + width_ <= size_;
}

Values Walk::load_lanes(const Chunk& chunk, size_t stream, bool as_vector) const {
  const Buffer& buffer = streams_[stream].bound.buffer;
  const bool in_memory = streams_[stream].in_memory();
  if (steps_[stream] == Step::Zero) return Values(width_, buffer.load(chunk.bases[stream]));
  if (as_vector && in_memory) return buffer.load_vector(offset(chunk, stream, chunk.index * width_), width_);
  Values lanes;
  for (uint32_t lane = 0; lane < width_; ++lane) {
    const Value index =
        as_vector ? offset(chunk, stream, chunk.index * width_ + lane) : offsets(chunk, lane)[stream];
    lanes.push_back(in_memory ? buffer.load(index) : index);
  }
  return lanes;
}

std::vector<Values> Walk::load(const std::vector<Chunk>& chunks, StreamRange range) const {
  const auto load_all = [&](bool as_vector) {
    Values flat;
    for (const Chunk& chunk : chunks) {
      for (size_t i = 0; i < range.count; ++i) {
        for (const Value x : load_lanes(chunk, range.first + i, as_vector)) flat.push_back(x);
      }
    }
    return flat;
  };
  Values flat;
  if (has_vectors_) {
    // One branch around all the loads, so that they are in flight together.
    Value vectors = is_vector(chunks[0]);
    for (size_t i = 1; i < chunks.size(); ++i) vectors = vectors && is_vector(chunks[i]);
    flat = branch(vectors, [&] { return load_all(true); }, [&] { return load_all(false); });
  } else {
    flat = load_all(false);
  }
  std::vector<Values> lanes(chunks.size() * width_);
  for (size_t i = 0; i < flat.size(); ++i)
    lanes[i / (range.count * width_) * width_ + i % width_].push_back(flat[i]);
  return lanes;
}

void Walk::store(const Chunk& chunk, StreamRange range, const std::vector<Values>& lanes) const {
  for (size_t i = 0; i < range.count; ++i) {
    const size_t stream = range.first + i;
    const Buffer& buffer = streams_[stream].bound.buffer;
    Values values;
    for (const Values& lane : lanes) values.push_back(math::cast(lane.at(i), buffer.dtype));
    const auto store_each = [&] {
      for (uint32_t lane = 0; lane < width_; ++lane) {
        when(inside(chunk, lane),
             [&] { buffer.store(offset(chunk, stream, place(chunk, lane)), values[lane]); });
      }
    };
    if (has_vectors_ && steps_[stream] == Step::Unit) {
      when(
          is_vector(chunk), [&] { buffer.store_vector(offset(chunk, stream, chunk.index * width_), values); },
          store_each);
    } else {
      store_each();
    }
  }
}

uint32_t vector_width(const Target& target, const Streams& streams) {
  uint32_t narrowest = 16, widest = 4;
  for (const Stream& stream : streams) {
    if (!stream.in_memory()) continue;
    narrowest = std::min(narrowest, size_of(stream.view->dtype));
    widest = std::max(widest, size_of(stream.view->dtype));
  }
  if (!target.has(kVectors)) return std::max(4 / narrowest, 1U);
  return std::min(16 / narrowest, 32 / widest);
}

int64_t bytes_per_element(const Streams& streams, int64_t trips) {
  int64_t bytes = 16 * (trips - 1);
  for (const Stream& stream : streams) bytes += size_of(stream.view->dtype);
  return bytes;
}

}  // namespace anygpu::kernels
