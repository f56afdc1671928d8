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
  if (!has_vectors_) return;
  const bool aligned = options.lanes != Lanes::Spread && is_aligned(layout, streams, options);
  aligned_ = launch.param(aligned ? 1 : 0);
  if (launch.target().is_web) takes_vectors_ = launch.specialize(aligned && layout.sizes[0] % width_ == 0);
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
  if (neighbours_ || takes_vectors_ == true) return neighbour;
  return has_vectors_ ? select(aligned_ != 0, neighbour, spread) : spread;
}

Value Walk::inside(const Chunk& chunk, uint32_t lane) const {
  return lane == 0 || takes_vectors_ == true ? constant(Type::Bool, 1) : place(chunk, lane) < size_;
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

bool Walk::travels_packed(size_t stream) const {
  return has_vectors_ && !takes_vectors_ && steps_[stream] == Step::Unit &&
         size_of(streams_[stream].view->dtype) == 2;
}

Values Walk::load_lanes(const Chunk& chunk, size_t stream, bool as_vector) const {
  const Buffer& buffer = streams_[stream].bound.buffer;
  const bool in_memory = streams_[stream].in_memory(), is_packed = travels_packed(stream);
  if (steps_[stream] == Step::Zero) return Values(width_, buffer.load(chunk.bases[stream]));
  if (as_vector && in_memory) {
    const Values words = buffer.load_bits(offset(chunk, stream, chunk.index * width_), width_);
    return is_packed ? words : buffer.unpack(words, width_);
  }
  Values lanes;
  for (uint32_t lane = 0; lane < width_; ++lane) {
    const Value index =
        as_vector ? offset(chunk, stream, chunk.index * width_ + lane) : offsets(chunk, lane)[stream];
    if (!is_packed) {
      lanes.push_back(in_memory ? buffer.load(index) : index);
    } else if (const Value word = buffer.load_bits(index, 1)[0]; lane % 2 == 0) {
      lanes.push_back(word & 0xffff);
    } else {
      lanes.back() = lanes.back() | word << 16;
    }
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
  if (has_vectors_ && !takes_vectors_) {
    // One branch around all the loads, so that they are in flight together.
    Value vectors = is_vector(chunks[0]);
    for (size_t i = 1; i < chunks.size(); ++i) vectors = vectors && is_vector(chunks[i]);
    flat = branch(vectors, [&] { return load_all(true); }, [&] { return load_all(false); });
  } else {
    flat = load_all(takes_vectors_ == true);
  }
  std::vector<Values> lanes(chunks.size() * width_);
  auto next = flat.begin();
  for (size_t n = 0; n < chunks.size() * range.count; ++n) {
    const size_t stream = range.first + n % range.count;
    const auto first = std::exchange(next, next + (travels_packed(stream) ? width_ / 2 : width_));
    const Values loaded(first, next),
        values = travels_packed(stream) ? streams_[stream].bound.buffer.unpack(loaded, width_) : loaded;
    for (uint32_t lane = 0; lane < width_; ++lane)
      lanes[n / range.count * width_ + lane].push_back(values[lane]);
  }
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
    const auto store_vector = [&] {
      buffer.store_vector(offset(chunk, stream, chunk.index * width_), values);
    };
    if (!has_vectors_ || steps_[stream] != Step::Unit || takes_vectors_ == false) {
      store_each();
    } else {
      takes_vectors_ ? store_vector() : when(is_vector(chunk), store_vector, store_each);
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
  const uint32_t lanes = std::min(16 / narrowest, 32 / widest);
  return target.is_web ? std::min(lanes, 4U) : lanes;
}

int64_t bytes_per_element(const Streams& streams, int64_t trips) {
  int64_t bytes = 16 * (trips - 1);
  for (const Stream& stream : streams) bytes += size_of(stream.view->dtype);
  return bytes;
}

}  // namespace anygpu::kernels
