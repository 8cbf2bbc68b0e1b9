// The Python module. The parts are headers, so that torch's own are compiled only once.
#include <pybind11/stl.h>

#include "collectives.h"
#include "device.h"
#include "echo.h"

namespace standin {

// In a CUDA build, torch would warn of the kernels that are replaced.
struct Silence : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

void install(int devices, int64_t capacity, Launch lag, bool hollow, py::object on_conflict) {
  TORCH_CHECK(devices <= MOST_DEVICES, "A node has at most ", MOST_DEVICES, " stand-in GPUs.");
  device_count = devices, allocator.capacity = capacity, timeline.lag = lag, describe = on_conflict;
  Silence silence;
  c10::WarningUtils::WarningHandlerGuard guard(&silence);
  is_hollow = hollow;
  register_device();
  register_kernels();
  if (hollow) register_host_kernels();
  hollow ? register_echoes() : register_collectives();
}

// The peaks are those since the last call, and the sums those since the start.
py::dict take_counts() {
  using namespace py::literals;
  Lock lock(timeline.mutex);
  auto& stats = allocator.memories[current_device].stats;
  int64_t peak = std::exchange(ledger.recent, ledger.total);
  int64_t reserved = std::exchange(ledger.recent_reserved, stats.reserved_bytes[0].current);
  lock.unlock();
  return py::dict("allocated"_a = peak, "reserved"_a = reserved, "parts"_a = ledger.at_peak,
                  "host"_a = HostAllocator::recent.exchange(HostAllocator::total), "ooms"_a = stats.num_ooms,
                  "retries"_a = stats.num_alloc_retries, "flops"_a = tally.flops, "fp32_flops"_a = tally.fp32_flops,
                  "expands"_a = stats.reserved_bytes[0].allocated && expands_segments(), "sent"_a = tally.sent, "copied"_a = tally.copied, "assumed"_a = tally.assumed);
}

py::list take_waits() {
  std::map<const Stack*, int64_t> waits;
  {
    Lock lock(timeline.mutex);
    std::swap(waits, timeline.waits);
  }
  py::list counts;
  for (auto [stack, count] : waits) counts.append(py::make_tuple(frames_of(stack), count));
  return counts;
}

// An op, so that torch turns the generator into a Python object.
TORCH_LIBRARY(standin, library) {
  library.def("default_generator", [](int64_t device) { return default_generator(device); });
  library.def("count_as", [](const at::Tensor& tensor, int64_t part) {
    Lock lock(timeline.mutex);
    Block* block = tensor.is_cuda() ? block_of(tensor.storage().data_ptr()) : nullptr;
    if (block) ledger.move(block->entry, block->size, part);
  });
}

PYBIND11_MODULE(_standin, module) {
  module.def("install", &install);
  module.def("claim_size", &Sized::claim);
  module.def("take_waits", &take_waits);
  module.def("take_counts", &take_counts);
  module.def("exchange_part", [](int part) { return std::exchange(ledger.part, part); });
  module.def("find_logits", [](int64_t size, int among, int part) { vocabulary = size, activations_part = among, logits_part = part; });
  module.def("hollow_out", [](const std::string& space, const std::string& name) {
    Silence silence;
    c10::WarningUtils::WarningHandlerGuard guard(&silence);
    hollow_out(space, name);
  });
  module.def("current_device", [] { return int(current_device); });
  module.def("exchange_device", [](int device) {
    return device < 0 ? -1 : int(Guard().exchangeDevice({c10::kCUDA, c10::DeviceIndex(device)}).index());
  });
  module.def("current_stream", [](int device) { return current_stream(device).id(); });
  module.def("set_stream", [](int device, int id) { current_device = device, current_ids[device] = id; });
  module.def("memory_fraction", [](int device) { return allocator.memories[device].fraction; });
  module.def("set_memory_fraction", [](double share, int device) { allocator.memories[device].fraction = share; });
  module.def("pin", [](uintptr_t address, size_t size) { PinnedAllocator::pin((void*)address, size); });
  module.def("unpin", [](uintptr_t address) { PinnedAllocator::unpin((void*)address); });
}

}  // namespace standin
