#include "world.h"

#include <cmath>

#include "../amp/precision_state.h"
#include "../autograd/ops/ops.h"
#include "../optim/narrow_weights.h"
#include "../optim/sharding.h"
#include "../tensor/generator.h"
#include "../tensor/kernels.h"
#include "../tensor/thread_state.h"
#include "data_parallel.h"

namespace mantissa::dist {

using namespace detail;

namespace {

void start_together(const std::shared_ptr<Ranks>& ranks, amp::Precision& precision,
                    const std::vector<Tensor>& parameters, const std::vector<Tensor>& buffers) {
  const Bookkeeping bookkeeping;
  PrecisionState& state = *PrecisionAccess::state(precision);
  const StateDict scales = precision.state_dict();
  std::vector<Tensor> tensors = parameters;
  tensors.insert(tensors.end(), buffers.begin(), buffers.end());
  for (const auto& [name, tensor] : scales) tensors.push_back(tensor);
  Signature layout;
  for (const Tensor& tensor : tensors) layout.add(array_of(tensor, "World::join"));
  for (const Tensor& parameter : parameters) {
    if (!state.fits(parameter))
      fail("World::join", "a parameter is ", array_of(parameter), ", which does not fit ", precision.name(),
           ": call setup first");
  }
  if (ranks->is_alone()) return;

  // Kernels round differently in each instruction set, which would let the replicas drift apart.
  ranks->meet(Greeting("World::join", layout.add(precision.name() + to_string(state.context) + cpu_isa())),
              "their tensors' shapes or dtypes, their precision, or their instruction set (see MANTISSA_ISA)");
  for (const Tensor& tensor : tensors) {
    const bool has_remainder = is_floating(tensor.dtype()) && is_narrow(tensor);
    const Tensor precise = has_remainder ? mantissa::clone(assembled_value(tensor).to(DType::f32)) : Tensor();
    ranks->broadcast(array_of(tensor));
    if (!has_remainder) continue;
    ranks->broadcast(array_of(precise));
    keep_remainder(tensor, precise);
  }
  precision.load_state_dict(scales);
  const Array random = save_generator();
  ranks->broadcast(random);
  restore_generator(random);

  if (!state.replicas || !static_cast<DataParallel&>(*state.replicas).is_of(*ranks))
    state.replicas = std::make_shared<DataParallel>(ranks);
  static_cast<DataParallel&>(*state.replicas).adopt(parameters, buffers);
}

}  // namespace

World::World() : World(std::span<const std::byte>()) {}
World::World(std::span<const std::byte> communicator) : ranks_(std::make_shared<Ranks>(communicator)) {}

World::~World() {
  try {
    ranks_->leave(std::uncaught_exceptions() > 0);
  } catch (const Error& error) {
    warn(error.what());
  }
}

int World::rank() const { return ranks_->rank; }
int World::size() const { return ranks_->size; }

void World::join(amp::Precision& precision, nn::Module& model) {
  std::vector<Tensor> buffers;
  for (const auto& [name, buffer] : model.named_buffers()) buffers.push_back(buffer);
  start_together(ranks_, precision, model.parameters(), buffers);
}

void World::join(amp::Precision& precision, const std::vector<Tensor>& parameters) {
  start_together(ranks_, precision, parameters, {});
}

void World::shard_optimizer(optim::Optimizer& optimizer) const {
  refuse_in_recording("World::shard_optimizer", "a change to an optimizer", "call it before the first step");
  OptimizerAccess::shard(optimizer, ranks_->is_alone() ? nullptr : ranks_);
}

Tensor World::shard(const Tensor& batch) const {
  if (array_of(batch, "World::shard").rank() == 0) fail("World::shard", "needs rows, but got ", array_of(batch));
  return slice(batch, 0, batch.size(0) * rank() / size(), batch.size(0) * (rank() + 1) / size());
}

void World::set_weight(double weight) {
  if (!(weight >= 0) || std::isinf(weight))
    fail("World::set_weight", "the weight must be finite and not negative, but is ", weight);
  ranks_->weight = weight;
}

void World::broadcast(const Tensor& tensor) const {
  const Array& array = array_of(tensor, "World::broadcast");
  if (array.has_repeats()) fail("World::broadcast", "elements of the ", array, " share memory: pass a clone");
  if (size() == 1) return;
  ranks_->meet(Greeting("World::broadcast", Signature().add(array)));
  ranks_->broadcast(array);
}

Tensor World::sum(const Tensor& tensor) const {
  const Array& array = array_of(tensor, "World::sum");
  if (!is_floating(array.dtype()))
    fail("World::sum", "needs a floating tensor, but got ", array, ": convert it to f64");
  const Array total = detail::clone(convert(array, compute_type(array.dtype())));
  if (size() == 1) return wrap(total);
  refuse_in_recording("World::sum", "an exchange among the ranks", "make it between steps");
  const Array host = transfer(total, Device::cpu());
  ranks_->meet(Greeting("World::sum", Signature().add(array)));
  ranks_->sum(host);
  return wrap(transfer(host, array.device()));
}

}  // namespace mantissa::dist
