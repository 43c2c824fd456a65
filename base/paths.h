#pragma once

#include <filesystem>

namespace attnfuzz {
namespace fs = std::filesystem;
}
