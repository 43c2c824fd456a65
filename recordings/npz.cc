#include <unzip.h>

#include <algorithm>
#include <memory>

#include "base/limits.h"
#include "recordings/numpy.h"

namespace attnfuzz {
namespace {

constexpr uint64_t kMaxInflation = 1032;  // Deflate cannot do better, so a larger claim is false.
constexpr size_t kReadStep = 1 << 20, kStartBytes = limits::kHeaderBytes + 64;
constexpr const char* kDamaged = "the zip archive's directory is damaged or missing; is the file cut short?";

// Lets minizip read an archive from memory.
struct Cursor {
  std::string_view bytes;
  uint64_t at = 0;
};

zlib_filefunc64_def Callbacks(Cursor& cursor) {
  zlib_filefunc64_def io{};
  io.opaque = &cursor;
  io.zopen64_file = [](void* opaque, const void*, int) { return opaque; };
  io.zclose_file = [](void*, void*) { return 0; };
  io.zerror_file = [](void*, void*) { return 0; };
  io.ztell64_file = [](void* opaque, void*) -> ZPOS64_T { return static_cast<Cursor*>(opaque)->at; };
  io.zread_file = [](void* opaque, void*, void* target, uLong size) -> uLong {
    Cursor& c = *static_cast<Cursor*>(opaque);
    const size_t count = c.bytes.copy(static_cast<char*>(target), size, c.at);
    c.at += count;
    return count;
  };
  io.zseek64_file = [](void* opaque, void*, ZPOS64_T offset, int origin) -> long {
    Cursor& c = *static_cast<Cursor*>(opaque);
    const uint64_t to = offset + (origin == ZLIB_FILEFUNC_SEEK_END   ? c.bytes.size()
                                  : origin == ZLIB_FILEFUNC_SEEK_CUR ? c.at
                                                                     : 0);
    if (to > c.bytes.size()) return -1;
    c.at = to;
    return 0;
  };
  return io;
}

// minizip-ng salvages what it can of an archive without its last record, which would lose arrays silently.
bool HasEndRecord(std::string_view bytes) {
  constexpr size_t kRecordBytes = 22, kMaxCommentBytes = 0xFFFF;
  if (bytes.size() < kRecordBytes) return false;
  const size_t last = bytes.size() - kRecordBytes, first = last - std::min(last, kMaxCommentBytes);
  return bytes.find("PK\5\6", first) <= last;
}

// Appends to `bytes` until it has `wanted` of the entry's `size`. Memory is touched only as data arrives.
void Inflate(unzFile archive, size_t wanted, size_t size, std::string& bytes) {
  bytes.reserve(wanted);
  while (bytes.size() < wanted) {
    const size_t done = bytes.size(), step = std::min(wanted - done, kReadStep);
    bytes.resize(done + step);
    const int got = unzReadCurrentFile(archive, bytes.data() + done, static_cast<unsigned>(step));
    if (got <= 0) throw InputError("it unpacks to {} bytes, but the archive says {}", done, size);
    bytes.resize(done + got);
  }
}

void AddEntry(unzFile archive, const char* name, const unz_file_info64& info, Arrays& arrays) {
  if ((info.flag & 1) != 0 || unzOpenCurrentFile(archive) != UNZ_OK)
    throw InputError("it is damaged, encrypted, or compressed by a method other than deflate");
  const size_t size = info.uncompressed_size;
  std::string start, bytes;
  Inflate(archive, std::min(size, kStartBytes), size, start);
  bool open = true;
  const auto whole = [&]() -> std::string_view {
    arrays.CheckRoom(2 * static_cast<double>(size));  // Once as bytes, and once as a tensor.
    Inflate(archive, size, size, bytes = start);
    open = false;
    if (unzCloseCurrentFile(archive) != UNZ_OK) throw InputError("it is damaged: its checksum is wrong");
    return bytes;
  };
  ParseNumpyMember(name, {start, size, whole}, arrays);
  if (open) unzCloseCurrentFile(archive);
}

// Calls `visit` with the archive at each entry that belongs to a recording.
template <typename Visit>
void ForEachMember(unzFile archive, Visit visit) {
  size_t entries = 0;
  for (int status = unzGoToFirstFile(archive); status != UNZ_END_OF_LIST_OF_FILE; status = unzGoToNextFile(archive)) {
    unz_file_info64 info{};
    char name[1024] = {};
    if (status != UNZ_OK ||
        unzGetCurrentFileInfo64(archive, &info, name, sizeof name - 1, nullptr, 0, nullptr, 0) != UNZ_OK) {
      throw InputError(kDamaged);
    }
    if (++entries > limits::kMembers) throw InputError("the archive is past the limit of {} entries", limits::kMembers);
    if (std::string_view(name).ends_with("/data.pkl"))
      throw InputError("this is a pickle from torch.save; write it with safetensors.torch.save_file");
    if (IsNumpyMember(name)) visit(name, info);
  }
}

}  // namespace

Arrays ParseNpz(std::string_view bytes) {
  Cursor cursor{bytes};
  zlib_filefunc64_def io = Callbacks(cursor);
  const std::unique_ptr<void, int (*)(unzFile)> archive(unzOpen2_64("npz", &io), unzClose);
  if (!archive || !HasEndRecord(bytes)) throw InputError(kDamaged);

  size_t unpacked = 0;
  ForEachMember(archive.get(), [&](const char* name, const unz_file_info64& info) {
    CheckBytes(name, info.uncompressed_size, limits::kFileBytes);
    unpacked += info.uncompressed_size;
  });
  CheckBytes("unpacked, the archive", unpacked, limits::kFileBytes);
  if (unpacked > bytes.size() * kMaxInflation)
    throw InputError("the archive claims {} bytes, more than its {} can hold", unpacked, bytes.size());
  CheckMemory("unpacked, the archive", static_cast<double>(unpacked));

  Arrays arrays;
  ForEachMember(archive.get(), [&](const char* name, const unz_file_info64& info) {
    Within(name, [&] { AddEntry(archive.get(), name, info, arrays); });
  });
  return arrays;
}

}  // namespace attnfuzz
