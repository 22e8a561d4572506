#include "data_parallel.h"

#include <algorithm>

#include "../amp/fp8.h"
#include "../autograd/creation.h"
#include "../autograd/ops.h"
#include "../tensor/generator.h"
#include "../tensor/kernels.h"

namespace mantissa::detail {
namespace {

/// While it lasts, this rank draws from a stretch of the generator that is its own, so that dropout differs among the
/// ranks. Afterwards all go on from one place.
class OwnRandomNumbers {
 public:
  explicit OwnRandomNumbers(int rank) : offset_(static_cast<std::uint64_t>(rank) << 48) {
    read(common_);
    move_to(common_[1] + offset_);
  }
  /// Goes back to the common stretch, and says how far this rank has drawn.
  std::uint64_t end() {
    std::uint64_t now[2];
    read(now);
    const std::uint64_t draws = now[0] == common_[0] ? now[1] - offset_ - common_[1] : 0;  // a closure may seed
    skip(draws);
    return draws;
  }
  void skip(std::uint64_t draws) const { move_to(common_[1] + draws); }

 private:
  void read(std::uint64_t* words) {
    const Array state = save_generator();
    device_ = state.device();
    state.to_host(words);
  }
  void move_to(std::uint64_t counter) const {
    const std::uint64_t words[] = {common_[0], counter};
    restore_generator(Array::from_host(words, {2}, DType::i64, device_));
  }

  std::uint64_t offset_;
  std::uint64_t common_[2] = {};
  Device device_;
};

}  // namespace

std::string layout_of(const std::vector<Tensor>& tensors) {
  return listed(tensors, [](const Tensor& tensor) { return text(array_of(tensor, "World")); });
}

void DataParallel::agree(Share& share, const std::function<void()>& evaluate) {
  const char* op = "Precision::step";
  Ranks::Greeting own = Ranks::greeting(op, layout_of(share.parameters));
  std::optional<OwnRandomNumbers> random;
  auto give_up = [&](const char* why) {
    ranks_->report_failure(op, why);
    if (random) random->skip(0);
  };
  try {
    random.emplace(ranks_->rank);
    evaluate();
    own.draws = random->end();  // which also waits for the device, and throws what it has found
  } catch (const std::exception& error) {
    give_up(error.what());
    throw;
  } catch (...) {
    give_up("");
    throw;
  }
  own.weight = share.loss.defined() ? ranks_->weight.value_or(share.usual_weight) * share.used : 0;

  random->skip(0);
  double total = 0;
  std::uint64_t draws = 0;
  for (const Ranks::Greeting& each : ranks_->meet(own)) {
    total += each.weight;
    draws = std::max(draws, each.draws);
  }
  random->skip(draws);
  if (total > 0) return average(share, own.weight / total);
  share.loss = {};
}

void DataParallel::average(Share& share, double part) const {
  // First the small things, and which gradients and statistics any rank has.
  const Device device = share.parameters.front().device();
  auto is_pending = [&](const Tensor& buffer) {
    return std::ranges::any_of(share.statistics.values,
                               [&](const auto& each) { return array_of(each.first).is_same_view(array_of(buffer)); });
  };
  std::vector<double> figures{part > 0 ? part * share.loss.item() : 0,
                              share.saturated.defined() ? share.saturated.item() : 0};
  for (const Tensor& parameter : share.parameters) figures.push_back(part > 0 && parameter.grad().defined() ? 1 : 0);
  for (const Tensor& buffer : buffers) figures.push_back(part > 0 && is_pending(buffer) ? 1 : 0);
  const Tensor totals = tensor(figures, DType::f64);
  ranks_->sum({array_of(totals)}, 1);
  share.loss = totals[0].to(device);
  if (share.fp8) share.saturated = totals[1].to(device);

  const double* anyone_has = array_of(totals).data<double>() + 2;
  std::vector<Array> arrays;
  for (const Tensor& parameter : share.parameters) {
    Tensor& gradient = state_of(parameter).grad;
    const DType wide = compute_type(parameter.dtype());
    if (*anyone_has++ == 0) {
      gradient = {};
      continue;
    }
    gradient = gradient.defined() ? wrap(contiguous(convert(array_of(gradient), wide)))
                                  : zeros(parameter.shape(), wide, device);
    arrays.push_back(array_of(gradient));
  }
  std::vector<std::pair<Tensor, Tensor>> statistics;
  for (const Tensor& buffer : buffers) {
    if (*anyone_has++ == 0) continue;
    arrays.push_back(array_of(
        statistics.emplace_back(buffer, mantissa::clone(share.statistics.value_of(buffer).to(DType::f64))).second));
  }
  ranks_->sum(arrays, part);
  for (auto& [buffer, value] : statistics)
    value = (is_floating(buffer.dtype()) ? value : round(value)).to(buffer.dtype());
  for (const auto& pending : share.statistics.values) {  // a statistic of no joined model stays this rank's own
    if (std::ranges::none_of(
            buffers, [&](const Tensor& buffer) { return array_of(buffer).is_same_view(array_of(pending.first)); }))
      statistics.push_back(pending);
  }
  share.statistics.values = std::move(statistics);

  if (!share.fp8) return;
  std::vector<double> amaxes = share.fp8->seen_amaxes();
  if (part == 0) std::ranges::fill(amaxes, -1);
  share.fp8->set_seen_amaxes(ranks_->largest(amaxes));
}

}  // namespace mantissa::detail
