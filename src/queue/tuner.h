#pragma once

#include "queue/problem_classes.h"
#include "queue/race.h"
#include "queue/tuning_rows.h"

namespace anygpu::queue {

// What has been measured on one GPU with one driver. It only saves time, so any of it may be lost.
class Verdicts {
 public:
  virtual ~Verdicts() = default;
  // Empty if there is none.
  virtual std::string read(const std::string& name) const = 0;
  virtual void write(const std::string& name, const std::string& verdict) = 0;
};

// Chooses the schedules of products and attention by what was measured, in two steps.
//
// 1. Each kind of problem has a row of tuning. It is the family's, unless `tune` has settled on another. That
//    may change the order of sums, so it never happens unasked.
// 2. A class of problems that recurs gets one race, among those of that row's tiles that give the same bits.
//
// A verdict only names one of the legal candidates. If it names none, the estimate's choice stands.
class Tuner {
 public:
  struct Setup {
    std::unique_ptr<Verdicts> verdicts;
    std::vector<lang::Tuning> families;
    uint32_t untried_features = 0;  // which the GPU's own row does not use
    bool is_surveying = false;      // for `tune`, which has no races
  };
  // What a race needs of the queue.
  struct Track {
    std::function<bool(uint64_t bytes)> is_free;
    std::function<std::unique_ptr<Race>(const Contest&)> start;
    std::function<void()> forget_plans;
  };
  // The kind of the latest problem, and what each row would make of it. The family's is first, with no name.
  struct Survey {
    std::string kind;
    std::vector<std::string> rows, schedules;
  };

  // Whether a tuner would use rows that `tune` has settled on.
  static bool has_rows(const Verdicts& verdicts);

  Tuner(kernels::Launcher& queue, Setup setup, Track track);

  kernels::ProductSchedule choose(const kernels::Contraction& product);
  kernels::AttentionPasses choose(const kernels::Attention& attention, bool is_backward);
  // For each product that runs, since `choose` is asked only when there is no plan.
  void notice(const kernels::Contraction& product);
  // Ends the race, if the GPU is done with it.
  void collect();
  // From here on it chooses as in a new process.
  void forget();

  const Survey& survey() const { return survey_; }
  // Without a name, the kind gets its family's row again.
  void settle(const std::string& kind, const std::string& row);
  void save_rows();
  // By kind.
  std::map<std::string, std::string> settled_rows() const;
  int64_t races() const { return races_; }

 private:
  struct Class {
    std::string name;
    int64_t sightings_left = 0;  // until a race is tried; it stays at 0 once there is a verdict
    std::string from, to;        // the estimate's choice in the race, and a quicker one
  };

  const TuningRow& row_for(const std::string& kind) const;
  Class* class_for(const std::string& kind, const std::string& sizes);
  bool is_worth_it(int64_t terms) const;
  bool is_due(Class& problems);
  template <class Schedule, class Rivals>
  static Schedule improved(const Class& problems, const Schedule& estimated, const Rivals& rivals);
  template <class Schedule>
  void try_race(Class& problems, const std::vector<Schedule>& contenders, const Contest& contest);
  void try_race(Class& problems, const lang::Target& target, kernels::Attention attention,
                const kernels::ScheduledPass& estimated);
  template <class Describe>
  void take_survey(const std::string& kind, const Describe& describe);

  kernels::Launcher& queue_;
  Setup setup_;
  Track track_;
  TuningRow own_;
  std::vector<TuningRow> rows_;
  std::map<std::string, const TuningRow*> settled_;
  std::unordered_map<std::string, Class> classes_;
  enum class Races : uint8_t { Never, WhenWorthIt, Always } when_ = Races::Never;
  std::unique_ptr<Race> race_;
  std::string racing_;                   // the class's key
  std::vector<std::string> contenders_;  // their names
  int64_t races_ = 0;
  Survey survey_;
};

}  // namespace anygpu::queue
