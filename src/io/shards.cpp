// A model in several safetensors files, whose index says which file has each tensor:
//
//     {"weight_map": {"lm_head.weight": "model-00002-of-00002.safetensors", ...}}
#include <filesystem>
#include <nlohmann/json.hpp>

#include "safetensors.h"

namespace mantissa::detail {

StateDict read_shards(const InputFile& index, const std::string& path) {
  constexpr std::uint64_t longest_index = 100'000'000;
  if (index.size() > longest_index) index.refuse("it has ", index.size(), " bytes, and the limit is ", longest_index);
  const auto json = nlohmann::json::parse(index.text_at(0, index.size()), nullptr, false);
  if (json.is_discarded()) index.refuse("it is not valid JSON, or is cut short");
  const auto places = json.find("weight_map");
  if (places == json.end() || !places->is_object())
    index.refuse("it is no index of safetensors files, because it has no \"weight_map\"");

  std::map<std::string, Safetensors> shards;
  StateDict result;
  for (const auto& [name, place] : places->items()) {
    const std::filesystem::path file = place.is_string() ? place.get<std::string>() : "";
    if (file.empty() || file != file.filename())
      index.refuse("the file of \"", name.substr(0, 200), "\" must be named alone, and lie beside the index");
    if (!shards.contains(file))
      shards[file] = read_safetensors({"io::load", std::filesystem::path(path).replace_filename(file)});
    const Safetensors& shard = shards[file];
    if (!shard.tensors.contains(name)) {
      index.refuse(file.string(), " lacks \"", name.substr(0, 200), "\"",
                   shard.unread.empty() ? "" : ", or cannot be read: " + shard.unread.front());
    }
    result.set(name, shard.tensors.at(name));
  }
  return result;
}

}  // namespace mantissa::detail
