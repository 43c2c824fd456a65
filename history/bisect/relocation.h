// Running a kernel from another tree than the user's checkout.
#pragma once

#include <filesystem>
#include <string>

#include "harness/kernel.h"

namespace attnfuzz {

// The top of the repository of --repo, or else of the kernel's file or folder. Throws InputError if there is none.
std::filesystem::path RepositoryOf(const Settings& settings);

class Relocation {
 public:
  // Also moves the folders of this process's PYTHONPATH and LD_LIBRARY_PATH, which builds and workers inherit.
  // Throws InputError for a kernel that cannot come from `repository`.
  Relocation(const Settings& settings, std::filesystem::path repository, std::filesystem::path tree);

  // With the kernel's file and folder in the tree.
  const Settings& settings() const { return settings_; }

  // Throws InputError if the kernel's code came from anywhere but the tree.
  void CheckOrigin(const Kernel& kernel) const;

 private:
  // The same place in the tree, for a path in the repository.
  std::optional<std::filesystem::path> Moved(const std::filesystem::path& path) const;
  void MoveSearchPath(const char* name, const std::filesystem::path& folder) const;

  std::filesystem::path repository_, tree_;
  std::string name_;
  Settings settings_;
};

}  // namespace attnfuzz
