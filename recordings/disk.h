// Whole files.
#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include "base/paths.h"
#include "cases/tensor.h"

namespace attnfuzz {

// A file mapped for reading, so that its sizes can be checked before anything is allocated.
class MappedFile {
 public:
  // Throws InputError if it is no regular file, cannot be read, or is past limits::kFileBytes.
  explicit MappedFile(const fs::path& path);
  std::string_view bytes() const { return bytes_; }

 private:
  std::shared_ptr<void> mapping_;
  std::string_view bytes_;
};

// The entries of a folder in order, without the hidden ones.
std::vector<fs::path> ListFolder(const fs::path& folder);

// Writes `header`, then the elements of each tensor in row-major order. Throws InputError if the file exists or cannot
// be written, and leaves no part of it behind.
void WriteNewFile(const fs::path& path, std::string_view header, const std::vector<Tensor>& tensors = {});

// Replaces what the file held. Throws InputError.
void WriteTextFile(const fs::path& path, std::string_view text);

// The same in one step: a failure leaves the old file whole.
void ReplaceTextFile(const fs::path& path, std::string_view text);

}  // namespace attnfuzz
