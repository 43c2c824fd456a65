#include "history/bisect/bisect.h"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "base/paths.h"
#include "base/words.h"
#include "harness/entry.h"
#include "harness/interrupt.h"
#include "harness/provenance.h"
#include "history/bisect/checkout.h"
#include "history/bisect/relocation.h"
#include "history/bisect/workspace.h"
#include "history/drift/ancestry.h"

namespace attnfuzz {
namespace {

struct Range {
  fs::path repository;
  std::string good, bad;
};

std::string ResolveCommit(const fs::path& repository, const std::string& name, std::string_view flag) {
  const Finished found =
      RunGit(repository, {"rev-parse", "--verify", "--quiet", "--end-of-options", name + "^{commit}"});
  if (found.ok && !name.starts_with('^')) return std::string(Trim(found.output));
  throw InputError(
      "{} '{}' is no commit of {}; `git log --oneline` lists them, and a shallow clone needs "
      "`git fetch --unshallow`",
      flag, name, repository.string());
}

Range ResolveRange(const BisectPlan& plan) {
  const fs::path repository = RepositoryOf(plan.settings);
  const Range range{repository, ResolveCommit(repository, plan.good, "--good"),
                    ResolveCommit(repository, plan.bad, "--bad")};
  const auto precedes = [&](const std::string& a, const std::string& b) {
    return RunGit(repository, {"merge-base", "--is-ancestor", a, b}).ok;
  };
  if (range.good == range.bad) throw InputError("--good and --bad are the same commit; name an older one as --good");
  if (precedes(range.good, range.bad)) return range;
  throw InputError("--good {} is not an ancestor of --bad {}; {}", plan.good, plan.bad,
                   precedes(range.bad, range.good) ? "swap them"
                                                   : fmt::format("try the commit of `git merge-base {} {}` as --good",
                                                                 ShellQuote(plan.good), ShellQuote(plan.bad)));
}

class Bisection {
 public:
  explicit Bisection(const BisectPlan& plan)
      : plan_(plan),
        range_(ResolveRange(plan)),
        relocation_(plan.settings, range_.repository, workspace_.tree()),
        database_(plan.database, Database::kCreate) {}

  Blame Run() {
    for (const auto& criterion : plan_.criteria) {
      if (TestEnd(range_.good, Place::kGoodEnd, *criterion).mark == Assessment::kBad) {
        throw InputError("--good {} is bad too ({}); name an older commit as --good", plan_.good,
                         steps_.back().assessment.detail);
      }
      const Assessment bad = TestEnd(range_.bad, Place::kBadEnd, *criterion);
      if (bad.mark == Assessment::kBad) return {Search(*criterion), bad.detail, steps_};
    }
    throw InputError(
        "--bad {} is as good as --good {}; {}. Code that the kernel imports or links from outside the tree is the same "
        "at every commit",
        plan_.bad, plan_.good, plan_.criteria.back()->Advice());
  }

 private:
  Revision RevisionOf(const std::string& id) const {
    return {id, GitOutput(range_.repository, {"log", "-1", "--no-show-signature", "--format=%s", id, "--"})};
  }

  // Checks out, builds and loads a commit. Where that fails, the step's detail says why.
  std::unique_ptr<Kernel> Load(BisectStep& step) {
    const fs::path tree = workspace_.tree();
    std::error_code missing;
    if (!loaded_.empty()) fs::remove(loaded_, missing);  // A build that makes nothing must not leave the last kernel.
    std::string& detail = step.assessment.detail;
    for (const std::string& problem : CheckOut(range_.repository, step.commit.id, tree, plan_.incremental))
      detail += problem + "; ";
    if (!plan_.build.empty()) {
      step.log = workspace_.folder() / (ShortCommit(step.commit.id) + ".log");
      if (const auto failure = workspace_.Build(plan_.build, step.log)) {
        detail += fmt::format("the build ended with {}, see {}", *failure, step.log);
        return nullptr;
      }
    }
    fs::create_directories(relocation_.settings().folder, missing);
    std::unique_ptr<Kernel> kernel;
    try {
      kernel = std::make_unique<Kernel>(relocation_.settings());
    } catch (const InputError& error) {
      detail += fmt::format("it does not load: {}", error.what());
      return nullptr;
    }
    relocation_.CheckOrigin(*kernel);
    loaded_ = kernel->descriptor().file;
    return kernel;
  }

  // As the user would have logged it from their own checkout, which outlasts the tree.
  EntryInfo EntryFor(const Revision& commit, const Kernel* kernel) const {
    EntryInfo entry = kernel != nullptr ? EntryOf(*kernel) : EntryInfo();
    entry.kernel = plan_.settings.kernel;
    entry.settings = plan_.settings.Stored();
    entry.commit_id = commit.id;
    entry.subject = commit.subject;
    entry.repo = range_.repository;
    return entry;
  }

  Assessment Test(const std::string& id, Place place, Criterion& criterion) {
    BisectStep step{.commit = RevisionOf(id)};
    const std::unique_ptr<Kernel> kernel = Load(step);
    RunWriter run(database_, {.command = "bisect", .machine = MachineKind(), .version = std::string(ProgramVersion())},
                  {EntryFor(step.commit, kernel.get())});
    try {
      if (kernel) {
        const std::string problems = step.assessment.detail;
        step.assessment = criterion.Assess(place, *kernel, database_, run);
        step.assessment.detail.insert(0, problems);
      }
    } catch (const Interrupted&) {
      run.Flush("interrupted");
      throw;
    }
    run.SetCovered(0, DumpJson({{"bisect", Name(step.assessment.mark)}, {"detail", step.assessment.detail}}));
    run.Flush(kernel ? "finished" : "failed");
    step.run = run.id();
    plan_.on_step(steps_.emplace_back(step));
    return step.assessment;
  }

  Assessment TestEnd(const std::string& id, Place place, Criterion& criterion) {
    Assessment assessment = Test(id, place, criterion);
    if (assessment.mark != Assessment::kSkip) return assessment;
    throw InputError("{} cannot be tested: {}\nName another commit, or {}. The tree holds only what is committed",
                     place == Place::kGoodEnd ? "--good " + plan_.good : "--bad " + plan_.bad, assessment.detail,
                     plan_.build.empty() ? "give --build if the kernel must be built" : "check --build");
  }

  // Git picks the commits. Its messages differ by version and language, so the end is read from the graph instead.
  std::vector<Revision> Search(Criterion& criterion) {
    const fs::path tree = workspace_.tree();
    std::vector<std::string> list = {"rev-list", "--topo-order", "refs/bisect/bad", "^" + range_.good};
    std::set<std::string> tested = {range_.bad};
    Finished last = RunGit(tree, {"bisect", "start", "--no-checkout", range_.bad, range_.good, "--"});
    while (true) {
      const std::vector<std::string> left = Split(GitOutput(tree, list), "\n");
      if (std::ranges::all_of(left, [&](const std::string& id) { return tested.contains(id); })) {
        std::vector<Revision> candidates(left.size());
        std::ranges::transform(left, candidates.begin(), [&](const std::string& id) { return RevisionOf(id); });
        return candidates;
      }
      const std::string next = GitOutput(tree, {"rev-parse", "BISECT_HEAD"});
      if (!tested.insert(next).second) throw InternalError("git bisect is stuck: {}", Trim(last.errors));
      const Assessment::Mark mark = Test(next, Place::kBetween, criterion).mark;
      if (mark == Assessment::kGood) list.push_back("^" + next);
      last = RunGit(tree, {"bisect", Name(mark), next});
    }
  }

  const BisectPlan& plan_;
  Range range_;
  Workspace workspace_;
  Relocation relocation_;
  Database database_;
  fs::path loaded_;
  std::vector<BisectStep> steps_;
};

}  // namespace

std::string Name(Assessment::Mark mark) {
  return mark == Assessment::kGood ? "good" : mark == Assessment::kBad ? "bad" : "skip";
}

Blame Bisect(const BisectPlan& plan) { return Bisection(plan).Run(); }

}  // namespace attnfuzz
