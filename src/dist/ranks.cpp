#include "ranks.h"

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <thread>

#include "../tensor/kernels.h"
#include "../tensor/message.h"

namespace mantissa::detail {
namespace {

constexpr const char* farewell = "~World";

bool is_leaving(const Greeting& greeting) { return std::strcmp(greeting.op, farewell) == 0; }

}  // namespace

Greeting::Greeting(const char* its_op, Signature its_signature) : signature(its_signature.value) {
  std::snprintf(op, sizeof op, "%s", its_op);
}

Ranks::Ranks(std::span<const std::byte> communicator) : transport_(connect_ranks(communicator)) {
  rank = transport_->rank;
  size = transport_->size;
  router = std::make_shared<Router>(*transport_);
  set_local_rank(transport_->local_rank);
  // Idle threads spin, so ranks that each took every core would crawl.
  const int cores_each = std::max(static_cast<int>(std::thread::hardware_concurrency()) / transport_->neighbours, 1);
  if (size > 1 && !std::getenv("OMP_NUM_THREADS") && get_num_threads() > cores_each) set_num_threads(cores_each);
}

std::vector<Greeting> Ranks::gather(const Greeting& own) {
  std::vector<Greeting> all(size);
  transport_->gather(&own, all.data(), sizeof own);
  has_ended_ = std::ranges::any_of(all, is_leaving);
  ++meetings;
  return all;
}

std::vector<Greeting> Ranks::meet(const Greeting& own, const char* signed_for) {
  refuse_in_recording(own.op, "an exchange among the ranks", "make it between steps");
  if (has_ended_) fail(own.op, "a rank has left, or the World is gone");
  if (is_exchanging) fail(own.op, "the ranks are in the middle of a step's exchange: call it between steps");
  has_just_failed = true;
  std::vector<Greeting> all = gather(own);
  for (int other = 0; other < size; ++other) {
    const char* failure = all[other].failure;
    if (is_leaving(all[other])) fail(own.op, "rank ", other, " has left", failure, ", while rank ", rank, " goes on");
    if (*failure != 0) fail(own.op, "rank ", other, " failed: ", failure);
  }
  for (int other = 0; other < size; ++other) {
    const char* op = all[other].op;
    if (std::strcmp(op, own.op) != 0)
      fail(own.op, "rank ", rank, " is here, but rank ", other, " is in ", op, ": all must make the same calls");
    if (all[other].signature != own.signature) fail(own.op, "ranks ", rank, " and ", other, " differ in ", signed_for);
  }
  has_just_failed = false;
  return all;
}

void Ranks::report_failure(const char* op, const char* why) {
  Greeting own(op);
  std::snprintf(own.failure, sizeof own.failure, "%s", *why != 0 ? why : "an exception");
  if (!has_ended_) gather(own);
}

void Ranks::leave(bool has_failed) {
  Greeting own(farewell);
  if (has_failed) std::snprintf(own.failure, sizeof own.failure, " with an exception");
  own.has_programs = router.use_count() > 1;
  const std::unique_ptr<Transport> transport = std::move(transport_);
  router->flush();
  std::vector<Greeting> all(size);
  if (std::exchange(has_ended_, true) || !transport->say_farewell(&own, all.data(), sizeof own, has_failed)) return;
  if (std::ranges::all_of(all, [](const Greeting& each) { return is_leaving(each) && !each.has_programs; }))
    router->close();
}

void Ranks::abandon() {
  has_ended_ = true;
  transport_->abandon();
}

void Ranks::exchange(CollectiveOp op, const Array& array, const Parts& parts) {
  transport_->start(op, std::array{span_of(array, parts)});
  transport_->finish();
}

void Ranks::sum(const Array& array) { exchange(CollectiveOp::all_reduce, array, Parts::of(array.numel(), size, 1)); }

void Ranks::broadcast(const Array& array) {
  const Array host = clone(transfer(array, Device::cpu()));
  transport_->broadcast(host.data(), host.bytes());
  if (rank != 0) copy_into(array, transfer(host, array.device()));
}

std::vector<int> Ranks::largest(std::vector<int> values) {
  std::vector<int> all(values.size() * size);
  transport_->gather(values.data(), all.data(), values.size() * sizeof(int));
  for (std::size_t i = 0; i < all.size(); ++i) values[i % values.size()] = std::max(values[i % values.size()], all[i]);
  return values;
}

void Ranks::assemble(const std::string& description) {
  constexpr const char* op = "gathering sharded state";
  if (has_ended_) fail(op, "the other ranks' parts are gone: save, export or tear down before the World ends");
  meet(Greeting(op, Signature().add(description)), "their optimizers' parameters, state or step counts");
  latest() = this;
}

void Ranks::gather_parts(const Array& whole, const Parts& parts) { exchange(CollectiveOp::all_gather, whole, parts); }

void Ranks::write_once(const char* op, const std::string& path, const std::function<void()>& write) {
  meet(Greeting(op, Signature().add(path)), "the path, but a sharded optimizer goes into one file");
  try {
    if (rank == 0) write();
  } catch (const std::exception& error) {
    report_failure(op, error.what());
    throw;
  }
  meet(Greeting(op));
}

}  // namespace mantissa::detail
