// Tensors in the files that other tools read and write. Loaded tensors are on the CPU, with no history.
// A save is atomic and durable: if it fails or is killed, the file that was there stays whole.
#pragma once

#include "../autograd/state_dict.h"

namespace mantissa::io {

/// The strings that a safetensors file holds beside its tensors.
using Metadata = std::map<std::string, std::string>;

/// Reads a safetensors file. An integer type that Mantissa lacks is widened exactly. A tensor of any other dtype that
/// it lacks is left out with a warning, or is an error if the file has nothing else. A path such as
/// "model.safetensors.index.json" reads all the files that this index lists.
StateDict load(const std::string& path);
/// Reads only its metadata.
Metadata load_metadata(const std::string& path);
/// Writes a safetensors file.
void save(const std::string& path, const StateDict& tensors, const Metadata& metadata = {});

/// Reads a NumPy array, in either order and of either endianness.
Tensor load_npy(const std::string& path);
/// Writes one. NumPy has no bf16 or FP8, so those must be converted first.
void save_npy(const std::string& path, const Tensor& tensor);

}  // namespace mantissa::io
