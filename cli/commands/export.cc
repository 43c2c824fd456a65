// attnfuzz export: cases as files, with their answer and budget, for a kernel that runs elsewhere.
#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "base/json_text.h"
#include "base/paths.h"
#include "base/words.h"
#include "cases/recipe/case_text.h"
#include "cases/recipe/footprint.h"
#include "cases/values/expand.h"
#include "cli/flags/case_source.h"
#include "cli/flags/kernel_flags.h"
#include "cli/output/text.h"
#include "cli/recorded.h"
#include "recordings/cann.h"
#include "recordings/numpy.h"
#include "recordings/recording.h"
#include "recordings/safetensors.h"

namespace attnfuzz {
namespace {

struct Flags {
  std::string source, format = "safetensors", path;
  KernelFlags oracle;

  bool IsCann() const { return format == "cann"; }
  bool IsFolder() const { return format != "safetensors"; }
};

struct Exports {
  std::vector<std::pair<Case, fs::path>> targets;
  std::map<std::string, int64_t> skipped;  // By reason.
};

void Write(const Case& c, const fs::path& path, const Flags& flags, const Settings& settings) {
  std::error_code error;
  if (const fs::path folder = flags.IsFolder() ? path : path.parent_path(); !folder.empty())
    fs::create_directories(folder, error);
  if (error) throw InputError("cannot write {}: {}", path.string(), error.message());
  const Call call = Expand(c);
  const Answer answer = AnswerOf(call.attention, settings);
  if (flags.IsCann()) return WriteCannFolder(path, c, call.attention, answer.exact);
  Arrays arrays = ToArrays(c, call);
  AddAnswer(call, answer, arrays);
  if (settings.allow) arrays.metadata["allow"] = Join(AllowanceNames(settings.allow), ",");
  (flags.IsFolder() ? WriteNpyFolder : WriteSafetensors)(path, arrays);
}

std::optional<std::string> Obstacle(const Case& c, const Flags& flags, const Settings& settings) {
  if (!settings.only.Contains(c)) return "outside --only";
  if (c.storage.invalid != Invalid::kNone) return "an invalid call has no answer";
  if (c.batch == 0) return "a batch of 0 has nothing to record";
  return flags.IsCann() ? CannObstacle(c) : std::nullopt;
}

void CheckFree(const fs::path& path, const Flags& flags) {
  std::error_code error;  // Writing reports what is wrong with a path that cannot be examined.
  if (!fs::exists(path, error) || (flags.IsFolder() && fs::is_directory(path, error) && fs::is_empty(path, error)))
    return;
  throw InputError("{} exists; remove it, or choose another path with -o", path.string());
}

Exports ListExports(const std::vector<Case>& cases, const Flags& flags, const Settings& settings) {
  Exports exports;
  std::set<uint64_t> seen;
  for (const Case& c : cases) {
    if (!seen.insert(CaseId(c)).second) continue;
    if (const auto reason = Obstacle(c, flags, settings)) {
      ++exports.skipped[*reason];
      continue;
    }
    CheckMemory(c, Answered::kExported);
    fs::path path = flags.path;
    if (cases.size() > 1 || (!flags.IsFolder() && flags.path.ends_with('/')))
      path /= IdText(CaseId(c)) + (flags.IsFolder() ? "" : ".safetensors");
    CheckFree(path, flags);
    exports.targets.emplace_back(c, path);
  }
  return exports;
}

std::string SkippedText(const Exports& exports) {
  std::vector<std::string> reasons;
  for (const auto& [reason, count] : exports.skipped) reasons.push_back(fmt::format("{} skipped: {}", count, reason));
  return Join(reasons, "; ");
}

ExitCode Run(const Flags& flags, const Context& context) {
  if (flags.format != "safetensors" && flags.format != "npy" && !flags.IsCann())
    throw InputError("--format is safetensors, npy or cann, not '{}'", flags.format);
  if (flags.path.empty()) throw InputError("name the file or folder to write with -o");
  Settings settings = flags.oracle.Parsed();
  const NamedCases named = FindCases(flags.source, context.db);
  SettingTexts stored = named.settings.empty() ? SettingTexts{} : Settings::ParseStored(named.settings);
  for (const std::string& names : stored["allow"]) settings.allow |= ParseAllowances(names);
  const Exports exports = ListExports(named.cases, flags, settings);
  if (exports.targets.empty()) throw InputError("no case can be exported. {}", SkippedText(exports));
  json files = json::array();
  for (const auto& [c, path] : exports.targets) {
    Write(c, path, flags, settings);
    files.push_back({{"file", path.string()}, {"case_id", IdText(CaseId(c))}, {"case", CaseJson(c)}});
    if (flags.IsCann()) files.back()["args"] = CannArgsOf(c).Text();
    if (!context.json)
      fmt::print("{}  {}\n", path.string(), flags.IsCann() ? CannArgsOf(c).Text() : Printable(Describe(c)));
  }
  if (context.json) {
    PrintJson({{"files", files}, {"skipped", exports.skipped}});
  } else if (exports.targets.size() > 1 || !exports.skipped.empty()) {
    fmt::print("{} written{}{}\n", exports.targets.size(), exports.skipped.empty() ? "" : "; ", SkippedText(exports));
  }
  return kExitClean;
}

}  // namespace

Action DefineExport(Command& command) {
  auto& flags = command.Make<Flags>();
  command.Positional("ID|CASE|SUITE", flags.source, Command::kRequired,
                     "A stored id, a case, a file of cases, a suite or a recording");
  command.Option("--format", flags.format, "F", "safetensors (the default), npy or cann");
  command.Option("-o,--output", flags.path, "PATH", "The recording to write, or a folder for several");
  flags.oracle.DefineOnly(command, {"allow", "only", "oracle"});
  command.Examples({"attnfuzz export paged --format cann -o paged-data/"});
  return [&](const Context& context) {
    flags.format = Lowercase(flags.format);
    return Run(flags, context);
  };
}

}  // namespace attnfuzz
