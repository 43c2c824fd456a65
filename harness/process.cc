#include "harness/process.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <poll.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <boost/algorithm/string/replace.hpp>
#include <charconv>
#include <csignal>
#include <cstring>
#include <fstream>
#include <set>

#include "base/errors.h"
#include "base/paths.h"
#include "base/words.h"
#include "harness/interrupt.h"

namespace attnfuzz {
namespace {

bool owns_descendants = false, yields_on_waking = false;
std::set<pid_t> accounted;  // The children that are no strays.

bool SetPolicy(int policy) {
  const sched_param unused{};
  return sched_setscheduler(0, policy, &unused) == 0;
}

[[noreturn]] void Execute(const Launch& launch, int failure) {
  if (yields_on_waking) SetPolicy(SCHED_OTHER);
  setpgid(0, 0);
  if (launch.adopts_orphans) AdoptOrphans();
  constexpr int kClear = 100;  // Above every descriptor that a child is given.
  failure = fcntl(failure, F_DUPFD_CLOEXEC, kClear);
  std::map<int, int> files = launch.files;
  files.emplace(STDIN_FILENO, open("/dev/null", O_RDONLY | O_CLOEXEC));
  for (auto& [theirs, ours] : files) ours = fcntl(ours, F_DUPFD_CLOEXEC, kClear);
  for (const auto& [theirs, ours] : files) dup2(ours, theirs);
  for (const auto& [name, value] : launch.environment) setenv(name.c_str(), value.c_str(), 1);
  const rlimit no_core = {0, 0};
  setrlimit(RLIMIT_CORE, &no_core);
  std::vector<char*> arguments;
  for (const std::string& argument : launch.arguments) arguments.push_back(const_cast<char*>(argument.c_str()));
  arguments.push_back(nullptr);
  if (launch.folder.empty() || chdir(launch.folder.c_str()) == 0) execvp(arguments[0], arguments.data());
  const int error = errno;
  _exit(write(failure, &error, sizeof error) < 0 ? 126 : 127);
}

}  // namespace

FileDescriptor::~FileDescriptor() {
  if (fd_ >= 0) close(fd_);
}

SharedCounters::SharedCounters(size_t count) {
  void* memory =
      mmap(nullptr, count * sizeof(std::atomic<int64_t>), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) throw std::bad_alloc();
  counters_ = {static_cast<std::atomic<int64_t>*>(memory), count};
}

SharedCounters::~SharedCounters() { munmap(counters_.data(), counters_.size_bytes()); }

std::pair<FileDescriptor, FileDescriptor> SocketPair() {
  int ends[2];
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0)
    throw InternalError("cannot make a socket: {}", std::strerror(errno));
  return {FileDescriptor(ends[0]), FileDescriptor(ends[1])};
}

std::pair<FileDescriptor, FileDescriptor> Pipe() {
  int ends[2];
  if (pipe2(ends, O_CLOEXEC) != 0) throw InternalError("cannot make a pipe: {}", std::strerror(errno));
  fcntl(ends[0], F_SETFL, O_NONBLOCK);
  return {FileDescriptor(ends[0]), FileDescriptor(ends[1])};
}

void AdoptOrphans() { prctl(PR_SET_CHILD_SUBREAPER, 1); }

void YieldOnWaking() { yields_on_waking = sched_getscheduler(0) == SCHED_OTHER && SetPolicy(SCHED_BATCH); }

std::vector<pid_t> ChildrenOf(pid_t parent) {
  std::vector<pid_t> children;
  std::error_code gone;
  for (fs::directory_iterator task(fmt::format("/proc/{}/task", parent), gone), end; task != end;
       task.increment(gone)) {
    std::ifstream list(task->path() / "children");
    for (pid_t child = 0; list >> child;) children.push_back(child);
  }
  return children;
}

void OwnDescendants() {
  const std::vector<pid_t> children = ChildrenOf(getpid());  // A shell that execs us leaves us its own, as in >(tee).
  accounted = {children.begin(), children.end()};
  owns_descendants = true;
  AdoptOrphans();
}

void KillStrays(const std::vector<pid_t>& spared) {
  while (owns_descendants) {
    std::vector<pid_t> strays = ChildrenOf(getpid());
    // No kernel runs in our own group, but the orphans of those earlier children do.
    std::erase_if(strays, [&](pid_t child) {
      return accounted.contains(child) || std::ranges::count(spared, child) > 0 || getpgid(child) == getpgrp() ||
             kill(child, SIGKILL) != 0;
    });
    if (strays.empty()) return;
    for (const pid_t stray : strays) waitpid(stray, nullptr, 0);
  }
}

// It runs in a signal handler, so it allocates nothing. Each child that it reaps hands its own children to this
// process.
void DieWithDescendants() {
  char path[64] = {};
  constexpr std::string_view kStart = "/proc/self/task/", kEnd = "/children";
  char* end = std::to_chars(std::ranges::copy(kStart, path).out, std::end(path), getpid()).ptr;
  std::ranges::copy(kEnd, end);
  for (bool any = true; std::exchange(any, false);) {
    char list[4096];
    const FileDescriptor file(open(path, O_RDONLY | O_CLOEXEC));
    const ssize_t size = read(file.get(), list, sizeof list);
    pid_t child = 0;
    for (ssize_t n = 0; n < size; ++n) {
      if (list[n] != ' ') {
        child = 10 * child + (list[n] - '0');
      } else if (const pid_t whole = std::exchange(child, 0); whole > 0 && kill(whole, SIGKILL) == 0) {
        any |= waitpid(whole, nullptr, 0) == whole;
      }
    }
  }
  _exit(1);
}

void TakeDescendantsAlong() {
  setpgid(0, 0);  // Or a SIGKILL to the parent's group would leave nobody to do it.
  std::signal(SIGRTMIN, [](int) { DieWithDescendants(); });
  prctl(PR_SET_PDEATHSIG, SIGRTMIN);
}

pid_t ForkBoundChild() {
  std::fflush(nullptr);
  const pid_t parent = getpid(), pid = fork();
  if (pid < 0) throw InternalError("cannot start a process: {}", std::strerror(errno));
  if (pid == 0 && (prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || getppid() != parent)) _exit(1);
  return pid;
}

Process::Process(const Launch& launch) {
  auto [ours, theirs] = SocketPair();  // Closes on a successful exec, or carries errno.
  pid_ = ForkBoundChild();
  if (pid_ == 0) Execute(launch, theirs.get());
  theirs = FileDescriptor();
  int error = 0;
  if (read(ours.get(), &error, sizeof error) == sizeof error) {
    waitpid(pid_, nullptr, 0);
    throw InputError("cannot run {}: {}", launch.arguments[0], std::strerror(error));
  }
  accounted.insert(pid_);
}

Process::Process(pid_t orphan) : pid_(orphan) { accounted.insert(pid_); }

Process::~Process() {
  kill(-pid_, SIGKILL);
  if (!status_) {
    kill(pid_, SIGKILL);  // It may have left its group.
    waitpid(pid_, nullptr, 0);
  }
  while (waitpid(-pid_, nullptr, 0) > 0) {  // Those of its children that have become ours.
  }
  accounted.erase(pid_);
  KillStrays();
}

std::optional<int> Process::Poll() {
  if (int status = 0; !status_ && waitpid(pid_, &status, WNOHANG) == pid_) status_ = status;
  return status_;
}

std::string DescribeExit(int wait_status) {
  if (WIFSIGNALED(wait_status))
    return fmt::format("signal {} ({})", WTERMSIG(wait_status), strsignal(WTERMSIG(wait_status)));
  return fmt::format("exit code {}", WEXITSTATUS(wait_status));
}

std::string EnvironmentOr(const char* name, const std::string& fallback) {
  const char* value = std::getenv(name);
  return value != nullptr && *value != '\0' ? value : fallback;
}

std::string MakeTemporaryFolder(const std::string& parent, std::string_view prefix) {
  std::string name = fs::absolute(parent) / fmt::format("{}XXXXXX", prefix);
  if (mkdtemp(name.data()) != nullptr) return name;
  throw InputError("cannot make a folder in {}: {}; set TMPDIR", parent, std::strerror(errno));
}

std::optional<std::string> FindProgram(const std::string& name, const std::string& fallback) {
  const char* given = std::getenv("PATH");
  const std::string folders = given != nullptr ? given : "/bin:/usr/bin";  // As in execvp.
  for (const std::string& folder : Split(folders + ":" + fallback, ":")) {
    const fs::path path = fs::absolute(folder) / name;
    if (access(path.c_str(), X_OK) == 0 && fs::is_regular_file(path)) return path;
  }
  return std::nullopt;
}

Finished RunProgram(Launch launch) {
  auto [output, their_output] = SocketPair();
  auto [errors, their_errors] = SocketPair();
  launch.files.insert({{STDOUT_FILENO, their_output.get()}, {STDERR_FILENO, their_errors.get()}});
  Process process(launch);
  their_output = FileDescriptor();
  their_errors = FileDescriptor();

  Finished finished;
  pollfd streams[] = {{output.get(), POLLIN}, {errors.get(), POLLIN}};
  while (true) {
    if (WasInterrupted()) throw Interrupted();
    const bool ended = process.Poll().has_value(), open = streams[0].fd >= 0 || streams[1].fd >= 0;
    if (poll(streams, 2, ended ? 0 : open ? 50 : 1) <= 0) {
      if (ended) break;
      continue;
    }
    for (int n = 0; n < 2; ++n) {
      char block[1 << 14];
      const ssize_t count = streams[n].revents != 0 ? read(streams[n].fd, block, sizeof block) : -1;
      if (count > 0) (n == 0 ? finished.output : finished.errors).append(block, count);
      if (count == 0) streams[n].fd = -1;
    }
  }
  finished.ok = process.Poll() == 0;
  return finished;
}

std::string ShellQuote(const std::string& text) {
  const auto is_plain = [](unsigned char letter) {
    return std::isalnum(letter) != 0 || std::strchr("_-./:=,%+@", letter) != nullptr;
  };
  if (!text.empty() && std::ranges::all_of(text, is_plain)) return text;
  return "'" + boost::replace_all_copy(text, "'", R"('\'')") + "'";
}

}  // namespace attnfuzz
