#include "queue/tuning_rows.h"

namespace anygpu::queue {
namespace {

std::string joined(std::initializer_list<uint32_t> numbers) {
  std::string text;
  for (const uint32_t number : numbers) text += " " + std::to_string(number);
  return text;
}

void add_with_variations(std::vector<TuningRow>& rows, const TuningRow& row, const lang::Target& gpu) {
  rows.push_back(row);
  const auto vary = [&](const std::string& name) -> lang::Tuning& {
    return rows.emplace_back(TuningRow{row.name + "/" + name, row.target}).target.tuning;
  };
  const lang::Tuning& tuning = row.target.tuning;
  vary(tuning.has_spare_registers ? "lean" : "loading ahead").has_spare_registers ^= true;
  constexpr uint32_t kWideGroup = 512;
  vary("pairs").products.keeps_pairs = true;
  vary("wide").products.most_threads = kWideGroup;
  lang::ProductTuning& both = vary("wide pairs").products;
  both.keeps_pairs = true, both.most_threads = kWideGroup;
  if ((gpu.features & lang::kDots) != 0) {
    vary("dots").products.keeps_pairs = true;
    rows.back().target.features |= gpu.features & lang::kDots;
  }
  for (const uint32_t padding : {0U, 2U}) vary("padding" + joined({padding})).products.padding = padding;
  for (const lang::AttentionTile& tile : tuning.attention.register_tiles) {
    vary("attention" + joined({tile.rows, tile.columns, tile.threads, tile.threads_across}))
        .attention.register_tiles = {&tile, 1};
  }
  if (!row.target.has(lang::kMatrixElements)) return;
  for (const lang::MatrixAttentionTile& tile : tuning.attention.matrix_tiles) {
    vary("matrices" + joined({tile.subgroups, tile.columns, tile.step, tile.prefetches ? 1U : 0U}))
        .attention.matrix_tiles = {&tile, 1};
  }
}

}  // namespace

std::vector<TuningRow> tuning_rows(const lang::Target& gpu, std::span<const lang::Tuning> families) {
  std::vector<TuningRow> rows;
  for (const lang::Tuning& family : families) {
    TuningRow row = {family.family, gpu};
    row.target.take_row(family);
    row.target.features &= lang::features_used_by(family);
    add_with_variations(rows, row, gpu);
    if (!row.target.has(lang::kHalfMatrices)) continue;
    row.name += " without matrices";
    row.target.features &= ~lang::kAllOfMatrices;
    add_with_variations(rows, row, gpu);
  }
  return rows;
}

}  // namespace anygpu::queue
