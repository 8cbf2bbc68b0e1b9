// Device memory, handed out by the rules and sizes of torch's caching allocator. Blocks are
// really reused, so a new tensor holds an older one's values. With `expandable_segments:True` each
// pool is one range of addresses, and only its pages that have been in use are reserved.
// https://github.com/pytorch/pytorch/blob/v2.13.0/c10/cuda/CUDACachingAllocator.cpp
#pragma once

#include <c10/core/CachingDeviceAllocator.h>
#include <sys/mman.h>

#include <cstring>
#include <list>

#include "timeline.h"

namespace standin {

constexpr size_t MiB = 1 << 20, ALIGNMENT = 512, EXPANDABLE = size_t(1) << 38;

inline size_t rounded(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

// As torch does, read it at the first allocation.
inline bool expands_segments() {
  static bool expands = [] {
    const char* options = std::getenv("PYTORCH_CUDA_ALLOC_CONF");
    options = options ? options : std::getenv("PYTORCH_ALLOC_CONF");
    std::string text = options ? options : "";
    std::erase(text, ' ');
    return text.find("expandable_segments:True") != std::string::npos;
  }();
  return expands;
}

struct Block {
  // A free block serves only the stream that first took it, and only requests of its class.
  StreamKey stream;
  bool is_small;
  size_t size;
  char* address;
  // Its neighbours in the segment.
  Block *before = nullptr, *after = nullptr;
  bool is_free = true;
  Launch taken_at = 0;
  Entry entry = {};
  std::set<StreamKey> other_streams = {};
};

struct BestFit {
  bool operator()(const Block* a, const Block* b) const {
    return std::tie(a->stream, a->is_small, a->size, a->address) <
           std::tie(b->stream, b->is_small, b->size, b->address);
  }
};

// One device's memory. All of it is used under the timeline's lock.
class Memory {
 public:
  c10::CachingDeviceAllocator::DeviceStats stats;
  double fraction = 1;

  // Null if it would need more than `capacity`.
  Block* take(size_t size, StreamKey stream, int64_t capacity) {
    collect();
    size = rounded(size, ALIGNMENT);
    Block wanted{stream, size <= MiB, size, nullptr}, *block = nullptr;
    auto found = free_.lower_bound(&wanted);
    if (found != free_.end() && (*found)->stream == stream && (*found)->is_small == wanted.is_small) {
      block = *found;
    } else if ((block = new_segment(wanted, capacity * fraction))) {
      free_.insert(block);
    }
    if (!block || (expands_segments() && !map_pages(*block, size, capacity * fraction))) return nullptr;
    free_.erase(block);
    if (size_t rest = block->size - size; block->is_small || expands_segments() ? rest >= ALIGNMENT : rest > MiB) {
      auto* tail = new Block{stream, block->is_small, rest, block->address + size, block, block->after};
      if (tail->after) tail->after->before = tail;
      block->after = tail, block->size = size;
      free_.insert(tail);
    }
    block->is_free = false, block->taken_at = timeline.launches;
    stats.allocated_bytes[0].increase(block->size);
    stats.active_bytes[0].increase(block->size);
    block->entry = ledger.take(block->size, stats.reserved_bytes[0].current);
    return block;
  }

  // After `record_stream` the block stays active until those streams have come this far.
  void give_back(Block* block) {
    stats.allocated_bytes[0].decrease(block->size);
    ledger.give_back(block->entry, block->size);
    if (block->other_streams.empty()) return reuse(block);
    Clock last_use;
    for (StreamKey stream : block->other_streams) merge(last_use, timeline.streams[stream]);
    block->other_streams.clear();
    held_.emplace_back(block, std::move(last_use));
  }

  bool has_cache() const { return expands_segments() || !held_.empty() || std::ranges::any_of(free_, is_whole_segment); }

  void release_cache() {
    collect();
    if (expands_segments()) return unmap_free_pages();
    std::erase_if(free_, [&](Block* block) {
      if (!is_whole_segment(block)) return false;
      stats.reserved_bytes[0].decrease(block->size);
      munmap(block->address, block->size);
      delete block;
      return true;
    });
  }

 private:
  static bool is_whole_segment(const Block* block) { return !block->before && !block->after; }

  static size_t page_of(const Block& block) { return (block.is_small ? 2 : 20) * MiB; }

  Block* new_segment(const Block& wanted, int64_t limit) {
    size_t size = wanted.size < 10 * MiB ? page_of(wanted) : rounded(wanted.size, 2 * MiB);
    size_t reserved = expands_segments() ? 0 : size;
    if (expands_segments()) size = std::max(size + page_of(wanted), EXPANDABLE);
    if (stats.reserved_bytes[0].current + int64_t(reserved) > limit) return nullptr;
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    auto* address = static_cast<char*>(mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, -1, 0));
    TORCH_CHECK(address != MAP_FAILED, "The host cannot map ", size, " bytes for the stand-in GPU.");
    stats.reserved_bytes[0].increase(reserved);
    size_t skipped = reserved ? 0 : rounded(size_t(address), page_of(wanted)) - size_t(address);
    return new Block{wanted.stream, wanted.is_small, size - skipped, address + skipped};
  }

  // Those under the first `size` bytes of a block.
  bool map_pages(const Block& block, size_t size, int64_t limit) {
    size_t page = page_of(block), begin = size_t(block.address);
    std::vector<size_t> missing;
    for (size_t at = begin / page * page; at < begin + size; at += page) {
      if (!pages_.contains(at)) missing.push_back(at);
    }
    if (!missing.empty() && stats.reserved_bytes[0].current + int64_t(missing.size() * page) > limit) return false;
    pages_.insert(missing.begin(), missing.end());
    stats.reserved_bytes[0].increase(missing.size() * page);
    return true;
  }

  void unmap_free_pages() {
    for (Block* block : free_) {
      size_t page = page_of(*block), end = size_t(block->address) + block->size;
      for (auto at = pages_.lower_bound(size_t(block->address)); at != pages_.end() && *at + page <= end;) {
        stats.reserved_bytes[0].decrease(page);
        at = pages_.erase(at);
      }
    }
  }

  void collect() {
    std::erase_if(held_, [&](auto& held) {
      bool has_finished = timeline.query(held.second);
      if (has_finished) reuse(held.first);
      return has_finished;
    });
  }

  void reuse(Block* block) {
    stats.active_bytes[0].decrease(block->size);
    block->is_free = true;
    if (Block* before = block->before; before && before->is_free) {
      free_.erase(before);
      swallow_next(block = before);
    }
    if (block->after && block->after->is_free) {
      free_.erase(block->after);
      swallow_next(block);
    }
    free_.insert(block);
  }

  static void swallow_next(Block* block) {
    Block* next = block->after;
    block->size += next->size, block->after = next->after;
    if (block->after) block->after->before = block;
    delete next;
  }

  std::set<Block*, BestFit> free_;
  std::set<size_t> pages_;
  std::list<std::pair<Block*, Clock>> held_;
};

inline Block* block_of(const c10::DataPtr& data) { return static_cast<Block*>(data.get_context()); }

// Some methods have no `override`, since not every torch has them.
struct DeviceAllocator : c10::DeviceAllocator {
  static inline auto* memories = new Memory[MOST_DEVICES];
  int64_t capacity = 0;

  c10::DataPtr allocate(size_t size) override {
    c10::Device device(c10::kCUDA, current_device);
    if (!size) return {nullptr, nullptr, &release, device};
    Memory& memory = memories[current_device];
    auto take = [&](int64_t limit) {
      Lock lock(timeline.mutex);
      return memory.take(size, key_of(current_stream(current_device)), limit);
    };
    Block* block = take(capacity);
    if (!block) {
      memory.stats.num_alloc_retries++;
      empty_cache(current_device);
      memory.stats.num_ooms += !(block = take(capacity));
      // An estimate goes on, to tell how much is missing.
      if (!block && is_hollow) block = take(INT64_MAX / 2);
    }
    TORCH_CHECK_WITH(OutOfMemoryError, block, "CUDA out of memory. Tried to allocate ",
                     rounded(size, MiB) / MiB, " MiB. Stand-in GPU ", int(current_device), " allows ",
                     size_t(capacity * memory.fraction) / MiB, " MiB, of which ",
                     memory.stats.allocated_bytes[0].current / MiB, " are allocated and ",
                     memory.stats.reserved_bytes[0].current / MiB, " reserved.");
    return {block->address, block, &release, device};
  }

  static void release(void* context) {
    if (auto* block = static_cast<Block*>(context)) {
      Lock lock(timeline.mutex);
      memories[block->stream / STREAMS].give_back(block);
    }
  }

  // cudaFree waits for the whole device.
  static void empty_cache(c10::DeviceIndex device) {
    if (Lock lock(timeline.mutex); !memories[device].has_cache()) return;
    host_waits(end_of_device(device));
    Lock lock(timeline.mutex);
    memories[device].release_cache();
  }

  void emptyCache(c10::MempoolId_t) override {
    for (int device = 0; device < MOST_DEVICES; device++) empty_cache(device);
  }

  void recordStream(const c10::DataPtr& data, c10::Stream stream) override {
    Lock lock(timeline.mutex);
    Block* block = block_of(data);
    if (block && block->stream != key_of(stream)) block->other_streams.insert(key_of(stream));
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex device) override {
    Lock lock(timeline.mutex);
    return memories[device].stats;
  }

  void resetPeakStats(c10::DeviceIndex device) override {
    Lock lock(timeline.mutex);
    auto& stats = memories[device].stats;
    for (auto* stat : {&stats.allocated_bytes, &stats.active_bytes, &stats.reserved_bytes}) {
      (*stat)[0].reset_peak();
    }
  }

  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex device) {
    return {std::max<int64_t>(capacity - getDeviceStats(device).reserved_bytes[0].current, 0), capacity};
  }

  void copy_data(void* to, const void* from, size_t size) const override { std::memcpy(to, from, size); }
  void resetAccumulatedStats(c10::DeviceIndex) override {}
  bool initialized() override { return true; }
};

inline DeviceAllocator& allocator = *new DeviceAllocator;

}  // namespace standin
