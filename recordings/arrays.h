// Named tensors and text, as every file format holds them, before they mean anything.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "base/errors.h"
#include "base/json_text.h"
#include "cases/tensor.h"

namespace attnfuzz {

using Metadata = std::map<std::string, std::string>;

// How a file stores an array.
struct ArrayFormat {
  enum Kind { kFloat, kBrainFloat, kSigned, kUnsigned, kBool, kE4M3, kE8M0 };

  Kind kind = kFloat;
  int64_t size = 4;  // Of an element, in bytes.
  std::vector<int64_t> shape;
  bool big_endian = false, column_major = false;

  // Throws InputError unless the array takes that many bytes.
  void CheckSize(size_t bytes) const;
};

// Names are in lower case, with underscores for hyphens and spaces.
struct Arrays {
  std::map<std::string, Tensor> tensors;
  Metadata metadata;
  // Why an entry could not be read. That is an error only if its name turns out to matter.
  std::map<std::string, std::string> unreadable;
  // Whether tensors may be views of the data given to Add, which must then outlive them.
  bool borrows = false;

  // Decodes an array into a row-major tensor, or one with no axes into metadata. Integer types that DType lacks are
  // widened. Throws InputError, before it allocates, if `data` has the wrong size.
  void Add(std::string_view name, const ArrayFormat& format, std::string_view data);

  // Throws InputError unless that many more bytes fit in memory beside the tensors.
  void CheckRoom(double bytes) const;

  // Throws InputError if the name is set to something else already.
  void AddText(std::string_view name, const std::string& text);

  // The members of a JSON object. A list becomes its entries joined by commas, and null counts as absent.
  void AddMetadata(const json& object);
  void AddMetadataText(std::string_view json_text);
};

std::string PlainName(std::string_view name);

// The bytes that an array takes. Throws InputError past the limits.
int64_t ByteCount(const std::vector<int64_t>& shape, int64_t element_size);

}  // namespace attnfuzz
