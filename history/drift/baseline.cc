#include "history/drift/baseline.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <nlohmann/json.hpp>
#include <sstream>

#include "base/json_text.h"
#include "base/words.h"
#include "cases/recipe/case_text.h"
#include "recordings/disk.h"

namespace attnfuzz {
namespace {

constexpr std::string_view kMagic = "attnfuzz-baseline";
// The second has an rms and a bias for each gradient, after the hash of a case that has any. A file without such a case
// stays in the first.
constexpr std::string_view kForwardVersion = "1", kVersion = "2";
constexpr size_t kForwardWords = 6;

bool HasGradients(const Sample& sample) {
  const auto has_figures = [&](const Output& output) { return std::isfinite(sample.outcome->figures[output.id].rms); };
  return sample.outcome && std::ranges::any_of(kGradients, has_figures);
}

std::string FigureText(double value) { return std::isfinite(value) ? fmt::format("{:.6g}", value) : "-"; }

double ParseFigure(const std::string& word) {
  const std::optional<double> number = word == "-" ? kNoFigure : ParseNumber(word);
  if (!number) throw InputError("'{}' is not a number", word);
  return *number;
}

uint64_t ParseId(const std::string& word) {
  uint64_t id = 0;
  const char* end = word.data() + word.size();
  if (word.size() != 16 || std::from_chars(word.data(), end, id, 16).ptr != end)
    throw InputError("'{}' is not 16 hex digits", word);
  return id;
}

std::string Section(const Snapshot& snapshot) {
  const Entry& entry = snapshot.entry;
  const json head = {{"kernel", entry.name},
                     {"commit_id", entry.info.commit_id},
                     {"command", entry.command},
                     {"machine", entry.machine},
                     {"device", entry.info.device},
                     {"threads", entry.info.threads},
                     {"allow", entry.info.allow},
                     {"versions", json::parse(entry.info.versions, nullptr, false)},
                     {"cases", snapshot.samples.size()}};
  std::string text = "\n" + DumpJson(head) + "\n";
  for (const auto& [id, sample] : snapshot.samples) {
    if (const std::optional<Outcome>& outcome = sample.outcome) {
      text += fmt::format("{} {} {} {} {} {}", IdText(id), Name(outcome->verdict),
                          FigureText(outcome->figures[kOut].rms), FigureText(outcome->figures[kOut].bias),
                          FigureText(outcome->figures[kLse].max_error), IdText(outcome->output_hash));
      for (const Output& output : HasGradients(sample) ? kGradients : std::span<const Output>())
        text += fmt::format(" {} {}", FigureText(outcome->figures[output.id].rms),
                            FigureText(outcome->figures[output.id].bias));
      text += "\n";
    }
    if (sample.repetitions.empty()) continue;
    text += IdText(id) + " time";
    for (const Repetition& r : sample.repetitions) text += fmt::format(" {:.6g} {:.6g}", r.ns, r.calibration_ns);
    text += "\n";
  }
  return text;
}

Entry ParseHead(const json& head) {
  return {.command = head.at("command"),
          .status = "finished",
          .machine = head.at("machine"),
          .info = {.kernel = head.at("kernel"),
                   .commit_id = head.at("commit_id"),
                   .device = head.at("device"),
                   .threads = head.at("threads"),
                   .allow = head.at("allow"),
                   .versions = head.at("versions").dump()},
          .name = head.at("kernel")};
}

void ParseRow(const std::vector<std::string>& words, Snapshot& snapshot) {
  Sample& sample = snapshot.samples[ParseId(words[0])];
  if (words.size() >= 4 && words.size() % 2 == 0 && words[1] == "time") {
    for (size_t i = 2; i < words.size(); i += 2) {
      const Repetition& r =
          sample.repetitions.emplace_back(Repetition{ParseFigure(words[i]), ParseFigure(words[i + 1])});
      if (!(r.ns > 0 && r.calibration_ns > 0)) throw InputError("a time must be positive");
    }
    snapshot.entry.has_timings = true;
    return;
  }
  const bool has_gradients = words.size() == kForwardWords + 2 * kGradients.size();
  const std::optional<Verdict> verdict =
      words.size() == kForwardWords || has_gradients ? ParseVerdict(words[1]) : std::nullopt;
  if (!verdict) throw InputError("expected a case id, a verdict, three figures and a hash");
  Figures figures;
  figures[kOut] = {.rms = ParseFigure(words[2]), .bias = ParseFigure(words[3])};
  figures[kLse].max_error = ParseFigure(words[4]);
  for (size_t n = 0, at = kForwardWords; has_gradients && n < kGradients.size(); ++n, at += 2)
    figures[kGradients[n].id] = {.rms = ParseFigure(words[at]), .bias = ParseFigure(words[at + 1])};
  sample.outcome = Outcome{*verdict, figures, ParseId(words[5])};
  snapshot.entry.has_pinned = true;
}

void CheckFormat(const std::string& path, const std::string& first_line) {
  const std::vector<std::string> words = Split(first_line, " \t\r");
  if (words.size() != 2 || words[0] != kMagic)
    throw InputError("{} is not a baseline; `attnfuzz drift --accept --baseline NEW_FILE` makes one", path);
  if (words[1] != kVersion && words[1] != kForwardVersion) {
    throw InputError(
        "{} has format {}, and this release reads up to {}; upgrade, or delete it and run `attnfuzz drift "
        "--accept --baseline {}`",
        path, words[1], kVersion, path);
  }
}

}  // namespace

std::vector<Snapshot> ReadBaseline(const std::string& path) {
  std::istringstream lines(ReadTextFile(path));
  std::string line;
  std::getline(lines, line);
  CheckFormat(path, line);

  std::vector<Snapshot> snapshots;
  int64_t number = 1;
  size_t promised = 0;
  const auto damaged = [&](std::string_view why) {
    return InputError("{}:{}: {}; restore it, or delete it and run `attnfuzz drift --accept --baseline {}`", path,
                      number, why, path);
  };
  const auto check_count = [&] {
    if (snapshots.empty() || snapshots.back().samples.size() == promised) return;
    throw InputError("the kernel above has {} cases of {}", snapshots.back().samples.size(), promised);
  };
  try {
    while (std::getline(lines, line)) {
      ++number;
      const std::vector<std::string> words = Split(line, " \t\r");
      if (words.empty() || words[0].starts_with('#')) continue;
      if (words[0].starts_with('{')) {
        check_count();
        const json head = ParseJson(line);
        snapshots.push_back({ParseHead(head)});
        promised = head.at("cases");
      } else {
        if (snapshots.empty()) throw InputError("expected a kernel's line of JSON");
        ParseRow(words, snapshots.back());
      }
    }
    check_count();
  } catch (const InputError& error) {
    throw damaged(error.what());
  } catch (const json::exception&) {
    throw damaged("the kernel's line of JSON is malformed or incomplete");
  }
  return snapshots;
}

void WriteBaseline(const std::string& path, std::vector<Snapshot> snapshots) {
  std::ranges::sort(snapshots, {}, [](const Snapshot& snapshot) {
    const Entry& e = snapshot.entry;
    const uint64_t first_case = snapshot.samples.empty() ? 0 : snapshot.samples.begin()->first;
    return std::tuple(e.name, e.has_timings, e.info.device, e.machine, e.info.threads, first_case);
  });
  const bool has_gradients = std::ranges::any_of(snapshots, [](const Snapshot& snapshot) {
    return std::ranges::any_of(snapshot.samples, [](const auto& item) { return HasGradients(item.second); });
  });
  std::string text = fmt::format("{} {}\n# case verdict rms bias lse_error output_hash{}\n", kMagic,
                                 has_gradients ? kVersion : kForwardVersion,
                                 has_gradients ? ", then rms and bias of dq, dk, dv and dsinks" : "");
  for (const Snapshot& snapshot : snapshots) text += Section(snapshot);
  ReplaceTextFile(path, text);
}

}  // namespace attnfuzz
