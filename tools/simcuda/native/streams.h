// Streams, events, waiting for the device, and the capture of CUDA graphs.
//
// Work is done at once, in the order in which it is submitted, so streams never race. The rules for
// capture are those of "Creating a Graph Using Stream Capture" in the CUDA programming guide.
#pragma once
#include <ATen/core/Tensor.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <atomic>
#include <map>
#include <mutex>
#include <thread>

namespace simcuda {
using namespace c10;
using at::Tensor;

inline const Device kDevice(kCUDA, 0);

// Tensors are still freed while the process exits, so the simulator's state is never destroyed.
template <class T>
T& immortal() {
  return *new T();
}

// Guards all shared state. It is never held while a kernel or Python runs.
inline auto& state_mutex = immortal<std::recursive_mutex>();
struct Lock : std::lock_guard<std::recursive_mutex> {
  Lock() : lock_guard(state_mutex) {}
};

// The fields are those of `Counts` in __init__.py.
inline struct Counts {
  std::atomic<int64_t> ops, launches, bytes, launch_bytes, syncs, replays;
} counts;

// A generator's state. The offset says how many numbers it has given out.
struct Philox {
  uint64_t seed = default_rng_seed_val, offset = 0;
};

// For each stream of a capture, how many of its nodes come before some point.
using Clock = std::map<StreamId, int64_t>;

// In the order of cudaStreamCaptureMode.
enum class CaptureMode { Global, ThreadLocal, Relaxed };

// A CUDA graph: the work that was submitted during a capture, on the addresses that it had then.
//
// A GPU runs nothing during a capture. Here a kernel has to run, since only that gives the shapes
// of its results, so the memory that it may write is saved first and put back when the capture ends.
struct Graph {
  struct Draws {
    uint64_t in_graph = 0;  // The offset that the next captured draw gets, from the graph's start.
    Philox at_replay;
  };
  std::vector<std::function<void()>> nodes;
  std::map<std::shared_ptr<Philox>, Draws> generators;
  MempoolId_t pool;

  // The rest matters only during the capture.
  int64_t id = 0;
  StreamId origin = 0;
  std::thread::id thread;
  CaptureMode mode = CaptureMode::Global;
  std::map<StreamId, Clock> streams;
  std::vector<std::pair<void*, std::string>> saved;
  bool invalidated = false;

  void save(void* address, size_t size) {
    Lock lock;
    for (auto& [other, bytes] : saved)
      if (other == address && bytes.size() >= size) return;
    if (size) saved.emplace_back(address, std::string(static_cast<char*>(address), size));
  }
  // Puts back one block, or else all of them.
  void restore(void* block = nullptr) {
    auto is_meant = [&](auto& entry) { return !block || entry.first == block; };
    for (auto entry = saved.rbegin(); entry != saved.rend(); ++entry)
      if (is_meant(*entry)) memcpy(entry->first, entry->second.data(), entry->second.size());
    std::erase_if(saved, is_meant);
  }
};

inline thread_local StreamId current_stream = 0;
inline Graph* open_capture = nullptr;  // Torch allows one at a time in a process.

inline Graph* capture_of(StreamId stream = current_stream) {
  Lock lock;
  return open_capture && open_capture->streams.contains(stream) ? open_capture : nullptr;
}

// A call that CUDA refuses also spoils the capture, even if the caller swallows the error.
[[noreturn]] inline void refuse(const char* error) {
  open_capture->invalidated = true;
  TORCH_CHECK(false, "CUDA error: ", error);
}

inline void require_valid(const Graph& graph) {
  TORCH_CHECK(!graph.invalidated,
              "CUDA error: operation failed due to a previous error during capture");
}

// Call before work goes to the current stream. Gives the graph that has to record it, if any.
inline Graph* submit() {
  Lock lock;
  Graph* graph = capture_of();
  if (graph) {
    require_valid(*graph);
    graph->streams[current_stream][current_stream]++;
  }
  return graph;
}

// A non-blocking copy to pinned memory lands as late as CUDA allows, so a missing wait shows.
inline auto& late_copies = immortal<std::vector<std::function<void()>>>();

inline void land_late_copies() {
  std::vector<std::function<void()>> copies;
  {
    Lock lock;
    copies.swap(late_copies);
  }
  for (auto& copy : copies) copy();
}

// The host asks how far some work is. cudaThreadExchangeStreamCaptureMode says who may not.
inline void query(bool is_captured) {
  {
    Lock lock;
    if (Graph* graph = open_capture) {
      bool is_own = graph->thread == std::this_thread::get_id();
      bool is_unsafe = graph->mode == CaptureMode::Global ||
                       (graph->mode == CaptureMode::ThreadLocal && is_own);
      if (is_captured || is_unsafe) refuse("operation not permitted when stream is capturing");
    }
  }
  land_late_copies();
}

inline void synchronize(bool is_captured = capture_of() != nullptr) {
  query(is_captured);
  counts.syncs++;
}

inline void require_ordinal(DeviceIndex index) {
  TORCH_CHECK(index <= 0, "CUDA error: invalid device ordinal");
}

// What torch calls for devices, streams and events, in place of c10/cuda/impl/CUDAGuardImpl.h.
struct Guard final : impl::DeviceGuardImplInterface {
  struct Event {
    int64_t capture = 0;
    Clock clock;
    std::chrono::steady_clock::time_point time;

    bool is_captured() const { return open_capture && open_capture->id == capture; }
  };
  static Event& event_at(void* event) { return *static_cast<Event*>(event); }
  static Stream stream(StreamId id) { return Stream(Stream::UNSAFE, kDevice, id); }

  DeviceType type() const override { return kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return 1; }
  Device getDevice() const override { return kDevice; }
  void setDevice(Device device) const override { require_ordinal(device.index()); }
  void uncheckedSetDevice(Device) const noexcept override {}
  Device exchangeDevice(Device device) const override {
    setDevice(device);
    return kDevice;
  }

  Stream getStream(Device) const override { return stream(current_stream); }
  Stream getDefaultStream(Device) const override { return stream(0); }
  Stream getStreamFromGlobalPool(Device device, bool) const override {
    return getNewStream(device, 0);
  }
  Stream getNewStream(Device, int) const override {
    static std::atomic<StreamId> last = 0;
    return stream(++last);
  }
  Stream exchangeStream(Stream next) const override {
    return stream(std::exchange(current_stream, next.id()));
  }
  void* getStreamNativeHandle(const Stream own) const override {
    return reinterpret_cast<void*>(own.id());
  }
  bool isStreamCapturing(const Stream& own) const override { return capture_of(own.id()); }
  void synchronizeStream(const Stream& own) const override { synchronize(isStreamCapturing(own)); }
  void synchronizeDevice(DeviceIndex) const override { synchronize(open_capture != nullptr); }
  bool queryStream(const Stream& own) const override {
    query(isStreamCapturing(own));
    return true;
  }

  void record(void** event, const Stream& own, DeviceIndex, EventFlag) const override {
    Lock lock;
    if (!*event) *event = new Event;
    Graph* graph = capture_of(own.id());
    event_at(*event) = {graph ? graph->id : 0, graph ? graph->streams[own.id()] : Clock(),
                        std::chrono::steady_clock::now()};
  }
  // A stream that waits for a captured event joins the capture.
  void block(void* event, const Stream& own) const override {
    Lock lock;
    if (!event) return;
    if (!event_at(event).is_captured()) {
      if (isStreamCapturing(own)) refuse("dependency created on uncaptured work in another stream");
      return;
    }
    if (own.id() == 0)
      refuse("operation would make the legacy stream depend on a capturing blocking stream");
    Clock& clock = open_capture->streams[own.id()];
    for (auto [other, nodes] : event_at(event).clock) clock[other] = std::max(clock[other], nodes);
  }
  bool queryEvent(void* event) const override {
    if (event) query(event_at(event).is_captured());
    return true;
  }
  void synchronizeEvent(void* event) const override {
    if (event) synchronize(event_at(event).is_captured());
  }
  double elapsedTime(void* start, void* end, DeviceIndex) const override {
    return std::chrono::duration<double, std::milli>(event_at(end).time - event_at(start).time)
        .count();
  }
  void destroyEvent(void* event, DeviceIndex) const noexcept override {
    delete static_cast<Event*>(event);
  }
};
}  // namespace simcuda
