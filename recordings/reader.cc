#include "recordings/reader.h"

#include <algorithm>

#include "base/limits.h"
#include "base/words.h"
#include "recordings/cann.h"
#include "recordings/disk.h"
#include "recordings/numpy.h"
#include "recordings/safetensors.h"

namespace attnfuzz {
namespace {

bool IsFolder(const fs::path& path) {
  std::error_code reported_on_reading;
  return fs::is_directory(path, reported_on_reading);
}

bool Exists(const fs::path& path) {
  std::error_code reported_on_reading;
  return fs::exists(path, reported_on_reading);
}

std::string Extension(const fs::path& path) { return Lowercase(path.extension().string()); }
bool IsCannFolder(const fs::path& path) { return Exists(path / "q.bin") || Exists(path / "q_seqlen.bin"); }

// An .npy beside archives is a stray file or an output, unless it is Q.
bool IsNpyFolder(const std::vector<fs::path>& entries) {
  const auto is_q = [](const fs::path& file) { return Lowercase(file.filename().string()) == "q.npy"; };
  const auto is_other = [](const fs::path& file) { return IsRecordingFile(file) || IsFolder(file); };
  return std::ranges::any_of(entries, is_q) ||
         (std::ranges::any_of(entries, IsNumpyMember) && std::ranges::none_of(entries, is_other));
}

void Collect(const fs::path& folder, std::vector<fs::path>& visited, FoundRecordings& found) {
  const std::vector<fs::path> entries = ListFolder(folder);
  if (const bool cann = IsCannFolder(folder); cann || IsNpyFolder(entries)) {
    std::ranges::copy_if(entries, std::back_inserter(found.left_out), [&](const fs::path& entry) {
      return cann ? Extension(entry) != ".bin" && entry.filename() != "args.txt" : !IsNumpyMember(entry);
    });
    return found.recordings.push_back(folder);
  }
  if (std::ranges::count(visited, fs::canonical(folder)) > 0) return;  // A link has led back.
  visited.push_back(fs::canonical(folder));
  for (const fs::path& entry : entries) {
    if (IsFolder(entry)) {
      Collect(entry, visited, found);
    } else {
      (IsRecordingFile(entry) ? found.recordings : found.left_out).push_back(entry);
    }
  }
}

Arrays ReadArchive(const fs::path& path) {
  const MappedFile file(path);
  const std::string_view bytes = file.bytes();
  return Within(path.string(), [&] {
    if (bytes.starts_with(kNpyMagic))
      throw InputError("this is one array; name the folder that holds q.npy, k.npy, v.npy and out.npy");
    return bytes.starts_with("PK\3\4") || bytes.starts_with("PK\5\6") ? ParseNpz(bytes) : ParseSafetensors(bytes);
  });
}

Arrays ReadCann(const fs::path& folder, const ReadOptions& options) {
  const std::string saved = (folder / "args.txt").string();
  if (options.cann.empty() && !Exists(saved))
    throw InputError("{} is missing; give the generator's ten arguments with --cann \"ARGS\"", saved);
  if (options.cann.empty()) CheckFileBytes(saved, limits::kHeaderBytes);
  const std::string text = options.cann.empty() ? ReadTextFile(saved) : options.cann;
  return ReadCannFolder(folder, Within(options.cann.empty() ? saved : "--cann", [&] { return CannArgs::Parse(text); }));
}

void AddResult(const fs::path& recording, const std::string& name, const ReadOptions& options, Arrays& arrays) {
  const fs::path given = name == "out" ? options.output : options.lse;
  if (given.empty()) return;
  if (options.several && (given.is_absolute() || !IsFolder(recording)))
    throw InputError("with several recordings, --output and --lse name a file inside each one's folder");
  const fs::path file = options.several || Exists(recording / given) ? recording / given : given;
  if (IsCannFolder(recording) && Extension(file) != ".npy") {
    return AddCannResult(file, name, options.lse_heads_first.value_or(file.filename() == "golden_gpu_lse.bin"), arrays);
  }
  arrays.tensors.erase(name);
  arrays.unreadable.erase(name);
  const MappedFile npy(file);
  Within(file.string(), [&] { ParseNpy(npy.bytes(), name, arrays); });
}

}  // namespace

bool IsRecordingFile(const fs::path& path) { return Extension(path) == ".safetensors" || Extension(path) == ".npz"; }

FoundRecordings FindRecordings(const fs::path& path) {
  if (!IsFolder(path)) return {{path}};
  std::vector<fs::path> visited;
  FoundRecordings found;
  Collect(path, visited, found);
  if (found.recordings.empty())
    throw InputError("{} holds no recording: no .safetensors, .npz, q.npy or q.bin", path.string());
  return found;
}

Recording ReadRecording(const fs::path& path, const ReadOptions& options) {
  Arrays arrays = IsCannFolder(path) ? ReadCann(path, options)
                  : IsFolder(path)   ? ReadNpyFolder(path)
                                     : ReadArchive(path);
  AddResult(path, "out", options, arrays);
  AddResult(path, "lse", options, arrays);
  std::vector<std::string> dropped;
  for (const std::string& given : options.ignored) {
    const std::string name = PlainName(given);
    if (arrays.tensors.erase(name) + arrays.metadata.erase(name) + arrays.unreadable.erase(name) > 0)
      dropped.push_back(name);
  }
  Recording recording =
      Within(path.string(), [&] { return ToRecording(std::move(arrays), options.overrides, options.parts); });
  recording.ignored.insert(recording.ignored.end(), dropped.begin(), dropped.end());
  return recording;
}

}  // namespace attnfuzz
