#include "harness/worker.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <fstream>
#include <nlohmann/json.hpp>

#include "base/errors.h"
#include "base/json_text.h"
#include "base/paths.h"
#include "base/words.h"
#include "harness/interrupt.h"
#include "kernels/wire.h"

namespace attnfuzz {
namespace {

constexpr size_t kPrintedBytes = 4096;
constexpr int kPollMs = 20;
constexpr double kForkSeconds = 60, kWindDownSeconds = 120, kReportSeconds = 3;

// A failure shows when the answer does not come.
void SendDescriptors(int socket, const std::array<int, 2>& fds) {
  char byte = 0;
  iovec data = {&byte, 1};
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof fds)] = {};
  const msghdr message = {.msg_iov = &data, .msg_iovlen = 1, .msg_control = control, .msg_controllen = sizeof control};
  cmsghdr* header = CMSG_FIRSTHDR(&message);
  header->cmsg_len = CMSG_LEN(sizeof fds);
  header->cmsg_level = SOL_SOCKET;
  header->cmsg_type = SCM_RIGHTS;
  std::memcpy(CMSG_DATA(header), fds.data(), sizeof fds);
  sendmsg(socket, &message, MSG_NOSIGNAL);
}

// They may have left the process group, and a kernel that spins on a GPU never ends by itself.
void KillDescendants(pid_t parent) {
  for (const pid_t child : ChildrenOf(parent)) {
    KillDescendants(child);
    kill(child, SIGKILL);
  }
}

int64_t MappedSize(int64_t bytes) {
  return static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(std::max<int64_t>(bytes, 1 << 20))));
}

int64_t CountEntries(const std::string& folder) {
  std::error_code gone;
  int64_t count = 0;
  for (fs::directory_iterator entry(folder, gone), end; entry != end; entry.increment(gone)) ++count;
  return count;
}

}  // namespace

Arena::Arena() : file_(memfd_create("attnfuzz", MFD_CLOEXEC | MFD_ALLOW_SEALING)) {
  if (fd() < 0) throw InternalError("cannot make shared memory: {}", std::strerror(errno));
  fcntl(fd(), F_ADD_SEALS, F_SEAL_SHRINK);
}

std::byte* Arena::TryReserve(int64_t bytes) {
  if (mapping_.Release()) {
    fallocate(fd(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, ArenaMapping::kKeptBytes,
              size_ - ArenaMapping::kKeptBytes);
  }
  const int64_t size = MappedSize(bytes);
  if (size > size_ && ftruncate(fd(), size) == 0) size_ = size;
  return size <= size_ ? mapping_.Cover(fd(), size) : nullptr;
}

std::byte* Arena::Reserve(int64_t bytes) {
  if (std::byte* base = TryReserve(bytes)) return base;
  throw InputError(
      "cannot map {} MiB of shared memory: {}; raise `ulimit -v` and `ulimit -f`, or add "
      "--only 'strides!=far,farther page_order!=far'",
      MappedSize(bytes) >> 20, std::strerror(errno));
}

std::pair<FileDescriptor, FileDescriptor> Worker::Connect() {
  std::pair<FileDescriptor, FileDescriptor> theirs;
  std::tie(socket_, theirs.first) = SocketPair();
  std::tie(output_, theirs.second) = Pipe();
  return theirs;
}

Worker::Worker(Launch launch, const Arena* arena, bool wrapped) : wrapped_(wrapped) {
  const auto [socket, output] = Connect();
  launch.files = {{STDOUT_FILENO, output.get()}, {STDERR_FILENO, output.get()}, {protocol::kSocketFd, socket.get()}};
  if (arena != nullptr) launch.files[protocol::kArenaFd] = arena->fd();
  launch.adopts_orphans = !wrapped;
  process_ = std::make_unique<Process>(launch);
  // If memory runs out, the system should end the kernel and not the run.
  std::ofstream(fmt::format("/proc/{}/oom_score_adj", process_->pid())) << 1000;
}

Worker::~Worker() {
  if (process_ == nullptr) return;
  if (wrapped_) {
    shutdown(socket_.get(), SHUT_RDWR);
    if (!stuck_) AwaitEnd(kWindDownSeconds);
    if (!process_->Poll()) KillDescendants(process_->pid());
    AwaitEnd(kReportSeconds);
  }
  // LLVM's and Intel's OpenMP keep a file in /dev/shm for each process, which only an orderly exit removes.
  shm_unlink(fmt::format("/__KMP_REGISTERED_LIB_{}_{}", process_->pid(), getuid()).c_str());
}

void Worker::AwaitEnd(double seconds) {
  for (const double end = Now() + seconds; !process_->Poll() && Now() < end && !WasInterrupted();) {
    pollfd output = {output_.get(), POLLIN};
    if (poll(&output, 1, kPollMs) > 0) ReadOutput();
  }
}

std::unique_ptr<Worker> Worker::Fork(std::string_view argument) {
  AdoptOrphans();
  std::unique_ptr<Worker> fresh(new Worker());
  const auto [socket, output] = fresh->Connect();
  SendDescriptors(socket_.get(), {socket.get(), output.get()});
  Send(argument);
  const Received answer = Receive(kForkSeconds);
  if (!answer.message) return nullptr;
  fresh->process_ = std::make_unique<Process>(json::parse(*answer.message).at("pid").get<pid_t>());
  return fresh;
}

void Worker::Send(std::string_view message, bool is_idle) {
  if (is_idle) printed_.clear();
  AppendBytes(unsent_, static_cast<uint32_t>(message.size()));
  unsent_ += message;
}

void Worker::Flush() {
  if (unsent_.empty()) return;
  const ssize_t count = send(socket_.get(), unsent_.data(), unsent_.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
  unsent_.erase(0, std::max<ssize_t>(count, 0));
}

bool Worker::ReadSocket() {
  char block[1 << 14];
  const ssize_t count = recv(socket_.get(), block, sizeof block, MSG_DONTWAIT);
  if (count > 0) inbox_.append(block, count);
  return count > 0 || (count < 0 && (errno == EAGAIN || errno == EINTR));
}

bool Worker::ReadOutput() {
  char block[1 << 16];
  const ssize_t count = read(output_.get(), block, sizeof block);
  if (count > 0) printed_.append(block, count);
  if (printed_.size() > kPrintedBytes) printed_.erase(0, printed_.size() - kPrintedBytes);
  if (count == 0) output_ = FileDescriptor();
  return count > 0;
}

std::optional<std::string> Worker::TakeMessage() {
  std::string_view rest = inbox_;
  uint32_t size = 0;
  if (!TakeBytes(rest, size) || rest.size() < size) return std::nullopt;
  std::string message(rest.substr(0, size));
  inbox_.erase(0, sizeof size + size);
  return message;
}

Worker::Received Worker::Receive(double limit_seconds, double cutoff) {
  Received received;
  bool connected = true;
  double last = Now(), last_check = last;
  while (!(received.message = TakeMessage())) {
    if (WasInterrupted()) throw Interrupted();
    Flush();
    const auto events = static_cast<short>(unsent_.empty() ? POLLIN : POLLIN | POLLOUT);
    pollfd streams[] = {{connected ? socket_.get() : -1, events}, {output_.get(), POLLIN}};
    poll(streams, 2, connected ? kPollMs : 1);
    if (streams[1].revents != 0) ReadOutput();
    const bool has_input = (streams[0].revents & ~POLLOUT) != 0;
    if (has_input) connected = ReadSocket();

    // A long gap means that we were stopped or suspended ourselves, which is not the kernel's time.
    const double now = Now();
    received.seconds += std::min(now - std::exchange(last, now), 0.25);
    if (has_input && connected) continue;
    // The socket stays open after a crash if the kernel has forked, so ask after the process too.
    if (!connected || now - last_check > 1e-3 * kPollMs) {
      received.wait_status = process_->Poll();
      last_check = now;
    }
    if (received.wait_status || received.seconds > limit_seconds || now > cutoff) {
      // It may have answered this call at the last moment, and died of the next.
      if (pollfd late = {socket_.get(), POLLIN}; connected && poll(&late, 1, 0) > 0 && ReadSocket()) {
        received.wait_status.reset();
        continue;
      }
      received.is_cut_off = !received.wait_status && received.seconds <= limit_seconds;
      ReadOutput();
      break;
    }
  }
  stuck_ = !received.message;
  if (stuck_ && WasInterrupted()) throw Interrupted();  // A scheduler signals every process, the worker too.
  return received;
}

bool Worker::Received::WasKilled() const {
  if (message || !wait_status || !WIFSIGNALED(*wait_status)) return false;
  return WTERMSIG(*wait_status) == SIGKILL || WTERMSIG(*wait_status) == SIGTERM;
}

std::string Worker::Failure(const Received& received) const {
  if (!received.wait_status) return fmt::format("gave no answer in {:.2g} s", received.seconds);
  std::string text =
      (WIFSIGNALED(*received.wait_status) ? "died of " : "ended with ") + DescribeExit(*received.wait_status);
  const std::vector<std::string> lines = Split(printed_, "\r\n");
  return lines.empty() ? text : fmt::format("{} after printing: {}", text, lines.back().substr(0, 300));
}

Holdings Worker::Held() const {
  const pid_t pid = process_->pid();
  int64_t total = 0, resident = 0, shared = 0;
  std::ifstream(fmt::format("/proc/{}/statm", pid)) >> total >> resident >> shared;
  const int64_t threads = CountEntries(fmt::format("/proc/{}/task", pid));
  int64_t children = 0;  // Of the main thread, which calls the kernel.
  std::ifstream list(fmt::format("/proc/{0}/task/{0}/children", pid));
  for (pid_t child = 0; list >> child;) ++children;
  return {(resident - shared) * sysconf(_SC_PAGESIZE), CountEntries(fmt::format("/proc/{}/fd", pid)),
          threads + children};
}

}  // namespace attnfuzz
