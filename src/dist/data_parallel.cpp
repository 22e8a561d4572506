#include "data_parallel.h"

#include <algorithm>
#include <bit>

#include "../amp/step/step.h"
#include "../autograd/ops/creation.h"
#include "../optim/sharding.h"
#include "../tensor/generator.h"
#include "overlap.h"

namespace mantissa::detail {
namespace {

constexpr const char* alike_in_a_step =
    "their parameters' shapes or dtypes, their kind of device, their optimizers' rates or sharding, or the step's "
    "options";

bool is_sharded(const Sharding* sharding) { return sharding != nullptr; }

}  // namespace

void DataParallel::adopt(const std::vector<Tensor>& parameters, const std::vector<Tensor>& buffers) {
  for (const Tensor& parameter : parameters) parameters_.insert(Access::state(parameter));
  for (const Tensor& buffer : buffers) {
    if (std::ranges::count(buffers_, Access::state(buffer), Access::state) == 0) buffers_.push_back(buffer);
  }
  end_step();
}

void DataParallel::take_step(const std::function<void()>& step) {
  const Scoped fresh(now_, {});
  ranks_->has_just_failed = false;
  try {
    step();
    if (now_.phase == Phase::exchanging) close();
  } catch (const std::exception& error) {
    give_up(error.what());
    throw;
  } catch (...) {
    give_up("");
    throw;
  }
  end_step();
}

void DataParallel::evaluate(const PrecisionState& precision, const std::vector<optim::Optimizer*>& optimizers,
                            const amp::StepOptions& options, const std::function<void()>& evaluation) {
  now_ = {.precision = &precision};
  describe(optimizers, options);
  now_.meetings_before = ranks_->meetings;
  look_at_buffers(true);
  now_.generator_before = generators_.separate();
  evaluation();
  if (now_.replica.is_whole) return;  // its program may hold the update too, so the second meeting comes after that
  close();
  if (std::ranges::any_of(now_.replica.shardings, is_sharded)) enter(Phase::awaited);
}

void DataParallel::describe(const std::vector<optim::Optimizer*>& optimizers, const amp::StepOptions& options) {
  const bool is_whole = is_all_kernels(optimizers, options);
  Replica& replica = now_.replica = {.buffers = buffers_, .fp8 = now_.precision->fp8.get(), .is_whole = is_whole};
  const Device device = optimizers.front()->parameters().front().device();
  now_.signature.add(is_whole).add(device.is_cuda());
  for (const double limit : {options.clip_norm, options.clip_value})
    now_.signature.add(limit > 0 ? std::bit_cast<std::uint64_t>(limit) : 0);
  for (const optim::Optimizer* optimizer : optimizers) {
    const Sharding* sharding = OptimizerAccess::sharding(*optimizer);
    if (sharding && sharding->owners != ranks_) fail(step_op, "the optimizer is sharded in another World");
    now_.signature.add(sharding ? sharding->unit : 0);
    for (std::size_t group = 0; group < optimizer->group_count(); ++group)
      now_.signature.add(std::bit_cast<std::uint64_t>(optimizer->lr(group)));
    convert_in_place(replica.step_counts.emplace_back(OptimizerAccess::steps(*optimizer)), DType::f64, device);
    for (const Tensor& parameter : optimizer->parameters()) {
      const Array& array = array_of(parameter);
      if (!parameters_.contains(Access::state(parameter)))
        fail(step_op, "the parameter ", array, " may differ among the ranks: pass its model to World::join");
      if (array.device() != device) fail_devices(step_op, device, array.device());
      if (sharding) Sharding::require_divisible(parameter);
      fit_remainder(parameter, sharding);  // which the update could not do, in the middle of the exchange
      now_.signature.add(array);
      replica.parameters.push_back(parameter);
      replica.shardings.push_back(sharding);
    }
  }
  for (const Tensor& buffer : buffers_) now_.signature.add(array_of(buffer));
  if (!weights_.defined() || weights_.device() != device) weights_ = zeros({2}, DType::f64, device);
  replica.weight = weights_[0];
  replica.total_weight = weights_[1];
}

void DataParallel::backward(const Share& share, const Tensor& loss, const Store& store) {
  const bool has_closure_met = !recorder() && ranks_->meetings > now_.meetings_before;
  const Overlap overlap{[&](std::vector<int> turns) { open(share, std::move(turns)); },
                        [&](std::size_t parameter) { now_.exchange->take(parameter, share); }, has_closure_met};
  overlap.backward(loss, now_.replica.parameters, store);
}

Tensor DataParallel::average(const Share& share, Gradients& gradients) {
  if (!now_.exchange) {  // there was no last backward to run beside
    const std::vector<Tensor>& parameters = now_.replica.parameters;
    std::vector<int> turns(parameters.size());
    int turn = 0;
    for (std::size_t p = parameters.size(); p-- > 0;) turns[p] = state_of(parameters[p]).grad.defined() ? ++turn : 0;
    open(share, std::move(turns));
  }
  return now_.exchange->average(share, gradients, generators_);
}

/// Works out what this rank needs, and begins the exchange. A recording cannot meet the others, so until it has heard
/// otherwise, it takes them to need the same.
void DataParallel::open(const Share& share, std::vector<int> turns) {
  const Bookkeeping bookkeeping;
  const Replica& replica = now_.replica;
  look_at_buffers(true);
  Plan needs{.turns = std::move(turns),
             .written = std::vector<int>(replica.buffers.size()),
             .amaxes = std::vector<int>(replica.fp8 ? replica.fp8->bound_count() : 0)};
  needs.flags[Plan::has_loss] = share.has_loss;
  needs.flags[Plan::needs_whole_gradients] =
      share.needs_whole_gradients || !std::ranges::all_of(replica.shardings, is_sharded);
  needs.flags[Plan::draws_on_device] =  // after the closure, which may have drawn nothing
      now_.precision->recipe() || std::ranges::any_of(replica.parameters, [](const Tensor& parameter) {
        return state_of(parameter).weight && weight_state(parameter).rounds_at_random;
      });
  for (const Tensor& buffer : replica.buffers) {
    needs.pending.push_back(std::ranges::any_of(share.statistics.values, [&](const auto& each) {
      return array_of(each.first).is_same_view(array_of(buffer));
    }));
  }
  Proposal& proposal = now_.proposal = {with_present_needs(std::move(needs)), share.weight, share.used};
  if (recorder()) {
    proposal.recorded = now_.agreed.value_or(proposal.needs);
  } else {
    agree(proposal, nullptr);
  }
  now_.exchange = std::make_shared<Exchange>(*ranks_, replica, recorder() ? *proposal.recorded : *now_.agreed);
}

/// Adds the needs that can change between two replays of one program.
Plan DataParallel::with_present_needs(Plan needs) const {
  needs.flags[Plan::draws_on_device] |= generator_device() == now_.replica.device();
  for (std::size_t b = 0; b < needs.written.size(); ++b) needs.written[b] |= is_written_[b];
  for (std::size_t w = 0; w < needs.amaxes.size(); ++w) needs.amaxes[w] |= now_.replica.fp8->has_history(w);
  return needs;
}

std::function<bool(Program&)> DataParallel::end_recording() {
  now_.exchange = {};
  look_at_buffers(false);  // the rest of the step has written them, but only in the recording
  recorder()->guard(this, [this, weak = std::weak_ptr(now_.precision->replicas), plan = *now_.proposal.recorded] {
    if (weak.expired() || !now_.precision) return false;
    const Fp8State* fp8 = now_.replica.fp8;
    const bool has_room = plan.turns.size() == now_.replica.parameters.size() &&
                          plan.written.size() == buffers_.size() &&
                          plan.amaxes.size() == (fp8 ? fp8->bound_count() : 0);
    return has_room && (!now_.agreed || now_.agreed == plan);
  });
  return [this, proposal = now_.proposal](Program& program) mutable { return agree(proposal, &program); };
}

/// The first meeting. It is held again until every rank's program, if it has one, follows the plan. Says whether this
/// one's does.
bool DataParallel::agree(Proposal& proposal, Program* program) {
  Greeting own(step_op, Signature(now_.signature).add(proposal.needs.amaxes.size()));
  own.weight = ranks_->weight.value_or(proposal.usual_weight) * proposal.used * proposal.needs.flags[Plan::has_loss];
  own.recorded = proposal.recorded ? proposal.recorded->signature() : 0;
  own.company = proposal.company;
  own.device = now_.replica.device().index();
  own.may_be_behind = may_be_behind_;
  if (program) own.launch = program->launch();
  Plan plan = with_present_needs(proposal.needs);
  if (own.weight == 0) {
    plan.flags[Plan::has_loss] = 0;
    for (std::vector<int>* list : {&plan.turns, &plan.pending}) std::ranges::fill(*list, 0);
  }

  std::vector<Greeting> all;
  auto anyone = [&](const auto& holds) { return std::ranges::any_of(all, holds); };
  do {
    if (now_.agreed) plan.include(now_.agreed->entries());  // a plan only grows, so the meetings come to an end
    own.needs = plan.signature();
    all = ranks_->meet(own, alike_in_a_step);
    if (anyone([&](const Greeting& each) { return each.needs != own.needs; }))
      plan.include(ranks_->largest(plan.entries()));
    now_.agreed = plan;
    if (proposal.recorded && proposal.recorded != plan) return false;
  } while (anyone(
      [agreed = plan.signature()](const Greeting& each) { return each.recorded != 0 && each.recorded != agreed; }));

  // The device compares the step counts in every step, but a GPU would tell of a difference only later.
  if (anyone([](const Greeting& each) { return each.may_be_behind; })) {
    Signature counts;
    for (const Tensor& count : now_.replica.step_counts) counts.add(static_cast<std::uint64_t>(count.item()));
    ranks_->meet(Greeting(step_op, counts), "their optimizers' step counts");
    may_be_behind_ = false;
  }

  double total = 0, largest = 0;
  std::vector<int> devices;
  for (const Greeting& each : all) {
    total += each.weight;
    largest = std::max(largest, each.weight);
    devices.push_back(each.device);
  }
  ranks_->has_just_failed = true;  // if connecting fails, it does so on all
  ranks_->router->connect(devices);
  ranks_->has_just_failed = false;
  now_.owes_weights = now_.replica.is_whole;
  enter(Phase::exchanging);
  now_.replica.weight.fill_(now_.replica.known_weight = own.weight > 0 ? own.weight / largest : 0);
  now_.replica.total_weight.fill_(total > 0 ? total / largest : 1);
  if (!program) return true;

  // NCCL wants all ranks to capture their graphs together, and to launch only those that were captured together. So
  // programs that have not met before run one by one, and capture if they meet again.
  using Launch = Program::Launch;
  const bool have_met = own.company != 0 && !anyone([&](const Greeting& each) { return each.company != own.company; });
  const Launch common = std::ranges::min(all, {}, &Greeting::launch).launch;
  program->limit_launch(have_met && ranks_->router->stays_on_device() ? common : Launch::one_by_one);
  if (!have_met) {
    proposal.company = ranks_->meetings;
    program->drop_graph();
  }
  return true;
}

void DataParallel::update(const std::function<void(const Confirm&)>& change) {
  const bool has_shards = std::ranges::any_of(now_.replica.shardings, is_sharded);
  if (!has_shards) return change({});
  {
    const Scoped updating(ranks_->are_updating, true);
    change([&] {
      if (now_.replica.is_whole) return;
      // The user's hook, schedule or optimizer may have thrown on some rank, and then none may update its part.
      ranks_->meet(Greeting(step_op));
      now_.owes_weights = true;
      enter(Phase::exchanging);
    });
  }
  if (!now_.exchange) now_.exchange = std::make_shared<Exchange>(*ranks_, now_.replica, *now_.agreed);
  now_.exchange->gather_weights();
  if (!scatters(recorder() ? *now_.proposal.recorded : *now_.agreed)) return;
  for (const Tensor& parameter : now_.replica.parameters) parameter.zero_grad();  // only a part of each was summed
}

void DataParallel::look_at_buffers(bool notes_writes) {
  for (std::size_t b = 0; b < buffers_.size(); ++b) {
    const std::uint64_t version = array_of(buffers_[b]).storage()->version;
    if (std::exchange(versions_[b], version) != version && notes_writes) is_written_[b] = 1;
  }
}

void DataParallel::enter(Phase phase) {
  now_.phase = phase;
  ranks_->is_exchanging = phase == Phase::exchanging;
}

/// The second meeting. It also levels the generators, if the device has not.
void DataParallel::close() {
  const Bookkeeping bookkeeping;
  enter(Phase::awaited);
  const bool is_separate = now_.generator_before.defined();
  const bool is_level = now_.agreed->flags[Plan::has_loss] != 0 && now_.agreed->flags[Plan::draws_on_device] != 0;
  Greeting own(step_op);
  if (is_separate && !is_level) array_of(generators_.own_state(Device::cpu())).to_host(own.generator);
  const std::vector<Greeting> all = ranks_->meet(own);
  enter(Phase::free);
  if (!is_separate) return;
  if (!is_level) {
    const Array states({ranks_->size, 2}, DType::i64, Device::cpu());
    for (int rank = 0; rank < ranks_->size; ++rank)
      std::ranges::copy(all[rank].generator, states.data<std::int64_t>() + 2 * rank);
    generators_.level(wrap(states));
  }
  now_.generator_before = {};
  now_.borrows_generator = is_level ? now_.replica.device() : Device::cpu();
}

void DataParallel::give_up(const char* why) {
  const Bookkeeping bookkeeping;
  may_be_behind_ |= now_.agreed.has_value();
  if (now_.phase == Phase::exchanging) {
    try {
      Exchange rest(*ranks_, now_.replica, *now_.agreed);
      rest.make_up_for_failure();
      if (now_.owes_weights) rest.gather_weights();
    } catch (const std::exception&) {
      ranks_->abandon();  // the error that the user gets is the first
    }
    enter(Phase::awaited);
  }
  if (now_.phase == Phase::awaited && !ranks_->has_just_failed) ranks_->report_failure(step_op, why);
  if (now_.generator_before.defined()) {
    restore_generator(array_of(now_.generator_before));
    if (now_.agreed) std::ranges::for_each(now_.replica.parameters, &Tensor::zero_grad);  // they are half exchanged
  }
  if (now_.borrows_generator) generators_.give_back(*now_.borrows_generator);
}

void DataParallel::end_step() {
  const Bookkeeping bookkeeping;
  if (now_.borrows_generator) generators_.give_back(*now_.borrows_generator);
  is_written_.assign(buffers_.size(), 0);
  versions_.resize(buffers_.size());
  look_at_buffers(false);
}

}  // namespace mantissa::detail
