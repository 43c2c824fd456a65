// In a file of its own, since Boost.Math is slow to compile.
#pragma once

namespace attnfuzz {

// The size that Student's t exceeds, in either direction, with this chance.
double CriticalT(double degrees_of_freedom, double chance);

}  // namespace attnfuzz
