#include "triton/tiles.h"

namespace anygpu::triton {
namespace {

Tile make_tile(std::function<Values(const Layout&)> compute, std::optional<Layout> layout = std::nullopt) {
  return std::make_shared<TileValue>(TileValue{std::move(compute), std::move(layout)});
}

}  // namespace

// Copies in many threads come from a reduction, and will mostly be broadcast back to where they came from.
std::optional<Layout> shared_layout(const std::vector<Tile>& tiles) {
  std::optional<Layout> best;
  for (const Tile& tile : tiles) {
    if (tile->layout && (!best || tile->layout->registers() > best->registers())) best = tile->layout;
  }
  return best;
}

Values Tiles::values(const Tile& tile, const Layout& layout) {
  const std::pair key(tile, layout);
  for (const auto& block : known_) {
    if (const auto found = block.find(key); found != block.end()) return found->second;
  }
  Values values = tile->compute(layout);
  return known_.back()[key] = std::move(values);
}

void Tiles::scoped(const Block& block) {
  known_.emplace_back();
  block();
  known_.pop_back();
}

Tile Tiles::held(Share share) {
  Layout layout = share.layout;
  return make_tile([this, share = std::move(share)](const Layout& to) { return threads_.move(share, to); },
                   std::move(layout));
}

Tile Tiles::uniform(Value scalar) {
  return make_tile([=](const Layout& layout) { return Values(layout.registers(), scalar); });
}

Tile Tiles::range(int64_t start) {
  return make_tile([=](const Layout& layout) {
    const Value own = bitcast(layout.index_in(thread_id()), Type::I32);
    Values values;
    for (uint32_t slot = 0; slot < layout.registers(); ++slot)
      values.push_back(own + (start + layout.index_of(slot)));
    return values;
  });
}

Tile Tiles::view(const Tile& source, const std::vector<int>& bits, uint32_t view_bits) {
  std::optional<Layout> natural;
  const auto kept = std::ranges::count_if(bits, [](int bit) { return bit >= 0; });
  if (source->layout && kept == view_bits) {
    natural = Layout{std::vector<int>(view_bits)};
    for (size_t i = 0; i < bits.size(); ++i) {
      if (bits[i] >= 0) natural->sources[bits[i]] = source->layout->sources[i];
    }
  }
  const auto compute = [this, source, bits](const Layout& layout) {
    Layout inner = {bits};
    for (int& bit : inner.sources) bit = bit >= 0 ? layout.sources[bit] : bit;
    const Values found = values(source, inner);
    Values viewed;
    for (uint32_t slot = 0; slot < layout.registers(); ++slot) {
      const uint32_t index = layout.index_of(slot);
      uint32_t inner_index = 0;
      for (size_t i = 0; i < bits.size(); ++i) inner_index |= bits[i] >= 0 ? (index >> bits[i] & 1) << i : 0;
      viewed.push_back(found[inner.slot_of(inner_index)]);
    }
    return viewed;
  };
  return make_tile(compute, natural);
}

Tile Tiles::joined(const Tile& first, const Tile& second, uint32_t bit) {
  std::optional<Layout> natural = shared_layout({first, second});
  if (natural) natural->sources.insert(natural->sources.begin() + bit, Layout::kRegister);
  const auto compute = [this, first, second, bit](const Layout& layout) {
    Layout inner = layout;
    inner.sources.erase(inner.sources.begin() + bit);
    const Values firsts = values(first, inner), seconds = values(second, inner);
    Share both = {layout.with(bit, Layout::kRegister)};
    const Layout either = layout.with(bit, Layout::kZero);
    for (uint32_t slot = 0; slot < both.layout.registers(); ++slot) {
      const uint32_t index = both.layout.index_of(slot);
      both.values.push_back((has_bit(index, bit) ? seconds : firsts)[either.slot_of(index)]);
    }
    return threads_.move(both, layout);
  };
  return make_tile(compute, natural);
}

Tile Tiles::apply(const Formula& formula, const std::vector<Tile>& operands) {
  const auto compute = [this, formula, operands](const Layout& layout) {
    std::vector<Values> columns;
    for (const Tile& operand : operands) columns.push_back(values(operand, layout));
    std::map<std::vector<NodeId>, Value> done;  // broadcasts repeat their elements
    Values results;
    for (uint32_t slot = 0; slot < layout.registers(); ++slot) {
      Values arguments;
      std::vector<NodeId> nodes;
      for (const Values& column : columns) {
        arguments.push_back(column[slot]);
        nodes.insert(nodes.end(), {column[slot].node(0), column[slot].node(1)});
      }
      const auto [entry, is_new] = done.try_emplace(std::move(nodes));
      if (is_new) entry->second = formula(arguments);
      results.push_back(entry->second);
    }
    return results;
  };
  const std::optional<Layout> layout = shared_layout(operands);
  return layout ? held({*layout, compute(*layout)}) : make_tile(compute);
}

}  // namespace anygpu::triton
