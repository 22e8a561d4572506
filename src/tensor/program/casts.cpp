// The passes that remove casts. Kernels compute in f32 whatever their operands' dtypes are, and round once, so most
// casts can happen as a value is read or written, with the same bits and no pass over memory of their own.
#include <algorithm>
#include <optional>
#include <set>

#include "../weight_cast.h"
#include "code.h"

namespace mantissa::detail {
namespace {

bool is_narrow(DType dtype) { return is_floating(dtype) && size_of(dtype) < 4; }

/// One operand of one instruction.
struct Use {
  std::size_t at;
  Value* value;
  bool is_written;

  bool operator<(const Use& other) const { return at < other.at; }
};

class Absorber {
 public:
  explicit Absorber(Code& code) : code_(code) {
    for (std::size_t at = 0; at < code.instructions.size(); ++at) {
      for_each_operand(code.instructions[at], [&](Value& value, bool is_written) {
        add({at, &value, is_written});
        if (is_written) shared_writes_.add(at, code.buffers[value.buffer]);
      });
    }
  }

  /// Lets all who read the result of a widening cast read its source, if they all can.
  bool into_readers(std::size_t cast) {
    const Value from = code_.instructions[cast].in[slot_a];
    const Value to = code_.instructions[cast].out[0];
    if (!is_narrow(from.view.dtype()) || to.view.dtype() != DType::f32 || from.view.shape() != to.view.shape() ||
        !is_written_once(code_, lives_[to.buffer], to) ||
        is_written_between(from.buffer, cast, uses_[to.buffer].rbegin()->at)) {
      return false;
    }
    // The order of a sum depends on how its input lies in memory, so only a map takes a source that lies otherwise.
    auto can_read_source = [&](const Use& use) {
      const Call& call = code_.instructions[use.at].call;
      return use.is_written ||
             (traits_of(call).absorbs_input_casts && call.compute == DType::f32 &&
              (from.view.is_contiguous() || (call.as<kind::Map>() && use.value->view.is_same_view(to.view))));
    };
    if (!std::ranges::all_of(uses_[to.buffer], can_read_source)) return false;
    for (const Use& use : uses_[to.buffer]) {
      if (!use.is_written) move(use, from);
    }
    return true;
  }

  /// Lets all who write a temporary write its cast or copy, if that is its only reader and they all can.
  bool into_writers(std::size_t cast) {
    const Value from = code_.instructions[cast].in[slot_a];
    const Value to = code_.instructions[cast].out[0];
    const DType source = from.view.dtype();
    const bool rounds = source == DType::f32 && is_narrow(to.view.dtype());
    if ((!rounds && source != to.view.dtype()) || !is_temporary(from.buffer) || !from.view.covers_storage() ||
        from.view.shape() != to.view.shape() || code_.buffers[to.buffer].home != Home::workspace ||
        uses_[from.buffer].rbegin()->at != cast || uses_[to.buffer].begin()->at != cast || !to.view.is_contiguous()) {
      return false;
    }
    auto can_write_result = [&](const Use& use) {
      const Instruction& now = code_.instructions[use.at];
      return use.at == cast || (use.value == now.out.data() && traits_of(now.call).absorbs_result_cast &&
                                (!rounds || now.call.compute == DType::f32));
    };
    if (!std::ranges::all_of(uses_[from.buffer], can_write_result)) return false;
    for (const Use& use : uses_[from.buffer]) {
      if (use.at != cast) move(use, to);
    }
    return true;
  }

  /// Takes an absorbed cast out of the lists of uses.
  void forget(std::size_t cast) {
    for_each_operand(code_.instructions[cast], [&](const Value& value, bool /*is_written*/) {
      uses_[value.buffer].erase({cast, nullptr, false});
      writes_[value.buffer].erase(cast);
    });
  }

 private:
  void add(const Use& use) {
    uses_[use.value->buffer].insert(use);
    if (use.is_written) writes_[use.value->buffer].insert(use.at);
  }

  bool is_temporary(std::size_t buffer) const {
    return code_.buffers[buffer].home == Home::workspace && lives_[buffer].last < code_.instructions.size();
  }

  bool is_written_between(std::size_t buffer, std::size_t first, std::size_t last) const {
    const auto next = writes_[buffer].upper_bound(first);
    return (next != writes_[buffer].end() && *next <= last) ||
           shared_writes_.may_change(code_.buffers[buffer], first + 1, last);
  }

  /// Makes a view of a whole temporary the same view of `other`.
  void move(const Use& use, const Value& other) {
    const Array& view = use.value->view;
    *use.value = {
        other.view.is_contiguous() ? other.view.view(view.shape(), view.strides(), view.offset()) : other.view,
        other.buffer};
    add(use);
    if (use.is_written) lives_[other.buffer].writes = SIZE_MAX;  // it may now be written in parts
  }

  Code& code_;
  std::vector<Lifetime> lives_ = lifetimes(code_);
  std::vector<std::multiset<Use>> uses_{lives_.size()};       // of each buffer, in order
  std::vector<std::set<std::size_t>> writes_{lives_.size()};  // the instructions that write each buffer
  SharedWrites shared_writes_;
};

}  // namespace

void absorb_casts(Code& code) {
  Absorber absorber(code);
  std::vector<bool> is_absorbed(code.instructions.size());
  for (std::size_t at = 0; at < code.instructions.size(); ++at) {
    is_absorbed[at] = is_copy(code.instructions[at]) && (absorber.into_readers(at) || absorber.into_writers(at));
    if (is_absorbed[at]) absorber.forget(at);
  }
  erase_instructions(code, is_absorbed);
}

void keep_weight_casts(Code& code) {
  using Update = kind::Update;
  const std::vector<Lifetime> lives = lifetimes(code);
  for (std::size_t b = 0; b < lives.size(); ++b) {
    if (code.buffers[b].home == Home::input && lives[b].writes > 0) return;  // it may be a view of a weight
  }

  std::vector<std::optional<Value>> casts(code.buffers.size());  // the first of each weight
  for (std::size_t at = 0; at < code.instructions.size(); ++at) {
    Instruction& now = code.instructions[at];
    if (is_copy(now)) {
      const Value& from = now.in[slot_a];
      const Value& to = now.out[0];
      const std::shared_ptr<Storage> storage = code.buffers[from.buffer].original.lock();
      if (code.buffers[from.buffer].home == Home::outside && storage && keeps_cast(*storage) &&
          from.view.dtype() == DType::f32 && is_narrow(to.view.dtype()) && from.view.covers_storage() &&
          from.view.numel() == to.view.numel() && is_written_once(code, lives[to.buffer], to) && !casts[from.buffer]) {
        casts[from.buffer] = to;
      }
    }
    for (std::size_t first = 0; now.call.as<Update>() && first < now.out.size(); first += Update::outputs_each) {
      const Value& weight = now.out[first + Update::weight];
      const std::optional<Value>& cast = casts[weight.buffer];
      if (!cast || lives[weight.buffer].writes > 1 || lives[cast->buffer].last > at || !weight.view.covers_storage())
        continue;
      code.buffers[cast->buffer].home = Home::weight_cast;
      code.weight_casts.push_back({weight.buffer, cast->buffer, weight.view.dtype(), cast->view.dtype()});
      now.out[first + Update::cast] = *cast;
    }
  }
  for (std::size_t weight = 0; weight < casts.size(); ++weight) {  // a frozen weight's cast never has to be made again
    const std::optional<Value>& cast = casts[weight];
    if (!cast || lives[weight].writes > 0) continue;
    code.buffers[cast->buffer].home = Home::weight_cast;
    code.weight_casts.push_back({weight, cast->buffer, DType::f32, cast->view.dtype(), true});
  }
  std::erase_if(code.instructions, [&](const Instruction& now) {
    return is_copy(now) && code.buffers[now.out[0].buffer].home == Home::weight_cast;
  });
}

}  // namespace mantissa::detail
