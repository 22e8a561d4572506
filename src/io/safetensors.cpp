// The safetensors format: an 8-byte length, a JSON header of that length, and then the tensors' bytes, with no gaps.
//
//     {"__metadata__": {"a": "b"}, "name": {"dtype": "F32", "shape": [2, 3], "data_offsets": [0, 24]}}
#include "safetensors.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

namespace mantissa {
namespace detail {
namespace {

using Json = nlohmann::json;

constexpr std::uint64_t longest_header = 100'000'000;
constexpr int deepest_nesting = 16;
constexpr std::size_t most_values_in_an_entry = 1'000'000;
constexpr const char* metadata_key = "__metadata__";

struct Extent {
  std::string name;
  const StoredType* type;  // null if Mantissa lacks it
  std::vector<std::uint64_t> sizes;
  std::uint64_t begin, end;
};

std::string describe(const std::string& name) { return "the tensor \"" + name.substr(0, 200) + "\""; }

/// Takes the header's entries one at a time from the parser's events, so that no tree of the whole is ever built.
class Header final : public Json::json_sax_t {
 public:
  Header(const InputFile& file, const std::string& json) : file_(file) {
    if (json.find('\0') != std::string::npos)
      file.refuse("its header has a null byte");  // where the parser would just stop
    if (const std::size_t first = json.find_first_not_of(json_spaces); first == std::string::npos || json[first] != '{')
      file.refuse("its header is not a JSON object");
    Json::sax_parse(json, this);
  }

  std::vector<Extent> places;
  io::Metadata metadata;
  std::vector<std::string> unread;

  bool null() override { return add(nullptr); }
  bool boolean(bool value) override { return add(value); }
  bool number_integer(std::int64_t value) override { return add(value); }
  bool number_unsigned(std::uint64_t value) override { return add(value); }
  bool number_float(double value, const std::string& /*digits*/) override { return add(value); }
  bool string(std::string& value) override { return add(std::move(value)); }
  bool binary(binary_t& /*value*/) override { return false; }
  bool start_object(std::size_t /*size*/) override {
    return std::exchange(started_, true) ? add(Json::object()) : true;
  }
  bool start_array(std::size_t /*size*/) override { return add(Json::array()); }
  bool end_array() override { return end_object(); }

  bool end_object() override {
    if (open_.empty()) return true;
    open_.pop_back();
    if (open_.empty()) take_entry();
    return true;
  }

  bool key(std::string& name) override {
    if (open_.empty() ? !names_.insert(name).second : open_.back()->contains(name)) {
      file_.refuse("its header has the key \"", name.substr(0, 200), "\" twice");
    }
    (open_.empty() ? name_ : key_) = name;
    return true;
  }

  bool parse_error(std::size_t position, const std::string& /*token*/, const Json::exception& /*error*/) override {
    file_.refuse("its header is not valid JSON in UTF-8, at byte ", position + 7);
  }

 private:
  bool add(Json value) {
    if (open_.empty()) values_ = 0;
    if (++values_ > most_values_in_an_entry)
      file_.refuse("an entry of its header has over ", most_values_in_an_entry, " values");
    if (open_.size() == deepest_nesting) file_.refuse("its header is nested more than ", deepest_nesting, " deep");
    Json& slot = open_.empty()              ? entry_
                 : open_.back()->is_array() ? open_.back()->emplace_back()
                                            : (*open_.back())[key_];
    slot = std::move(value);
    if (slot.is_structured()) open_.push_back(&slot);
    if (open_.empty()) take_entry();
    return true;
  }

  void take_entry() {
    if (name_ != metadata_key) return take_tensor();
    if (entry_.is_null()) return;
    if (!entry_.is_object() ||
        !std::all_of(entry_.begin(), entry_.end(), [](const Json& value) { return value.is_string(); })) {
      file_.refuse("its metadata is not a map of strings");
    }
    metadata = entry_.get<io::Metadata>();
  }

  void take_tensor() {
    const std::string what = describe(name_);
    auto numbers = [&](const char* field) {
      const auto list = entry_.find(field);
      if (list == entry_.end() || !list->is_array() ||
          !std::all_of(list->begin(), list->end(), [](const Json& n) { return n.is_number_unsigned(); })) {
        file_.refuse(what, " needs \"", field, "\" as a list of whole numbers from 0");
      }
      return list->get<std::vector<std::uint64_t>>();
    };
    const std::vector<std::uint64_t> sizes = numbers("shape");
    const std::vector<std::uint64_t> offsets = numbers("data_offsets");
    if (!entry_["dtype"].is_string()) file_.refuse(what, " has no dtype");
    const auto dtype = entry_["dtype"].get<std::string>();
    const auto type = std::ranges::find(stored_types(), dtype, &StoredType::safetensors);
    if (offsets.size() != 2 || offsets[1] < offsets[0])
      file_.refuse(what, " needs a start and an end as its data_offsets");
    if (type == stored_types().end()) {
      unread.push_back(text(what, " is ", dtype.substr(0, 40),
                            dtype.starts_with('C') ? ", which is complex: save its real and imaginary parts"
                                                   : ", which Mantissa lacks: convert it first"));
      places.push_back({name_, nullptr, sizes, offsets[0], offsets[1]});
      return;
    }
    const std::uint64_t bytes = stored_bytes(file_, what, *type, sizes);
    if (offsets[1] - offsets[0] != bytes) {
      file_.refuse(what, " takes ", bytes, " bytes by its shape, but its data_offsets do not span that");
    }
    places.push_back({name_, &*type, sizes, offsets[0], offsets[1]});
  }

  const InputFile& file_;
  bool started_ = false;
  std::set<std::string> names_;
  std::string name_, key_;
  Json entry_;
  std::vector<Json*> open_;  // the entry's unfinished arrays and objects
  std::size_t values_ = 0;
};

/// The tensors must tile the data exactly. So the file's size bounds all that will be allocated.
void check_tiling(const InputFile& file, const std::vector<Extent>& places, std::uint64_t available) {
  std::vector<const Extent*> sorted(places.size());
  std::ranges::transform(places, sorted.begin(), [](const Extent& place) { return &place; });
  std::ranges::sort(sorted, {}, [](const Extent* place) { return std::pair(place->begin, place->end); });
  std::uint64_t covered = 0;
  for (const Extent* place : sorted) {
    if (place->begin != covered)
      file.refuse(describe(place->name), " starts at ", place->begin, ", but the one before it ends at ", covered);
    covered = place->end;
  }
  if (covered != available) {
    file.refuse(covered > available ? "it is cut short: " : "", "its tensors take ", covered, " bytes, and ", available,
                " follow the header");
  }
}

}  // namespace

Safetensors read_safetensors(const InputFile& file, bool with_tensors) {
  if (!opens_like_safetensors(file)) refuse_foreign(file, "a safetensors");
  std::uint64_t length = 0;
  file.read(0, &length, sizeof length);
  if (length > longest_header) file.refuse("its header has ", length, " bytes, and the limit is ", longest_header);
  if (length > file.size() - 8)
    file.refuse("it is cut short: its header has ", length, " bytes, and the file ", file.size());

  Header header(file, file.text_at(8, length));
  check_tiling(file, header.places, file.size() - 8 - length);
  Safetensors result{{}, std::move(header.metadata), std::move(header.unread)};
  for (const Extent& place : header.places) {
    if (!with_tensors || !place.type) continue;
    result.tensors.set(place.name, wrap(read_elements(file, describe(place.name), 8 + length + place.begin, *place.type,
                                                      place.sizes)));
  }
  return result;
}

void write_safetensors(const char* op, const std::string& path, const StateDict& tensors,
                       const io::Metadata& metadata) {
  if (tensors.contains(metadata_key)) fail(op, "a tensor cannot be named ", metadata_key);
  // The data goes from wide types to narrow ones, which keeps all of it aligned. The header keeps the dict's order.
  std::vector<const StateDict::value_type*> order;
  for (const auto& item : tensors) order.push_back(&item);
  std::ranges::stable_sort(order, std::greater(), [](const auto* item) { return size_of(item->second.dtype()); });
  std::map<const StateDict::value_type*, std::int64_t> offsets;
  std::int64_t total = 0;
  for (const auto* item : order) total = (offsets[item] = total) + array_of(item->second).bytes();

  std::string header = "{";
  try {
    auto add = [&](const std::string& key, const Json& value) {
      header += (header.size() > 1 ? "," : "") + Json(key).dump() + ":" + value.dump();
    };
    if (!metadata.empty()) add(metadata_key, metadata);
    for (const auto& item : tensors) {
      const Array& array = array_of(item.second);
      add(item.first, {{"dtype", stored_type(array.dtype()).safetensors},
                       {"shape", std::vector<std::int64_t>(array.shape())},
                       {"data_offsets", {offsets[&item], offsets[&item] + array.bytes()}}});
    }
  } catch (const Json::type_error&) {
    fail(op, "names and metadata must be valid UTF-8");
  }
  header += "}";
  header.resize((header.size() + 7) / 8 * 8, ' ');
  const std::uint64_t length = header.size();
  if (length > longest_header) fail(op, "the header would have ", length, " bytes, and the limit is ", longest_header);

  OutputFile file(op, path);
  file.write(&length, sizeof length);
  file.write(header.data(), length);
  for (const auto* item : order) {
    const Array elements = host_elements(op, item->second);
    file.write(elements.data(), elements.bytes());
  }
  file.commit();
}

}  // namespace detail

StateDict io::load(const std::string& path) {
  const detail::InputFile file("io::load", path);
  if (path.ends_with(".json") && !detail::opens_like_safetensors(file)) return detail::read_shards(file, path);
  detail::Safetensors read = detail::read_safetensors(file);
  if (!read.unread.empty()) {
    if (read.tensors.empty()) file.refuse(read.unread.front());
    detail::warn(
        detail::text("io::load: ", path, ": left out ", read.unread.size(), " of its tensors: ", read.unread.front()));
  }
  return std::move(read.tensors);
}

io::Metadata io::load_metadata(const std::string& path) {
  return detail::read_safetensors({"io::load_metadata", path}, false).metadata;
}

void io::save(const std::string& path, const StateDict& tensors, const Metadata& metadata) {
  detail::write_safetensors("io::save", path, tensors, metadata);
}

}  // namespace mantissa
