// The emulator is only worth what it catches, so these tests plant faults.
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

#include "autograd/tape.h"
#include "cuda/kernel.cuh"
#include "cuda/products.h"
#include "support/testing.h"
#include "tensor/thread_state.h"

using namespace detail::cuda;

namespace {

Context& gpu() { return static_cast<Context&>(detail::backend(Device::cuda())); }

struct Job {
  float* data;
  bool faulty;
};

/// Runs a kernel in one block of 64 threads, with room for 64 floats in each memory, and returns those.
Values run(void (*kernel)(Job), bool faulty, int blocks = 1) {
  Values result;
  {
    const Tensor x = arange(64, DType::f32, Device::cuda());
    launch_blocks(gpu(), kernel, blocks, 64, Job{detail::array_of(x).data<float>(), faulty}, 64 * sizeof(float));
    result = values(x);
  }
  synchronize(Device::cuda());
  return result;
}

__global__ void reverse(Job job) {
  shared_memory<float>()[threadIdx.x] = job.data[threadIdx.x];
  if (!job.faulty) __syncthreads();
  job.data[threadIdx.x] = shared_memory<float>()[63 - threadIdx.x];
}

/// Whether `action` kills a process.
bool is_fatal(const std::function<void()>& action) {
  const pid_t child = fork();
  if (child == 0) {
    close(STDOUT_FILENO);
    close(STDERR_FILENO);
    std::signal(SIGSEGV, SIG_DFL);
    try {
      action();
    } catch (const Error&) {
      _exit(1);
    }
    _exit(0);
  }
  int status = 0;
  waitpid(child, &status, 0);
  return status != 0;
}

}  // namespace

TEST_CASE("emulator: catches a missing barrier, in every order") {
  for (const auto order : {emulator::Order::forward, emulator::Order::reverse, emulator::Order::random}) {
    const detail::Scoped scope(emulator::order, order);
    CHECK_EQ(run(reverse, false), values(arange(63, -1, -1)));
    CHECK(std::isnan(sum(tensor(run(reverse, true))).item()));
  }
}

TEST_CASE("emulator: catches a barrier or a shuffle that only some threads reach") {
  auto barrier = [](Job) {
    if (threadIdx.x < 40) __syncthreads();
  };
  auto shuffle = [](Job) {
    if (threadIdx.x < 40) __shfl_xor_sync(0xffffffff, 0, 1);
  };
  CHECK_ERROR(run(barrier, true), "reached a barrier");
  CHECK_ERROR(run(shuffle, true), "reached a shuffle");
}

TEST_CASE("emulator: a race between blocks gives results that depend on the order") {
  auto last_writer = [](emulator::Order order) {
    const detail::Scoped scope(emulator::order, order);
    return run([](Job job) { job.data[0] = static_cast<float>(blockIdx.x); }, true, 2)[0];
  };
  CHECK_NE(last_writer(emulator::Order::forward), last_writer(emulator::Order::reverse));
}

TEST_CASE("emulator: catches overruns and misaligned loads") {
  auto global = [](Job job) { job.data[threadIdx.x + job.faulty] = 1; };
  auto shared = [](Job job) { shared_memory<float>()[threadIdx.x + job.faulty] = 1; };
  auto vector = [](Job job) { job.data[0] = reinterpret_cast<float4*>(job.data + job.faulty)->w; };
  for (const auto kernel : std::initializer_list<void (*)(Job)>{global, shared, vector}) {
    CHECK_FALSE(is_fatal([&] { run(kernel, false); }));
    CHECK(is_fatal([&] { run(kernel, true); }));
  }
}

TEST_CASE("emulator: catches a host read of device memory, and fills fresh memory with NaN") {
  const Tensor x = ones({4}, DType::f32, Device::cuda());
  CHECK_FALSE(is_fatal([&] { values(x); }));
  CHECK(is_fatal([&] { std::ignore = float{*detail::array_of(x).data<volatile float>()}; }));
  CHECK(std::isnan(detail::wrap(detail::Array({}, DType::bf16, Device::cuda())).item()));
}

TEST_CASE("emulator: catches a wrong cuBLASLt layout, type, alignment or size") {
  const Tensor memory = zeros({3, 256}, DType::f32, Device::cuda());
  auto attempt = [&](const std::function<void(Problem&, Pointers&)>& spoil) {
    const Matrix square{CUDA_R_32F, false, 16, 16, 16, 0, 64};
    Problem problem{CUBLAS_COMPUTE_32F, square, square, square, 1, false, false};
    auto* data = detail::array_of(memory).data<float>();
    Pointers pointers{data, data + 256, data + 512, nullptr, nullptr};
    spoil(problem, pointers);
    gpu().products().run(problem, pointers);
    synchronize(Device::cuda());
  };
  CHECK_NOTHROW(attempt([](Problem&, Pointers&) {}));
  CHECK_ERROR(attempt([](Problem& p, Pointers&) { p.a.rows = p.d.rows = 32; }), "leading dimension");
  CHECK_ERROR(attempt([](Problem& p, Pointers&) { p.b.rows = 8; }), "sizes");
  CHECK_ERROR(attempt([](Problem& p, Pointers&) { p.b.type = CUDA_R_16F; }), "types");
  CHECK_ERROR(attempt([](Problem& p, Pointers&) { p.compute = CUBLAS_COMPUTE_64F; }), "types");
  CHECK_ERROR(attempt([](Problem&, Pointers& at) { at.a = static_cast<const float*>(at.a) + 1; }), "less aligned");
  CHECK_ERROR(attempt([](Problem& p, Pointers&) { p.b.columns = p.d.columns = 17; }), "overruns");
}
