#include "program.h"

#include <algorithm>

#include "../kernels.h"
#include "../message.h"
#include "../snapshot.h"
#include "../tap.h"
#include "../weight_cast.h"

namespace mantissa::detail {
namespace {

void will_write(Storage& storage) {
  preserve_snapshot(storage);
  ++storage.version;
}

}  // namespace

Program::Program(Recorder&& recording)
    : code_(std::move(recording.code_)),
      constants_(std::move(recording.kept_)),
      guards_(std::move(recording.guards_)),
      effects_(std::move(recording.effects_)) {
  code_.device = recording.device_.value_or(Device::cpu());
  recorded_ = code_;
  recorded_lives_ = lifetimes(recorded_);
  for (const auto pass : {drop_repeats, drop_dead, keep_weight_casts, absorb_casts, absorb_activations,
                          absorb_quantized_maps, choose_layouts, pad_rows, fuse, plan_memory})
    pass(code_);

  const std::vector<Lifetime> lives = lifetimes(code_);
  for (std::size_t i = 0; i < code_.buffers.size(); ++i) {
    Buffer& buffer = code_.buffers[i];
    if (buffer.home != Home::outside) continue;
    const std::shared_ptr<Storage> storage = buffer.original.lock();
    if (!storage) {
      fail("compile", "cannot record a function that frees a tensor of shape ", buffer.shape,
           " that it has read, because every replay would read it again: pass it as an argument");
    }
    buffer.revision = storage->revision;
    buffer.stand_in->data = storage->data;
    outside_.push_back({storage.get(), &buffer, lives[i].writes > 0});
  }
  std::ranges::sort(outside_, {}, &Outside::storage);
  for (const std::size_t input : code_.inputs) writes_input_.push_back(lives[input].writes > 0);

  for (const Instruction& now : code_.instructions) {
    for (const auto* list : {&now.out, &now.in}) {
      for (const Value& value : *list) operands_.push_back(if_defined(value.view));
    }
  }
  calls_.reserve(code_.instructions.size());
  const Array* const* next = operands_.data();
  for (const Instruction& now : code_.instructions) {
    Call& call = calls_.emplace_back(now.call);
    call.out = {next, now.out.size()};
    call.in = {next + now.out.size(), now.in.size()};
    next += now.out.size() + now.in.size();
    if (now.fused) {
      (&call - 1)->then = &call;
    } else {
      launches_.push_back(&call);
    }
  }
}

bool Program::is_stale() const {
  auto has_changed = [](const Outside& o) {
    return o.buffer->original.expired() || o.storage->revision != o.buffer->revision;
  };
  auto is_exposed = [&](const WeightCast& kept) { return !keeps_cast(*code_.buffers[kept.weight].original.lock()); };
  return std::ranges::any_of(outside_, has_changed) || std::ranges::any_of(code_.weight_casts, is_exposed);
}

bool Program::guards_hold() const {
  return std::ranges::all_of(guards_, [](const Guard& holds) { return holds(); });
}

const Program::Outside* Program::find_outside(const Storage& storage) const {
  const auto found = std::ranges::lower_bound(outside_, &storage, {}, &Outside::storage);
  return found != outside_.end() && found->storage == &storage ? &*found : nullptr;
}

const Array* Program::overwritten_input(std::span<const Array* const> inputs) {
  auto overwrites = [&](std::size_t written, std::size_t used) {
    const Lifetime& writer = recorded_lives_[written];
    const Lifetime& user = recorded_lives_[used];
    return written != used && user.first <= writer.last_write && writer.first_write <= user.last;
  };
  written_inputs_.clear();
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (writes_input_[i]) written_inputs_.emplace_back(inputs[i]->storage().get(), code_.inputs[i]);
  }
  constexpr auto storage_of = &std::pair<const Storage*, std::size_t>::first;
  std::ranges::sort(written_inputs_, {}, storage_of);

  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const Storage* storage = inputs[i]->storage().get();
    const std::size_t input = code_.inputs[i];
    if (const Outside* state = find_outside(*storage)) {
      const auto other = static_cast<std::size_t>(state->buffer - code_.buffers.data());
      if (overwrites(input, other) || overwrites(other, input)) return inputs[i];
    }
    auto written = std::ranges::lower_bound(written_inputs_, storage, {}, storage_of);
    for (; written != written_inputs_.end() && written->first == storage; ++written) {
      if (overwrites(written->second, input)) return inputs[i];
    }
  }
  return nullptr;
}

void Program::bind(const Array& workspace) {
  if (std::exchange(workspace_, workspace.data<char>()) != workspace.data<char>()) {
    for (const Buffer& buffer : code_.buffers) {
      if (buffer.home == Home::workspace) buffer.stand_in->data = workspace_ + buffer.offset;
    }
    graph_ = {};
  }
  bind_weight_casts();
  // The first run also makes handles and plans, which cannot be made while a graph is being captured.
  if (!code_.device.is_cuda() || Tap::active() || scratch_ != Scratch::planned) {
    launch_ = Launch::one_by_one;
  } else {  // kernels report their errors to the thread that captured them
    launch_ = graph_ && graph_thread_ == std::this_thread::get_id() ? Launch::known_graph : Launch::new_graph;
  }
}

// These casts are up to date, unless it is the first step or someone else has written a weight.
void Program::bind_weight_casts() {
  shared_casts_.clear();
  for (const WeightCast& kept : code_.weight_casts) {
    const Array weight(code_.buffers[kept.weight].original.lock(), kept.weight_dtype);
    void* const cast = kept.is_read_only ? shared_casts_.emplace_back(cast_weight(weight, kept.cast_dtype)).data()
                                         : ensure_writable_cast(weight, kept.cast_dtype).data();
    if (std::exchange(code_.buffers[kept.cast].stand_in->data, cast) != cast) graph_ = {};
  }
}

void Program::run(std::span<const Array* const> inputs) {
  const bool stages = code_.device.is_cuda();  // a graph freezes its pointers
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const Array& input = *inputs[i];
    Storage& stand_in = *code_.buffers[code_.inputs[i]].stand_in;
    if (stages && staged_.size() == i) {
      const Array room({static_cast<std::int64_t>(stand_in.bytes) / size_of(input.dtype())}, input.dtype(),
                       code_.device);
      staged_.push_back(room.view(input.shape(), input.strides()));
    }
    if (stages) copy_into(staged_[i], input);
    stand_in.data = (stages ? staged_[i] : input).data();
    if (writes_input_[i]) will_write(*input.storage());
  }
  for (const Outside& state : outside_) {
    if (state.is_written) will_write(*state.storage);
  }
  run_calls();
  for (const auto& effect : effects_) effect();
  shared_casts_.clear();
  for (const WeightCast& kept : code_.weight_casts) {
    if (!kept.is_read_only) mark_cast_current(*code_.buffers[kept.weight].original.lock());
  }
  for (std::size_t i = 0; i < staged_.size(); ++i) {
    if (writes_input_[i]) copy_into(*inputs[i], staged_[i]);
  }
}

void Program::run_calls() {
  Backend& device = backend(code_.device);
  if (code_.device.is_cuda() && !Tap::active() && scratch_ != Scratch::planned) return measure_scratch(device);
  if (launch_ == Launch::new_graph) {
    graph_ = capture(device);
    graph_thread_ = std::this_thread::get_id();
  }
  if (launch_ != Launch::one_by_one && graph_) return graph_();
  for (const Call* call : launches_) Tap::pass(*call, device);
}

void Program::measure_scratch(Backend& device) {
  for (const Call* call : launches_) {
    code_.instructions[call - calls_.data()].scratch_bytes =
        static_cast<std::int64_t>(device.measure_scratch([&] { device.run(*call); }));
  }
  scratch_ = Scratch::measured;
}

bool Program::plan_scratch() {
  if (scratch_ != Scratch::measured) return false;
  plan_memory(code_);
  workspace_ = nullptr;
  scratch_ = Scratch::planned;
  return true;
}

std::function<void()> Program::capture(Backend& device) const {
  std::vector<std::span<char>> scratch;
  for (const Call* call : launches_) {
    const Instruction& now = code_.instructions[call - calls_.data()];
    scratch.emplace_back(workspace_ + now.scratch_offset, now.scratch_bytes);
  }
  return device.capture(launches_, scratch);
}

}  // namespace mantissa::detail
