// The process in which a plugin's kernel runs. protocol.h describes what it says.
#include <unistd.h>

#include <cfenv>
#include <chrono>
#include <cstdio>
#include <nlohmann/json.hpp>

#include "base/errors.h"
#include "base/json_text.h"
#include "base/words.h"
#include "kernels/plugin.h"
#include "kernels/wire.h"
#include "kernels/worker/arena_mapping.h"
#include "kernels/worker/coverage.h"
#include "kernels/worker/device.h"

namespace attnfuzz {
namespace {

std::string Or(const char* text, const char* fallback) { return text != nullptr ? text : fallback; }

json Describe(const attnfuzz_kernel& kernel, const std::string& path) {
  json descriptor = {{"name", kernel.name},
                     {"domain", DomainOf(kernel)},
                     {"allow", Split(Or(kernel.allow, ""), ", ")},
                     {"invariant", Or(kernel.invariant, "")},
                     {"empty_rows", Or(kernel.empty_rows, "zero")},
                     {"padded_rows", Or(kernel.padded_rows, "any")},
                     {"outputs", OutputsOf(kernel).to_ulong()},
                     {"device", Or(kernel.device, "cpu")},
                     {"file", path}};
  if (kernel.backward != nullptr) descriptor["tests_backward"] = true;
  if (kernel.version != nullptr) descriptor["version"] = descriptor["versions"]["library"] = kernel.version;
  return descriptor;
}

void SayHello(const json& hello) { SendMessage(protocol::kSocketFd, DumpJson(hello)); }

ArenaMapping arena;

std::byte* MapFrame(const protocol::Request& request) {
  std::byte* base = arena.Cover(protocol::kArenaFd, request.arena_start + request.arena_bytes);
  if (base == nullptr) throw InternalError("the worker cannot map the arena");
  return base + request.arena_start;
}

// Returns the last status.
int32_t CallKernel(const attnfuzz_kernel& kernel, const attnfuzz_call& call, int32_t repeats) {
  int32_t status = ATTNFUZZ_OK;
  for (int32_t n = 0; n < repeats && status == ATTNFUZZ_OK; ++n) status = RunKernel(kernel, call);
  return status;
}

// Both fill in the reply and return its text.
std::string RunOnHost(const attnfuzz_kernel& kernel, DecodedRequest& request, protocol::Reply& reply) {
  const attnfuzz_call call = request.Bind(MapFrame(request.header()));
  const auto start = std::chrono::steady_clock::now();
  reply.status = CallKernel(kernel, call, request.header().repeats);
  reply.ns = std::chrono::nanoseconds(std::chrono::steady_clock::now() - start).count();
  return std::string(request.message());
}

std::string RunOnDevice(const attnfuzz_kernel& kernel, cuda::Device& device, DecodedRequest& request,
                        protocol::Reply& reply) {
  bool called = false;
  try {
    const attnfuzz_call call = device.Upload(request, MapFrame(request.header()));
    reply.ns = device.Time([&] {
      called = true;
      reply.status = CallKernel(kernel, call, request.header().repeats);
    });
    device.Download();
    reply.free_bytes = device.FreeAndTotal().first;
  } catch (const cuda::Error& error) {
    using enum protocol::DeviceError;
    reply.device_error = called ? kFault : error.code() == cuda::kOutOfMemory ? kNoRoom : kSetup;
    reply.status = ATTNFUZZ_ERROR;
    reply.needs_restart = 1;
    return error.what();
  }
  return std::string(request.message());
}

std::string Answer(const attnfuzz_kernel& kernel, cuda::Device* device, std::string_view message) {
  DecodedRequest request(message);
  protocol::Reply reply{.written = static_cast<uint8_t>(OutputsOf(kernel).to_ulong())};

  std::fenv_t environment;  // A kernel that changes the rounding mode must not affect its next call.
  std::fegetenv(&environment);
  const std::string text =
      device != nullptr ? RunOnDevice(kernel, *device, request, reply) : RunOnHost(kernel, request, reply);
  arena.Release();
  std::fesetenv(&environment);

  const std::vector<uint32_t> coverage = TakeCoverage();
  reply.coverage_count = std::ssize(coverage);
  std::string answer;
  AppendBytes(answer, reply);
  for (const uint32_t hit : coverage) AppendBytes(answer, hit);
  return answer + text;
}

// The device that was asked for, or else the kernel's own.
std::string ChooseDevice(const attnfuzz_kernel& kernel, const std::string& asked) {
  std::string own = Or(kernel.device, "cpu");
  if (own != "cpu" && own != "cuda")
    throw InputError("its descriptor's device must be \"cpu\" or \"cuda\", not \"{}\"", own);
  if (asked.empty()) return own;
  if (asked != "cpu" && !asked.starts_with("cuda"))
    throw InputError("a plugin's --device is cpu, cuda or cuda:N, not '{}'", asked);
  if (!asked.starts_with(own)) {
    throw InputError("it is a {} kernel, and cannot take --device {}: its descriptor's device is \"{}\"",
                     own == "cpu" ? "CPU" : "CUDA", asked, own);
  }
  return asked;
}

void Serve(const json& launch) {
  const std::string path = launch.at("target");
  if (launch.value("list", false)) {
    json kernels = json::array();
    for (const attnfuzz_kernel& kernel : LoadPlugin(path)) kernels.push_back(Describe(kernel, path));
    return SayHello({{"kernels", kernels}});
  }
  const attnfuzz_kernel kernel = LoadKernel(path, launch.value("name", ""));
  json hello = Describe(kernel, path);
  const std::string device_name = ChooseDevice(kernel, launch.value("device", ""));
  std::unique_ptr<cuda::Device> device;
  if (device_name != "cpu") {
    device = std::make_unique<cuda::Device>(device_name, launch.value("sanitize", false));
    for (const auto& [what, version] : device->versions()) hello["versions"][what] = version;
    std::tie(hello["free_bytes"], hello["total_bytes"]) = device->FreeAndTotal();
  }
  hello["device"] = device_name;
  SayHello(hello);
  const pid_t self = getpid();
  while (const auto message = ReceiveMessage(protocol::kSocketFd)) {
    const std::string answer = Answer(kernel, device.get(), *message);
    if (getpid() != self) _exit(0);  // The kernel forked, and its child came back here.
    SendMessage(protocol::kSocketFd, answer);
  }
}

}  // namespace
}  // namespace attnfuzz

int main(int argc, char** argv) {
  if (argc != 2) {
    std::fputs("attnfuzz starts this program itself. Run attnfuzz --help.\n", stderr);
    return 2;
  }
  try {
    attnfuzz::Serve(attnfuzz::json::parse(argv[1]));
  } catch (const attnfuzz::InputError& error) {
    attnfuzz::SayHello({{"error", error.what()}});
    return 2;
  }
  return 0;
}
