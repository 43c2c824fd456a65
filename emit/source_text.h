// The pieces of source text that emitted Python and C++ share.
#pragma once

#include <map>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "emit/script.h"

namespace attnfuzz {

// Any bytes as one line of ASCII that can neither end a comment nor continue it.
std::string CommentText(std::string_view text);

// Any bytes as a C++ string literal.
std::string Quoted(std::string_view text);

// The words in lines of up to 120 columns, each starting with `indent` spaces.
std::string Wrapped(const std::vector<std::string>& words, size_t indent);

// What the writers of both languages are built on.
class ProgramWriter {
 protected:
  struct Syntax {
    const char *open, *close, *nan, *infinity, *comment;
    std::string (*unpack)(DType dtype, int64_t count);  // The call, up to its last argument: zlib's bytes in base64.
  };

  ProgramWriter(const Script& script, Syntax syntax) : script_(script), features_(script.features), syntax_(syntax) {}

  bool Has(std::string_view feature) const { return features_.contains(std::string(feature)); }

  // Keeps the lines between "@if FEATURE" or "@if !FEATURE" and its "@end" that apply, and replaces each @NAME@ from
  // `values` or the script. What it puts in is not read again.
  std::string FillTemplate(std::string_view text, std::map<std::string, std::string> values) const;

  // Numbers that read back exactly: a literal if that is short, or else a call that unpacks them, which adds the
  // feature "packed". `indent` is that of the line on which the list starts. A tensor is row-major.
  std::string List(const Tensor& values, size_t indent);
  std::string List(const std::vector<int64_t>& values, size_t indent);
  std::string List(const std::vector<double>& values, int64_t width, size_t indent);

  // The call `check`, within one of `expect` if the answers depend on the codes that it returns.
  std::string AppendCheck(const ScriptCall& call, const char* expect, const char* check, size_t indent);

  std::string Number(DType dtype, double value) const;

  const Script& script_;
  std::set<std::string> features_;

 private:
  std::optional<std::string> Literal(const Tensor& values, size_t indent) const;

  Syntax syntax_;
};

// The names of the outputs as string literals, with commas between them.
std::string OutputNames(const ScriptCall& call);

// Likewise for the tensors that an append writes, each after a comma.
std::string CacheNames(const ScriptCall& call);

// Whether distinct rows are 0, 1, 2, ..., which a program need not spell out.
bool CountsFromZero(const std::vector<int64_t>& rows);

}  // namespace attnfuzz
