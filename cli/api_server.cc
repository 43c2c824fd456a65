#include "cli/api_server.h"

#include <unistd.h>

#include <iostream>
#include <nlohmann/json.hpp>

#include "base/machine.h"
#include "cases/recipe/footprint.h"
#include "cli/recorded.h"
#include "kernels/worker/arena_mapping.h"
#include "recordings/safetensors.h"

namespace attnfuzz {
namespace {

json WriteAnswer(const Recording& recording, const Settings& settings, int memory) {
  const Call& call = recording.call;
  if (call.attention.batch() == 0) throw InputError("a batch of 0 has no answer");
  CheckMemory(CaseOf(recording), Answered::kExported);
  Arrays arrays;
  AddAnswer(call, AnswerOf(call.attention, settings), arrays);
  const std::string bytes = SafetensorsBytes(arrays);
  for (size_t done = 0; done < bytes.size();) {
    const ssize_t count = pwrite(memory, bytes.data() + done, bytes.size() - done, static_cast<off_t>(done));
    if (count < 0) throw InputError("cannot hand over the answer: {}", std::strerror(errno));
    done += count;
  }
  return {{"bytes", bytes.size()}};
}

json Reply(const json& request, int memory, ArenaMapping& mapping) {
  const Settings settings = Settings::Parse("", request.at("settings").get<SettingTexts>());
  const std::string ask = request.at("ask");
  const int64_t size = request.at("bytes");
  const std::byte* bytes = mapping.Cover(memory, size);
  if (bytes == nullptr) throw std::bad_alloc();
  const Recording recording =
      ToRecording(ParseSafetensors({reinterpret_cast<const char*>(bytes), static_cast<size_t>(size)}, true), {},
                  ask == "answer" ? Parts::kInputs : Parts::kAll);
  if (ask == "answer") return WriteAnswer(recording, settings, memory);
  const Judged judged = JudgeRecording(recording, RulesOf(recording, settings), settings,
                                       ask == "verdict" ? Depth::kVerdict : Depth::kPrompt);
  json result = JudgedJson(recording, CaseOf(recording), judged);
  result["fits_untried"] = judged.fits_untried;
  return result;
}

}  // namespace

ExitCode ServeApi(int memory) {
  KeepFreedMemory();
  ArenaMapping mapping;
  for (std::string line; std::getline(std::cin, line); FinishOutput()) {
    json reply;
    try {
      reply = Reply(json::parse(line), memory, mapping);
    } catch (const std::exception& error) {
      const Complaint complaint = ComplaintOf(error);
      reply = {{"error", complaint.text}, {"is_ours", complaint.code == kExitInternal}};
    }
    mapping.Release();
    PrintJson(reply);
  }
  return kExitClean;
}

}  // namespace attnfuzz
