#include "history/drift/shifts.h"

#include <cmath>
#include <map>

#include "history/drift/student.h"

namespace attnfuzz {
namespace {

constexpr size_t kMostShifts = 6, kMostCovers = 4;

// A slice with one more condition must explain this many times as much.
constexpr double kConditionCost = 1.2, kCoverConditionCost = 1.4;

// Part of a shifted slice is a change of its own if it surely moved this many times as far, or the other way.
constexpr double kStandsOut = 1.5;

struct Sums {
  double count = 0, sizes = 0, squares = 0, variances = 0, leasts = 0;

  double Mean() const { return sizes / count; }
};

class Search {
 public:
  Search(const std::vector<Slice>& slices, const std::vector<std::optional<Move>>& moves, const NoiseModel& model)
      : slices_(slices), moves_(moves), model_(model), measured_(moves.size()) {
    for (size_t i = 0; i < moves.size(); ++i) {
      if (moves[i]) measured_.Add(i);
    }
  }

  std::vector<Shift> Run() {
    std::vector<Shift> shifts;
    CaseSet open = measured_;
    while (shifts.size() < kMostShifts) {
      const std::optional<Shift> wide = Best(open, 0);
      if (!wide) break;
      shifts.push_back(*wide);
      // An average must not hide a part that is far worse.
      if (const std::optional<Shift> part = Best(wide->cases, wide->mean)) shifts.push_back(*part);
      open = open.Without(wide->cases);
    }
    return shifts;
  }

 private:
  // Of the slices that surely moved, the one that explains the most of how `open` differs from `level`.
  std::optional<Shift> Best(const CaseSet& open, double level) {
    std::optional<Shift> best;
    double best_score = 0;
    for (const Slice& slice : slices_) {
      const Sums sums = Add(slice, open);
      if (sums.count < (level == 0 ? model_.fewest : 2 * model_.fewest)) continue;
      const double mean = sums.Mean();
      if (std::abs(mean) < std::max(sums.leasts / sums.count, model_.shared)) continue;
      // A slice that mostly lies outside `open` would be a misleading name for the rest.
      const double share = sums.count / static_cast<double>(slice.members.CountShared(measured_));
      if (share < (level == 0 ? 0.6 : 1)) continue;
      const double explained = sums.count * (mean - level) * (mean - level);
      const double score = explained * share / std::pow(kConditionCost, slice.conditions);
      if (score <= best_score) continue;
      const double margin = Margin(sums);
      if (std::abs(mean) - margin <= (mean * level > 0 ? kStandsOut * std::abs(level) : 0)) continue;
      best = Shift{&slice, slice.members & open, mean, margin};
      best_score = score;
    }
    return best;
  }

  Sums Add(const Slice& slice, const CaseSet& open) const {
    Sums sums;
    slice.members.ForShared(open, [&](size_t i) {
      const Move& move = *moves_[i];
      sums.count += 1;
      sums.sizes += move.size;
      sums.squares += move.size * move.size;
      sums.variances += move.noise * move.noise;
      sums.leasts += move.least;
    });
    return sums;
  }

  // Half the width of a t interval with Bonferroni's correction. The expected noise is pooled with the scatter, so that
  // a few cases which agree by luck prove nothing, and a few which moved far do.
  double Margin(const Sums& sums) {
    const double freedom = sums.count - 1 + model_.trust;
    const double scatter = std::max(sums.squares - sums.sizes * sums.Mean(), 0.0);
    const double variance = (scatter + model_.trust * sums.variances / sums.count) / freedom;
    const auto [critical, added] = critical_.try_emplace(freedom);
    if (added) critical->second = CriticalT(freedom, model_.chance / static_cast<double>(slices_.size()));
    return critical->second * std::sqrt(variance / sums.count) + model_.shared;
  }

  const std::vector<Slice>& slices_;
  const std::vector<std::optional<Move>>& moves_;
  const NoiseModel& model_;
  CaseSet measured_;
  std::map<double, double> critical_;  // By degrees of freedom.
};

// The slice that fits the marked cases best, of those that hold at least `least` of them.
const Slice* BestFit(const std::vector<Slice>& slices, const CaseSet& marked, int64_t least) {
  const Slice* best = nullptr;
  double best_score = 0;
  for (const Slice& slice : slices) {
    const int64_t hits = slice.members.CountShared(marked);
    if (hits < least) continue;
    const double score = static_cast<double>(hits * hits) / static_cast<double>(slice.members.Count()) /
                         std::pow(kCoverConditionCost, slice.conditions);
    if (score > best_score) {
      best = &slice;
      best_score = score;
    }
  }
  return best;
}

}  // namespace

std::vector<Shift> FindShifts(const std::vector<Slice>& slices, const std::vector<std::optional<Move>>& moves,
                              const NoiseModel& model) {
  return Search(slices, moves, model).Run();
}

std::vector<std::pair<const Slice*, CaseSet>> Cover(const std::vector<Slice>& slices, CaseSet marked) {
  std::vector<std::pair<const Slice*, CaseSet>> cover;
  while (const int64_t count = marked.Count()) {
    const Slice *whole = BestFit(slices, marked, count), *part = BestFit(slices, marked, 1);
    const bool dense = 3 * count >= whole->members.Count();
    // Cases that are scattered all over are one change, and not many small ones.
    const bool scattered = 3 * part->members.CountShared(marked) < count;
    const Slice* slice = dense || scattered || cover.size() + 1 == kMostCovers ? whole : part;
    cover.emplace_back(slice, marked & slice->members);
    marked = marked.Without(slice->members);
  }
  return cover;
}

}  // namespace attnfuzz
