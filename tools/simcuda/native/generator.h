// Random numbers. The rules are those of aten/src/ATen/cuda/CUDAGeneratorImpl.cpp.
//
// The state is CUDA's: a seed and an offset, which each draw advances. The numbers are not. An op
// gets them from a CPU generator that is seeded from that state.
#pragma once
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>

#include "streams.h"

namespace simcuda {

inline void require_no_capture(const char* attempt) {
  TORCH_CHECK(!capture_of(), attempt, " during CUDA graph capture.");
}

struct Generator final : GeneratorImpl {
  std::shared_ptr<Philox> state;

  explicit Generator(std::shared_ptr<Philox> state)
      : GeneratorImpl(kDevice, DispatchKeySet(DispatchKey::CUDA)), state(std::move(state)) {}

  static Generator& of(const GeneratorImpl* generator) {
    TORCH_CHECK(generator->device().is_cuda(), "Expected a 'cuda' device type for generator but ",
                "found '", generator->device().type(), "'");
    return *static_cast<Generator*>(const_cast<GeneratorImpl*>(generator));
  }
  // During a capture the offset counts from the graph's start, and the real one stands still.
  uint64_t& offset() const {
    Graph* graph = capture_of();
    if (!graph) return state->offset;
    TORCH_CHECK(graph->generators.contains(state),
                "Attempt to increase offset for a CUDA generator not in capture mode.");
    return graph->generators[state].in_graph;
  }
  // Reserves the numbers for one op, and gives the offset at which they start.
  uint64_t advance() {
    Lock lock;
    return std::exchange(offset(), offset() + 4);
  }

  uint64_t current_seed() const override { return state->seed; }
  void set_current_seed(uint64_t seed) override {
    if (!capture_of()) *state = {seed, 0};
    TORCH_CHECK(state->seed == seed, "CUDAGeneratorImpl::set_current_seed can be called during ",
                "stream capture only if new seed is the same as the original seed.");
  }
  uint64_t seed() override {
    require_no_capture("Cannot call CUDAGeneratorImpl::seed");
    set_current_seed(c10::detail::getNonDeterministicRandom(true));
    return state->seed;
  }
  uint64_t get_offset() const override {
    require_no_capture("Cannot call CUDAGeneratorImpl::get_offset");
    return state->offset;
  }
  void set_offset(uint64_t value) override {
    require_no_capture("Cannot call CUDAGeneratorImpl::set_offset");
    TORCH_CHECK(value % 4 == 0, "offset must be a multiple of 4");
    state->offset = value;
  }
  intrusive_ptr<TensorImpl> get_state() const override {
    Philox now{state->seed, offset()};
    auto bytes = at::detail::empty_cpu({sizeof now}, kByte);
    memcpy(bytes.mutable_data_ptr(), &now, sizeof now);
    return bytes.getIntrusivePtr();
  }
  void set_state(const TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    Philox next;
    TORCH_CHECK(bytes.numel() == sizeof next || bytes.numel() == sizeof next.seed,
                "RNG state is wrong size");
    memcpy(&next, bytes.data(), bytes.numel());
    TORCH_CHECK(next.offset % 4 == 0, "offset must be a multiple of 4");
    set_current_seed(next.seed);
    offset() = next.offset;
  }
  intrusive_ptr<GeneratorImpl> graphsafe_get_state() const override {
    return make_intrusive<Generator>(state);
  }
  void graphsafe_set_state(const intrusive_ptr<GeneratorImpl>& other) override {
    state = of(other.get()).state;
  }
  GeneratorImpl* clone_impl() const override {
    require_no_capture("Cannot call CUDAGeneratorImpl::clone_impl");
    return new Generator(std::make_shared<Philox>(*state));
  }
};

inline auto& default_generator = immortal<at::Generator>();

inline at::Generator numbers_at(uint64_t seed, uint64_t offset) {
  // The CPU's generator reads only 32 bits of its seed, so they must depend on all 128.
  uint64_t words[] = {seed, offset};
  std::string_view bytes(reinterpret_cast<char*>(words), sizeof words);
  return at::detail::createCPUGenerator(std::hash<std::string_view>()(bytes));
}
}  // namespace simcuda
