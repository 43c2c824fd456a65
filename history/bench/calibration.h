// A load that never changes, so that its time tells how fast the machine is at that moment.
#pragma once

namespace attnfuzz {

// Runs it once, in a fraction of a millisecond, and returns the nanoseconds that it took.
double TimeCalibrationLoad();

}  // namespace attnfuzz
