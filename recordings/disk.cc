#include "recordings/disk.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <fstream>
#include <random>

#include "base/errors.h"
#include "base/limits.h"

namespace attnfuzz {
namespace {

[[noreturn]] void Fail(std::string_view verb, const fs::path& path, std::string_view reason) {
  throw InputError("cannot {} {}: {}", verb, path.string(), reason);
}

}  // namespace

MappedFile::MappedFile(const fs::path& path) {
  std::error_code error;
  const uintmax_t size = fs::file_size(path, error);
  if (error) Fail("read", path, error == std::errc::not_supported ? "it is not a regular file" : error.message());
  CheckBytes(path.string(), size, limits::kFileBytes);
  if (size == 0) return;
  const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (file < 0) Fail("read", path, std::strerror(errno));
  void* memory = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file, 0);
  const int cause = errno;
  close(file);
  if (memory == MAP_FAILED) Fail("read", path, std::strerror(cause));
  mapping_.reset(memory, [size](void* address) { munmap(address, size); });
  bytes_ = {static_cast<const char*>(memory), size};
}

std::vector<fs::path> ListFolder(const fs::path& folder) {
  std::vector<fs::path> entries;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end; entry.increment(error)) {
    if (!entry->path().filename().string().starts_with('.')) entries.push_back(entry->path());
  }
  if (error) Fail("read", folder, error.message());
  std::ranges::sort(entries);
  return entries;
}

void WriteNewFile(const fs::path& path, std::string_view header, const std::vector<Tensor>& tensors) {
  std::unique_ptr<FILE, int (*)(FILE*)> file(std::fopen(path.c_str(), "wbx"), std::fclose);
  if (!file) Fail("write", path, std::strerror(errno));
  const auto put = [&](const void* data, size_t size) {
    return size == 0 || std::fwrite(data, size, 1, file.get()) == 1;
  };
  const auto put_tensor = [&](const Tensor& tensor) {
    return put(tensor.As(tensor.dtype).data, tensor.Count() * SizeOf(tensor.dtype));
  };
  if (put(header.data(), header.size()) && std::ranges::all_of(tensors, put_tensor) && std::fclose(file.release()) == 0)
    return;
  const int cause = errno;
  unlink(path.c_str());
  Fail("write", path, std::strerror(cause));
}

void WriteTextFile(const fs::path& path, std::string_view text) {
  std::ofstream file(path, std::ios::binary);
  file << text;
  file.close();
  if (!file) Fail("write", path, std::strerror(errno));
}

void ReplaceTextFile(const fs::path& path, std::string_view text) {
  const fs::path draft = path.parent_path() / fmt::format(".attnfuzz-{:x}", std::random_device()());
  std::ofstream file(draft, std::ios::binary);
  file << text;
  file.close();
  if (file && std::rename(draft.c_str(), path.c_str()) == 0) return;
  const int cause = errno;
  unlink(draft.c_str());
  Fail("write", path, std::strerror(cause));
}

}  // namespace attnfuzz
