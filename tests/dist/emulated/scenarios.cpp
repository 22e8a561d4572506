// What only the emulator can see of several GPUs, and that its stand-in for NCCL notices each planted fault.
#include "../ranks/ranks.h"
#include "cuda/emulator/emulator.h"
#include "stand_in.h"

namespace {

void never_wait(const Run& run, const std::string& mode, bool is_compiled, bool is_sharded) {
  expect(run.device.index() == run.world.rank(), "each rank takes its own GPU");
  nn::Sequential model(nn::Linear(16, 16), nn::BatchNorm(16), nn::Dropout(mode == "fp8" ? 0 : 0.5), nn::Linear(16, 16));
  model.to(run.device);
  amp::Precision precision(mode);
  precision.setup(model);
  run.world.join(precision, model);
  optim::AdamW adam(model.parameters());
  adam.set_schedule(optim::cosine(10));
  if (is_sharded) run.world.shard_optimizer(adam);
  auto loss = [&](const Tensor& x) { return mean(square(model(x))); };
  const auto compiled = precision.compile(adam, loss, {.clip_norm = 1});
  for (int i = 0; i < 4; ++i) {
    const Tensor x = mode == "fp8" ? randn({16, 16}).to(run.device) : randn({16, 16}, {}, run.device);
    const emulator::Counters before = emulator::counters;
    const std::int64_t groups = emulator::nccl_groups;
    run.world.set_weight(1 + i * run.world.rank());
    is_compiled ? compiled(x) : precision.step(adam, [&] { return loss(x); }, {.clip_norm = 1});
    if (i < 2) continue;
    expect(emulator::counters.waits == before.waits, mode + ": the host never waits for the device");
    expect(emulator::counters.graph_launches - before.graph_launches == (is_compiled ? 1 : 0) &&
               emulator::counters.captures == before.captures,
           "a compiled step is one graph");
    expect((emulator::nccl_groups == groups) == is_compiled, "which holds all its collectives");
  }
}

void notice_planted_faults(const Run& run) {
  using detail::cuda::Nccl;
  const Nccl& nccl = emulator::nccl_stand_in();
  const int rank = run.world.rank(), size = run.world.size();
  Nccl::Id id{};
  Nccl::Communicator among = nullptr;
  auto refuses = [&](Nccl::Status status, const char* why) {
    expect(status != Nccl::success && std::string(nccl.GetErrorString(status)).find(why) != std::string::npos, why);
  };
  nccl.GetUniqueId(&id);
  refuses(nccl.CommInitRank(&among, size, id, rank), "share a GPU");
  cudaSetDevice(run.device.index());
  expect(nccl.CommInitRank(&among, size, id, rank) == Nccl::success, "the ranks connect");
  cudaStream_t beside = nullptr, origin = nullptr;
  cudaEvent_t event = nullptr;
  for (cudaStream_t* stream : {&beside, &origin}) cudaStreamCreateWithFlags(stream, cudaStreamNonBlocking);
  cudaEventCreateWithFlags(&event, cudaEventDisableTiming);
  auto order = [&](cudaStream_t earlier, cudaStream_t later) {
    cudaEventRecord(event, earlier);
    cudaStreamWaitEvent(later, event, 0);
  };
  const Tensor x = ones({8}, {}, run.device);
  auto* const data = x.data_ptr<float>();
  auto reduce = [&](cudaStream_t on, std::size_t count = 8) {
    return nccl.AllReduce(data, data, count, Nccl::f32, Nccl::sum, among, on);
  };
  cudaStream_t own = cuda_stream(run.device);

  synchronize(run.device);
  reduce(beside);
  expect(isnan(x[0]).item() != 0, "a result that nothing waits for is NaN");
  order(beside, own);
  expect(x[0].item() == size, "and otherwise the sum");
  reduce(own, run.is_odd() ? 4 : 8);
  expect_error("calls differ", [&] { synchronize(run.device); });
  refuses(reduce(own, 1000), "device's memory");
  refuses(nccl.AllReduce(data, data + 1, 4, Nccl::f32, Nccl::sum, among, own), "not in place");
  nccl.GroupStart();
  reduce(own);
  reduce(beside);
  refuses(nccl.GroupEnd(), "mixes streams");

  auto capture = [&](bool joins, cudaGraph_t& graph) {
    cudaStreamBeginCapture(origin, cudaStreamCaptureModeThreadLocal);
    order(origin, beside);
    reduce(beside);
    if (joins) order(beside, origin);
    return cudaStreamEndCapture(origin, &graph);
  };
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t ready = nullptr;
  expect(capture(false, graph) == cudaErrorStreamCaptureUnjoined, "a fork must join");
  expect(capture(true, graph) == cudaSuccess, "and then is captured");
  cudaGraphInstantiateWithFlags(&ready, graph, 0);
  run.is_odd() ? void(reduce(own)) : void(cudaGraphLaunch(ready, own));
  expect_error("capture this call together", [&] { synchronize(run.device); });
  refuses(nccl.CommDestroy(among), "a graph still uses");
  cudaGraphExecDestroy(ready);
  cudaGraphDestroy(graph);
  cudaEventDestroy(event);
  expect(nccl.CommDestroy(among) == Nccl::success, "the communicator ends");
}

[[maybe_unused]] const bool has_emulated = add_scenario("waits",
                                                        [](const Run& run) {
                                                          for (const int way : {0, 1, 2, 3}) {
                                                            for (const char* mode : {"fp16-true", "fp8"})
                                                              never_wait(run, mode, way % 2 == 1, way >= 2);
                                                          }
                                                        }) &&
                                           add_scenario("planted", notice_planted_faults) &&
                                           add_scenario("no-nccl", [](const Run& run) {
                                             if (run.is_odd()) emulator::nccl_stand_in().obstacle = "has no NCCL";
                                           });

}  // namespace
