#include "batches.h"

#include "../autograd/ops/creation.h"
#include "../autograd/ops/ops.h"
#include "../autograd/tensor_state.h"
#include "../tensor/generator.h"
#include "../tensor/kernels.h"
#include "../tensor/philox.h"
#include "../tensor/program/recorder.h"

namespace mantissa::io {

using namespace detail;
using std::int64_t;

Batches::Batches(int64_t count, int64_t batch_size, const BatchesOptions& options)
    : count_(count), batch_size_(batch_size), drop_last_(options.drop_last), device_(options.device) {
  if (count < 1 || batch_size < 1)
    fail("Batches", "the count and the batch size must be positive, but are ", count, " and ", batch_size);
  if (drop_last_ && batch_size > count)
    fail("Batches", "with drop_last, ", count, " items make no batch of ", batch_size);
  seed_ = options.seed ? static_cast<int64_t>(*options.seed) : randint(0, int64_t{1} << 53, {}).to_vector<int64_t>()[0];
}

int64_t Batches::size() const { return drop_last_ ? count_ / batch_size_ : (count_ - 1) / batch_size_ + 1; }

Tensor Batches::next() {
  refuse_in_recording("Batches::next", "taking the next batch", "pass the batch to the call");
  if (!order_.defined()) {  // each epoch has a generator of its own, so its order depends on no other draw
    const std::uint64_t words[] = {philox(seed_, epoch_, 2).word[0], 0};
    const Array generator = Array::from_host(words, {2}, DType::i64, Device::cpu());
    const Array keys = draw_from(generator, RandomOp::uniform, {count_}, DType::f64, 0, 1);
    order_ = wrap(order(OrderOp::smallest, keys, count_)).to(device_);
  }
  Tensor index = clone(slice(order_, 0, taken_, taken_ + std::min(batch_size_, count_)));
  taken_ += index.numel();
  end_spent_epoch();
  return index;
}

void Batches::end_spent_epoch() {
  if (count_ - taken_ >= (drop_last_ ? batch_size_ : 1)) return;
  ++epoch_;
  taken_ = 0;
  order_ = {};
}

StateDict Batches::state_dict() const {
  auto number = [](int64_t value) { return from_vector<int64_t>({value}, {}); };
  return {{"seed", number(seed_)}, {"count", number(count_)}, {"epoch", number(epoch_)}, {"taken", number(taken_)}};
}

void Batches::load_state_dict(const StateDict& state) {
  const char* op = "Batches::load_state_dict";
  require_same_keys(op, state_dict(), state);
  auto number = [&](const char* key) {
    if (state.at(key).dtype() != DType::i64) fail(op, key, " must be i64, but is ", array_of(state.at(key)));
    return state.at(key).to_vector<int64_t>()[0];
  };
  const int64_t seed = number("seed"), count = number("count"), epoch = number("epoch"), taken = number("taken");
  if (count != count_) fail(op, "the state is of ", count, " items, but there are ", count_);
  if (epoch < 0 || taken < 0 || taken > count)
    fail(op, "there is no place after ", taken, " of ", count, " items in epoch ", epoch);
  std::tie(seed_, epoch_, taken_) = std::tuple(seed, epoch, taken);
  order_ = {};
  end_spent_epoch();
}

}  // namespace mantissa::io
