// The device's memory, and pinned memory. The rules are those of c10/cuda/CUDACachingAllocator.cpp.
#pragma once
#include <sys/mman.h>

#include "streams.h"

namespace simcuda {

constexpr size_t kMinBlockSize = 512;
// Address space only. No pool can outgrow it, since no simulated device is larger.
constexpr size_t kPoolSpan = size_t(128) << 30;

// New memory holds the same wrong bytes in each run: NaN in float16, and about 3e38 otherwise.
// Only the start of a huge block is filled, so that a test can reserve one without paying for it.
inline void* scribble(void* address, size_t size) {
  return memset(address, 0x7f, std::min(size, size_t(64) << 20));
}

// A range of addresses from which blocks are cut: the default pool, or a private one.
//
// The range is never unmapped. So a stale pointer, such as a CUDA graph may hold, reaches whichever
// tensor now lies there, as on a GPU, and cannot corrupt the process's own heap.
struct Pool {
  char* start;
  MempoolId_t id;
  int users = 0;
  size_t allocated = 0, peak = 0;
  std::map<char*, size_t> blocks, gaps;

  Pool() {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    start = static_cast<char*>(mmap(nullptr, kPoolSpan, PROT_READ | PROT_WRITE, flags, -1, 0));
    TORCH_CHECK(start != MAP_FAILED, "simcuda cannot reserve addresses: ", strerror(errno));
    gaps[start] = kPoolSpan;
  }
  // What a private pool has freed serves no other pool, until its last user has gone.
  size_t reserved() const { return users ? peak : allocated; }

  char* first_fit(size_t size) const {
    for (auto [address, room] : gaps)
      if (room >= size) return address;
    TORCH_CHECK_WITH(OutOfMemoryError, false, "CUDA out of memory. No gap is large enough.");
  }
  void take(char* address, size_t size) {
    auto [gap, room] = *std::prev(gaps.upper_bound(address));
    gaps.erase(gap);
    if (address > gap) gaps[gap] = address - gap;
    if (address + size < gap + room) gaps[address + size] = gap + room - (address + size);
    blocks[address] = size;
    peak = std::max(peak, allocated += size);
  }
  void give_back(char* address) {
    size_t size = blocks.extract(address).mapped();
    allocated -= size;
    if (auto next = gaps.extract(address + size)) size += next.mapped();
    auto gap = gaps.emplace(address, size).first;
    if (gap == gaps.begin()) return;
    if (auto before = std::prev(gap); before->first + before->second == address) {
      before->second += size;
      gaps.erase(gap);
    }
  }
};

struct Memory final : DeviceAllocator {
  size_t capacity = size_t(80) << 30, peak_allocated = 0, peak_reserved = 0;
  std::vector<Pool*> pools{new Pool};  // The default pool comes first.
  std::vector<std::pair<Pool*, std::thread::id>> routes;

  static Memory& get() {
    static Memory& memory = immortal<Memory>();
    return memory;
  }
  size_t allocated() const {
    size_t sum = 0;
    for (Pool* pool : pools) sum += pool->allocated;
    return sum;
  }
  size_t reserved() const {
    size_t sum = 0;
    for (Pool* pool : pools) sum += pool->reserved();
    return sum;
  }

  Pool& pool(MempoolId_t id) {
    for (Pool* pool : pools)
      if (pool->id == id) return *pool;
    auto is_idle = [](Pool* pool) { return !pool->users && pool->blocks.empty(); };
    auto idle = std::find_if(pools.begin() + 1, pools.end(), is_idle);
    Pool& pool = idle == pools.end() ? *pools.emplace_back(new Pool) : **idle;
    pool.id = id;
    pool.peak = 0;
    return pool;
  }
  Pool& current_pool() {
    if (Graph* graph = capture_of()) return pool(graph->pool);
    for (auto [pool, thread] : routes)
      if (thread == std::this_thread::get_id()) return *pool;
    return *pools[0];
  }
  void note_peaks() {
    peak_allocated = std::max(peak_allocated, allocated());
    peak_reserved = std::max(peak_reserved, reserved());
  }

  static void release(void* address) {
    Lock lock;
    if (!address) return;
    for (Pool* pool : get().pools) {
      if (!pool->blocks.contains(static_cast<char*>(address))) continue;
      // Work outside the capture may get this block next, so it cannot wait for the end.
      if (open_capture && open_capture->pool != pool->id) open_capture->restore(address);
      return pool->give_back(static_cast<char*>(address));
    }
    TORCH_CHECK(false, "invalid device pointer: ", address);
  }
  static DataPtr owning(void* address) { return {address, address, release, kDevice}; }

  DataPtr allocate(size_t asked) override {
    Lock lock;
    if (!asked) return owning(nullptr);
    size_t size = (asked + kMinBlockSize - 1) / kMinBlockSize * kMinBlockSize;
    Pool& pool = current_pool();
    size_t free = getMemoryInfo(0).first;
    TORCH_CHECK_WITH(OutOfMemoryError, size <= free + pool.reserved() - pool.allocated,
                     "CUDA out of memory. Tried to allocate ", size,
                     " bytes. GPU 0 has a total capacity of ", capacity, " bytes of which ", free,
                     " bytes is free.");
    char* address = pool.first_fit(size);
    pool.take(address, size);
    note_peaks();
    // The block may hold an input that the capture has freed, and that the first replay will read.
    if (Graph* graph = capture_of()) graph->save(address, size);
    return owning(scribble(address, size));
  }
  DeleterFnPtr raw_deleter() const override { return release; }
  void copy_data(void* to, const void* from, size_t size) const override { memcpy(to, from, size); }
  bool initialized() override { return true; }
  void emptyCache(MempoolId_t) override {}
  void recordStream(const DataPtr&, Stream) override {}
  void resetAccumulatedStats(DeviceIndex) override {}
  void resetPeakStats(DeviceIndex) override {
    Lock lock;
    peak_allocated = peak_reserved = 0;
    note_peaks();
  }
  CachingDeviceAllocator::DeviceStats getDeviceStats(DeviceIndex) override {
    Lock lock;
    CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0].current = allocated();
    stats.allocated_bytes[0].peak = peak_allocated;
    stats.reserved_bytes[0].current = reserved();
    stats.reserved_bytes[0].peak = peak_reserved;
    return stats;
  }
  std::pair<size_t, size_t> getMemoryInfo(DeviceIndex) override {
    Lock lock;
    return {capacity - std::min(capacity, reserved()), capacity};
  }
};

struct PinnedMemory final : Allocator {
  std::map<const char*, size_t> blocks;

  static PinnedMemory& get() {
    static PinnedMemory& memory = immortal<PinnedMemory>();
    return memory;
  }
  bool contains(const void* pointer) {
    Lock lock;
    auto address = static_cast<const char*>(pointer);
    auto next = blocks.upper_bound(address);
    return next != blocks.begin() && address < std::prev(next)->first + std::prev(next)->second;
  }
  static void release(void* address) {
    Lock lock;
    get().blocks.erase(static_cast<char*>(address));
    free(address);
  }
  DataPtr allocate(size_t size) override {
    Lock lock;
    void* address = aligned_alloc(kMinBlockSize, (size / kMinBlockSize + 1) * kMinBlockSize);
    TORCH_CHECK_WITH(OutOfMemoryError, address, "simcuda cannot pin ", size, " bytes");
    blocks[static_cast<char*>(address)] = size + 1;
    return {scribble(address, size), address, release, kCPU};
  }
  DeleterFnPtr raw_deleter() const override { return release; }
  void copy_data(void* to, const void* from, size_t size) const override { memcpy(to, from, size); }
};
}  // namespace simcuda
