#include "campaign/channel.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include "harness/interrupt.h"
#include "kernels/wire.h"

namespace attnfuzz {
namespace {

constexpr int kPipeBytes = 1 << 20, kPollMs = 50;

}  // namespace

Channel::Channel() {
  std::tie(reader_, writer_) = Pipe();
  fcntl(reader_.get(), F_SETPIPE_SZ, kPipeBytes);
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

void Channel::Send(Message type, std::string_view text) {
  buffer_.clear();
  AppendBytes(buffer_, text.size());
  AppendBytes(buffer_, type);
  buffer_ += text;
  for (std::string_view rest = buffer_; !rest.empty();) {
    const ssize_t count = write(writer_.get(), rest.data(), rest.size());
    if (count < 0 && errno != EINTR) DieWithDescendants();  // The supervisor has gone.
    rest.remove_prefix(std::max<ssize_t>(count, 0));
  }
}

void Channel::Send(Message type, const ResultHeader& header, std::string_view text) {
  std::string message;
  AppendBytes(message, header);
  Send(type, message.append(text));
}

size_t Channel::Receive(const std::function<void(Message, std::string_view)>& handle) {
  size_t received = 0;
  char block[1 << 16];
  for (ssize_t count; received < kPipeBytes && (count = read(reader_.get(), block, sizeof block)) > 0;
       received += count) {
    buffer_.append(block, count);
  }
  std::string_view done = buffer_;
  size_t size = 0;
  Message type{};
  for (std::string_view rest = done; TakeBytes(rest, size) && TakeBytes(rest, type) && rest.size() >= size;
       done = rest) {
    handle(type, rest.substr(0, size));
    rest.remove_prefix(size);
  }
  buffer_.erase(0, buffer_.size() - done.size());
  return received;
}

}  // namespace attnfuzz
