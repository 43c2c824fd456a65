// The cases that a search has drawn ahead of their turn, so that a kernel runs some while others are made and judged.
#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <string>

#include "campaign/job.h"
#include "search/planner.h"

namespace attnfuzz {

struct Drawn {
  Drawn(size_t owner, Planned planned, std::string line)
      : owner(owner), planned(std::move(planned)), line(std::move(line)), trial(this->planned.c) {}

  size_t owner;
  Planned planned;
  std::string line;
  Trial trial;
};

// It holds two batches: the one being judged, and the next. Under --runs, their size follows from the cases and
// their results alone, never from the clock or the cores, so that a seeded run repeats.
class Lookahead {
 public:
  explicit Lookahead(Job& job) : job_(job) {}

  // The case whose turn it is, or null if the job is done. It draws and queues as many as are due first.
  Drawn* Front(const std::function<std::unique_ptr<Drawn>()>& draw);

  // That case is done. `disturbed` says that it cost a worker its life.
  void Pop(bool disturbed);

 private:
  size_t BatchSize() const;
  void DrawBatch(size_t size, const std::function<std::unique_ptr<Drawn>()>& draw);

  Job& job_;
  std::deque<std::unique_ptr<Drawn>> cases_;
  size_t batch_left_ = 0, offered_ = 0;  // Both count from the front.
  bool is_blocked_ = false;              // The last one offered must wait for its turn, and none may overtake it.
  size_t calm_cases_ = 0;
};

}  // namespace attnfuzz
