// The streams, events and graphs of the CUDA runtime. Each stream has a queue, and work runs only when something waits
// for it. So two streams that are not ordered give a wrong answer every time, and not now and then.
#include "streams.h"

#include <cstdio>
#include <cstdlib>
#include <deque>
#include <memory>
#include <vector>

#include "dry_run.h"

// NOLINTBEGIN(readability-identifier-naming): the names are CUDA's
struct CUgraph_st {
  int device;
  std::vector<std::function<void()>> nodes = {};
  bool is_valid = true;
  bool runs_at_launch = false;
};
struct CUgraphExec_st {
  CUgraph_st graph;
  int resets;
};
struct CUstream_st {
  int device;
  bool is_blocking;  // it takes turns with the default stream
  bool is_destroyed = false;
  std::deque<std::function<void()>> queue = {};
  std::int64_t finished = 0;
  CUgraph_st* capture = nullptr;
  bool is_forked = false;                           // into the capture that another stream began
  std::deque<std::function<void()>> unjoined = {};  // its nodes, which run as late as they may: where it joins again

  std::int64_t queued() const { return finished + std::ssize(queue); }
  void run_until(std::int64_t position) {
    for (; finished < position; ++finished, queue.pop_front()) queue.front()();
  }
  /// What is queued from now on waits until `other` has come to `position`.
  void follow(CUstream_st& other, std::int64_t position) {
    if (&other != this && other.finished < position)
      queue.emplace_back([&other, position] { other.run_until(position); });
  }
};
struct CUevent_st {
  int device;
  bool has_timing;
  CUstream_st* stream = nullptr;  // once it has been recorded
  std::int64_t position = 0;
  CUgraph_st* capture = nullptr;  // in which it was recorded
};

namespace emulator {
namespace {

struct Streams {
  std::recursive_mutex mutex;
  std::deque<CUstream_st> all;  // the default stream of each device comes first
  int resets[devices] = {};
  std::string pending_fault, last_fault;

  Streams() {
    for (int device = 0; device < devices; ++device) all.push_back({device, false});
  }
};

Streams& streams() {
  static auto* const instance = new Streams;
  return *instance;
}

thread_local CUgraph_st* capture = nullptr;

/// A real driver follows the handle into freed memory.
void require_alive(bool is_alive) {
  if (is_alive) return;
  std::fputs("emulator: a stream or a graph is used after it was destroyed\n", stderr);
  std::abort();
}

CUstream_st& named(cudaStream_t stream) {
  CUstream_st& found = stream ? *stream : streams().all[current_device()];
  require_alive(!found.is_destroyed);
  return found;
}

/// The default stream waits for the blocking streams of its device, and they wait for it.
void take_turn(CUstream_st& stream) {
  CUstream_st& by_default = streams().all[stream.device];
  if (stream.is_blocking) stream.follow(by_default, by_default.queued());
  for (CUstream_st& other : streams().all) {
    if (&stream == &by_default && other.device == stream.device && other.is_blocking)
      stream.follow(other, other.queued());
  }
}

void run_until(CUstream_st& stream, std::int64_t position) {
  if (stream.finished >= position) return;
  expose(true);
  stream.run_until(position);
  expose(false);
}

cudaError_t wait_for(CUstream_st& stream, std::int64_t position) {
  if (breaks_capture()) return cudaErrorStreamCaptureUnsupported;
  ++counters.waits;
  run_until(stream, position);
  if (streams().pending_fault.empty()) return cudaSuccess;
  streams().last_fault = std::exchange(streams().pending_fault, "");
  return cudaErrorLaunchFailure;
}

}  // namespace

std::function<void()> on_capture;

std::unique_lock<std::recursive_mutex> lock() { return std::unique_lock(streams().mutex); }

bool breaks_capture() {
  if (capture) capture->is_valid = false;
  return capture != nullptr;
}

const std::string& last_fault() { return streams().last_fault; }
int resets(int device) { return streams().resets[device]; }

void fault(const std::string& what) {
  const auto locked = lock();
  if (streams().pending_fault.empty()) streams().pending_fault = what;
}

cudaError_t enqueue(cudaStream_t handle, std::function<void()> work) {
  const auto locked = lock();
  CUstream_st& stream = named(handle);
  if (stream.device != current_device()) return cudaErrorInvalidResourceHandle;
  if (stream.capture && !stream.capture->is_valid) return cudaErrorStreamCaptureInvalidated;
  if (stream.is_forked) return stream.unjoined.push_back(std::move(work)), cudaSuccess;
  if (stream.capture) return stream.capture->nodes.push_back(std::move(work)), cudaSuccess;
  if (breaks_capture()) return cudaErrorStreamCaptureUnsupported;  // the graph would miss this work
  take_turn(stream);
  stream.queue.push_back(std::move(work));
  // A real device makes progress by itself. With EMULATOR_EAGER, this one is never behind the host at all.
  static const std::int64_t backlog = dry_run || std::getenv("EMULATOR_EAGER") ? 0 : 2048;
  if (std::ssize(stream.queue) > 2 * backlog) run_until(stream, stream.queued() - backlog);
  return cudaSuccess;
}

bool is_captured(cudaStream_t stream) {
  const auto locked = lock();
  return named(stream).capture != nullptr;
}

void run_promptly(cudaStream_t handle) {
  const auto locked = lock();
  CUstream_st& stream = named(handle);
  if (stream.capture) return void(stream.capture->runs_at_launch = true);
  run_until(stream, stream.queued());
}

}  // namespace emulator

using namespace emulator;

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  const auto locked = lock();
  streams().all.push_back({current_device(), flags != cudaStreamNonBlocking});
  *stream = &streams().all.back();
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  const auto locked = lock();
  named(stream).is_destroyed = true;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
  const auto locked = lock();
  CUstream_st& stream = named(handle);
  if (!handle) take_turn(stream);
  return wait_for(stream, stream.queued());
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  const auto locked = lock();
  if (event->capture) {  // this forks the stream into the capture, or joins a fork
    if (event->capture != capture) return cudaErrorCapturedEvent;
    CUstream_st& waiting = named(stream);
    if (!waiting.capture) {
      waiting.capture = capture;
      waiting.is_forked = true;
    } else if (!waiting.is_forked) {
      auto& nodes = event->stream->unjoined;
      for (; event->position > 0; --event->position, nodes.pop_front()) capture->nodes.push_back(nodes.front());
    }
    return cudaSuccess;
  }
  if (breaks_capture()) return cudaErrorStreamCaptureIsolation;
  if (event->stream) named(stream).follow(*event->stream, event->position);
  return cudaSuccess;
}

// It cannot wait for a stream that is being captured, whichever thread captures it.
cudaError_t cudaDeviceSynchronize() {
  const auto locked = lock();
  cudaError_t status = cudaSuccess;
  for (CUstream_st& stream : streams().all) {
    if (stream.device != current_device()) continue;
    if (stream.capture) return stream.capture->is_valid = false, cudaErrorStreamCaptureUnsupported;
    if (status == cudaSuccess) status = wait_for(stream, stream.queued());
  }
  return status;
}

cudaError_t cudaDeviceReset() {
  const auto locked = lock();
  ++streams().resets[current_device()];
  for (std::size_t i = devices; i < streams().all.size(); ++i)
    streams().all[i].is_destroyed |= streams().all[i].device == current_device();
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  *event = new CUevent_st{current_device(), (flags & cudaEventDisableTiming) == 0};
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  const auto locked = lock();
  require_alive(!event->stream || !event->stream->is_destroyed);
  delete event;
  return cudaSuccess;
}

// The device's clock ticks one microsecond for each piece of queued work.
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  const auto locked = lock();
  for (const CUevent_st* event : {start, end}) {
    if (!event->has_timing || !event->stream) return cudaErrorInvalidResourceHandle;
    if (event->position > event->stream->finished) return cudaErrorNotReady;
  }
  *milliseconds = static_cast<float>(end->position - start->position) / 1000;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t handle) {
  const auto locked = lock();
  CUstream_st& stream = named(handle);
  if (stream.device != event->device) return cudaErrorInvalidResourceHandle;
  if (!stream.capture) take_turn(stream);
  event->stream = &stream;
  event->capture = stream.capture;
  event->position = stream.capture ? std::ssize(stream.unjoined) : stream.queued();
  return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  const auto locked = lock();
  if (breaks_capture()) return cudaErrorStreamCaptureUnsupported;
  const bool is_pending = event->stream && event->position > event->stream->finished;
  return is_pending ? wait_for(*event->stream, event->position) : cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode /*mode*/) {
  auto locked = lock();
  if (!stream || named(stream).capture || capture) return cudaErrorIllegalState;
  if (stream->is_blocking) return cudaErrorStreamCaptureImplicit;  // what the host's next use of the default would get
  capture = stream->capture = new CUgraph_st{stream->device};
  locked.unlock();
  if (on_capture) on_capture();
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  const auto locked = lock();
  if (!capture || stream->capture != capture) return cudaErrorIllegalState;
  *graph = std::exchange(capture, nullptr);
  bool is_joined = true;
  for (CUstream_st& each : streams().all) {
    if (each.capture != *graph) continue;
    is_joined &= std::exchange(each.unjoined, {}).empty();
    each.capture = nullptr;
    each.is_forked = false;
  }
  const bool is_valid = (*graph)->is_valid;
  if (is_valid && is_joined) return cudaSuccess;
  cudaGraphDestroy(std::exchange(*graph, nullptr));
  return is_valid ? cudaErrorStreamCaptureUnjoined : cudaErrorStreamCaptureInvalidated;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* ready, cudaGraph_t graph, unsigned long long /*flags*/) {
  *ready = new CUgraphExec_st{*graph, resets(graph->device)};
  ++counters.captures;
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t ready) {
  require_alive(ready->resets == resets(ready->graph.device));
  delete ready;
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t ready, cudaStream_t stream) {
  if (ready->graph.device != current_device()) return cudaErrorInvalidValue;
  ++counters.graph_launches;
  const cudaError_t status = enqueue(stream, [nodes = ready->graph.nodes] {
    for (const auto& node : nodes) node();
  });
  if (ready->graph.runs_at_launch) run_promptly(stream);
  return status;
}
// NOLINTEND(readability-identifier-naming)
