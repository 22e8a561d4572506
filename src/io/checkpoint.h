#pragma once

#include "part.h"

namespace mantissa::io {

/// Writes the parts and this thread's random state to one safetensors file, with a format version and a checksum.
/// If it fails or is killed, the file that was there stays whole. With a sharded optimizer among the parts, all ranks
/// must call it together, and rank 0 writes.
void save_checkpoint(const std::string& path, const std::vector<Part>& parts);

/// Restores the parts, or on any error none of them. If they are all the parts in the file, the random state too.
void load_checkpoint(const std::string& path, const std::vector<Part>& parts);

}  // namespace mantissa::io
