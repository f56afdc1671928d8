#pragma once

#include "kernels/contract/decoding.h"
#include "kernels/contract/tiling.h"

// A panel is what one step of a tile needs of a factor: its `lines`, which are rows or columns, by some
// depth.
namespace anygpu::kernels {

// Reads a factor's panels. They are shared out among a group's threads in pieces of neighbours in memory.
class PanelReader {
 public:
  enum class Side : uint8_t { Left, Right };

  // A piece's place in the panel, and what is known of its elements before the depth is.
  struct Piece {
    Value line, depth;
    std::vector<Values> offsets;  // for each line that it touches
  };

  // A piece has `width` elements, or a multiple of that if they are decoded.
  PanelReader(Launch& launch, const Contraction& contraction, const MatrixAxes& axes, Side side,
              const ProductTile& tile, uint32_t width);

  // Whether a piece runs along the depth, rather than along the lines.
  bool along_depth() const { return along_depth_; }
  std::vector<Piece> pieces(Value batch, Value first_line) const;
  // For each access: whether it is inside the factor, and then its words. Nothing waits for those until
  // `values` or `pairs`. Beyond the depth a piece is zero, and beyond the lines junk that no result keeps.
  Values fetch(const Piece& piece, Value first_depth, Value depth_end) const;
  Values values(const Piece& piece, Value first_depth, const Values& fetched) const;
  // A piece of 16-bit elements, two to a word.
  Values pairs(const Piece& piece, Value first_depth, const Values& fetched) const;

 private:
  struct Access {
    Value valid;
    Values words;
  };

  uint32_t access_count() const { return vectors_ ? 1 : length_; }
  Value depth_of(const Piece& piece, Value first_depth, uint32_t access) const;
  // Each stream's offset.
  Values locate(const Piece& piece, Value depth, uint32_t access) const;
  Values decode(const Values& positions, Value valid, Loads& loads) const;
  // The elements of an access, before those outside the factor are cleared.
  Values decode(const Piece& piece, Value first_depth, uint32_t number, const Access& access) const;
  static std::vector<Access> accesses(const Values& fetched);

  const Factor& factor_;
  uint32_t lines_, depth_, threads_, length_;
  DecodedRun run_;
  FactorStreams streams_;
  Layout batch_layout_, line_layout_, depth_layout_;
  Indexer of_batch_, of_line_, of_depth_;
  bool along_depth_ = false, vectors_ = false;
  Param line_count_;
};

// A thread's pieces of one panel after another.
class PanelStream {
 public:
  // With `prefetches`, a panel is loaded into registers a step ahead.
  PanelStream(const PanelReader& reader, const TilePlace& place, Value first_line, bool prefetches);

  bool along_depth() const { return reader_.along_depth(); }
  // Asks for the panel that the next step needs.
  void request(Value first_depth);

  // These visit the panel at `first_depth`, the last one requested, up to four values or words at a time.
  using Visit = std::function<void(Value line, Value depth, const Values& neighbours)>;
  void for_values(Value first_depth, const Visit& visit) const { for_each(first_depth, false, visit); }
  void for_pairs(Value first_depth, const Visit& visit) const { for_each(first_depth, true, visit); }

 private:
  void for_each(Value first_depth, bool in_pairs, const Visit& visit) const;

  const PanelReader& reader_;
  std::vector<PanelReader::Piece> pieces_;
  Value depth_end_;
  std::vector<Variables> fetched_;
};

}  // namespace anygpu::kernels
