// Which names mean one kernel. A name is stored as it was typed, so this is decided when it is read.
#pragma once

#include <string>
#include <vector>

#include "harness/settings.h"

namespace attnfuzz {

// The file in a kernel's name, which need not exist. Empty for a module or a bundled kernel.
std::string FileOf(const std::string& kernel);

// What a run stores as the setting "project", since its checkout may be gone by the time it is read: the file's path
// in its git repository, and then marks that clones share. Empty outside a repository.
std::vector<std::string> ProjectOf(const std::string& kernel, const std::string& folder);

class KernelPlace {
 public:
  // `settings` are those of Settings::Stored.
  KernelPlace(std::string name, const std::string& settings);
  explicit KernelPlace(const Settings& settings) : KernelPlace(settings.kernel, settings.Stored()) {}

  // A name that holds in any folder of this machine.
  std::string AbsoluteName() const { return file_.empty() ? name_ : file_ + member_; }

  // A name for a file that is committed: from the top of the repository, or else from the run's folder.
  std::string PortableName() const;

  // Whether such a name, read from a file in `folder`, means this kernel.
  bool HasName(const std::string& name, const std::string& folder) const;

  // The same function of the same file, in this checkout or in another clone.
  bool Is(const KernelPlace& other) const;

  // Numbers the places, oldest first, so that those of one kernel have one number.
  static std::vector<size_t> Group(const std::vector<KernelPlace>& places);

  bool operator==(const KernelPlace&) const = default;

 private:
  bool MayHaveBecome(const KernelPlace& other) const;

  std::string name_, folder_;
  std::string file_, member_;  // The absolute path, and the rest of the name.
  std::string within_;         // The path in its repository.
  std::vector<std::string> marks_;
  bool lost_ = false;  // Its folder is gone or on another machine, and no repository is known.
};

// Whether a stored name, with the settings stored beside it, means the kernel that `settings` name.
bool IsSameKernel(const std::string& name, const std::string& stored, const Settings& settings);

}  // namespace attnfuzz
