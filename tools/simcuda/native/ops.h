// ATen ops on the device. Each runs the CPU's kernel, on CPU tensors that alias the device's memory.
#pragma once
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/CPUAllocator.h>

#include <set>

#include "generator.h"
#include "memory.h"

namespace simcuda {

// The values that a CUDA kernel tests with CUDA_KERNEL_ASSERT, where the CPU's kernel raises. Each
// row has a part of the op's name and a part of the CPU's error. Files are in ATen/native/cuda.
inline const std::pair<const char*, const char*> kDeviceAsserts[] = {
    {"index", "out of bounds"},  // IndexKernel.cu, Indexing.cu
    {"index", "out of range in self"},
    {"index_select", "index out of range"},
    {"take", "out of range"},
    {"put", "out of range"},
    {"masked_scatter", "number of ones in mask"},
    {"gather", "out of bounds"},  // ScatterGatherKernel.cu
    {"scatter", "out of bounds"},
    {"embedding_bag", "Expected idx >= 0"},  // EmbeddingBag.cu
    {"embedding_bag", "valid range"},
    {"nll_loss", "out of bounds"},  // Loss.cu, NLLLoss2d.cu
    {"binary_cross_entropy", "between 0 and 1"},
    {"multi_margin_loss", "target out of range"},  // MultiMarginLoss.cu
    {"multilabel_margin_loss", "is out of range"},  // MultiLabelMarginCriterion.cu
    {"max_unpool", "invalid max index"},  // MaxUnpooling.cu
    {"repeat_interleave", "allocated size does not match"},  // Repeat.cu
    {"repeat_interleave", "repeats can not be negative"},
    {"bernoulli", "p_in >= 0 && p_in <= 1"},  // DistributionTemplates.h
    {"poisson", "invalid Poisson rate"},  // Distributions.cu
    {"multinomial", "probability"},  // MultinomialKernel.cu
    {"_assert_async", ""},  // TensorCompare.cu
};

// Prints the message and ends the process. Python provides it, so that its output is flushed.
inline void (*on_device_assert)(const char*) = nullptr;

// Inside, ops on CPU tensors reach their kernels directly, unseen by autograd and by any mode.
struct Plainly : impl::ExcludeDispatchKeyGuard {
  Plainly()
      : ExcludeDispatchKeyGuard(autograd_dispatch_keyset_with_ADInplaceOrView |
                                autocast_dispatch_keyset | python_ks) {}
};

template <class Function>
IValue map_tensors(const IValue& value, const Function& function) {
  if (value.isTensor()) return value.toTensor().defined() ? function(value.toTensor()) : value;
  if (!value.isList()) return value;
  auto list = value.toList().copy();
  for (size_t i = 0; i < list.size(); i++) list.set(i, map_tensors(list.get(i), function));
  return list;
}

inline std::vector<Tensor> tensors_in(ArrayRef<IValue> values) {
  std::vector<Tensor> found;
  for (auto& value : values) map_tensors(value, [&](auto& t) { return found.emplace_back(t); });
  return found;
}

inline void copy_layout(const Tensor& to, const Tensor& from) {
  to.unsafeGetTensorImpl()->set_sizes_and_strides(from.sizes(), from.strides(),
                                                  from.storage_offset());
}

inline Tensor tensor_on(Storage storage, const Tensor& like) {
  DispatchKeySet keys(storage.device().is_cuda() ? DispatchKey::CUDA : DispatchKey::CPU);
  Tensor tensor = at::detail::make_tensor<TensorImpl>(std::move(storage), keys, like.dtype());
  copy_layout(tensor, like);
  tensor._set_conj(like.is_conj());
  tensor._set_neg(like.is_neg());
  return tensor;
}

// The pairs of device and CPU tensors of one call. A CPU alias owns no memory of the device.
struct Aliases {
  std::vector<std::pair<Storage, Storage>> storages;
  std::vector<std::pair<Tensor, Tensor>> tensors;
  Graph* graph = nullptr;
  bool keeps_values = true;

  Storage to_host(const Storage& own) {
    for (auto& [known, alias] : storages)
      if (known.is_alias_of(own)) return alias;
    if (graph) graph->save(own.mutable_data(), own.nbytes());
    Storage alias(Storage::use_byte_size_t(), own.nbytes(), DataPtr(own.mutable_data(), kCPU),
                  GetCPUAllocator(), own.resizable());
    return storages.emplace_back(own, alias).second;
  }
  Tensor to_host(const Tensor& own) {
    if (!own.is_cuda()) return own;
    for (auto& [known, alias] : tensors)
      if (known.is_same(own)) return alias;
    return tensors.emplace_back(own, tensor_on(to_host(own.storage()), own)).second;
  }
  IValue to_host(const IValue& value) {
    if (value.isDevice() && value.toDevice().is_cuda()) {
      require_ordinal(value.toDevice().index());
      return Device(kCPU);
    }
    if (value.isStorage()) return to_host(value.toStorage());
    return map_tensors(value, [&](const Tensor& own) { return to_host(own); });
  }

  DataPtr upload(const Storage& alias) {
    DataPtr memory = Memory::get().allocate(alias.nbytes());
    if (keeps_values && alias.nbytes()) memcpy(memory.get(), alias.data(), alias.nbytes());
    return memory;
  }
  Storage to_device(const Storage& alias) {
    for (auto& [own, known] : storages)
      if (known.is_alias_of(alias)) return own;
    Storage own(Storage::use_byte_size_t(), alias.nbytes(), upload(alias), &Memory::get(), true);
    return storages.emplace_back(own, alias).first;
  }
  Tensor to_device(const Tensor& alias) {
    for (auto& [own, known] : tensors)
      if (known.is_same(alias)) return own;
    return tensor_on(to_device(alias.storage()), alias);
  }

  // Does to the device's tensors what the kernel did to the sizes and storages of their aliases.
  void follow_resizes() {
    for (auto& [own, alias] : storages)
      if (own.data() != alias.data()) {
        own.set_data_ptr_noswap(upload(alias));
        own.set_nbytes(alias.nbytes());
      }
    for (auto& [own, alias] : tensors) {
      if (Storage storage = to_device(alias.storage()); !storage.is_alias_of(own.storage()))
        own.unsafeGetTensorImpl()->set_storage_keep_dtype(storage);
      if (own.sizes() != alias.sizes() || own.strides() != alias.strides() ||
          own.storage_offset() != alias.storage_offset())
        copy_layout(own, alias);
    }
  }
};

// An op moves each of its tensors once. A broadcast dimension counts as one element.
inline int64_t bytes_of(const std::vector<Tensor>& tensors) {
  int64_t total = 0;
  std::set<const TensorImpl*> seen;
  for (auto& tensor : tensors) {
    int64_t bytes = tensor.element_size();
    for (int64_t d = 0; d < tensor.dim(); d++)
      if (tensor.stride(d) || !tensor.size(d)) bytes *= tensor.size(d);
    if (seen.insert(tensor.unsafeGetTensorImpl()).second) total += bytes;
  }
  return total;
}

inline void count_op(int64_t bytes) {
  counts.ops++;
  counts.bytes += bytes;
}

// A copy between the host and the device, as in copy_kernel_cuda of ATen/native/cuda/Copy.cu.
inline void transfer(const Tensor& to, const Tensor& from, bool non_blocking) {
  if (!to.numel()) return;
  bool is_download = to.is_cpu();
  bool is_pinned = PinnedMemory::get().contains((is_download ? to : from).storage().data());
  TORCH_CHECK(is_pinned || !capture_of(), "Cannot copy between CPU and CUDA tensors during CUDA ",
              "graph capture unless the CPU tensor is pinned.");
  // cudaMemcpyAsync to pageable memory returns only when the copy is complete.
  bool waits = !non_blocking || (is_download && !is_pinned);
  if (waits) synchronize();
  Graph* graph = submit();
  Aliases aliases{.graph = graph};
  auto plain = [&](auto& t) { return t.is_cpu() ? tensor_on(t.storage(), t) : aliases.to_host(t); };
  auto copy = [=, to = plain(to), from = plain(from)] {
    Plainly plainly;
    count_op(bytes_of({to, from}));
    if (!is_download) land_late_copies();  // The device sees its own earlier copies.
    if (!is_download || waits) return void(to.copy_(from));
    auto land = [to, values = from.expand_as(to).clone()] {
      Plainly plainly;
      to.copy_(values);
    };
    Lock lock;
    late_copies.push_back(land);
  };
  if (graph) graph->nodes.push_back(copy);
  if (!graph || !is_download) copy();
}

// The CUDA kernel of one ATen op. `body` is the op that does the work on CPU tensors: the same one,
// or its stand-in from kernels.py.
class Kernel final : public OperatorKernel {
 public:
  Kernel(OperatorHandle op, OperatorHandle body)
      : op_(op), body_(body), name_(op.schema().name().substr(strlen("aten::"))) {
    auto& results = op.schema().returns();
    bool is_view = !results.empty() && results[0].alias_info() && !results[0].alias_info()->isWrite();
    is_empty_ = name_.starts_with("empty");
    launches_ = !(is_view || is_empty_ || op.hasTag(at::Tag::inplace_view) || name_ == "set_" ||
                  name_ == "is_set_to" || name_ == "record_stream" ||
                  name_ == "_efficientzerotensor");
    generator_ = body.schema().argumentIndexWithName("generator");
  }

  void operator()(const OperatorHandle&, DispatchKeySet, Stack* stack) {
    at::globalContext().lazyInitDevice(kCUDA);
    Stack arguments = torch::jit::pop(*stack, op_.schema().arguments().size());
    if (name_ == "copy_" && arguments[0].toTensor().is_cpu() != arguments[1].toTensor().is_cpu()) {
      transfer(arguments[0].toTensor(), arguments[1].toTensor(), arguments[2].toBool());
      return stack->push_back(arguments[0]);
    }
    require_one_device(arguments);
    if (waits(arguments)) synchronize();
    Graph* graph = launches_ ? submit() : nullptr;
    arguments.resize(body_.schema().arguments().size());  // A stand-in may add a generator.
    Generator* generator = generator_of(arguments);
    uint64_t offset = generator ? generator->advance() : 0;

    Aliases aliases{.graph = graph, .keeps_values = !is_empty_};
    Stack results;
    for (auto& argument : arguments) results.push_back(aliases.to_host(argument));
    if (generator) results[*generator_] = numbers_at(generator->current_seed(), offset);
    run(results);
    aliases.follow_resizes();
    for (auto& result : results) {
      result = map_tensors(result, [&](const Tensor& alias) { return aliases.to_device(alias); });
      stack->push_back(result);
    }
    if (!launches_) return;
    auto touched = tensors_in(arguments);
    for (auto& result : tensors_in(results)) touched.push_back(result);
    if (graph) record(*graph, arguments, results, generator, offset, bytes_of(touched));
    else count_op(bytes_of(touched));
  }

 private:
  bool is(const char* part) const { return name_.find(part) != std::string::npos; }
  bool takes_indices() const { return name_ == "index" || is("index_put"); }

  IValue argument(const Stack& arguments, const char* name) const {
    auto index = op_.schema().argumentIndexWithName(name);
    return index ? arguments[*index] : IValue();
  }

  // A CPU tensor may take part only as a number that is read, or as the indices of indexing.
  void require_one_device(const Stack& arguments) const {
    for (size_t i = 0; i < arguments.size(); i++) {
      auto& formal = op_.schema().arguments()[i];
      if (takes_indices() && formal.name() == "indices") continue;
      bool takes_number = !(formal.alias_info() && formal.alias_info()->isWrite()) && name_ != "cat";
      for (auto& tensor : tensors_in(arguments[i]))
        TORCH_CHECK(tensor.is_cuda() || (takes_number && tensor.dim() == 0),
                    "Expected all tensors to be on the same device, but found at least two ",
                    "devices, cuda:0 and cpu! (argument ", formal.name(), " of ", name_, ")");
    }
  }

  // The host has to wait for a value, and for a size that depends on values.
  bool waits(const Stack& arguments) const {
    if (takes_indices()) {
      auto indices = tensors_in(argument(arguments, "indices"));
      auto values = tensors_in(argument(arguments, "values"));
      bool has_mask = false;
      for (auto& index : indices) {
        if (index.is_cpu() && index.dim()) return true;
        has_mask |= index.scalar_type() == kBool || index.scalar_type() == kByte;
      }
      // canDispatchToMaskedFill, in ATen/native/TensorAdvancedIndexingUtils.h
      bool is_fill = indices.size() == 1 && !values.empty() && values[0].is_cpu() &&
                     !argument(arguments, "accumulate").toBool();
      return has_mask && !is_fill;
    }
    if (name_ == "repeat_interleave") return argument(arguments, "output_size").isNone();
    return op_.hasTag(at::Tag::data_dependent_output) || op_.hasTag(at::Tag::dynamic_output_shape);
  }

  Generator* generator_of(const Stack& arguments) const {
    IValue dropout = argument(arguments, "dropout_p"), train = argument(arguments, "train");
    if (!generator_ || (dropout.isDouble() && dropout.toDouble() == 0) ||
        (train.isBool() && !train.toBool()))
      return nullptr;
    auto& given = arguments[*generator_];
    return &Generator::of(
        (given.isNone() ? default_generator : given.toGenerator()).unsafeGetGeneratorImpl());
  }

  void run(Stack& stack) const {
    Plainly plainly;
    try {
      body_.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), &stack);
    } catch (const c10::Error& error) {
      std::string text = error.what_without_backtrace();
      for (auto [op, part] : kDeviceAsserts)
        if (is(op) && text.find(part) != std::string::npos)
          on_device_assert((name_ + ": " + text).c_str());
      throw;
    }
  }

  // A node keeps addresses and numbers, and no tensor of the device.
  void record(Graph& graph, const Stack& arguments, const Stack& results, Generator* generator,
              uint64_t offset, int64_t bytes) const {
    Plainly plainly;
    Aliases aliases;
    auto by_value = [](const Tensor& t) {
      return t.is_cuda() || t.unsafeGetTensorImpl()->is_wrapped_number() ? t : t.clone();
    };
    Stack inputs;
    for (auto& value : arguments) inputs.push_back(aliases.to_host(map_tensors(value, by_value)));
    std::vector<Tensor> outputs;
    for (auto& result : tensors_in(results)) outputs.push_back(aliases.to_host(result));
    const Philox* start = generator ? &graph.generators[generator->state].at_replay : nullptr;
    graph.nodes.push_back([=, this] {
      Stack stack = inputs;
      if (start) stack[*generator_] = numbers_at(start->seed, start->offset + offset);
      run(stack);
      auto fresh = tensors_in(stack);
      for (size_t i = 0; i < outputs.size(); i++) {
        auto &to = outputs[i].storage(), &from = fresh[i].storage();
        if (to.data() != from.data() && to.nbytes())
          memcpy(to.mutable_data(), from.data(), std::min(to.nbytes(), from.nbytes()));
      }
      count_op(bytes);
    });
  }

  OperatorHandle op_, body_;
  std::string name_;
  bool is_empty_, launches_;
  std::optional<int> generator_;
};
}  // namespace simcuda
