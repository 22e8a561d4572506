// dry-run JOB: walks a job of workloads.h on the emulator, which runs no kernel and touches no memory, and prints as
// JSON each launch of one step in the steady state. estimate.py turns that list into a time.
//
// Kernels do not declare what they cost. A tap sees the operands of each call, and the emulator sees the argument of
// each launch. A kernel is taken to touch those operands, and that scratch memory, to which its argument points.
#include "cuda/emulator/dry_run.h"

#include <dlfcn.h>

#include <algorithm>
#include <cstring>
#include <iostream>
#include <nlohmann/json.hpp>

#include "cuda/products.h"
#include "tensor/tap.h"
#include "workloads.h"

namespace {

using namespace mantissa;
using namespace mantissa::detail;
using Json = nlohmann::json;
using std::int64_t;

/// An operand or a scratch allocation.
struct Region {
  std::uintptr_t start, end;
  std::string_view role;
  int64_t bytes, elements;  // that a kernel moves, which may be fewer than lie between the ends
};

/// An element that a broadcast repeats comes from the cache, so it counts once.
int64_t distinct_elements(const Array& array) {
  int64_t count = 1;
  for (std::size_t axis = 0; axis < array.rank(); ++axis) count *= array.strides()[axis] == 0 ? 1 : array.shape()[axis];
  return std::min(count, array.span());
}

/// Whether a call reads one of its results before it writes it.
bool reads_result(const Call& call, std::size_t place) {
  return call.as<kind::ScatterAdd>() ||
         (call.as<kind::Update>() && place % kind::Update::outputs_each < kind::Update::cast);
}

std::vector<Region> operands_of(const Call& group) {
  std::vector<Region> regions;
  for (const Call* call = &group; call; call = call->then) {
    // Of a table, only the rows that the index names are touched.
    const Array* items = call->as<kind::Gather>()       ? call->out[kind::Gather::items]
                         : call->as<kind::ScatterAdd>() ? call->in[kind::ScatterAdd::items]
                         : call->as<kind::Scatter>()    ? call->in[kind::Scatter::items]
                                                        : nullptr;
    auto add = [&](const Array* array, std::string_view role) {
      if (!array || !array->storage()->data) return;  // a value that a fused group keeps in registers
      const auto start = reinterpret_cast<std::uintptr_t>(array->data());
      const int64_t width = size_of(array->dtype());
      const int64_t elements = std::min(distinct_elements(*array), items ? items->numel() : INT64_MAX);
      // What a group has read or written once, it has in registers.
      auto is_known = [&](const Region& r) {
        return r.start == start && r.bytes == elements * width && (r.role == role || role == "read");
      };
      if (std::ranges::any_of(regions, is_known)) return;
      regions.push_back({start, start + array->span() * width, role, elements * width, elements});
    };
    for (const Array* array : call->in) add(array, "read");
    for (std::size_t i = 0; i < call->out.size(); ++i) {
      if (reads_result(*call, i)) add(call->out[i], "read");
      add(call->out[i], "written");
    }
  }
  return regions;
}

/// The places of the regions that `argument` points into. Views may interleave, so a region's start is the best match.
std::vector<std::size_t> pointed_at(const std::vector<Region>& regions, std::span<const std::byte> argument) {
  std::vector<std::size_t> places;
  for (std::size_t at = 0; at + sizeof(void*) <= argument.size(); at += sizeof(void*)) {
    std::uintptr_t word = 0;
    std::memcpy(&word, &argument[at], sizeof word);
    const bool is_a_start = std::ranges::count(regions, word, &Region::start) > 0;
    for (std::size_t i = 0; i < regions.size(); ++i) {
      const bool hits = is_a_start ? word == regions[i].start : word > regions[i].start && word < regions[i].end;
      if (hits && std::ranges::count(places, i) == 0) places.push_back(i);
    }
  }
  return places;
}

/// Where a function lies in this program's file, as `nm` lists it.
std::uintptr_t file_address(const void* function) {
  Dl_info info{};
  dladdr(function, &info);
  return reinterpret_cast<std::uintptr_t>(function) - reinterpret_cast<std::uintptr_t>(info.dli_fbase);
}

const char* name_of(cudaDataType_t type) {
  switch (type) {
    case CUDA_R_64F: return "f64";
    case CUDA_R_32F: return "f32";
    case CUDA_R_16F: return "f16";
    case CUDA_R_16BF: return "bf16";
    default: return "fp8";
  }
}

class Listing final : public emulator::DryRun, public Tap {
 public:
  Listing() { is_open = false; }

  /// What one run of `work` launches. With `sees_calls`, a compiled step runs call by call and not as a graph.
  Json of(const bench::Work& work, bool sees_calls) {
    const Scoped open(is_open, sees_calls);
    launches_ = Json::array();
    work();
    return launches_;
  }

 private:
  struct Running {
    Json description;
    std::vector<Region> regions;
  };

  // The tap stays open, so it also sees the calls that a back end makes within another.
  void intercept(const Call& call, Backend& device) override {
    const Scoped open(is_open, true);
    std::string name = kernel_name(call);
    for (const Call* next = call.then; next; next = next->then) name += " + " + kernel_name(*next);
    const Array& first = *(call.in[0] ? call.in[0] : *std::ranges::find_if(call.out, std::identity()));
    running_.push_back(
        {{{"number", calls_++},
          {"name", running_.empty() ? name : name + " in " + std::string(running_[0].description["name"])},
          {"operand", to_string(first)},
          {"last_size", first.rank() > 0 ? first.shape().back() : 1},
          {"operations", flops_of(call)}},
         operands_of(call)});
    device.run(call);
    running_.pop_back();
  }

  void allocate(const void* data, std::size_t size) override {
    if (running_.empty()) return;
    const auto start = reinterpret_cast<std::uintptr_t>(data);
    const auto bytes = static_cast<int64_t>(size);
    for (Running& call : running_) {
      // Scratch that lay here before has been given back.
      for (Region& old : call.regions) {
        if (old.start < start + bytes && start < old.end) old.start = old.end = UINTPTR_MAX;
      }
      call.regions.push_back({start, start + bytes, "scratch", bytes, bytes / 4});
    }
  }

  void add(Json launch) {
    if (!running_.empty()) launch["call"] = running_.back().description;
    launches_.push_back(std::move(launch));
  }

  void launch(const cudaLaunchConfig_t& config, const void* kernel, std::span<const std::byte> argument) override {
    Json touched = Json::array();
    if (!running_.empty()) {
      const std::vector<Region>& regions = running_.back().regions;
      for (const std::size_t i : pointed_at(regions, argument)) {
        touched.push_back(
            {{"number", i}, {"role", regions[i].role}, {"bytes", regions[i].bytes}, {"elements", regions[i].elements}});
      }
    }
    add({{"kernel", file_address(kernel)},
         {"blocks", config.gridDim.x},
         {"threads", config.blockDim.x},
         {"shared", config.dynamicSmemBytes},
         {"touched", touched}});
  }

  void multiply(const cuda::Problem& p) override {
    Json matrices = Json::array();
    for (const cuda::Matrix& m : {p.a, p.b, p.d})
      matrices.push_back(
          {{"type", name_of(m.type)}, {"rows", m.rows}, {"columns", m.columns}, {"aligned", m.alignment}});
    add({{"product", p.compute == CUBLAS_COMPUTE_32F_FAST_TF32 ? "tf32" : name_of(p.a.type)},
         {"batch", p.batch},
         {"depth", p.a.transposed ? p.a.rows : p.a.columns},
         {"matrices", matrices}});
  }

  void transfer(std::size_t bytes) override { add({{"transfer", bytes}}); }

  Json launches_;
  std::vector<Running> running_;  // the innermost last
  int64_t calls_ = 0;
};

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 2) throw std::invalid_argument("usage: dry-run JOB");
  Listing listing;
  emulator::dry_run = &listing;
  const bench::Work work = bench::work_of(bench::Job(argv[1]), Device::cuda());
  for (int i = 0; i < 3; ++i) work();  // a compiled step is a graph only from its third call on
  const Json launches = listing.of(work, false);
  const MemoryStats memory = memory_stats(Device::cuda());
  std::cout << Json{{"launches", launches}, {"with_calls", listing.of(work, true)}, {"memory", memory.reserved}} << '\n'
            << std::flush;
  std::_Exit(0);  // the library's static tensors would outlive the listing
} catch (const std::exception& error) {
  std::cerr << "dry-run: " << error.what() << '\n' << std::flush;
  std::_Exit(1);
}
