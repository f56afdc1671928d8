#pragma once

#include "queue/allocator.h"

namespace anygpu::queue {

// Launches that were captured in place of running, to be replayed on the same memory. That memory stays
// theirs for as long as the graph lives. It is made and destroyed under the queue's lock.
class Graph {
 public:
  Graph(Allocator& allocator, Stream& stream, std::shared_ptr<Pool> pool)
      : allocator_(allocator), stream_(stream), pool_(std::move(pool)) {}
  Graph(const Graph&) = delete;
  ~Graph();

  void add(LaunchRecord record);
  // Moves each launch up to the first barrier after which it may run, which leaves the fewest barriers.
  void finish();
  std::span<LaunchRecord> records() { return records_; }
  void replay(const std::function<void(LaunchRecord&)>& issue);
  // Replays it as one command, which spares the host. False, with nothing done, where that would not do the
  // same as its launches one by one.
  bool replay_encoded();

  // What is allocated during the capture comes from here.
  const std::shared_ptr<Pool>& pool() const { return pool_; }
  bool writes(const Block& block) const;
  // Whether memory that it was given has been freed since.
  bool has_lost_inputs() const;

 private:
  void end_replay();

  Allocator& allocator_;
  Stream& stream_;
  std::shared_ptr<Pool> pool_;
  std::set<std::shared_ptr<Pool>> other_pools_;  // of the graphs whose results it uses
  std::vector<LaunchRecord> records_;
  std::unordered_set<Block*> blocks_;
  std::vector<Block*> given_;  // those from other pools
  std::vector<Block*> on_host_;
  Serial last_replay_ = 0;
  EncodedLaunches encoded_;
  std::vector<uint64_t> encoded_addresses_;
};

}  // namespace anygpu::queue
