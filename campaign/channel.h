// The pipe from a job to the supervisor. A result is written at once, so none waits behind a slow call.
#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "db/run_writer.h"
#include "harness/process.h"

namespace attnfuzz {

enum class Message : char {
  kReports,     // EncodeReports. The first one says that the kernels have loaded.
  kFuzzed,      // A ResultHeader, and CaseRow::members.
  kPinned,      // Likewise. The header's `replayed` tells which case.
  kCorpus,      // A ResultHeader, and the case's line.
  kSkipped,     // A ResultHeader, and why a pinned case is not for the kernel.
  kDeferred,    // Likewise, for one that a search had no time for.
  kInputError,  // The job's last words.
  kInternalError,
};

struct ResultHeader {
  size_t kernel;
  int64_t drawn;  // By this job so far.
  CaseRow::Plain plain;
  Outcome outcome;
  size_t replayed = 0;  // See JobShare.
};

class Channel {
 public:
  explicit Channel(int jobs);

  // After the fork, each side closes the other's end.
  void BecomeWriter() {
    reader_ = FileDescriptor();
    readers_wakeup_ = FileDescriptor();
  }
  void BecomeReader() {
    writer_ = FileDescriptor();
    writers_wakeup_ = FileDescriptor();
  }

  void Send(Message type, std::string_view text);
  void Send(Message type, const ResultHeader& header, std::string_view text);

  // Wakes the supervisor, and waits until it has tried to save all that was sent, or until a signal comes.
  void AwaitSaved();

  // Readable while the job waits in AwaitSaved, and once it has ended.
  int wakeup() const { return readers_wakeup_.get(); }

  // Whether the job has begun to wait since the last call. If so, Receive has all that it sent, and Release must
  // follow.
  bool TakeSaveRequest() const;
  void Release() const;

  // Hands over the messages that have come, without waiting. Returns how many bytes that was.
  size_t Receive(const std::function<void(Message, std::string_view)>& handle);

 private:
  void Write(Message type, std::string_view header, std::string_view text);

  FileDescriptor reader_, writer_, readers_wakeup_, writers_wakeup_;
  std::string buffer_;
};

}  // namespace attnfuzz
