#include "kernels/wire.h"

#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <cmath>

#include "cases/recipe/fields.h"

namespace attnfuzz {
namespace {

bool ReceiveExactly(int socket, void* data, size_t size) {
  for (size_t done = 0; done < size;) {
    const ssize_t count = recv(socket, static_cast<char*>(data) + done, size - done, MSG_WAITALL);
    if (count == 0 || (count < 0 && errno != EINTR)) return false;
    done += std::max<ssize_t>(count, 0);
  }
  return true;
}

}  // namespace

std::vector<attnfuzz_option> OptionsOf(const Call& call) {
  const Attention& a = call.attention;
  const int64_t q_len = a.q.shape[2], kv_len = a.k.shape[2];
  std::vector<attnfuzz_option> options;
  const auto add = [&](const char* name, auto value) { options.push_back({name, static_cast<double>(value)}); };
  add("form", call.storage.form);
  add("layout", call.storage.layout);
  add("max_q_len", q_len + call.storage.spare_seqlen);
  add("max_kv_len", kv_len + call.storage.spare_seqlen);
  add("start_pos", call.storage.form == Form::kCache && a.kv_lens.empty() ? kv_len - q_len : -1);
  add("block_q", a.block_q);
  add("block_k", a.block_k);
  if (call.storage.v_in_k) add("v_in_k", 1);
  if (a.k_scales) {
    add("kv_dtype", a.k_scales.encoded);
    add("scales_per", ScalesPerOf(a));
  }
  for (const auto& [field, value] : OptionsInUse(a.options)) add(field->name.c_str(), value);
  return options;
}

attnfuzz_options TakeFixedOptions(std::vector<attnfuzz_option>& options) {
  attnfuzz_options o = {.size = sizeof o, .scale = NAN, .window_left = -1, .window_right = -1};
  const auto take = [&]<typename T>(std::string_view name, T& member) {
    const auto found = std::ranges::find(options, name, &attnfuzz_option::name);
    if (found == options.end()) return;
    member = static_cast<T>(found->value);
    options.erase(found);
  };
  for (auto [name, member] :
       {std::pair{"form", &o.form}, {"layout", &o.layout}, {"causal", &o.causal}, {"window_align", &o.window_align}})
    take(name, *member);
  for (auto [name, member] : {std::pair{"max_q_len", &o.max_q_len},
                              {"max_kv_len", &o.max_kv_len},
                              {"start_pos", &o.start_pos},
                              {"block_q", &o.block_q},
                              {"block_k", &o.block_k},
                              {"window_left", &o.window_left},
                              {"window_right", &o.window_right}})
    take(name, *member);
  take("scale", o.scale);
  o.has_scale = !std::isnan(o.scale);
  o.window_align = o.causal != 0 ? o.causal : o.window_align != 0 ? ATTNFUZZ_TOP_LEFT : ATTNFUZZ_BOTTOM_RIGHT;
  return o;
}

std::string EncodeRequest(const Frame& frame, protocol::Action action, int32_t repeats, int64_t arena_start) {
  const std::vector<attnfuzz_option> options = OptionsOf(frame.call());
  protocol::Request header{
      action, static_cast<int32_t>(frame.slots().size()), 0, repeats, frame.bytes(), std::ssize(options), arena_start};
  for (const Slot& slot : frame.slots()) header.extent_count += static_cast<int32_t>(slot.extents.size());
  std::string message;
  message.reserve(1536);
  AppendBytes(message, header);
  for (const Slot& slot : frame.slots()) {
    protocol::WireTensor wire{
        .dtype = static_cast<int32_t>(slot.tensor.dtype), .rank = slot.tensor.rank, .offset = slot.offset};
    slot.name.copy(wire.name, sizeof wire.name - 1);
    std::ranges::copy(slot.tensor.shape, wire.shape);
    std::ranges::copy(slot.tensor.strides, wire.strides);
    AppendBytes(message, wire);
  }
  for (const Slot& slot : frame.slots()) {
    for (const Extent& extent : slot.extents) AppendBytes(message, extent);
  }
  for (const auto& [name, value] : options) {
    protocol::WireOption wire{.value = value};
    std::string_view(name).copy(wire.name, sizeof wire.name - 1);
    AppendBytes(message, wire);
  }
  for (const auto& [name, value] : frame.call().params) message += name + '\0' + value + '\0';
  return message;
}

DecodedRequest::DecodedRequest(std::string_view message) {
  TakeBytes(message, header_);
  wire_.resize(header_.tensor_count);
  extents_.resize(header_.extent_count);
  for (auto& tensor : wire_) TakeBytes(message, tensor);
  for (auto& extent : extents_) TakeBytes(message, extent);
  for (protocol::WireOption wire; std::ssize(options_) < header_.option_count;) {
    const char* name = message.data();
    TakeBytes(message, wire);
    options_.push_back({name, wire.value});
  }
  fixed_options_ = TakeFixedOptions(options_);
  const auto take_text = [&] {
    const char* text = message.data();
    message.remove_prefix(message.find('\0') + 1);
    return text;
  };
  while (!message.empty()) params_.push_back({take_text(), take_text()});
}

attnfuzz_call DecodedRequest::Bind(std::byte* base) {
  tensors_.resize(wire_.size());
  pointers_.resize(wire_.size());
  for (size_t n = 0; n < wire_.size(); ++n) {
    tensors_[n] = {wire_[n].name, base + wire_[n].offset, wire_[n].dtype, wire_[n].rank};
    std::ranges::copy(wire_[n].shape, tensors_[n].shape);
    std::ranges::copy(wire_[n].strides, tensors_[n].strides);
    pointers_[n] = &tensors_[n];
  }
  return {.size = sizeof(attnfuzz_call),
          .tensor_count = header_.tensor_count,
          .tensors = pointers_.data(),
          .options = &fixed_options_,
          .param_count = std::ssize(params_),
          .params = params_.data(),
          .message = message_,
          .message_size = sizeof message_,
          .option_count = std::ssize(options_),
          .named_options = options_.data()};
}

bool SendMessage(int socket, std::string_view message) {
  std::string framed;
  framed.reserve(sizeof(uint32_t) + message.size());
  AppendBytes(framed, static_cast<uint32_t>(message.size()));
  framed += message;
  for (std::string_view rest = framed; !rest.empty();) {
    const ssize_t count = send(socket, rest.data(), rest.size(), MSG_NOSIGNAL);
    if (count < 0 && errno != EINTR) return false;
    rest.remove_prefix(std::max<ssize_t>(count, 0));
  }
  return true;
}

std::optional<std::string> ReceiveMessage(int socket) {
  uint32_t size = 0;
  if (!ReceiveExactly(socket, &size, sizeof size)) return std::nullopt;
  std::string message(size, '\0');
  return ReceiveExactly(socket, message.data(), size) ? std::optional(std::move(message)) : std::nullopt;
}

}  // namespace attnfuzz
