#include "cluster/array.h"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/errors.h"
#include "base/words.h"
#include "triage/minimizer.h"

namespace attnfuzz {

json Array::Json() const {
  json kernels = json::array();
  for (const Settings& settings : plan.kernels)
    kernels.push_back({{"kernel", settings.kernel}, {"settings", json::parse(settings.Stored())}});
  return {{"tasks", tasks},
          {"save_seconds", save_seconds},
          {"database", plan.database},
          {"seconds", plan.seconds ? json(*plan.seconds) : json()},
          {"runs", plan.runs ? json(*plan.runs) : json()},
          {"jobs", plan.jobs},
          {"task_bytes", plan.room.shipped_bytes.value()},
          {"seed", plan.seed},
          {"effort", plan.effort},
          {"first", plan.first},
          {"feedback", feedback},
          {"kernels", kernels}};
}

Array Array::Read(const std::string& folder) {
  Array array{.folder = fs::absolute(folder)};
  if (std::error_code error; !fs::exists(array.PlanFile(), error))
    throw InputError("{} is not a folder that `attnfuzz slurm` made: it has no array.json", folder);
  try {
    const json object = json::parse(ReadTextFile(array.PlanFile()));
    array.tasks = object.at("tasks");
    array.save_seconds = object.at("save_seconds");
    array.feedback = object.at("feedback");
    RunPlan& plan = array.plan;
    plan.command = "fuzz";
    plan.search = true;
    plan.database = object.at("database");
    plan.jobs = object.at("jobs");
    plan.seed = object.at("seed");
    plan.effort = object.at("effort");
    plan.first = object.at("first");
    if (!object.at("seconds").is_null()) plan.seconds = object["seconds"].get<double>();
    if (!object.at("runs").is_null()) plan.runs = object["runs"].get<int64_t>();
    if (object.contains("task_bytes")) plan.room.shipped_bytes = object["task_bytes"].get<int64_t>();
    if (!array.feedback.empty()) plan.feedback = Feedback::Parse(array.feedback);
    for (const json& kernel : object.at("kernels"))
      plan.kernels.push_back(Settings::Parse(kernel.at("kernel"), kernel.at("settings").get<SettingTexts>()));
  } catch (const json::exception& error) {
    throw InputError("{} is damaged: {}", array.PlanFile().string(), error.what());
  }
  return array;
}

fs::path Array::TaskLog(int64_t task) const { return folder / "logs" / fmt::format("task-{}.log", task); }

std::vector<std::string> Array::Parts(int64_t task) const {
  std::vector<std::string> parts;
  std::error_code error;
  for (fs::recursive_directory_iterator file(TaskFolder(task), error), end; !error && file != end;
       file.increment(error)) {
    if (file->path().extension() == ".db") parts.push_back(file->path());
  }
  if (error && error != std::errc::no_such_file_or_directory)
    throw InputError("cannot read {}: {}", TaskFolder(task).string(), error.message());
  std::ranges::sort(parts);  // Their numbers have leading zeros.
  return parts;
}

void TaskProgress::Add(const Connection& database, int64_t run) {
  Statement row = database.Query(R"(
      SELECT status, updated - started, coalesce(sum(cases), 0), coalesce(max(cases), 0) FROM _run
      LEFT JOIN (SELECT sum(count) AS cases FROM _entry JOIN _total ON entry = id WHERE run = ?1 GROUP BY id)
      WHERE number = ?1)",
                                 run);
  row.Next();
  ++attempts;
  status = row.Text(0);
  seconds += row.Real(1);
  cases += row.Int(2);
  drawn += row.Int(3);
}

bool IsSimplerCase(const Case& a, const Case& b) { return Simpler(a, b); }

}  // namespace attnfuzz
