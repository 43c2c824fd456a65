// Running a kernel from another tree than the user's checkout.
#pragma once

#include <string>

#include "base/paths.h"
#include "harness/kernel.h"

namespace attnfuzz {

// The top of the repository of --repo, or else of the kernel's file or folder. Throws InputError if there is none.
fs::path RepositoryOf(const Settings& settings);

class Relocation {
 public:
  // Also moves the folders of this process's PYTHONPATH and LD_LIBRARY_PATH, which builds and workers inherit.
  // Throws InputError for a kernel that cannot come from `repository`.
  Relocation(const Settings& settings, fs::path repository, fs::path tree);

  // With the kernel's file and folder in the tree.
  const Settings& settings() const { return settings_; }

  // Throws InputError if the kernel's code came from anywhere but the tree.
  void CheckOrigin(const Kernel& kernel) const;

 private:
  // The same place in the tree, for a path in the repository.
  std::optional<fs::path> Moved(const fs::path& path) const;
  void MoveSearchPath(const char* name, const fs::path& folder) const;

  fs::path repository_, tree_;
  std::string name_;
  Settings settings_;
};

}  // namespace attnfuzz
