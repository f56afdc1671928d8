#include "queue/tuner.h"

#include "queue/settings.h"

namespace anygpu::queue {
namespace {

// A race costs up to about ten runs of its problem.
constexpr int64_t kSightingsBeforeRace = 128, kSightingsBetweenTries = 16, kTurns = 16;
// Some 20 microseconds. Shorter launches are lost in the timers' noise, and the host limits them.
constexpr int64_t kFewestTermsPerCore = 1 << 21;
constexpr uint64_t kMostBytesOfRace = 128 << 20;
constexpr const char* kRowsVerdict = "rows";

bool is_tuning_on() { return word_in("ANYGPU_TUNE") == "always" || is_on("ANYGPU_TUNE", true); }

// The first is the estimate's choice.
template <class Schedule>
std::vector<Schedule> with_rivals(const Schedule& estimated, std::vector<Schedule> rivals) {
  rivals.insert(rivals.begin(), estimated);
  return rivals;
}

}  // namespace

bool Tuner::has_rows(const Verdicts& verdicts) {
  return is_tuning_on() && !verdicts.read(kRowsVerdict).empty();
}

Tuner::Tuner(kernels::Launcher& queue, Setup setup, Track track)
    : queue_(queue), setup_(std::move(setup)), track_(std::move(track)), own_{"", queue.target()} {
  own_.target.features &= ~setup_.untried_features;
  forget();
  if (!setup_.is_surveying && !has_rows(*setup_.verdicts)) return;
  rows_ = tuning_rows(queue.target(), setup_.families);
  std::istringstream lines(setup_.verdicts->read(kRowsVerdict));
  for (std::string kind, name; std::getline(lines, kind, '=') && std::getline(lines, name);) {
    if (const auto row = std::ranges::find(rows_, name, &TuningRow::name); row != rows_.end())
      settled_[kind] = &*row;
  }
}

void Tuner::forget() {
  when_ = setup_.is_surveying || !is_tuning_on() ? Races::Never
          : word_in("ANYGPU_TUNE") == "always"   ? Races::Always
                                                 : Races::WhenWorthIt;
  classes_.clear();
}

const TuningRow& Tuner::row_for(const std::string& kind) const {
  const auto settled = settled_.find(kind);
  return settled == settled_.end() ? own_ : *settled->second;
}

bool Tuner::is_worth_it(int64_t terms) const {
  return when_ == Races::Always ||
         (when_ != Races::Never && terms >= kFewestTermsPerCore * own_.target.cores);
}

Tuner::Class* Tuner::class_for(const std::string& kind, const std::string& sizes) {
  if (kind.empty()) return nullptr;
  const auto [known, is_new] = classes_.try_emplace(kind + " " + sizes);
  Class& problems = known->second;
  if (!is_new) return &problems;
  problems.name = known->first + " " + row_for(kind).name;
  std::istringstream verdict(setup_.verdicts->read(problems.name));
  std::getline(verdict, problems.from);
  std::getline(verdict, problems.to);
  // Tracing the rivals takes the host some milliseconds, so a model's classes do not all come due in one
  // step.
  const auto turn = static_cast<int64_t>((classes_.size() - 1) % kTurns);
  if (problems.from.empty())
    problems.sightings_left =
        when_ == Races::Always ? 1 : kSightingsBeforeRace + turn * kSightingsBetweenTries;
  return &problems;
}

bool Tuner::is_due(Class& problems) {
  if (problems.sightings_left == 0) return false;
  if (--problems.sightings_left > 0) return false;
  problems.sightings_left = when_ == Races::Always ? 1 : kSightingsBetweenTries;
  return race_ == nullptr;
}

template <class Schedule, class Rivals>
Schedule Tuner::improved(const Class& problems, const Schedule& estimated, const Rivals& rivals) {
  if (problems.to.empty() || describe(estimated) != problems.from) return estimated;
  for (const Schedule& rival : rivals()) {
    if (describe(rival) == problems.to) return rival;
  }
  return estimated;
}

kernels::ProductSchedule Tuner::choose(const kernels::Contraction& product) {
  const std::string kind = kind_of(product);
  const lang::Target& target = row_for(kind).target;
  const kernels::ProductSchedule estimated = kernels::choose(target, product);
  if (!std::holds_alternative<kernels::ByTiles>(estimated)) return estimated;
  take_survey(kind, [&](const lang::Target& other) { return describe(kernels::choose(other, product)); });
  const Class* problems = is_worth_it(terms_of(product)) ? class_for(kind, class_of(product)) : nullptr;
  if (problems == nullptr) return estimated;
  return improved(*problems, estimated, [&] { return rivals(target, product, estimated); });
}

void Tuner::notice(const kernels::Contraction& product) {
  collect();
  if (!is_worth_it(terms_of(product)) || product.ragged) return;
  const std::string kind = kind_of(product);
  Class* problems = class_for(kind, class_of(product));
  if (problems == nullptr || !is_due(*problems)) return;
  const lang::Target& target = row_for(kind).target;
  const kernels::ProductSchedule estimated = kernels::choose(target, product);
  const auto contenders = with_rivals(estimated, rivals(target, product, estimated));
  kernels::Contraction copy = product;
  try_race(*problems, contenders, {{&copy.output}, contenders.size(), [&](kernels::Launcher& to, size_t i) {
                                     contract(to, copy, contenders[i]);
                                   }});
}

kernels::AttentionPasses Tuner::choose(const kernels::Attention& attention, bool is_backward) {
  collect();
  const std::string kind = kind_of(attention, is_backward);
  take_survey(kind, [&](const lang::Target& other) {
    std::string all;
    for (const auto& [pass, schedule] : choose_passes(other, attention, is_backward))
      all += (all.empty() ? "" : "; ") + describe(schedule);
    return all;
  });
  const lang::Target* target = &row_for(kind).target;
  kernels::AttentionPasses passes;
  try {
    passes = choose_passes(*target, attention, is_backward);
  } catch (const lang::Unsupported&) {  // a row with one tile may not fit every head
    passes = choose_passes(*(target = &own_.target), attention, is_backward);
  }
  if (!is_worth_it(terms_of(attention))) return passes;
  for (kernels::ScheduledPass& one : passes) {
    Class* problems = class_for(kind, class_of(attention, one.pass));
    if (problems == nullptr) continue;
    if (is_due(*problems)) try_race(*problems, *target, attention, one);
    one.schedule = improved(*problems, one.schedule, [&] { return rivals(*target, attention, one); });
  }
  return passes;
}

void Tuner::try_race(Class& problems, const lang::Target& target, kernels::Attention attention,
                     const kernels::ScheduledPass& estimated) {
  const auto contenders = with_rivals(estimated.schedule, rivals(target, attention, estimated));
  try_race(problems, contenders,
           {results_of(attention, estimated.pass), contenders.size(),
            [&](kernels::Launcher& to, size_t i) { attend(to, attention, estimated.pass, contenders[i]); }});
}

template <class Schedule>
void Tuner::try_race(Class& problems, const std::vector<Schedule>& contenders, const Contest& contest) {
  const uint64_t bytes = Race::bytes_for(contest);
  if (contenders.size() == 1 || bytes > kMostBytesOfRace) {
    problems.sightings_left = 0;
    return;
  }
  if (!track_.is_free(bytes) ||
      !queue_.has_kernels([&](kernels::Launcher& to) { Race::rehearse(to, contest); }))
    return;
  problems.sightings_left = 0;
  racing_ = problems.name;
  contenders_.clear();
  for (const Schedule& contender : contenders) contenders_.push_back(describe(contender));
  race_ = track_.start(contest);
  ++races_;
}

void Tuner::collect() {
  if (race_ == nullptr || !race_->is_over()) return;
  const std::optional<size_t> winner = std::exchange(race_, nullptr)->finish();
  if (!winner) return;
  const std::string& from = contenders_[0];
  const std::string to = *winner == 0 ? "" : contenders_[*winner];
  setup_.verdicts->write(racing_, from + "\n" + to);
  for (auto& [key, problems] : classes_) {
    if (problems.name == racing_) problems.from = from, problems.to = to;
  }
  if (*winner != 0) track_.forget_plans();
}

template <class Describe>
void Tuner::take_survey(const std::string& kind, const Describe& describe) {
  if (!setup_.is_surveying) return;
  survey_ = {kind, {own_.name}, {describe(own_.target)}};
  for (const auto& [name, target] : rows_) {
    try {
      survey_.schedules.push_back(describe(target));
      survey_.rows.push_back(name);
    } catch (const lang::Unsupported&) {
      continue;
    }
  }
}

void Tuner::settle(const std::string& kind, const std::string& row) {
  const auto found = std::ranges::find(rows_, row, &TuningRow::name);
  if (!row.empty() && found == rows_.end()) throw std::invalid_argument("there is no row of tuning " + row);
  row.empty() ? void(settled_.erase(kind)) : void(settled_[kind] = &*found);
  track_.forget_plans();
}

void Tuner::save_rows() {
  std::string lines;
  for (const auto& [kind, row] : settled_) lines += kind + "=" + row->name + "\n";
  setup_.verdicts->write(kRowsVerdict, lines);
  if (setup_.verdicts->read(kRowsVerdict) != lines)
    throw std::runtime_error("the cache cannot be written. Set ANYGPU_CACHE_DIR to a folder of your own.");
}

std::map<std::string, std::string> Tuner::settled_rows() const {
  std::map<std::string, std::string> names;
  for (const auto& [kind, row] : settled_) names[kind] = row->name;
  return names;
}

}  // namespace anygpu::queue
