// A checkpoint is a safetensors file. docs/files.md gives its format.
#include "checkpoint.h"

#include <algorithm>
#include <array>
#include <set>
#include <sstream>

#include "../autograd/compile/variable_log.h"
#include "../autograd/ops/creation.h"
#include "../autograd/ops/ops.h"
#include "../autograd/owners.h"
#include "../tensor/generator.h"
#include "../tensor/portable.h"
#include "../tensor/thread_state.h"
#include "safetensors.h"

namespace mantissa {
namespace detail {
namespace {

constexpr const char* format_version = "2";
constexpr const char* version_key = "mantissa.version";
constexpr const char* parts_key = "mantissa.parts";
constexpr const char* checksum_key = "mantissa.checksum";
constexpr const char* random_key = ".random";  // no part's name is empty
constexpr const char* names_prefix = ".name.";

/// CRC-64/XZ, eight bytes at a time: table k holds the remainder of a byte that k zero bytes follow.
class Checksum {
 public:
  void add(const void* data, std::size_t count) {
    static const auto tables = [] {
      std::array<std::array<std::uint64_t, 256>, 8> result{};
      for (std::uint64_t byte = 0; byte < 256; ++byte) {
        std::uint64_t remainder = byte;
        for (auto& table : result) {
          for (int bit = 0; bit < 8; ++bit) remainder = remainder >> 1 ^ (remainder & 1 ? 0xC96C5795D7870F42 : 0);
          table[byte] = remainder;
        }
      }
      return result;
    }();
    const auto* bytes = static_cast<const std::uint8_t*>(data);
    for (; count >= 8; count -= 8, bytes += 8) {
      std::uint64_t word = 0;
      std::memcpy(&word, bytes, 8);
      word ^= std::exchange(state_, 0);
      for (int i = 0; i < 8; ++i) state_ ^= tables[7 - i][word >> 8 * i & 255];
    }
    for (; count > 0; --count) state_ = state_ >> 8 ^ tables[0][(state_ ^ *bytes++) & 255];
  }
  void add_line(const std::string& line) { add((line + '\n').data(), line.size() + 1); }
  std::string value() const { return std::to_string(~state_); }

 private:
  std::uint64_t state_ = ~std::uint64_t{0};
};

std::string checksum_of(const char* op, const StateDict& tensors, const std::string& parts,
                        const std::string& version) {
  Checksum checksum;
  if (version != "1") checksum.add_line(version);
  checksum.add_line(parts);
  for (const auto& [name, tensor] : std::map(tensors.begin(), tensors.end())) {
    const Array elements = host_elements(op, tensor);
    checksum.add_line(text(name, " ", stored_type(tensor.dtype()).safetensors, " ", tensor.shape()));
    checksum.add(elements.data(), elements.bytes());
  }
  return checksum.value();
}

/// The names, sorted, with a dot after each.
std::string list_of(const char* op, const std::vector<std::string>& names) {
  std::set<std::string> sorted;
  for (const std::string& name : names) {
    if (name.empty() || name.find('.') != std::string::npos)
      fail(op, "a part's name must not be empty or contain a dot, but is \"", name, "\"");
    if (!sorted.insert(name).second) fail(op, "two parts are named \"", name, "\"");
  }
  std::string list;
  for (const std::string& name : sorted) list += name + ".";
  return list;
}

Safetensors read_checkpoint(const char* op, const InputFile& file) {
  Safetensors saved = read_safetensors(file);
  io::Metadata& metadata = saved.metadata;
  if (!metadata.contains(version_key))
    file.refuse("it holds tensors, but is no checkpoint: use io::load and load_state_dict");
  if (metadata[version_key] != "1" && metadata[version_key] != format_version) {
    file.refuse("it has format version ", metadata[version_key], ", and this Mantissa reads up to ", format_version,
                ": use a newer one");
  }
  if (!saved.unread.empty() ||
      checksum_of(op, saved.tensors, metadata[parts_key], metadata[version_key]) != metadata[checksum_key])
    file.refuse("it is damaged: its checksum does not match");
  const bool has_random =
      saved.tensors.contains(random_key) && to_string(array_of(saved.tensors.at(random_key))) == "i64[2]";
  if (!has_random) file.refuse("it lacks its random state");
  return saved;
}

/// The numbers that a tensor stands for. A module's `state_dict` has views of its weights, and those have the same.
using Identity = std::tuple<const Storage*, const void*, std::string>;

Identity identity_of(const Tensor& tensor) {
  const Array& array = array_of(tensor);
  return {array.storage().get(), array.data(), text(array, array.strides())};
}

}  // namespace

/// The parts of one save or load, and what they hold at its start.
class Checkpoint {
 public:
  Checkpoint(const char* op, const std::vector<io::Part>& given) : op_(op), parts_(given) {
    std::vector<std::string> part_names;
    part_names.reserve(parts_.size());
    for (const io::Part& part : parts_) part_names.push_back(part.name_);
    follow_variables();
    list_ = list_of(op_, part_names);
    for (const io::Part& part : parts_) {
      const StateDict& state = states_.emplace_back(part.get_());
      if (part.is_optimizer_) continue;
      for (const auto& [key, tensor] : state) {
        if (tensor.numel() == 0) continue;
        names_[identity_of(tensor)].push_back(part.name_ + "." + key);
        named_.insert(part.name_ + "." + key);
      }
    }
  }

  void save(const std::string& path) const {
    StateDict tensors{{random_key, wrap(save_generator())}};
    for (std::size_t i = 0; i < parts_.size(); ++i) {
      for (const auto& [key, tensor] : states_[i]) tensors.set(parts_[i].name_ + "." + key, tensor);
      for_each_parameter(parts_[i], [&](std::size_t p, const Tensor& /*parameter*/, const Names& own) {
        if (!own.empty()) tensors.set(name_key(parts_[i], p), io::Part::encode(own.front()).at("value"));
      });
    }
    write_safetensors(op_, path, tensors,
                      {{version_key, format_version},
                       {parts_key, list_},
                       {checksum_key, checksum_of(op_, tensors, list_, format_version)}});
  }

  void load(const std::string& path) {
    for (const io::Part& part : parts_) {
      if (!part.set_) fail(op_, "cannot load into \"", part.name_, "\": it is const, or a temporary");
    }
    const InputFile file(op_, path);
    Safetensors saved = read_checkpoint(op_, file);
    const std::string& present = saved.metadata.at(parts_key);
    for (const io::Part& part : parts_) load_from_masters(part, saved.tensors);
    std::map<std::string, StateDict> given = split(saved.tensors, present);

    keep_old_state();
    std::string problems;
    for (const io::Part& part : parts_) {
      const auto state = given.find(part.name_);
      if (state == given.end()) {
        problems += text("\n", part.name_, ": missing; the file has ", present);
        continue;
      }
      if (part.is_u64_ && saved.metadata.at(version_key) == "1")  // which did not say whether a number had a sign
        state->second.set("unsigned", ones({}, DType::boolean));
      try {
        require_same_order(part, saved.tensors);
        touched_.push_back(&part - parts_.data());
        part.set_(state->second);
      } catch (const Error& error) {
        problems += text("\n", part.name_, ": ", error.what());
      } catch (...) {
        undo();
        throw;
      }
    }
    if (!problems.empty()) {
      problems += undo();
      file.refuse("nothing was loaded, because not every part fits:", problems);
    }
    if (list_ == present) restore_generator(array_of(saved.tensors.at(random_key)));
  }

 private:
  using Names = std::vector<std::string>;

  /// A variable that several parts were made from only passed their tensors on, so those keep what they were given.
  void follow_variables() const {
    std::map<const Variable*, int> parts_of;
    for (const io::Part& part : parts_) ++parts_of[part.variable_.get()];
    for (const io::Part& part : parts_) {
      const Variable* variable = part.variable_.get();
      if (variable && variable->exists() && parts_of[variable] == 1 && variable->state() &&
          variable->state() != Access::state(*part.tensor_)) {
        *part.tensor_ = *part.given_;
      }
    }
  }

  static std::string name_key(const io::Part& optimizer, std::size_t p) {
    return text(names_prefix, optimizer.name_, ".", p);
  }

  /// The tensors of each part that is in the list, without the part's name in their keys.
  static std::map<std::string, StateDict> split(const StateDict& tensors, const std::string& part_list) {
    std::map<std::string, StateDict> result;
    std::istringstream words(part_list);
    for (std::string name; std::getline(words, name, '.');) result[name];
    for (const auto& [name, tensor] : tensors) {
      const std::size_t dot = name.find('.');
      if (const auto part = result.find(name.substr(0, dot)); part != result.end())
        part->second.set(name.substr(dot + 1), tensor);
    }
    return result;
  }

  /// If the part is an optimizer, visits each of its parameters with the names that the other parts have for it.
  void for_each_parameter(const io::Part& part,
                          const std::function<void(std::size_t, const Tensor&, const Names&)>& visit) const {
    if (!part.is_optimizer_) return;
    const std::vector<Tensor> parameters = part.weights_();
    for (std::size_t p = 0; p < parameters.size(); ++p) {
      const auto found = names_.find(identity_of(parameters[p]));
      visit(p, parameters[p], found == names_.end() ? Names() : found->second);
    }
  }

  /// An optimizer's state goes by position, so in another order the moments would go to the wrong weights.
  void require_same_order(const io::Part& part, const StateDict& saved) const {
    for_each_parameter(part, [&](std::size_t p, const Tensor& /*parameter*/, const Names& own) {
      if (!saved.contains(name_key(part, p))) return;
      std::string then;
      io::Part::decode({{"value", saved.at(name_key(part, p))}}, then);
      if (!named_.contains(then) || std::ranges::count(own, then) > 0) return;
      throw Error(text("parameter ", p, " was ", then, ", but is now ", own.empty() ? "another tensor" : own.front(),
                       ": give the optimizer its parameters in the same order"));
    });
  }

  /// A weight that goes from one 16-bit dtype to the other is loaded from its saved master. Otherwise it would be
  /// rounded twice, and a master that does not round to its weight is taken for stale.
  void load_from_masters(const io::Part& part, StateDict& saved) const {
    for_each_parameter(part, [&](std::size_t p, const Tensor& parameter, const Names& own) {
      const std::string key = text(part.name_, ".master.", p);
      if (size_of(parameter.dtype()) >= 4 || !saved.contains(key)) return;
      const Tensor master = saved.at(key);
      for (const std::string& name : own) {
        if (!saved.contains(name)) continue;
        const Tensor weight = saved.at(name);
        if (weight.dtype() != parameter.dtype() && weight.shape() == master.shape())
          saved.set(name, where(master.to(weight.dtype()) == weight, master, weight));
      }
    });
  }

  /// All copies are taken before any part loads, because one part's state can depend on another's, as masters do on
  /// their weights. What `state_dict` has copied already is not copied again.
  void keep_old_state() {
    for (std::size_t i = 0; i < parts_.size(); ++i) {
      StateDict copies;
      for (const auto& [key, tensor] : states_[i])
        copies.set(key, has_one_owner(tensor) ? tensor : mantissa::clone(tensor));
      states_[i] = std::move(copies);
      if (!parts_[i].weights_) continue;
      for (const Tensor& weight : parts_[i].weights_()) weights_.emplace_back(weight, weight_state(weight));
    }
  }

  /// Gives the old state back, also to a part that refused, since one of the user's may have loaded half of its own.
  /// Returns a line for each part that refuses that too.
  std::string undo() const {
    auto restore_weight_states = [&] {
      for (const auto& [weight, old] : weights_) weight_state(weight) = old;
    };
    restore_weight_states();  // so that an optimizer writes its old masters to where they were
    std::string problems;
    for (const std::size_t i : touched_) {
      try {
        parts_[i].set_(states_[i]);
      } catch (const std::exception& error) {
        problems += text("\n", parts_[i].name_, ": it also refused its own old state: ", error.what());
      }
    }
    restore_weight_states();  // so that the weights do not count as loaded, which would reset their FP8 histories
    return problems;
  }

  const char* op_;
  const std::vector<io::Part>& parts_;
  std::string list_;
  std::vector<StateDict> states_;
  std::map<Identity, Names> names_;  // a tied weight has several
  std::set<std::string> named_;
  std::vector<std::pair<Tensor, WeightState>> weights_;
  std::vector<std::size_t> touched_;
};

}  // namespace detail

void io::save_checkpoint(const std::string& path, const std::vector<Part>& parts) {
  const detail::Bookkeeping bookkeeping;
  constexpr const char* op = "io::save_checkpoint";
  detail::Owners*& owners = detail::Owners::latest();
  owners = nullptr;
  const detail::Checkpoint checkpoint(op, parts);
  // If a part was sharded, all ranks are here, and each now has the whole of it.
  owners ? owners->write_once(op, path, [&] { checkpoint.save(path); }) : checkpoint.save(path);
}

void io::load_checkpoint(const std::string& path, const std::vector<Part>& parts) {
  const detail::Bookkeeping bookkeeping;
  detail::Checkpoint("io::load_checkpoint", parts).load(path);
}

}  // namespace mantissa
