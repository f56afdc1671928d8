#pragma once

#include "triton/arithmetic.h"
#include "triton/threads.h"

namespace anygpu::triton {

// A value of Triton's IR while a kernel is traced. What was loaded or reduced is held in some layout. What
// follows from indices and scalars, such as addresses and masks, is computed in whichever layout is asked
// for.
struct TileValue {
  std::function<Values(const Layout&)> compute;
  std::optional<Layout> layout;   // in which it costs least
  std::optional<Share> matrices;  // of a product that has not left its cooperative matrices
};
using Tile = std::shared_ptr<const TileValue>;

// Makes tiles, and remembers in which layouts the open blocks of the kernel already have them.
class Tiles {
 public:
  explicit Tiles(Threads& threads) : threads_(threads) {}

  Values values(const Tile& tile, const Layout& layout);
  Value scalar(const Tile& tile) { return values(tile, {})[0]; }
  // What `block` computes is forgotten after it, as it must be for a branch or a loop.
  void scoped(const Block& block);

  Tile held(Share share);
  Tile held(Value scalar) { return held({{}, {scalar}}); }
  static Tile uniform(Value scalar);
  static Tile range(int64_t start);
  // Bit i of an index into `source` is bit `bits[i]` of one into the view, or is Layout::kZero or kOne.
  Tile view(const Tile& source, const std::vector<int>& bits, uint32_t view_bits);
  // Two tiles side by side, which a new bit of the index tells apart.
  Tile joined(const Tile& first, const Tile& second, uint32_t bit);
  Tile apply(const Formula& formula, const std::vector<Tile>& operands);

 private:
  Threads& threads_;
  std::vector<std::map<std::pair<Tile, Layout>, Values>> known_ = {{}};  // outermost block first
};

// The layout in which an operation on all of them needs least trading, if any is held.
std::optional<Layout> shared_layout(const std::vector<Tile>& tiles);

}  // namespace anygpu::triton
