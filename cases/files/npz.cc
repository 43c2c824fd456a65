#include <fmt/format.h>
#include <unzip.h>

#include <algorithm>
#include <memory>

#include "cases/files/disk.h"
#include "cases/files/numpy.h"

namespace attnfuzz {
namespace {

constexpr int kMaxEntries = 1000;
constexpr uint64_t kMaxInflation = 1032;  // Deflate cannot do better, so a larger claim is false.
constexpr uint64_t kReadStep = uint64_t{1} << 26;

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

std::string Inflate(unzFile archive, const unz_file_info64& info) {
  if ((info.flag & 1) != 0 || unzOpenCurrentFile(archive) != UNZ_OK) {
    throw InputError("it is damaged, encrypted, or compressed by a method other than deflate");
  }
  std::string bytes(info.uncompressed_size, '\0');
  uint64_t done = 0;
  for (int got = 1; got > 0 && done < bytes.size(); done += std::max(got, 0)) {
    got = unzReadCurrentFile(archive, bytes.data() + done,
                             static_cast<unsigned>(std::min(bytes.size() - done, kReadStep)));
  }
  if (done < bytes.size())
    throw InputError(fmt::format("it unpacks to {} bytes, but the archive says {}", done, bytes.size()));
  if (unzCloseCurrentFile(archive) != UNZ_OK) throw InputError("it is damaged: its checksum is wrong");
  return bytes;
}

}  // namespace

Arrays ParseNpz(std::string_view bytes) {
  constexpr const char* kDamaged = "the zip archive's directory is damaged or missing; is the file cut short?";
  Cursor cursor{bytes};
  zlib_filefunc64_def io = Callbacks(cursor);
  const std::unique_ptr<void, int (*)(unzFile)> archive(unzOpen2_64("npz", &io), unzClose);
  if (!archive || !HasEndRecord(bytes)) throw InputError(kDamaged);

  Arrays arrays;
  uint64_t room = std::min<uint64_t>(bytes.size() * kMaxInflation, kMaxFileBytes);
  int entries = 0;
  for (int status = unzGoToFirstFile(archive.get()); status != UNZ_END_OF_LIST_OF_FILE;
       status = unzGoToNextFile(archive.get())) {
    unz_file_info64 info{};
    char name[1024] = {};
    if (status != UNZ_OK ||
        unzGetCurrentFileInfo64(archive.get(), &info, name, sizeof name - 1, nullptr, 0, nullptr, 0) != UNZ_OK) {
      throw InputError(kDamaged);
    }
    if (++entries > kMaxEntries) throw InputError(fmt::format("the archive has more than {} entries", kMaxEntries));
    if (std::string_view(name).ends_with("/data.pkl")) {
      throw InputError("this is a pickle from torch.save; write it with safetensors.torch.save_file");
    }
    if (!IsNumpyMember(name)) continue;
    if (info.uncompressed_size > room) {
      throw InputError(fmt::format("{} claims {} bytes, past what the archive can hold or the limit of 16 GiB", name,
                                   info.uncompressed_size));
    }
    room -= info.uncompressed_size;
    ParseNumpyMember(name, Within(name, [&] { return Inflate(archive.get(), info); }), arrays);
  }
  return arrays;
}

}  // namespace attnfuzz
