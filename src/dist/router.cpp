#include "router.h"

#include <utility>

#include "../tensor/message.h"

namespace mantissa::detail {

void Router::connect(const std::vector<int>& devices) {
  started = 0;
  gpus_ = nullptr;
  if (devices[host_.rank] < 0) return;
  if (!links_.contains(devices)) {
    std::string obstacle;
    auto gather = [&](const void* own, void* all, std::size_t bytes) { host_.gather(own, all, bytes); };
    links_.emplace(devices, connect_gpus(Device::cuda(devices[host_.rank]), host_.rank, host_.size, gather, obstacle));
    if (!obstacle.empty() && host_.rank == 0) {
      warn(text("World: ", obstacle,
                ". So gradients go through the host's memory and not NCCL, and every step waits for the GPU"));
    }
  }
  gpus_ = links_.at(devices).get();
}

void Router::run(const Call& call) {
  const kind::Collective& collective = *call.as<kind::Collective>();
  Link& link = gpus_ ? static_cast<Link&>(*gpus_) : host_;
  if (collective.waits) {
    link.finish();
    for (const auto& [array, copy] : std::exchange(staged_, {}))
      backend(array.device()).upload(array.data(), copy.data(), array.bytes());
    return;
  }
  std::vector<Link::Span> spans;
  std::vector<std::pair<Array, Array>> staged;
  for (const Array* array : call.out) {
    if (array->device().is_cuda() && !gpus_) {
      const Array& copy = staged.emplace_back(*array, Array(array->shape(), array->dtype(), Device::cpu())).second;
      backend(array->device()).download(copy.data(), array->data(), array->bytes());
      array = &copy;
    }
    spans.push_back(span_of(*array, Parts::of(array->numel(), host_.size, collective.unit)));
  }
  staged_.insert(staged_.end(), staged.begin(), staged.end());
  link.start(collective.op, spans);
  if (!gpus_ || !gpus_->is_capturing()) ++started;
}

void Router::flush() {
  for (const auto& [devices, link] : links_) {
    if (link) link->flush();
  }
}

void Router::close() {
  gpus_ = nullptr;
  for (const auto& [devices, link] : std::exchange(links_, {})) {
    if (link) link->close();
  }
}

}  // namespace mantissa::detail
