#include "campaign/channel.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>

#include "harness/interrupt.h"
#include "kernels/wire.h"

namespace attnfuzz {
namespace {

constexpr int kPipeBytes = 1 << 20, kPollMs = 50;
// Linux rounds each up to a power of two, and gives a user who has 64 MiB of pipes only tiny ones from then on.
constexpr int kAllPipesBytes = 1 << 24;

}  // namespace

Channel::Channel(int jobs) {
  std::tie(reader_, writer_) = Pipe();
  fcntl(reader_.get(), F_SETPIPE_SZ, std::min(kPipeBytes, kAllPipesBytes / jobs));
  std::tie(readers_wakeup_, writers_wakeup_) = SocketPair();
}

void Channel::AwaitSaved() {
  char byte = 0;
  send(writers_wakeup_.get(), &byte, 1, MSG_NOSIGNAL);
  for (pollfd answer = {writers_wakeup_.get(), POLLIN}; !WasInterrupted();) {
    if (poll(&answer, 1, kPollMs) <= 0) continue;
    if (recv(answer.fd, &byte, 1, 0) != 1) DieWithDescendants();
    return;
  }
}

bool Channel::TakeSaveRequest() const {
  char byte = 0;
  return recv(wakeup(), &byte, 1, MSG_DONTWAIT) == 1;
}

void Channel::Release() const { send(wakeup(), "", 1, MSG_DONTWAIT | MSG_NOSIGNAL); }

void Channel::Send(Message type, std::string_view text) { Write(type, "", text); }

void Channel::Send(Message type, const ResultHeader& header, std::string_view text) {
  Write(type, {reinterpret_cast<const char*>(&header), sizeof header}, text);
}

void Channel::Write(Message type, std::string_view header, std::string_view text) {
  buffer_.clear();
  AppendBytes(buffer_, header.size() + text.size());
  AppendBytes(buffer_, type);
  buffer_.append(header).append(text);
  for (std::string_view rest = buffer_; !rest.empty();) {
    const ssize_t count = write(writer_.get(), rest.data(), rest.size());
    if (count < 0 && errno != EINTR) DieWithDescendants();  // The supervisor has gone.
    rest.remove_prefix(std::max<ssize_t>(count, 0));
  }
}

size_t Channel::Receive(const std::function<void(Message, std::string_view)>& handle) {
  static std::string block(kPipeBytes, '\0');  // One for all the channels stays in the cache.
  const ssize_t received = read(reader_.get(), block.data(), block.size());
  if (received <= 0) return 0;
  const std::string_view fresh(block.data(), received);
  std::string_view done = buffer_.empty() ? fresh : buffer_.append(fresh);
  size_t size = 0;
  Message type{};
  for (std::string_view rest = done; TakeBytes(rest, size) && TakeBytes(rest, type) && rest.size() >= size;
       done = rest) {
    handle(type, rest.substr(0, size));
    rest.remove_prefix(size);
  }
  buffer_ = std::string(done);
  return received;
}

}  // namespace attnfuzz
