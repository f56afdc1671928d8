#pragma once

#include "kernels/layout.h"

namespace anygpu::kernels {

// The size of a workgroup. Every WebGPU and nearly every Vulkan device allows it.
constexpr uint32_t kThreads = 256;

// A thread's share of one line of a layout: `width` lanes along the fastest axis.
struct Chunk {
  Values bases;  // each stream's offset at the start of the line
  Value index;
};

// Divides a layout into chunks, and reads and writes them. Where the streams are aligned, a chunk's lanes are
// neighbours and move as one vector. Elsewhere they are spread along the line, so that neighbouring threads
// still touch neighbouring elements. A parameter picks the way, so sizes and offsets seldom need a new
// kernel.
class Walk {
 public:
  enum class Lanes : uint8_t { AsAligned, Neighbours, Spread };
  struct Options {
    uint32_t width = 1;
    const Layout* across = nullptr;  // the operation's other axes, which also move the streams
    Lanes lanes = Lanes::AsAligned;
  };

  Walk(Launch& launch, const Layout& layout, const Streams& streams, const Options& options);

  // Whether the streams allow vectors, and so make a chunk's lanes neighbours unless told otherwise.
  static bool is_aligned(const Layout& layout, const Streams& streams, const Options& options);

  uint32_t width() const { return width_; }
  int64_t chunks() const { return chunks_; }
  Value count() const { return count_; }

  // An item beyond count() stands for the last chunk, and a lane beyond the line for its last element:
  // they read real data, which the caller ignores.
  Chunk locate(Value item, const Values& bases) const;
  Value inside(const Chunk& chunk, uint32_t lane) const;
  Values offsets(const Chunk& chunk, uint32_t lane) const;

  // The values of the streams in `range`, for each lane of each chunk.
  std::vector<Values> load(const std::vector<Chunk>& chunks, StreamRange range) const;
  // Casts and stores `lanes[lane][i]` in stream `range.first + i`.
  void store(const Chunk& chunk, StreamRange range, const std::vector<Values>& lanes) const;

 private:
  enum class Step : uint8_t { Unit, Zero, Other };

  Value place(const Chunk& chunk, uint32_t lane) const;
  Value offset(const Chunk& chunk, size_t stream, Value place) const;
  Value is_vector(const Chunk& chunk) const;
  // 16-bit elements leave the branch between the two ways as words, which takes half the registers.
  bool travels_packed(size_t stream) const;
  Values load_lanes(const Chunk& chunk, size_t stream, bool as_vector) const;

  const Streams& streams_;
  uint32_t width_;
  bool neighbours_;
  bool has_vectors_ = true;
  // On the web a kernel has only one of the ways.
  std::optional<bool> takes_vectors_;
  Indexer lines_;
  int64_t chunks_ = 0;
  SmallVector<Step, 6> steps_;
  SmallVector<Param, 6> strides_;
  Divisor per_line_;
  Param count_, size_, aligned_;
};

// Lanes for 16 bytes of the narrowest stream, if that is at most 32 bytes of the widest. Without vectors, for
// a word. The web gets at most four, since a browser must fetch and compile the code of each.
uint32_t vector_width(const Target& target, const Streams& streams);
// Each trip of a loop after the first counts as one scattered access.
int64_t bytes_per_element(const Streams& streams, int64_t trips = 1);

}  // namespace anygpu::kernels
