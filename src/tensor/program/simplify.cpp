// The passes that drop work.
#include <algorithm>
#include <map>
#include <numeric>

#include "code.h"

namespace mantissa::detail {

std::vector<Lifetime> lifetimes(const Code& code) {
  std::vector<Lifetime> lives(code.buffers.size());
  for (std::size_t i = 0; i < code.instructions.size(); ++i) {
    for_each_operand(code.instructions[i], [&](const Value& value, bool is_written) {
      Lifetime& life = lives[value.buffer];
      life.first = std::min(life.first, i);
      life.last = i;
      if (!is_written) return;
      ++life.writes;
      life.first_write = std::min(life.first_write, i);
      life.last_write = i;
    });
  }
  for (const Value& result : code.results) {
    if (!result.view.defined()) continue;
    lives[result.buffer].first = std::min(lives[result.buffer].first, code.instructions.size());
    lives[result.buffer].last = code.instructions.size();
  }
  return lives;
}

bool may_overlap(const Code& code, std::size_t a, std::size_t b) {
  const auto [first, second] = std::minmax(code.buffers[a].home, code.buffers[b].home);
  return a == b || (second == Home::input && first != Home::workspace) ||
         (code.buffers[a].is_exposed && code.buffers[b].is_exposed);
}

void SharedWrites::add(std::size_t at, const Buffer& written) {
  if (written.home == Home::input) of_inputs_.push_back(at);
  if (written.home == Home::outside) of_outside_.push_back(at);
  if (written.is_exposed) of_exposed_.push_back(at);
}

bool SharedWrites::may_change(const Buffer& buffer, std::size_t first, std::size_t last) const {
  auto any = [&](const std::vector<std::size_t>& writes) {
    const auto next = std::ranges::lower_bound(writes, first);
    return next != writes.end() && *next <= last;
  };
  return (buffer.home == Home::input && (any(of_inputs_) || any(of_outside_))) ||
         (buffer.home == Home::outside && any(of_inputs_)) || (buffer.is_exposed && any(of_exposed_));
}

bool is_written_once(const Code& code, const Lifetime& life, const Value& written) {
  return code.buffers[written.buffer].home == Home::workspace && life.writes == 1 &&
         life.last < code.instructions.size() && written.view.covers_storage();
}

bool is_copy(const Instruction& instruction) {
  return is_map_of(instruction, MapOp::copy) && instruction.in[slot_a].view.defined();
}

void erase_instructions(Code& code, const std::vector<bool>& marks) {
  std::vector<Instruction> kept;
  for (std::size_t at = 0; at < code.instructions.size(); ++at) {
    if (!marks[at]) kept.push_back(std::move(code.instructions[at]));
  }
  code.instructions = std::move(kept);
}

bool is_map_of(const Instruction& instruction, MapOp op, int variant) {
  const auto* map = instruction.call.as<kind::Map>();
  return map && map->op == op && map->variant == variant;
}

namespace {

/// Whether two calls are of one kind, with the same parameters, inputs and shapes of results.
bool are_alike(const Instruction& a, const Instruction& b) {
  auto same_input = [](const Value& x, const Value& y) {
    return x.view.defined() == y.view.defined() && (!x.view.defined() || x.view.is_same_view(y.view));
  };
  auto same_result = [](const Value& x, const Value& y) {
    return x.view.defined() == y.view.defined() && x.view.dtype() == y.view.dtype() && x.view.shape() == y.view.shape();
  };
  return a.call.kind == b.call.kind && a.call.compute == b.call.compute && std::ranges::equal(a.in, b.in, same_input) &&
         std::ranges::equal(a.out, b.out, same_result);
}

/// A walk through a program that lets one buffer stand for another with the same values.
class Repeats {
 public:
  explicit Repeats(Code& code) : code_(code) {
    std::iota(stands_for_.begin(), stands_for_.end(), 0);
    for (std::size_t b = 0; b < lives_.size(); ++b)
      writes_input_ |= code.buffers[b].home == Home::input && lives_[b].writes > 0;
  }

  void visit(std::size_t at) {
    Instruction& now = code_.instructions[at];
    for (Value& value : now.in) {
      if (!value.view.defined() || stands_for_[value.buffer] == value.buffer) continue;
      value.buffer = stands_for_[value.buffer];
      value.view = value.view.rebased(code_.buffers[value.buffer].stand_in, value.view.dtype());
    }
    bool is_fixed = traits_of(now.call).is_pure;
    for (const Value& value : now.out) {
      if (!value.view.defined()) continue;
      is_fixed &= is_written_once(code_, lives_[value.buffer], value);
      changed_at_[value.buffer] = at + 1;
      shared_writes_.add(at, code_.buffers[value.buffer]);
    }
    if (!is_fixed || now.in.empty() || !now.in[0].view.defined()) return;
    if (is_copy(now) && changes_nothing(at)) return replace(now.out[0].buffer, now.in[0].buffer);

    constexpr std::size_t most_tried = 16;
    std::vector<std::size_t>& others = readers_[now.in[0].buffer];
    for (const std::size_t earlier : std::span(others).last(std::min(others.size(), most_tried))) {
      if (!repeats(at, earlier)) continue;
      for (std::size_t i = 0; i < now.out.size(); ++i) {
        if (now.out[i].view.defined()) replace(now.out[i].buffer, code_.instructions[earlier].out[i].buffer);
      }
      return;
    }
    others.push_back(at);
  }

 private:
  void replace(std::size_t buffer, std::size_t with) {
    stands_for_[buffer] = with;
    lives_[with].last = std::max(lives_[with].last, lives_[buffer].last);
  }

  bool changes_nothing(std::size_t copy) const {
    const Value& from = code_.instructions[copy].in[0];
    const Value& to = code_.instructions[copy].out[0];
    const Lifetime& life = lives_[from.buffer];
    const Buffer& source = code_.buffers[from.buffer];
    return from.view.dtype() == to.view.dtype() && from.view.covers_storage() && from.view.numel() == to.view.numel() &&
           (life.writes == 0 || life.last_write < copy) &&
           (source.home == Home::workspace || (source.home == Home::outside && !writes_input_ && !source.is_exposed));
  }

  bool has_changed_since(std::size_t at, const Value& value) const {
    return value.view.defined() &&
           (changed_at_[value.buffer] > at || shared_writes_.may_change(code_.buffers[value.buffer], at, SIZE_MAX));
  }

  // But for a cast, a result that is no longer needed is not kept for the repeat. That would undo `recompute`.
  bool repeats(std::size_t at, std::size_t earlier) const {
    const Instruction& first = code_.instructions[earlier];
    auto is_alive = [&](const Value& value) { return !value.view.defined() || lives_[value.buffer].last > at; };
    return are_alike(code_.instructions[at], first) && (is_copy(first) || std::ranges::all_of(first.out, is_alive)) &&
           std::ranges::none_of(first.in, [&](const Value& value) { return has_changed_since(earlier, value); });
  }

  Code& code_;
  std::vector<Lifetime> lives_ = lifetimes(code_);
  std::vector<std::size_t> stands_for_ = std::vector<std::size_t>(lives_.size());
  std::vector<std::size_t> changed_at_ = stands_for_;  // just after each buffer's latest write
  SharedWrites shared_writes_;
  std::map<std::size_t, std::vector<std::size_t>> readers_;  // the calls so far, by their first input
  bool writes_input_ = false;
};

}  // namespace

void drop_repeats(Code& code) {
  Repeats repeats(code);
  for (std::size_t at = 0; at < code.instructions.size(); ++at) repeats.visit(at);
}

void drop_dead(Code& code) {
  std::vector<bool> needed(code.buffers.size());
  for (std::size_t i = 0; i < needed.size(); ++i) needed[i] = code.buffers[i].home != Home::workspace;
  for (const Value& result : code.results) {
    if (result.view.defined()) needed[result.buffer] = true;
  }
  std::vector<bool> is_dead(code.instructions.size());
  for (std::size_t at = is_dead.size(); at-- > 0;) {
    const Instruction& now = code.instructions[at];
    auto is_needed = [&](const Value& value) { return value.view.defined() && needed[value.buffer]; };
    is_dead[at] = !traits_of(now.call).can_fail && std::ranges::none_of(now.out, is_needed);
    // A call may write only part of a buffer, or add to it, so its outputs stay needed too.
    if (!is_dead[at]) for_each_operand(now, [&](const Value& value, bool) { needed[value.buffer] = true; });
  }
  erase_instructions(code, is_dead);
}

}  // namespace mantissa::detail
