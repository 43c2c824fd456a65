// Child processes that never outlive their parent.
#pragma once

#include <sys/types.h>

#include <atomic>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

namespace attnfuzz {

class FileDescriptor {
 public:
  explicit FileDescriptor(int fd = -1) : fd_(fd) {}
  FileDescriptor(FileDescriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  FileDescriptor& operator=(FileDescriptor other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~FileDescriptor();

  int get() const { return fd_; }

 private:
  int fd_;
};

// Counters that start at 0, and that forked children share.
class SharedCounters {
 public:
  explicit SharedCounters(size_t count);
  SharedCounters(const SharedCounters&) = delete;
  ~SharedCounters();

  std::span<std::atomic<int64_t>> counters() const { return counters_; }

 private:
  std::span<std::atomic<int64_t>> counters_;
};

// The two ends of a stream socket.
std::pair<FileDescriptor, FileDescriptor> SocketPair();

// The reader, which never blocks, and the writer.
std::pair<FileDescriptor, FileDescriptor> Pipe();

struct Launch {
  std::vector<std::string> arguments;              // The first is looked up in PATH.
  std::string folder;                              // Empty: the current one.
  std::map<std::string, std::string> environment;  // Added to ours.
  std::map<int, int> files;                        // The child's descriptor, and ours that it copies.
  bool adopts_orphans = false;                     // Its daemons stay its children for as long as it lives.
};

// Runs in a process group of its own, which the destructor kills.
class Process {
 public:
  // Standard input is empty. Throws InputError if the program cannot be started.
  explicit Process(const Launch& launch);

  // Takes over an orphan that leads its own group. See AdoptOrphans.
  explicit Process(pid_t orphan);
  Process(const Process&) = delete;
  ~Process();

  pid_t pid() const { return pid_; }

  // The wait status if it has ended.
  std::optional<int> Poll();

 private:
  pid_t pid_ = -1;
  std::optional<int> status_;
};

// From now on, descendants whose parent ends become children of this process.
void AdoptOrphans();

// Makes this process answer for all its descendants, daemons too. It adopts them, and kills those that no Process
// stands for whenever a Process ends. The children that it has now are left alone.
void OwnDescendants();

// Kills and reaps the adopted ones and their descendants. Does nothing without OwnDescendants.
void KillStrays(const std::vector<pid_t>& spared = {});

// For a child of ForkBoundChild that owns its descendants: when its parent dies, it kills them before it dies too.
// It leaves its parent's process group.
void TakeDescendantsAlong();
[[noreturn]] void DieWithDescendants();

// From now on this process, when woken, lets the one on its core run on. So a worker can answer many calls in one go.
// That does not pass to the programs that it starts, and a scheduling policy that the user chose stays.
void YieldOnWaking();

// Those of all the threads of a process.
std::vector<pid_t> ChildrenOf(pid_t parent);

// Forks. The child gets 0, and is killed when this process dies.
pid_t ForkBoundChild();

// "signal 11 (Segmentation fault)" or "exit code 1".
std::string DescribeExit(int wait_status);

struct Finished {
  bool ok = false;  // Exit code 0.
  std::string output, errors;
};

// A variable that is empty counts as unset.
std::string EnvironmentOr(const char* name, const std::string& fallback);

// Makes a new folder in `parent`, whose name starts with `prefix`. Throws InputError.
std::string MakeTemporaryFolder(const std::string& parent, std::string_view prefix = "attnfuzz-");

// The absolute path of a program in PATH, or else in the folder `fallback`.
std::optional<std::string> FindProgram(const std::string& name, const std::string& fallback = "");

// Runs a program to its end. Throws Interrupted, having killed it, on a signal.
Finished RunProgram(Launch launch);

// Text as one word of a POSIX shell.
std::string ShellQuote(const std::string& text);

}  // namespace attnfuzz
