#include "ranks.h"

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <thread>

#include "../tensor/kernels.h"
#include "../tensor/message.h"
#include "../tensor/program/recorder.h"

namespace mantissa::detail {
namespace {
constexpr const char* farewell = "~World";
}

Ranks::Ranks() : transport_(connect_ranks()) {
  if (!transport_) return;
  rank = transport_->rank;
  size = transport_->size;
  // Idle threads spin, so ranks that each took every core would crawl.
  const int cores_each = std::max(static_cast<int>(std::thread::hardware_concurrency()) / transport_->neighbours, 1);
  if (!std::getenv("OMP_NUM_THREADS") && get_num_threads() > cores_each) set_num_threads(cores_each);
}

Ranks::Greeting Ranks::greeting(const char* op, const std::string& description) {
  Greeting own{};
  std::snprintf(own.op, sizeof own.op, "%s", op);
  for (const char letter : description)
    own.signature = (own.signature ^ static_cast<unsigned char>(letter)) * 0x100000001b3;
  return own;
}

std::vector<Ranks::Greeting> Ranks::gather(const Greeting& own) {
  std::vector<Greeting> all(size);
  transport_->gather(&own, all.data(), sizeof own);
  has_ended_ = std::ranges::any_of(all, [](const Greeting& each) { return std::strcmp(each.op, farewell) == 0; });
  return all;
}

std::vector<Ranks::Greeting> Ranks::meet(const Greeting& own) {
  refuse_in_recording(own.op, "an exchange among the ranks", "make it between steps");
  if (has_ended_) fail(own.op, "a rank has left, or the World is gone");
  std::vector<Greeting> all = gather(own);
  ++failed_meetings;
  for (int other = 0; other < size; ++other) {
    const Greeting& theirs = all[other];
    const char* failure = theirs.failure;
    if (std::strcmp(theirs.op, farewell) == 0)
      fail(own.op, "rank ", other, " has left", failure, ", while rank ", rank, " goes on");
    if (*failure != 0) fail(own.op, "rank ", other, " failed: ", failure);
  }
  for (int other = 0; other < size; ++other) {
    const char* op = all[other].op;
    if (std::strcmp(op, own.op) != 0)
      fail(own.op, "rank ", rank, " is here, but rank ", other, " is in ", op, ": all must make the same calls");
    if (all[other].signature != own.signature) {
      fail(own.op, "ranks ", rank, " and ", other,
           " differ in their tensors' shapes or dtypes, their precision, their optimizers' step counts or rates, or "
           "their instruction set (see MANTISSA_ISA)");
    }
  }
  --failed_meetings;
  return all;
}

void Ranks::report_failure(const char* op, const char* why) {
  Greeting own = greeting(op, "");
  std::snprintf(own.failure, sizeof own.failure, "%s", *why != 0 ? why : "an exception");
  if (!has_ended_) gather(own);
}

void Ranks::leave(bool has_failed) {
  Greeting own = greeting(farewell, "");
  if (has_failed) std::snprintf(own.failure, sizeof own.failure, " with an exception");
  const std::unique_ptr<Transport> transport = std::move(transport_);
  if (!std::exchange(has_ended_, true) && transport) transport->say_farewell(&own, sizeof own, has_failed);
}

void Ranks::sum(const std::vector<Array>& arrays, double factor) {
  constexpr std::int64_t bucket = 1 << 18;  // values: enough to hide a network's latency, and few enough for the cache
  for (const DType dtype : {DType::f32, DType::f64}) {
    std::vector<Array> pieces;
    std::int64_t count = 0;
    for (const Array& array : arrays) {
      for (std::int64_t done = 0; array.dtype() == dtype && done < array.numel();) {
        const std::int64_t taken = std::min(bucket - count, array.numel() - done);
        pieces.push_back(array.reshaped({array.numel()}).sliced(0, done, taken));
        done += taken;
        if ((count += taken) == bucket) sum_bucket(std::exchange(pieces, {}), std::exchange(count, 0), factor);
      }
    }
    if (count > 0) sum_bucket(pieces, count, factor);
  }
}

// A GPU's bucket is packed there, and crosses in one transfer each way, through the back end's pinned memory.
void Ranks::sum_bucket(const std::vector<Array>& pieces, std::int64_t count, double factor) {
  const Array packed({round_up<std::int64_t>(count, size)}, pieces[0].dtype(), pieces[0].device());
  auto for_each_piece = [&](const Array& all, const auto& move) {
    for (std::int64_t i = 0, start = 0; i < std::ssize(pieces); start += pieces[i++].numel())
      move(pieces[i], all.sliced(0, start, pieces[i].numel()));
  };
  const std::int64_t filled_to = factor == 0 ? 0 : count;  // 0 times NaN would be NaN
  fill(packed.sliced(0, filled_to, packed.numel() - filled_to), 0);
  for_each_piece(packed, [&](const Array& piece, const Array& place) {
    if (factor != 0) map_into(place, MapOp::mul, 0, piece.dtype(), {.arrays = {&piece}, .scalars = {0, factor}});
  });
  const Array host = transfer(packed, Device::cpu());
  transport_->sum(host.data(), host.numel(), host.dtype());
  for_each_piece(transfer(host, packed.device()), copy_into);
}

void Ranks::broadcast(const Array& array) {
  const Array host = clone(transfer(array, Device::cpu()));
  transport_->broadcast(host.data(), host.bytes());
  if (rank != 0) copy_into(array, transfer(host, array.device()));
}

std::vector<double> Ranks::largest(std::vector<double> values) {
  std::vector<double> all(values.size() * size);
  transport_->gather(values.data(), all.data(), values.size() * sizeof(double));
  for (std::size_t i = 0; i < all.size(); ++i) values[i % values.size()] = std::max(values[i % values.size()], all[i]);
  return values;
}

}  // namespace mantissa::detail
