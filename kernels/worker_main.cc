// The process in which a plugin's kernel runs. protocol.h describes what it says.
#include <sys/mman.h>
#include <unistd.h>

#include <cfenv>
#include <chrono>
#include <cstdio>
#include <nlohmann/json.hpp>

#include "cases/errors.h"
#include "cases/words.h"
#include "kernels/coverage.h"
#include "kernels/plugin.h"
#include "kernels/wire.h"

namespace attnfuzz {
namespace {

using nlohmann::json;

std::string Or(const char* text, const char* fallback) { return text != nullptr ? text : fallback; }

json Describe(const attnfuzz_kernel& kernel, const std::string& path) {
  json descriptor = {{"name", kernel.name},
                     {"domain", Or(kernel.domain, "")},
                     {"allow", Split(Or(kernel.allow, ""), ", ")},
                     {"empty_rows", Or(kernel.empty_rows, "zero")},
                     {"lse", kernel.writes_lse != 0},
                     {"device", Or(kernel.device, "cpu")},
                     {"file", path}};
  if (kernel.version != nullptr) descriptor["version"] = descriptor["versions"]["library"] = kernel.version;
  return descriptor;
}

void SayHello(const json& hello) {
  SendMessage(protocol::kSocketFd, hello.dump(-1, ' ', false, json::error_handler_t::replace));
}

std::byte* MapArena(int64_t bytes) {
  static void* base = nullptr;
  static int64_t mapped = 0;
  if (bytes > mapped) {
    if (base != nullptr) munmap(base, mapped);
    base = mmap(nullptr, mapped = bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE, protocol::kArenaFd, 0);
    if (base == MAP_FAILED) throw InternalError("the worker cannot map the arena");
  }
  return static_cast<std::byte*>(base);
}

std::string Answer(const attnfuzz_kernel& kernel, std::string_view message) {
  DecodedRequest request(message);
  attnfuzz_call call = request.Bind(MapArena(request.header().arena_bytes));
  call.user = kernel.user;
  protocol::Reply reply{.status = ATTNFUZZ_OK, .wrote_lse = kernel.writes_lse != 0};

  std::fenv_t environment;  // A kernel that changes the rounding mode must not affect its next call.
  std::fegetenv(&environment);
  const auto start = std::chrono::steady_clock::now();
  for (int32_t n = 0; n < request.header().repeats && reply.status == ATTNFUZZ_OK; ++n)
    reply.status = kernel.run(&call);
  reply.ns = std::chrono::nanoseconds(std::chrono::steady_clock::now() - start).count();
  std::fesetenv(&environment);

  const std::vector<uint32_t> coverage = TakeCoverage();
  reply.coverage_count = std::ssize(coverage);
  std::string answer;
  AppendBytes(answer, reply);
  for (const uint32_t hit : coverage) AppendBytes(answer, hit);
  return answer.append(request.message());
}

void Serve(const json& launch) {
  const std::string path = launch.at("target");
  if (launch.value("list", false)) {
    json kernels = json::array();
    for (const attnfuzz_kernel& kernel : LoadPlugin(path)) kernels.push_back(Describe(kernel, path));
    return SayHello({{"kernels", kernels}});
  }
  const attnfuzz_kernel kernel = LoadKernel(path, launch.value("name", ""));
  if (const std::string device = launch.value("device", "");
      Or(kernel.device, "cpu") != "cpu" || (!device.empty() && device != "cpu")) {
    throw InputError("plugins run on the CPU only. A Python function can take --device and launch a GPU kernel");
  }
  SayHello(Describe(kernel, path));
  const pid_t self = getpid();
  while (const auto message = ReceiveMessage(protocol::kSocketFd)) {
    const std::string answer = Answer(kernel, *message);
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
    attnfuzz::Serve(nlohmann::json::parse(argv[1]));
  } catch (const attnfuzz::InputError& error) {
    attnfuzz::SayHello({{"error", error.what()}});
    return 2;
  }
  return 0;
}
