#include "harness/provenance.h"

#include <fmt/format.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <fstream>
#include <iterator>

#include "base/errors.h"
#include "base/paths.h"
#include "base/words.h"
#include "harness/git.h"

namespace attnfuzz {
namespace {

std::optional<Commit> HeadOf(const std::string& folder, const std::string& file) {
  const auto top = Git(folder, {"rev-parse", "--show-toplevel"});
  const auto head = top ? Git(folder, {"log", "-1", "--no-show-signature", "--format=%H%n%s"}) : std::nullopt;
  if (!head) return std::nullopt;
  const size_t end = std::min(head->find('\n'), head->size());
  const bool changed = !Git(*top, {"status", "--porcelain", "--untracked-files=no"}).value_or("").empty();
  const bool untracked =
      file.ends_with(".py") && !Git(folder, {"ls-files", "--others", "--", file}).value_or("").empty();
  return Commit{head->substr(0, end) + (changed || untracked ? "-dirty" : ""), *top,
                std::string(Trim(head->substr(end)))};
}

}  // namespace

Commit CommitOf(const Settings& settings, const Descriptor& descriptor) {
  std::optional<Commit> head;
  if (!settings.repo.empty()) {
    if (!FindProgram("git")) throw InputError("--repo needs git, which is not in PATH");
    head = HeadOf(settings.repo, "");
    if (!head && !GitRefusals().empty()) throw InputError("--repo {}: {}", settings.repo, *GitRefusals().begin());
    if (!head) throw InputError("--repo {} is not a git repository with a commit", settings.repo);
  } else if (descriptor.version.empty() && !descriptor.file.empty()) {
    head = HeadOf(fs::path(descriptor.file).parent_path(), descriptor.file);
  }
  std::ifstream file(descriptor.file, std::ios::binary);
  const std::string bytes(std::istreambuf_iterator<char>(file), {});
  const uint64_t file_hash = HashBytes(bytes.data(), bytes.size());

  Commit commit{fmt::format("file-{:012x}", file_hash >> 16)};
  if (descriptor.file.starts_with(ResourceFolder().string())) commit.id = ProgramVersion();
  if (!descriptor.version.empty()) commit.id = descriptor.version;
  if (head) commit = *head;
  if (!settings.commit.empty()) commit = {settings.commit, commit.repo};

  std::string code = descriptor.sources + descriptor.version + (head ? head->id : "");
  if (head && head->id.ends_with("-dirty")) code += Git(head->repo, {"diff-index", "--patch", "HEAD"}).value_or("");
  for (const auto& [library, version] : descriptor.versions) code += library + version;
  commit.code = fmt::format("{:016x}", HashBytes(code.data(), code.size(), file_hash));
  return commit;
}

std::string MachineKind() {
  std::string model = "unknown processor";
  std::ifstream cpus("/proc/cpuinfo");
  for (std::string line; std::getline(cpus, line);) {
    if (!line.starts_with("model name") && !line.starts_with("CPU part")) continue;
    model = Trim(line.substr(line.find(':') + 1));
    break;
  }
  utsname system{};
  uname(&system);
  return fmt::format("{}, {}, {} cores", model, system.machine, sysconf(_SC_NPROCESSORS_ONLN));
}

std::string_view ProgramVersion() { return ATTNFUZZ_VERSION; }

}  // namespace attnfuzz
