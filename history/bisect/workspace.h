// The temporary folder of one bisection: a work tree, which goes when it ends, and the build logs, which stay.
#pragma once

#include <optional>
#include <string>

#include "base/paths.h"
#include "harness/process.h"

namespace attnfuzz {

class Workspace {
 public:
  // Also removes the trees that killed bisections left behind. Throws InputError.
  Workspace();
  Workspace(const Workspace&) = delete;
  ~Workspace();

  const fs::path& folder() const { return folder_; }
  fs::path tree() const;

  // Runs a shell command at the top of the tree, with its output added to `log`. Returns how it ended, if it failed.
  std::optional<std::string> Build(const std::string& command, const fs::path& log) const;

 private:
  fs::path folder_;
  FileDescriptor lock_;  // On the folder, for as long as this process lives.
};

}  // namespace attnfuzz
