#define OMPI_SKIP_MPICXX
#define MPICH_SKIP_MPICXX
#include <mpi.h>

#include <algorithm>
#include <future>
#include <thread>
#include <vector>

#include "../tensor/message.h"
#include "transport.h"

namespace mantissa::detail {
namespace {

constexpr std::int64_t longest_message = 1 << 30;  // bytes, since MPI counts in an int

void check_mpi(int status) {
  if (status == MPI_SUCCESS) return;
  char description[MPI_MAX_ERROR_STRING];
  int length = 0;
  MPI_Error_string(status, description, &length);
  fail("World", "MPI failed: ", std::string_view(description, length));
}

/// Asks MPI something whose answer is an int.
template <class Query, class... Arguments>
int ask(Query query, Arguments... arguments) {
  int answer = 0;
  check_mpi(query(arguments..., &answer));
  return answer;
}

/// MPI, from its start to its end. One thread has to make both calls, but a World may die on any, so they get a thread
/// of their own.
class Session {
 public:
  Session() {
    std::promise<int> started;
    std::future<int> status = started.get_future();
    thread_ = std::thread([started = std::move(started), ends = ends_.get_future()]() mutable {
      int level = 0;
      started.set_value(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &level));
      if (ends.get() && ask(MPI_Initialized) != 0 && ask(MPI_Finalized) == 0) MPI_Finalize();
    });
    if (const int failure = status.get(); failure != MPI_SUCCESS) {
      end(false);
      fail("World", "MPI failed to start, with the code ", failure);
    }
  }
  ~Session() { end(true); }

  void end(bool finalizes) {
    if (!thread_.joinable()) return;
    ends_.set_value(finalizes);
    thread_.join();
  }

 private:
  std::promise<bool> ends_;
  std::thread thread_;
};

/// A program that was built with one MPI and started by the mpirun of another finds itself alone in every process.
void require_launched_size() {
  const int size = ask(MPI_Comm_size, MPI_COMM_WORLD);
  const char* rank = std::getenv("PMIX_RANK");
  if (launched_size() ? launched_size() == size : !rank || std::atoi(rank) < size) return;
  fail("World", "the launcher has started ", launched_size() ? text(*launched_size()) : text("more than ", rank),
       " processes, but MPI counts ", size, ": use the mpirun of the MPI that Mantissa was built with");
}

template <class T>
void add_into(void* sums, const void* terms, std::int64_t count) {
#pragma omp simd
  for (std::int64_t i = 0; i < count; ++i) static_cast<T*>(sums)[i] += static_cast<const T*>(terms)[i];
}

/// It has a communicator of its own, so its messages never meet the host's.
class Mpi final : public Transport {
 public:
  explicit Mpi(MPI_Comm given) {
    if (ask(MPI_Initialized) == 0) session_.emplace();
    require_launched_size();
    level_ = ask(MPI_Query_thread);
    require_usable_thread();
    if (level_ == MPI_THREAD_SINGLE && get_num_threads() > 1) {
      warn(
          "World: MPI was started for a process with one thread, but the kernels use several: call MPI_Init_thread "
          "with "
          "MPI_THREAD_FUNNELED or more");
    }
    if (given == MPI_COMM_NULL) fail("World", "the communicator is MPI_COMM_NULL");
    if (ask(MPI_Comm_test_inter, given) != 0) fail("World", "needs one group of ranks, but got an intercommunicator");
    check_mpi(MPI_Comm_dup(given, &ranks_));
    MPI_Comm_set_errhandler(ranks_, MPI_ERRORS_RETURN);
    rank = ask(MPI_Comm_rank, ranks_);
    size = ask(MPI_Comm_size, ranks_);
    MPI_Comm machine{};
    check_mpi(MPI_Comm_split_type(ranks_, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &machine));
    neighbours = ask(MPI_Comm_size, machine);
    // Other groups of the job may be on this machine too, and the job's ranks usually fill one machine after another.
    const bool is_whole_job = size == ask(MPI_Comm_size, MPI_COMM_WORLD);
    local_rank = ask(MPI_Comm_rank, is_whole_job ? machine : MPI_COMM_WORLD);
    MPI_Comm_free(&machine);
  }
  ~Mpi() override {
    if (!is_abandoned_ && ask(MPI_Finalized) == 0 && may_call()) MPI_Comm_free(&ranks_);
  }

  void gather(const void* own, void* all, std::size_t bytes) override {
    MPI_Request request = start_gather(own, all, bytes);
    check_mpi(MPI_Wait(&request, MPI_STATUS_IGNORE));
  }

  bool say_farewell(const void* own, void* all, std::size_t bytes, bool has_failed) override {
    if (ask(MPI_Finalized) != 0) return false;
    auto room = std::make_unique<char[]>((size + 1) * bytes);
    std::memcpy(room.get(), own, bytes);
    MPI_Request request = start_gather(room.get(), room.get() + bytes, bytes);
    const double deadline = MPI_Wtime() + 5;
    for (int is_done = 0; is_done == 0; std::this_thread::sleep_for(std::chrono::milliseconds(1))) {
      check_mpi(MPI_Test(&request, &is_done, MPI_STATUS_IGNORE));
      if (is_done != 0 || !has_failed || MPI_Wtime() < deadline) continue;
      static auto& still_in_use = *new std::vector<std::unique_ptr<char[]>>;
      still_in_use.push_back(std::move(room));
      abandon();
      return false;
    }
    std::memcpy(all, room.get() + bytes, size * bytes);
    return true;
  }

  void abandon() override {
    is_abandoned_ = true;
    if (session_) session_->end(false);
  }

  void broadcast(void* data, std::size_t bytes) override {
    in_messages(static_cast<char*>(data), static_cast<std::int64_t>(bytes),
                [&](char* first, int count) { check_mpi(MPI_Bcast(first, count, MPI_BYTE, 0, ranks_)); });
  }

  // MPI's own sums may add in another order on each rank. Here each rank adds up its own part, and then tells the
  // others. The terms of one collective travel until the next starts, and its sums until the end.
  void start(CollectiveOp op, std::span<const Span> spans) override {
    add_terms();
    if (op == CollectiveOp::all_gather) return share_parts(spans);
    summed_.assign(spans.begin(), spans.end());
    shares_sums_ = op == CollectiveOp::all_reduce;
    std::size_t bytes = 0;
    for (const Span& span : spans) bytes += room_for(span) * (size - 1);
    if (terms_.size() < bytes) terms_.resize(bytes);
    for_each_term([&](const Span& span, int other, char* term) {
      receive(term, span.bytes(rank), other, term_requests_);
      send(span.part(other), span.bytes(other), other, term_requests_);
    });
  }

  void finish() override {
    add_terms();
    wait_for(part_requests_);
  }

 private:
  using Requests = std::vector<MPI_Request>;

  bool may_call() const { return level_ >= MPI_THREAD_SERIALIZED || ask(MPI_Is_thread_main) != 0; }
  void require_usable_thread() const {
    if (may_call()) return;
    fail("World", "only the thread that started MPI may call it at the thread level ",
         level_ == MPI_THREAD_SINGLE ? "MPI_THREAD_SINGLE" : "MPI_THREAD_FUNNELED",
         ": start it with MPI_Init_thread and MPI_THREAD_SERIALIZED, before the World");
  }

  /// Every exchange begins with this.
  MPI_Request start_gather(const void* own, void* all, std::size_t bytes) {
    if (ask(MPI_Finalized) != 0) fail("World", "the host has ended MPI");
    require_usable_thread();
    MPI_Request request{};
    check_mpi(MPI_Iallgather(own, static_cast<int>(bytes), MPI_BYTE, all, static_cast<int>(bytes), MPI_BYTE, ranks_,
                             &request));
    return request;
  }

  template <class Post>
  static void in_messages(char* data, std::int64_t bytes, const Post& post) {
    for (std::int64_t done = 0; done < bytes; done += longest_message)
      post(data + done, static_cast<int>(std::min(longest_message, bytes - done)));
  }
  void send(char* data, std::int64_t bytes, int to, Requests& requests) {
    in_messages(data, bytes, [&](char* first, int count) {
      check_mpi(MPI_Isend(first, count, MPI_BYTE, to, 0, ranks_, &requests.emplace_back()));
    });
  }
  void receive(char* data, std::int64_t bytes, int from, Requests& requests) {
    in_messages(data, bytes, [&](char* first, int count) {
      check_mpi(MPI_Irecv(first, count, MPI_BYTE, from, 0, ranks_, &requests.emplace_back()));
    });
  }
  static void wait_for(Requests& requests) {
    check_mpi(MPI_Waitall(static_cast<int>(requests.size()), requests.data(), MPI_STATUSES_IGNORE));
    requests.clear();
  }

  std::size_t room_for(const Span& span) const { return round_up<std::int64_t>(span.bytes(rank), sizeof(double)); }

  /// Visits what each other rank adds to this one's parts. They come in turn from the next one on, so that the ranks do
  /// not all send to the same one at once.
  template <class Visit>
  void for_each_term(const Visit& visit) {
    char* term = terms_.data();
    for (const Span& span : summed_) {
      for (int step = 1; step < size; ++step, term += room_for(span)) visit(span, (rank + step) % size, term);
    }
  }

  void add_terms() {
    wait_for(term_requests_);
    for_each_term([&](const Span& span, int /*other*/, const char* term) {
      (span.dtype == DType::f64 ? add_into<double> : add_into<float>)(span.part(rank), term, span.parts.length(rank));
    });
    if (shares_sums_) share_parts(summed_);
    summed_.clear();
  }

  void share_parts(std::span<const Span> spans) {
    for (const Span& span : spans) {
      for (int step = 1; step < size; ++step) {
        const int other = (rank + step) % size;
        receive(span.part(other), span.bytes(other), other, part_requests_);
        send(span.part(rank), span.bytes(rank), other, part_requests_);
      }
    }
  }

  std::optional<Session> session_;  // unless the host has started MPI
  int level_ = MPI_THREAD_SINGLE;
  bool is_abandoned_ = false;
  MPI_Comm ranks_{};
  std::vector<Span> summed_;  // whose terms are under way
  bool shares_sums_ = false;
  std::vector<char> terms_;
  Requests term_requests_, part_requests_;
};

}  // namespace

std::unique_ptr<Transport> connect_ranks(std::span<const std::byte> communicator) {
  if (ask(MPI_Finalized) != 0)
    fail("World", "MPI has ended, and cannot start again: keep one World for the whole program");
  const bool is_started = ask(MPI_Initialized) != 0;
  MPI_Comm given = MPI_COMM_WORLD;
  if (communicator.empty())
    return is_started || is_launched() ? std::make_unique<Mpi>(given) : std::make_unique<Transport>();
  if (communicator.size() != sizeof(MPI_Comm)) {
    fail("World", "the communicator has ", communicator.size(), " bytes, but an MPI_Comm has ", sizeof(MPI_Comm),
         " in the MPI that Mantissa was built with");
  }
  if (!is_started) fail("World", "got a communicator, but MPI has not been started: call MPI_Init_thread first");
  std::memcpy(static_cast<void*>(&given), communicator.data(), communicator.size());
  return std::make_unique<Mpi>(given);
}

}  // namespace mantissa::detail
