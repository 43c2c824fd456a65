// Learning by experiment what a kernel refuses, so that the search stops offering it.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "cases/recipe/domain.h"

namespace attnfuzz {

struct Refusal {
  std::string message;
  int64_t count = 0;
  Case example;
};

class Refusals {
 public:
  // Whether the kernel refuses a case. Empty if the case cannot be offered to it.
  using Experiment = std::function<std::optional<bool>(const Case&)>;

  // `accepted` is a case that the kernel is known to take, if there is one.
  Refusals(Experiment refuses, std::optional<Case> accepted);

  // Unlearns any clause that the case breaks.
  void Accepted(const Case& c);

  // Returns the group of a message that was not seen before, whose example the caller may shrink.
  Refusal* Refused(const Case& c, const std::string& message, bool learn);

  const Domain& learned() const { return learned_; }
  std::vector<Refusal> Groups() const;

 private:
  void Learn(const Case& refused);
  void AddClauses(const std::vector<std::string>& clauses);

  Experiment refuses_;
  std::optional<Case> accepted_;  // The cheapest.
  std::map<std::string, Refusal> groups_;
  Domain learned_;
  std::set<std::string> disproved_;
  int64_t unexplained_ = 0, next_lesson_ = 0, failed_lessons_ = 0;
};

}  // namespace attnfuzz
