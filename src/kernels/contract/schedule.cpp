#include "kernels/contract/kernels.h"
#include "kernels/skeletons.h"
#include "lang/group.h"

// Which schedules a contraction may have, and what each is estimated to cost.
namespace anygpu::kernels {
namespace {

// A thread's loop cannot be cut for the watchdog, and a long chain of additions loses precision.
constexpr int64_t kLongestSplit = 1 << 16, kMostTripsOfAStrip = 512;

struct Estimate {
  ProductSchedule schedule;
  double clocks = 0;  // 0 for the kinds that are taken wherever they are legal
};
using Estimates = SmallVector<Estimate, 12>;

// The split of the depth with the least time. Ragged ranges are taken to be equal, and are not split.
Estimate best_split(const Target& target, const Contraction& contraction, const MatrixAxes& axes,
                    ByTiles schedule) {
  const ProductTuning& tuning = target.tuning.products;
  const ProductTile& tile = schedule.tile;
  const auto outputs = static_cast<double>(axes.batch_count * axes.row_count * axes.column_count);
  const int64_t tiles =
      axes.batch_count * ceil_div(axes.row_count, tile.rows) * ceil_div(axes.column_count, tile.columns);
  // A large tile of matrices has so many independent sums that fewer threads keep a core busy.
  const double threads =
      tile.threads * (schedule.has_matrices && tile.rows * tile.columns >= 128 * 128 ? 1.5 : 1);
  // A weight is packed to save memory. The splits of a wide one would take megabytes, and gain little.
  const bool saves_memory = contraction.right.decoder != nullptr &&
                            contraction.count_along(contraction.columns) >= tuning.unsplit_packed_columns;
  double least = INFINITY;
  for (int64_t splits = std::max<int64_t>(1, ceil_div(axes.depth_count, kLongestSplit));;
       splits += 1 + splits / 4) {
    const auto rounds = static_cast<double>(ceil_div(tiles * splits, target.cores));
    const double share = tuning.share_of_one_thread + rounds * threads / tuning.threads_for_full_speed;
    const double depth =
        static_cast<double>(ceil_div(axes.depth_count, splits)) + tuning.fixed_steps * tile.depth;
    double clocks = rounds * tile.rows * tile.columns * depth / (tile.speed * std::min(1.0, share));
    if (splits > 1)
      clocks += tuning.clocks_of_a_pass +
                outputs * static_cast<double>(splits) / (tuning.partial_sums_per_clock * target.cores);
    if (clocks < least) least = clocks, schedule.splits = contraction.ragged ? 1 : splits;
    if (saves_memory || axes.depth_count / (splits + 1) < tuning.shortest_split ||
        tiles * splits > int64_t{tuning.most_tiles_per_core} * target.cores)
      return {schedule, least};
  }
}

// The small tiles suit every GPU and dtype. A family takes the large ones that fill its registers.
bool fit_register_tile(const Target& target, ByTiles& schedule, Type type) {
  constexpr uint32_t kWidth = kRegisterTileWidth;
  ProductTile& tile = schedule.tile;
  const uint32_t sums = tile.sums_per_thread();
  if (sums > kWidth * kWidth && (type != Type::F32 || sums != target.tuning.products.register_sums))
    return false;
  if (shared_bytes_of_register_tile(schedule, type) > target.shared_bytes) tile.depth = 8;
  const bool every_thread_reads = std::min(tile.rows, tile.columns) * tile.depth >= kWidth * tile.threads;
  return every_thread_reads && shared_bytes_of_register_tile(schedule, type) <= target.shared_bytes;
}

bool fit_matrix_tile(const Target& target, ByTiles& schedule) {
  ProductTile& tile = schedule.tile;
  tile.threads = std::max(tile.threads, tile.rows * tile.columns / target.tuning.products.matrix_sums);
  return tile.threads <= target.max_subgroups * target.subgroup_size &&
         shared_bytes_of_matrix_tile(target, schedule) <= target.shared_bytes;
}

// A decoder's elements may have more bits than its factor's dtype.
bool can_keep_pairs(const Target& target, const Contraction& contraction) {
  const DType dtype = contraction.left.view.dtype;
  return !target.is_web && (dtype == DType::F16 || dtype == DType::BF16) &&
         contraction.right.view.dtype == dtype && contraction.left.decoder == nullptr &&
         contraction.right.decoder == nullptr;
}

// It first reads both factors, which only a large product makes up for.
bool suits_halves(const Target& target, const Contraction& contraction) {
  const auto is_plain = [](const Factor& factor) {
    return factor.view.dtype == DType::BF16 && factor.decoder == nullptr && factor.bounds.empty();
  };
  const ProductTuning& tuning = target.tuning.products;
  return target.has(kMatrixSubnormals) && is_plain(contraction.left) && is_plain(contraction.right) &&
         !contraction.ragged &&
         std::min(contraction.count_along(contraction.rows), contraction.count_along(contraction.columns)) >=
             tuning.fewest_lines_as_halves &&
         product(contraction.shape) >= tuning.fewest_terms_as_halves;
}

void add_tiles(Estimates& all, const Target& target, const Contraction& contraction, bool with_matrices) {
  MatrixAxes axes(contraction);
  const AxisSet ragged = contraction.ragged ? only_axis(contraction.ragged->axis) : 0;
  for (const auto& [count, set] : {std::pair(&axes.row_count, contraction.rows),
                                   {&axes.column_count, contraction.columns},
                                   {&axes.depth_count, contraction.depth}})
    *count = set == ragged ? ceil_div(*count, axes.batch_count) : *count;
  const Dims& strides = contraction.output.strides;
  const ProductTuning& tuning = target.tuning.products;
  const DType dtype = contraction.left.view.dtype;
  const bool has_pairs = with_matrices || (tuning.keeps_pairs && can_keep_pairs(target, contraction));
  ByTiles schedule = {.padding = static_cast<uint8_t>(tuning.padding),
                      .elements_per_word = static_cast<uint8_t>(has_pairs ? 2 : 1),
                      .has_matrices = with_matrices,
                      .has_dots = has_pairs && !with_matrices && target.has(dots_of(dtype)),
                      .as_halves = with_matrices && !has_matrices(target, dtype),
                      .transposes = !axes.rows.empty() && !axes.columns.empty() &&
                                    strides[axes.rows[0]] < strides[axes.columns[0]],
                      .prefetches = target.tuning.has_spare_registers,
                      .unrolls = target.tuning.has_spare_registers};
  if (schedule.transposes) std::swap(axes.row_count, axes.column_count);
  for (const ProductTile& listed : with_matrices ? tuning.matrix_tiles : tuning.register_tiles) {
    schedule.tile = listed;
    const bool fits = with_matrices ? fit_matrix_tile(target, schedule)
                                    : fit_register_tile(target, schedule, value_type(dtype));
    if (fits && schedule.tile.threads <= std::min(tuning.most_threads, target.max_threads))
      all.push_back(best_split(target, contraction, axes, schedule));
  }
}

// The right factor is the weight. Tiles use a dense one better, unless it is read in long runs of a long
// depth.
bool suits_runs(const Target& target, const Contraction& contraction) {
  // In a shorter depth, adding up the lanes' sums costs too much.
  constexpr int64_t kShortestDenseDepth = 256, kDepthOfARow = 64;
  const ProductTuning& tuning = target.tuning.products;
  const auto& [left, right] = std::tie(contraction.left, contraction.right);
  const int64_t rows = contraction.count_along(contraction.rows),
                depth = contraction.count_along(contraction.depth);
  if (contraction.ragged || left.decoder != nullptr || depth > kLongestSplit) return false;
  const bool is_few =
      rows <= (has_matrices(target, left.view.dtype) ? tuning.few_rows_beside_matrices : tuning.few_rows);
  // A packed weight is decoded again for each few rows.
  if (right.decoder != nullptr) return (is_few && rows <= tuning.few_rows / 2) || depth == 0;
  return is_few && rows <= contraction.count_along(contraction.columns) &&
         depth >= std::max(kShortestDenseDepth, kDepthOfARow * rows) && !target.is_web &&
         left.bounds.empty() && right.bounds.empty() && value_type(left.view.dtype) == Type::F32 &&
         longest_run(contraction) >= 4;
}

// A thread takes several columns only while there are threads enough for the GPU.
ByRuns fit_runs(const Target& target, const Contraction& contraction, bool transposes) {
  constexpr uint32_t kMostColumns = 4, kFewestLanes = 32, kMostDecoded = 64;
  const ProductTuning& tuning = target.tuning.products;
  const MatrixAxes axes(contraction);
  const Factor& weight = contraction.right;
  const bool lies_across = !axes.columns.empty() && weight.view.strides[axes.columns[0]] == 1;
  ByRuns runs = {.run = longest_run(contraction), .transposes = transposes};
  runs.side_by_side =
      std::max(weight.decoder != nullptr ? weight.decoder->side_by_side : 1, lies_across ? 8U : 1U);
  runs.rows = std::min<uint32_t>(std::bit_ceil<uint32_t>(axes.row_count), tuning.sums_of_runs / kMostColumns);
  runs.columns = std::clamp(kMostDecoded / runs.run, 1U, kMostColumns);
  const int64_t wanted = int64_t{tuning.threads_of_runs} * target.cores,
                outputs = axes.batch_count * ceil_div(axes.row_count, runs.rows) * axes.column_count;
  const uint32_t useful = std::bit_ceil<uint32_t>(std::max<int64_t>(axes.depth_count / runs.run, 1)),
                 most = std::min(useful, kThreadsOfRuns / runs.side_by_side);
  runs.lanes = std::min(most, kFewestLanes / runs.side_by_side);
  while (outputs / runs.columns * runs.lanes < wanted && runs.lanes < most) runs.lanes *= 2;
  while (outputs / runs.columns * runs.lanes < wanted && runs.columns > 1) runs.columns /= 2;
  return runs;
}

void add_runs(Estimates& all, const Target& target, const Contraction& contraction) {
  const auto is_few = [&](AxisSet axes) {
    return contraction.count_along(axes) <= target.tuning.products.few_rows;
  };
  if (suits_runs(target, contraction)) {
    all.push_back({fit_runs(target, contraction, false)});
  } else if (is_few(contraction.columns)) {
    const Contraction other = transposed(contraction);
    if (suits_runs(target, other)) all.push_back({fit_runs(target, other, true)});
  }
}

// Gives threads that would be too few, or loop too long, a share of the depth each.
void share_depth(ByStrips& strips, const Target& target, const Contraction& contraction, bool sums_places) {
  constexpr int64_t kLanes = 32, kFewestTrips = 4;
  const Dims shape = shape_in_strips(contraction, strips);
  const int64_t kept = product(without_axes(shape, contraction.depth)), depth = product(shape) / kept;
  // The left factor does not slide, so its strides say which axis is fastest.
  const AxisList fastest =
      order_axes(shape, contraction.depth | ~contraction.columns, {{&contraction.left.view, {}}});
  const bool is_inner =
      sums_places && depth >= kLanes * kFewestTrips && has_axis(contraction.depth, fastest[0]);
  strips.lanes = is_inner ? kLanes : 1;
  const int64_t trips = ceil_div(depth, strips.lanes), fewest = sums_places ? kFewestTrips : 8 * kFewestTrips;
  const int64_t wanted =
      int64_t{target.tuning.products.strips_per_core} * target.cores / (kept * strips.lanes);
  strips.splits = std::max(ceil_div(trips, kMostTripsOfAStrip), std::min(wanted, trips / fewest));
}

void add_strips(Estimates& all, const Target& target, const Contraction& contraction,
                const Sliding& sliding) {
  const ProductTuning& tuning = target.tuning.products;
  const Dims& shape = contraction.shape;
  const int64_t places = shape[sliding.place], taps = shape[sliding.tap], across = shape[sliding.across],
                rows = contraction.count_along(contraction.rows);
  const int64_t sums = tuning.register_sums / (is_wide(value_type(contraction.left.view.dtype)) ? 2 : 1);
  // A weight's gradient sums over the places, and keeps a sum for each tap.
  const bool sums_places = has_axis(contraction.depth, sliding.place);
  ByStrips strips = {.taps = 1, .across = 1};
  strips.places = ceil_div(places, ceil_div(places, tuning.strip_places));
  if (taps <= tuning.strip_taps) strips.taps = taps;
  if (sliding.across != sliding.tap && strips.taps * across <= (sums_places ? sums : tuning.strip_taps))
    strips.across = across;
  const int64_t sums_of_a_row = sums_places ? strips.taps * strips.across : 2 * strips.places;
  strips.rows = std::clamp<int64_t>(sums / sums_of_a_row, 1, tuning.strip_rows);
  while (rows % strips.rows != 0) --strips.rows;
  share_depth(strips, target, contraction, sums_places);
  all.push_back({strips});
}

// Without `lists_all`, it stops at the first kind that has any.
Estimates estimates(const Target& target, const Contraction& contraction, bool lists_all) {
  if (is_reduction(contraction)) return {{ByReduction{}}};
  Estimates all;
  if (contraction.sliding) add_strips(all, target, contraction, *contraction.sliding);
  add_runs(all, target, contraction);
  if (!all.empty() && contraction.count_along(contraction.depth) == 0) return all;
  if ((lists_all || all.empty()) &&
      (has_matrices(target, contraction.left.view.dtype) || suits_halves(target, contraction)))
    add_tiles(all, target, contraction, true);
  if (lists_all || all.empty()) add_tiles(all, target, contraction, false);
  if (all.empty()) throw Unsupported("the GPU has too little shared memory for matrices of this dtype");
  return all;
}

}  // namespace

bool is_reduction(const Contraction& contraction) {
  if (contraction.ragged || contraction.left.decoder != nullptr || contraction.right.decoder != nullptr)
    return false;
  return contraction.count_along(contraction.depth) == 0 ||
         (!contraction.sliding && (contraction.count_along(contraction.rows) == 1 ||
                                   contraction.count_along(contraction.columns) == 1));
}

std::vector<ProductSchedule> candidates(const Target& target, const Contraction& contraction) {
  std::vector<ProductSchedule> all;
  for (const Estimate& estimate : estimates(target, contraction, true)) all.push_back(estimate.schedule);
  return all;
}

ProductSchedule choose(const Target& target, const Contraction& contraction) {
  const Estimates all = estimates(target, contraction, false);
  return std::ranges::min_element(all, {}, &Estimate::clocks)->schedule;
}

ByTiles choose_register_tiles(const Target& target, const Contraction& contraction) {
  Estimates all;
  add_tiles(all, target, contraction, false);
  return std::get<ByTiles>(std::ranges::min_element(all, {}, &Estimate::clocks)->schedule);
}

ProductSchedule Launcher::schedule(const Contraction& contraction) { return choose(target(), contraction); }

// Every tile adds a split's terms one after another. Padding counts, since it would turn a sum of -0 into 0.
std::vector<ProductSchedule> rivals(const Target& target, const Contraction& contraction,
                                    const ProductSchedule& schedule) {
  std::vector<ProductSchedule> all;
  const auto* own = std::get_if<ByTiles>(&schedule);
  if (own == nullptr || contraction.ragged) return all;
  const int64_t depth = contraction.count_along(contraction.depth);
  const auto split_length = [&](const ProductTile& tile) {
    return ceil_div(depth, int64_t{own->splits} * tile.depth) * tile.depth;
  };
  Estimates tiles;
  add_tiles(tiles, target, contraction, own->has_matrices);
  for (const Estimate& estimate : tiles) {
    ByTiles other = std::get<ByTiles>(estimate.schedule);
    other.splits = own->splits;
    if (other != *own && split_length(other.tile) == split_length(own->tile)) all.emplace_back(other);
  }
  if (own->elements_per_word == 1 && can_keep_pairs(target, contraction))
    std::get<ByTiles>(all.emplace_back(*own)).elements_per_word = 2;
  return all;
}

std::string describe(const ProductSchedule& schedule) {
  const auto* tiles = std::get_if<ByTiles>(&schedule);
  if (tiles == nullptr) return std::array{"a reduction", "runs", "", "strips"}[schedule.index()];
  std::ostringstream text;
  text << tiles->tile.rows << 'x' << tiles->tile.columns << 'x' << tiles->tile.depth << " by "
       << tiles->tile.threads
       << (tiles->as_halves                ? ", float16 matrices"
           : tiles->has_matrices           ? ", matrices"
           : tiles->has_dots               ? ", dots"
           : tiles->elements_per_word == 2 ? ", pairs"
                                           : "")
       << (tiles->prefetches ? ", ahead" : "");
  if (tiles->padding != ProductTuning().padding) text << ", padding " << int{tiles->padding};
  return text.str();
}

}  // namespace anygpu::kernels
