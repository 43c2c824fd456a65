// Writing and reading the messages of protocol.h.
#pragma once

#include <cstring>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "cases/layout/frame.h"
#include "kernels/protocol.h"

namespace attnfuzz {

// The form, the layout, the sizes that the tensors do not show, and every option in use.
std::vector<attnfuzz_option> OptionsOf(const Call& call);

// Takes those that the struct has a member for out of the list.
attnfuzz_options TakeFixedOptions(std::vector<attnfuzz_option>& options);

std::string EncodeRequest(const Frame& frame, protocol::Action action = protocol::Action::kRun, int32_t repeats = 1,
                          int64_t arena_start = 0);

// A request as a call of the C ABI. It points into the message, which must outlive it.
class DecodedRequest {
 public:
  explicit DecodedRequest(std::string_view message);
  DecodedRequest(const DecodedRequest&) = delete;

  const protocol::Request& header() const { return header_; }
  const std::vector<Extent>& extents() const { return extents_; }

  // The call, with its tensors in the arena at `base`.
  attnfuzz_call Bind(std::byte* base);

  // Those of the latest Bind. A worker for a device points them there.
  std::vector<attnfuzz_tensor>& tensors() { return tensors_; }

  // The reason that the kernel gave for its status.
  std::string_view message() const { return {message_, strnlen(message_, sizeof message_)}; }

 private:
  protocol::Request header_;
  std::vector<protocol::WireTensor> wire_;
  std::vector<Extent> extents_;
  attnfuzz_options fixed_options_;
  std::vector<attnfuzz_option> options_;
  std::vector<attnfuzz_param> params_;
  std::vector<attnfuzz_tensor> tensors_;
  std::vector<const attnfuzz_tensor*> pointers_;
  char message_[1024] = "";
};

// Both block. They fail only if the other end has gone.
bool SendMessage(int socket, std::string_view message);
std::optional<std::string> ReceiveMessage(int socket);

template <typename T>
void AppendBytes(std::string& message, const T& value) {
  message.append(reinterpret_cast<const char*>(&value), sizeof value);
}

// Takes a T off the front of `message`. False if it is too short.
template <typename T>
bool TakeBytes(std::string_view& message, T& value) {
  if (message.size() < sizeof value) return false;
  std::memcpy(&value, message.data(), sizeof value);
  message.remove_prefix(sizeof value);
  return true;
}

}  // namespace attnfuzz
