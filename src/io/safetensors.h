#pragma once

#include "elements.h"
#include "files.h"

namespace mantissa::detail {

struct Safetensors {
  StateDict tensors;
  io::Metadata metadata;
  std::vector<std::string> unread = {};  // for each tensor of a dtype that Mantissa lacks, a sentence that says so
};

Safetensors read_safetensors(const InputFile& file, bool with_tensors = true);
/// The tensors that the index at `path` lists.
StateDict read_shards(const InputFile& index, const std::string& path);
void write_safetensors(const char* op, const std::string& path, const StateDict& tensors, const io::Metadata& metadata);

}  // namespace mantissa::detail
