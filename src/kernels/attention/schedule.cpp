#include "kernels/attention/tile.h"

// Which schedules a pass may have, and what each is estimated to cost.
namespace anygpu::kernels {
namespace {

using Home = AttentionSchedule::Home;

// A head's slices are one thread's loop, and each launch for some of its features computes all scores again.
constexpr int64_t kWidestHead = kMostTrips;
// For register tiles. With more elements in its two slices, too few groups fit on a core.
constexpr int64_t kMostInSlices = 6144, kSliceUnit = 8;
// A taller tile would need more splits to fill the GPU, and their memory.
constexpr uint32_t kMostRowsInSplits = 64;
constexpr std::array kSlices = {64U, 32U};

struct Estimate {
  // Less is better.
  auto rank() const {
    return std::tuple(!is_meant, cost, !schedule.has_matrices, schedule.home, padding, -schedule.slice);
  }

  AttentionSchedule schedule;
  bool is_meant;  // whether its tile is meant for such heads, queries and shared memory
  double cost;    // 1 for a large register tile that wastes nothing
  int64_t padding;
};
using Estimates = SmallVector<Estimate, 16>;

// Fits tiles to one pass.
class Fitter {
 public:
  Fitter(const Target& target, const Attention& attention, AttentionPass pass)
      : target_(target), tuning_(target.tuning.attention), attention_(attention), pass_(pass) {}

  void add_register_tiles(Estimates& all) const {
    for (const AttentionTile& tile : tuning_.register_tiles) {
      if (const std::optional<Estimate> fitted = fit_registers(tile)) all.push_back(*fitted);
    }
  }

  void add_matrix_tiles(Estimates& all) const {
    const uint32_t width = target_.matrix_columns;
    for (const MatrixAttentionTile& tile : tuning_.matrix_tiles) {
      AttentionSchedule schedule = shaped(tile.subgroups * target_.matrix_rows, tile.columns * width,
                                          tile.step * width, tile.subgroups * target_.subgroup_size);
      schedule.has_matrices = true;
      schedule.shares_layout = target_.has(kMatrixLayout);
      schedule.prefetches = tile.prefetches;
      schedule.defers_scale =
          pass_ == AttentionPass::Output && !attention_.functions.score && attention_.scale > 1e-20F;
      const bool is_meant =
          (!tile.only_small_heads || attention_.features <= tuning_.small_head) &&
          (!tile.only_few_queries || (attention_.queries <= schedule.rows && splits_for(schedule) > 1));
      if ((!tile.prefetches || target_.tuning.has_spare_registers) && schedule.threads <= 256)
        add_best_home(all, schedule, is_meant);
    }
  }

 private:
  AttentionSchedule shaped(uint32_t rows, uint32_t columns, uint32_t step, uint32_t threads) const {
    AttentionSchedule schedule = {.splits = 1, .unrolls = target_.tuning.has_spare_registers};
    schedule.rows = rows, schedule.columns = columns, schedule.step = step, schedule.threads = threads;
    return schedule;
  }

  // The passes for gradients have too few registers left.
  bool can_load_slices_ahead() const {
    return target_.tuning.has_spare_registers && pass_ == AttentionPass::Output;
  }

  bool fits_shared_memory(const AttentionSchedule& schedule) const {
    return Blocks::bytes(schedule, attention_.query.dtype, pass_) +
               Tile::shared_bytes(target_, schedule, pass_) <=
           std::min(target_.shared_bytes, schedule.has_matrices ? UINT32_MAX : tuning_.most_shared_bytes);
  }

  // The least multiple of `unit` that covers the head in as few parts as `most` does.
  int64_t even_part(int64_t most, int64_t unit) const {
    return ceil_div(attention_.features, ceil_div(attention_.features, most / unit * unit) * unit) * unit;
  }

  // Of the slices from half of `most` up, the longest that pads the head least.
  int64_t best_slice(int64_t most) const {
    const auto padded = [&](int64_t slice) { return ceil_div(attention_.features, slice) * slice; };
    int64_t best = even_part(most, kSliceUnit);
    for (int64_t slice = best; slice >= most / 2; slice -= kSliceUnit)
      best = padded(slice) < padded(best) ? slice : best;
    return best;
  }

  // Gives it the best slice that shared memory has room for, if it has for any.
  bool fit_slices(AttentionSchedule& schedule, int64_t held) const {
    schedule.held = held;
    for (int64_t most = kMostInSlices / (schedule.rows + schedule.columns);;
         most = schedule.slice - kSliceUnit) {
      schedule.slice = best_slice(most);
      if (fits_shared_memory(schedule)) return true;
      if (schedule.slice <= 2 * kSliceUnit) return false;
    }
  }

  std::optional<Estimate> fit_registers(const AttentionTile& tile) const {
    AttentionSchedule schedule = shaped(tile.rows, tile.columns, tile.columns, tile.threads);
    schedule.threads_across = tile.threads_across;
    schedule.home = Home::Slices;
    schedule.prefetches = can_load_slices_ahead();
    const int64_t products = count_products(pass_), results = count_results(pass_),
                  unit = int64_t{4} * tile.threads_across,
                  room =
                      (int64_t{tuning_.register_sums} * tile.threads / tile.rows - products * tile.columns) /
                      results;
    int64_t most_held = std::min<int64_t>(room, tile.most_held / results);
    while (most_held >= unit && !fit_slices(schedule, even_part(most_held, unit)))
      most_held = schedule.held - unit;
    if (most_held < unit) return {};
    schedule.splits = splits_for(schedule);

    const bool by_keys = has_keys_as_rows(pass_);
    const int64_t rows = by_keys ? attention_.keys : attention_.queries,
                  columns = by_keys ? attention_.queries : attention_.keys,
                  heads = attention_.batches * (by_keys ? attention_.key_heads : attention_.heads),
                  threads = heads * (ceil_div(rows, tile.rows) + attention_.functions.parts) *
                            schedule.splits * tile.threads;
    const auto padded = [](int64_t size, int64_t part) {
      return static_cast<double>(ceil_div(size, part) * part);
    };
    const auto waste = [&](int64_t size, int64_t part) {
      return padded(size, part) / static_cast<double>(size);
    };
    const double launches = padded(attention_.features, schedule.held) / schedule.held,
                 terms = launches *
                         (products * padded(attention_.features, schedule.slice) + results * schedule.held),
                 idleness = std::max(
                     1.0, tuning_.threads_for_full_speed * target_.cores / static_cast<double>(threads));
    // A mask's edge, such as the diagonal, leaves about one block of each row half empty.
    const double edge = attention_.functions.block_mask ? std::max(tile.rows, tile.columns) : 0;
    const double cost = (1 + edge / static_cast<double>(columns)) * terms /
                        static_cast<double>((products + results) * attention_.features) *
                        waste(rows, tile.rows) * waste(columns, tile.columns) * idleness * 100 / tile.speed;
    return Estimate{schedule, schedule.splits == 1 || tile.rows <= kMostRowsInSplits, cost, 0};
  }

  void add_best_home(Estimates& all, AttentionSchedule schedule, bool is_meant) const {
    std::optional<Estimate> best;
    const auto consider = [&](Home home, int64_t slice) {
      schedule.home = home, schedule.slice = slice;
      const std::optional<Estimate> fitted = fit(schedule, is_meant);
      if (fitted && (!best || fitted->rank() < best->rank())) best = fitted;
    };
    const auto may_do_better = [&] {
      return !best || best->schedule.home == Home::Slices || best->schedule.held < attention_.features;
    };
    const int64_t whole = ceil_div(attention_.features, 16) * 16;
    consider(Home::Registers, whole);
    if (may_do_better()) consider(Home::SharedMemory, whole);
    schedule.prefetches = can_load_slices_ahead();
    for (const uint32_t slice : kSlices) {
      if (schedule.step == schedule.columns && may_do_better()) consider(Home::Slices, slice);
    }
    if (best) all.push_back(*best);
  }

  // Gives it as many features of the results as the registers hold.
  std::optional<Estimate> fit(AttentionSchedule schedule, bool is_meant) const {
    if (!fits_shared_memory(schedule)) return {};
    const bool is_sliced = schedule.home == Home::Slices;
    const int64_t unit = is_sliced ? schedule.slice : target_.matrix_columns,
                  padded = ceil_div(attention_.features, schedule.slice) * schedule.slice,
                  most = room_for_results(schedule) / unit;
    if (most <= 0) return {};
    const int64_t launches = ceil_div(padded / unit, most);
    schedule.held = ceil_div(padded / unit, launches) * unit;
    schedule.splits = splits_for(schedule);
    const double passes = static_cast<double>(launches) + (is_sliced ? tuning_.cost_of_slices : 0);
    return Estimate{schedule, is_meant, passes / tuning_.speed_of_matrices, padded - attention_.features};
  }

  // The features of each result that fit beside all else in the registers. It may be negative.
  int64_t room_for_results(const AttentionSchedule& schedule) const {
    const int64_t products = count_products(pass_), results = count_results(pass_);
    // AMD's factors are held twice. Each result needs two matrices more while it is summed.
    const int64_t width = target_.matrix_columns,
                  factor = schedule.shares_layout ? kMatrixShare / 2 : kMatrixShare,
                  kept = schedule.home == Home::Registers ? schedule.slice / width * factor : 0,
                  scores = schedule.step / width * kMatrixShare,
                  ahead = schedule.prefetches ? schedule.columns * schedule.slice / schedule.threads : 0;
    const int64_t others = (schedule.home == Home::Slices ? kMatrixShare : ahead) +
                           (pass_ == AttentionPass::Output ? 0 : tuning_.registers_of_gradients);
    return ((tuning_.matrix_registers - products * (kept + scores) - others) / results / kMatrixShare - 2) *
           width;
  }

  // Under a mask, some splits might have nothing to do.
  int64_t splits_for(const AttentionSchedule& schedule) const {
    if (pass_ != AttentionPass::Output ||
        (attention_.functions.block_mask && !attention_.functions.key_range))
      return 1;
    const int64_t heads = attention_.batches * attention_.heads,
                  groups = heads * ceil_div(attention_.queries, schedule.rows),
                  bytes = 4 * heads * attention_.queries * attention_.features;
    const int64_t splits =
        std::min<int64_t>({int64_t{tuning_.groups_per_core} * target_.cores / groups,
                           attention_.keys / (tuning_.shortest_split * (schedule.has_matrices ? 2 : 1)),
                           tuning_.most_splits, tuning_.most_bytes_of_splits / bytes});
    if (splits < tuning_.fewest_splits) return 1;
    // A split takes one launch.
    const int64_t needed = ceil_div(attention_.keys, longest_span(attention_, pass_, schedule));
    const bool has_room = needed <= kMostTrips && needed * bytes <= tuning_.most_bytes_of_splits;
    return has_room ? std::max(splits, needed) : 1;
  }

  const Target& target_;
  const AttentionTuning& tuning_;
  const Attention& attention_;
  AttentionPass pass_;
};

// Without `lists_all`, register tiles are left out where none could be better.
Estimates estimates(const Target& target, const Attention& attention, AttentionPass pass, bool lists_all) {
  const Fitter fitter(target, attention, pass);
  Estimates all;
  if (has_matrices(target, attention.query.dtype) && target.has(kMatrixElements))
    fitter.add_matrix_tiles(all);
  const auto is_unbeatable = [](const Estimate& one) { return one.is_meant && one.cost <= 1; };
  if (lists_all || std::ranges::none_of(all, is_unbeatable)) fitter.add_register_tiles(all);
  return all;
}

const Estimate& best_of(const Estimates& all) {
  if (all.empty()) throw Unsupported("the GPU has too little shared memory for attention");
  return *std::ranges::min_element(all, {}, &Estimate::rank);
}

}  // namespace

bool can_attend(const Target& target, int64_t features) {
  return target.has(kVectors) && features <= kWidestHead;
}

std::vector<AttentionSchedule> candidates(const Target& target, const Attention& attention,
                                          AttentionPass pass) {
  std::vector<AttentionSchedule> all;
  for (const Estimate& estimate : estimates(target, attention, pass, true)) {
    if (std::ranges::find(all, estimate.schedule) == all.end()) all.push_back(estimate.schedule);
  }
  return all;
}

AttentionSchedule choose(const Target& target, const Attention& attention, AttentionPass pass) {
  return best_of(estimates(target, attention, pass, false)).schedule;
}

// One pass for the keys and the values saves computing P again, unless it then has a worse schedule.
AttentionPasses choose_passes(const Target& target, const Attention& attention, bool is_backward) {
  using enum AttentionPass;
  const auto chosen = [&](AttentionPass pass) {
    return ScheduledPass{pass, choose(target, attention, pass)};
  };
  if (!is_backward) return {chosen(Output)};
  const Estimate of_keys = best_of(estimates(target, attention, KeyGradient, false));
  const Estimates of_both = estimates(target, attention, KeyAndValueGradients, false);
  const auto is_as_good = [&](const Estimate& both) {
    if (both.schedule.has_matrices != of_keys.schedule.has_matrices) return false;
    // Apart they take five products, and together four.
    if (!both.schedule.has_matrices) return 4 * both.cost <= 5 * of_keys.cost;
    return both.is_meant && both.schedule.home == of_keys.schedule.home && both.cost <= of_keys.cost;
  };
  constexpr size_t kBuffersOfBoth = 8;
  const size_t tables =
      std::ranges::count(attention.functions.operands, Operand::Kind::Table, &Operand::kind);
  if (!of_both.empty() && is_as_good(best_of(of_both)) && kBuffersOfBoth + tables <= target.max_buffers)
    return {{KeyAndValueGradients, best_of(of_both).schedule}, chosen(QueryGradient)};
  return {{KeyGradient, of_keys.schedule}, chosen(ValueGradient), chosen(QueryGradient)};
}

AttentionPasses Launcher::schedule(const Attention& attention, bool is_backward) {
  return choose_passes(target(), attention, is_backward);
}

// A row's sums must take the same steps, and skip the same ones, since a hidden value may be infinite.
std::vector<AttentionSchedule> rivals(const Target& target, const Attention& attention,
                                      const ScheduledPass& scheduled) {
  const AttentionPass pass = scheduled.pass;
  const int64_t length = has_keys_as_rows(pass) ? attention.queries : attention.keys;
  const auto order_of_sums = [&](const AttentionSchedule& one) {
    const bool steps_by_subgroup = one.has_matrices && one.home != Home::Slices;
    return std::tuple(one.has_matrices, steps_by_subgroup, one.step, one.slice,
                      std::min(longest_span(attention, pass, one), length), one.splits > 1 ? one.columns : 0,
                      attention.functions.block_mask && !steps_by_subgroup ? one.rows : 0,
                      pass == AttentionPass::Output ? one.threads_across : 0);
  };
  std::vector<AttentionSchedule> all;
  for (AttentionSchedule other : candidates(target, attention, pass)) {
    if (std::exchange(other.splits, scheduled.schedule.splits) == 1 && other.splits > 1) continue;
    if (other != scheduled.schedule && order_of_sums(other) == order_of_sums(scheduled.schedule))
      all.push_back(other);
  }
  return all;
}

std::string describe(const AttentionSchedule& schedule) {
  std::ostringstream text;
  text << schedule.rows << 'x' << schedule.columns << " by " << schedule.threads;
  if (schedule.has_matrices)
    text << ", matrices of " << schedule.step << (schedule.shares_layout ? " in place" : "");
  if (!schedule.has_matrices) text << ", " << schedule.threads_across << " across";
  text << ", " << schedule.held << " of " << schedule.slice
       << std::array{" in registers", " shared", " in slices"}[static_cast<size_t>(schedule.home)]
       << (schedule.prefetches ? ", ahead" : "") << (schedule.unrolls ? ", unrolled" : "");
  return text.str();
}

}  // namespace anygpu::kernels
