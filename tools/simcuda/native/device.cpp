// Registers the simulated device with torch, and gives bindings.py its C interface.
#include <ATen/Context.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/native/transformers/attention.h>
#include <pthread.h>
#include <torch/library.h>

#include "ops.h"

namespace at {
struct CUDAHooks final : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  int getNumGPUs() const override { return 1; }
  DeviceIndex deviceCount() const override { return 1; }
  DeviceIndex current_device() const override { return 0; }
  DeviceIndex getCurrentDevice() const override { return 0; }
  void setCurrentDevice(DeviceIndex index) const override { simcuda::require_ordinal(index); }
  DeviceIndex maybeExchangeDevice(DeviceIndex index) const override { return exchangeDevice(index); }
  DeviceIndex exchangeDevice(DeviceIndex index) const override {
    setCurrentDevice(index);
    return 0;
  }
  Allocator* getCUDADeviceAllocator() const override { return &simcuda::Memory::get(); }
  Allocator* getPinnedMemoryAllocator() const override { return &simcuda::PinnedMemory::get(); }
  bool isPinnedPtr(const void* data) const override {
    return simcuda::PinnedMemory::get().contains(data);
  }
  const Generator& getDefaultGenerator(DeviceIndex) const override {
    return simcuda::default_generator;
  }
  Generator getNewGenerator(DeviceIndex) const override {
    simcuda::require_no_capture("Cannot construct a new CUDAGeneratorImpl");
    return make_generator<simcuda::Generator>(std::make_shared<simcuda::Philox>());
  }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at

namespace simcuda {
namespace {

// The main conditions of select_sdp_backend, in ATen/native/transformers/cuda/sdp_utils.cpp.
int64_t choose_attention(const Tensor& q, const Tensor& k, const Tensor& v,
                         const std::optional<Tensor>& mask, double, bool is_causal,
                         std::optional<double>, bool enable_gqa) {
  using enum at::SDPBackend;
  auto& context = at::globalContext();
  bool is_dense = q.dim() == 4 && k.dim() == 4 && v.dim() == 4 && q.sym_size(0) == k.sym_size(0) &&
                  q.sym_stride(3) == 1 && k.sym_stride(3) == 1 && v.sym_stride(3) == 1 &&
                  q.sym_size(2) != 0 && k.sym_size(2) != 0;
  bool is_half = q.scalar_type() == kHalf || q.scalar_type() == kBFloat16;
  auto has_heads = [&](bool groups) { return groups || q.sym_size(1) == k.sym_size(1); };
  auto is_aligned = [&](int64_t n) { return q.sym_size(3) % n == 0 && v.sym_size(3) % n == 0; };
  for (auto backend : context.sDPPriorityOrder()) {
    bool fits = false;
    if (backend == flash_attention)
      fits = context.userEnabledFlashSDP() && is_dense && is_half && has_heads(enable_gqa) &&
             !mask && q.sym_size(3) == v.sym_size(3) && q.sym_size(3) <= 256 &&
             (!is_causal || q.sym_size(2) == k.sym_size(2));
    else if (backend == efficient_attention)
      fits = context.userEnabledMemEfficientSDP() && is_dense && has_heads(false) &&
             (is_half || q.scalar_type() == kFloat) && is_aligned(is_half ? 8 : 4);
    else if (backend == cudnn_attention)
      fits = context.userEnabledCuDNNSDP() && is_dense && is_half && has_heads(enable_gqa) &&
             is_aligned(8) && q.sym_size(3) <= 128;
    else if (backend == math)
      fits = context.userEnabledMathSDP();
    if (fits) return static_cast<int64_t>(backend);
  }
  TORCH_CHECK(false, "No available kernel. Aborting execution.");
}

const bool registered = [] {
  at::native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(choose_attention);
  SetAllocator(kCUDA, &Memory::get());
  impl::registerDeviceGuard(kCUDA, new Guard);
  pthread_atfork([] { state_mutex.lock(); }, [] { state_mutex.unlock(); },
                 [] { new (&state_mutex) std::recursive_mutex; });
  return true;
}();

void register_kernels() {
  auto& dispatcher = Dispatcher::singleton();
  auto library = new torch::Library(torch::Library::IMPL, "aten", DispatchKey::CUDA, __FILE__, 0);
  for (auto& name : dispatcher.getAllOpNames()) {
    if (!name.name.starts_with("aten::")) continue;
    auto op = *dispatcher.findOp(name);
    auto stand_in = dispatcher.findOp({"simcuda" + name.name.substr(4), name.overload_name});
    std::string full = toString(name);
    // copy_ has one kernel for all devices, which then asks what the device is.
    bool has_body = stand_in || op.hasKernelForDispatchKey(DispatchKey::CPU) || full == "aten::copy_";
    if (has_body && !op.hasKernelForDispatchKey(DispatchKey::CUDA))
      library->impl(full.c_str(), torch::CppFunction::makeFromBoxedFunctor(
                                      std::make_unique<Kernel>(op, stand_in.value_or(op))));
  }
}

// No exception may cross into ctypes, so each call gives its error's text, or null.
template <class Function>
const char* caught(const Function& function) {
  static thread_local std::string text;
  try {
    function();
    return nullptr;
  } catch (const c10::Error& error) {
    text = error.what_without_backtrace();
  } catch (const std::exception& error) {
    text = error.what();
  }
  return text.c_str();
}

void begin_capture(Graph& graph, MempoolId_t pool, CaptureMode mode) {
  static int64_t captures = 0;
  Lock lock;
  TORCH_CHECK(current_stream != 0, "CUDA graphs must be captured on a non-default stream.");
  TORCH_CHECK(!open_capture, "Only one CUDA graph capture may be underway at a time in a process.");
  graph.generators[Generator::of(default_generator.unsafeGetGeneratorImpl()).state];
  graph.id = ++captures;
  graph.origin = current_stream;
  graph.streams[current_stream];
  graph.thread = std::this_thread::get_id();
  graph.mode = mode;
  graph.pool = pool;
  Memory::get().pool(pool).users++;
  open_capture = &graph;
}

void end_capture(Graph& graph) {
  Lock lock;
  TORCH_CHECK(open_capture == &graph && current_stream == graph.origin,
              "Capture must end on the same stream it began on.");
  open_capture = nullptr;
  graph.restore();
  require_valid(graph);
  for (auto& [stream, clock] : graph.streams)
    TORCH_CHECK(graph.streams[graph.origin][stream] == clock[stream],
                "CUDA error: capturing stream has unjoined work");
}

// Makes `count` blocks the only ones of a pool, and gives them to the storages that point to them.
void set_checkpoint(Pool& pool, int64_t count, int64_t* blocks, StorageImpl** storages) {
  std::map<char*, size_t> wanted;
  for (int64_t i = 0; i < count; i++) wanted[reinterpret_cast<char*>(blocks[2 * i])] = blocks[2 * i + 1];
  for (auto [address, size] : pool.blocks)
    TORCH_CHECK(wanted.contains(address),
                "Any stale tensors which are being manually freed must be passed to set checkpoint");
  while (!pool.blocks.empty()) pool.give_back(pool.blocks.begin()->first);
  for (auto [address, size] : wanted) pool.take(address, size);
  for (; *storages; storages++) {
    auto address = static_cast<char*>((*storages)->mutable_data());
    if (!wanted.erase(address)) continue;
    TORCH_CHECK(!(*storages)->data_ptr().get_context(), "Not expecting deleter function");
    (*storages)->set_data_ptr_noswap(Memory::owning(address));
  }
  Memory::get().note_peaks();
}
}  // namespace

// Every argument is 64 bits wide. Results come back through the last one.
#define API(name, parameters, ...) \
  extern "C" const char* name parameters { return caught([&] { __VA_ARGS__; }); }

API(start, (GeneratorImpl* generator, void (*on_assert)(const char*)),
    default_generator = at::Generator(intrusive_ptr<GeneratorImpl>::reclaim_copy(generator));
    on_device_assert = on_assert;
    register_kernels())
API(read_counts, (int64_t* out), memcpy(out, &counts, sizeof counts))
API(count_launch, (int64_t bytes),
    counts.launches++;
    counts.bytes += bytes;
    counts.launch_bytes += bytes)

API(get_stream, (int64_t* out), *out = current_stream)
API(set_stream, (StreamId stream), current_stream = stream)
API(is_capturing, (int64_t* out), *out = capture_of() != nullptr)

API(set_capacity, (size_t bytes),
    TORCH_CHECK(bytes <= kPoolSpan, "The simulated device has at most ", kPoolSpan, " bytes.");
    Memory::get().capacity = bytes)
API(read_memory, (size_t* out),
    Lock lock;
    auto& memory = Memory::get();
    for (size_t value : {memory.capacity, memory.allocated(), memory.peak_allocated,
                         memory.reserved(), memory.peak_reserved}) *out++ = value)
API(reset_peaks, (), Memory::get().resetPeakStats(0))
API(each_block, (void (*visit)(int64_t, int64_t, void*, int64_t)),
    std::vector<Pool> pools;
    {
      Lock lock;
      for (Pool* pool : Memory::get().pools) pools.push_back(*pool);
    }
    for (auto& pool : pools)
      for (auto [address, size] : pool.blocks) visit(pool.id.first, pool.id.second, address, size))
API(begin_allocating_to_pool, (CaptureId_t a, CaptureId_t b),
    Lock lock;
    Pool& pool = Memory::get().pool({a, b});
    pool.users++;
    Memory::get().routes.emplace_back(&pool, std::this_thread::get_id()))
API(end_allocating_to_pool, (CaptureId_t a, CaptureId_t b),
    Lock lock;
    std::erase_if(Memory::get().routes, [&](auto& to) { return to.first->id == MempoolId_t(a, b); }))
API(release_pool, (CaptureId_t a, CaptureId_t b), Lock lock; Memory::get().pool({a, b}).users--)
API(restore_pool, (CaptureId_t a, CaptureId_t b, int64_t count, int64_t* blocks, StorageImpl** live),
    Lock lock;
    set_checkpoint(Memory::get().pool({a, b}), count, blocks, live))
API(resize_storage, (StorageImpl* storage, size_t size),
    TORCH_CHECK(storage->resizable(), "Trying to resize storage that is not resizable");
    DataPtr memory = Memory::get().allocate(size);
    if (size_t kept = std::min(size, storage->nbytes())) memcpy(memory.get(), storage->data(), kept);
    storage->set_data_ptr_noswap(std::move(memory));
    storage->set_nbytes(size))
API(raw_delete, (void* address), Memory::release(address))

// What CUDA graph trees do to storages, as in torch/csrc/cuda/Module.cpp.
API(owns_memory, (StorageImpl* storage, int64_t* out),
    *out = storage->data_ptr().get_deleter() == Memory::release)
API(free_and_disown, (StorageImpl* storage),
    auto& memory = storage->mutable_data_ptr();
    TORCH_CHECK(memory.compare_exchange_deleter(Memory::release, c10::detail::deleteNothing),
                "Unexpected deleter function on storage, could not swap function");
    Memory::release(memory.get()))
API(forbid_storage, (StorageImpl* storage, const char* message),
    storage->release_data_and_set_meta_custom_data_ptr_error_msg_(message))
API(forbid_tensor, (TensorImpl* tensor, const char* message),
    tensor->release_storage_and_set_meta_custom_data_ptr_error_msg_(message))

API(new_graph, (Graph** out), *out = new Graph)
API(delete_graph, (Graph* graph),
    {
      Lock lock;
      if (open_capture == graph) open_capture = nullptr;
      if (graph->id) Memory::get().pool(graph->pool).users--;
    }
    delete graph)
API(register_generator, (Graph* graph, GeneratorImpl* generator),
    graph->generators[Generator::of(generator).state])
API(capture_begin, (Graph* graph, CaptureId_t a, CaptureId_t b, int64_t mode),
    begin_capture(*graph, {a, b}, static_cast<CaptureMode>(mode)))
API(capture_end, (Graph* graph), end_capture(*graph))
// For a Triton kernel, whose node stays in Python. Gives how many other nodes come before it.
API(capture_launch, (int64_t* out), *out = submit()->nodes.size())
API(save_for_capture, (void* address, size_t size), capture_of()->save(address, size))
API(begin_replay, (Graph* graph),
    require_no_capture("Cannot prepare for replay");
    Lock lock;
    counts.replays++;
    for (auto& [state, draws] : graph->generators) {
      draws.at_replay = *state;
      state->offset += draws.in_graph;
    })
API(run_nodes, (Graph* graph, size_t begin, size_t end),
    for (size_t i = begin; i < std::min(end, graph->nodes.size()); i++) graph->nodes[i]())
}  // namespace simcuda
