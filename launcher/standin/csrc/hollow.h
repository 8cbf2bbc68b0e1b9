// Large tensors without values. An op on one only makes its results, whose pages stay untouched.
//
// Small tensors are computed, so token ids, masks and lengths are real. A small one that comes from
// a large one holds finite filler.
#pragma once

#include <ATen/Dispatch.h>
#include <ATen/ExpandUtils.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <bit>
#include <set>

#include "aliases.h"
#include "ordering.h"

namespace standin {

// In elements. The host has more that is data.
constexpr int64_t LARGE_FLOATS = 1 << 16, LARGE_HOST_FLOATS = 1 << 18, LARGE_INTEGERS = 1 << 22;

// A small view of a large storage has no values either.
inline bool is_large(const at::Tensor& tensor, bool on_host) {
  if (!tensor.has_storage()) return false;
  int64_t stored = tensor.storage().nbytes() / tensor.itemsize();
  if (tensor.is_floating_point()) return stored > (on_host ? LARGE_HOST_FLOATS : LARGE_FLOATS);
  return !on_host && (tensor.itemsize() == 1 ? stored : tensor.numel()) > LARGE_INTEGERS;
}

inline bool is_large(const at::Tensor& tensor) { return is_large(tensor, tensor.is_cpu()); }

struct Tally {
  double flops = 0, fp32_flops = 0, sent = 0, copied = 0;
  // The ops whose results were guessed, or sized by another library's word.
  std::set<std::string> assumed;
};

inline Tally& tally = *new Tally;
// A new tensor of this part, whose rows have the vocabulary's length, counts as the other part.
inline int64_t vocabulary = -1;
inline int activations_part = -1, logits_part = -1;

// The filler differs from element to element, so that a router spreads its tokens.
inline void fill_small(const at::Tensor& tensor) {
  if (!tensor.numel() || is_large(tensor) || !tensor.is_non_overlapping_and_dense()) return;
  auto* bytes = static_cast<char*>(tensor.data_ptr());
  if (!tensor.is_floating_point() || tensor.itemsize() == 1) {
    std::memset(bytes, 0, tensor.nbytes());
    return;
  }
  AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, tensor.scalar_type(), "fill_small", [&] {
    static const auto filler = [] {
      std::vector<scalar_t> values(LARGE_HOST_FLOATS);
      uint32_t state = 1;
      for (auto& value : values) value = 0.001 + 0.03 * (state = state * 1664525 + 1013904223) / 0x1p32;
      return values;
    }();
    std::memcpy(bytes, filler.data(), tensor.nbytes());
  });
}

inline at::Tensor as_new(at::Tensor tensor) {
  if (!is_hollow) return tensor;
  fill_small(tensor);
  Block* block = tensor.is_cuda() ? block_of(tensor.storage().data_ptr()) : nullptr;
  if (block && block->entry.part == activations_part && tensor.dim() > 1 && tensor.size(-1) == vocabulary) {
    Lock lock(timeline.mutex);
    ledger.move(block->entry, block->size, logits_part);
  }
  return tensor;
}

class Skipped {
 public:
  Skipped(const c10::OperatorHandle& op, torch::jit::Stack* stack, c10::Device device)
      : op_(op), name_(op.schema().name()), stack_(stack), device_(device),
        first_(stack->size() - op.schema().arguments().size()) {}

  // False if the op is small enough to be computed. One with no kernel for the CPU never is.
  bool run(bool has_kernel) {
    double product = 1;
    bool any_large = !has_kernel;
    for (size_t n = first_; n < stack_->size(); n++) {
      mapped((*stack_)[n], [&](const at::Tensor& tensor) {
        any_large |= is_large(tensor), product *= std::max<int64_t>(tensor.numel(), 1);
        is_unsized_ |= !tensor.numel() && is_written(n - first_);
        return tensor;
      });
    }
    bool only_writes = !is_unsized_ && std::ranges::all_of(op_.schema().returns(), [](auto& r) { return r.alias_info(); });
    if (name_ == "aten::_local_scalar_dense") return false;
    if (!any_large && (only_writes || (product <= LARGE_FLOATS && !is_unsized_))) return false;
    if (name_ == "aten::equal") return any_large && finish({true});

    Results selected = name_ == "aten::masked_select" && any_large ? selection() : Results();
    const Results* shapes = !selected.empty() ? &selected : only_writes ? nullptr : results_on_meta(any_large);
    if (!any_large && !(shapes && has_large(*shapes))) return false;
    if (device_.is_cuda()) check_operands();
    Results results;
    for (size_t n = 0; n < op_.schema().returns().size(); n++) results.push_back(result(n, shapes));
    if (name_ == "aten::topk") spread(results[1].toTensor());
    if (device_.is_cuda()) on_the_device(results);
    return finish(std::move(results));
  }

  // For an op that has been computed, or not.
  static void count_flops(const std::string& name, c10::ArrayRef<c10::IValue> arguments) {
    static const std::map<std::string, int> LEFT = {{"aten::mm", 0}, {"aten::bmm", 0}, {"aten::addmm", 1},
        {"aten::baddbmm", 1}, {"aten::_scaled_mm", 0}, {"aten::_grouped_mm", 0}};
    if (auto found = LEFT.find(name); found != LEFT.end()) {
      auto &left = arguments[found->second].toTensor(), &right = arguments[found->second + 1].toTensor();
      add_flops(2.0 * left.numel() * right.size(-1), left);
    } else if (name == "bitsandbytes::gemm_4bit" || name == "bitsandbytes::gemv_4bit") {
      auto& left = arguments[0].toTensor();
      add_flops(2.0 * left.numel() * arguments[2].toListRef()[0].toInt(), left);
    } else if (name == "bitsandbytes::int8_scaled_mm" || name == "bitsandbytes::int8_linear_matmul") {
      auto& left = arguments[0].toTensor();
      add_flops(2.0 * left.numel() * arguments[1].toTensor().size(0), left);
    }
  }

 private:
  using Results = std::vector<c10::IValue>;

  static void add_flops(double flops, const at::Tensor& operand) {
    tally.flops += flops, tally.fp32_flops += operand.itemsize() < 4 ? 0 : flops;
  }

  bool is_written(size_t n) const {
    auto* alias = op_.schema().arguments()[n].alias_info();
    return alias && alias->isWrite();
  }

  c10::IValue argument(const char* name) const {
    auto place = op_.schema().argumentIndexWithName(name);
    return place ? (*stack_)[first_ + *place] : c10::IValue();
  }

  bool has_large(const Results& results) const {
    bool found = false;
    for (auto& value : results) {
      mapped(value, [&](const at::Tensor& tensor) { return found |= is_large(tensor, device_.is_cpu()), tensor; });
    }
    return found;
  }

  // Null if the sizes depend on values. Many meta kernels are in Python, so their answers are kept.
  const Results* results_on_meta(bool is_needed) {
    static auto& known = *new std::map<std::vector<int64_t>, std::optional<Results>>;
    static std::mutex mutex;
    torch::jit::Stack arguments(stack_->begin() + first_, stack_->end());
    if (name_ == "aten::index") arguments[1] = without_masks(arguments[1]);
    std::vector<int64_t> key{reinterpret_cast<int64_t>(&op_.schema())};
    for (auto& value : arguments) describe_to(key, value);
    if (Lock lock(mutex); known.contains(key) && (known[key] || !is_needed)) return known[key] ? &*known[key] : nullptr;

    // Its meta kernel takes bf16 alone, and the real one any dtype.
    bool is_grouped = name_ == "aten::_grouped_mm";
    for (auto& value : arguments) {
      if (value.isDevice()) value = c10::Device(c10::kMeta);
      if (value.isGenerator()) value = c10::IValue();
      value = mapped(value, [&](const at::Tensor& tensor) -> at::Tensor {
        if (tensor.is_cpu() && !tensor.dim() && tensor.unsafeGetTensorImpl()->is_wrapped_number()) return tensor;
        bool as_bf16 = is_grouped && tensor.is_floating_point();
        return at::detail::empty_strided_meta(tensor.sizes(), tensor.strides(), as_bf16 ? at::kBFloat16 : tensor.scalar_type());
      });
    }
    std::optional<Results> results;
    bool can_be_sized = op_.hasComputedKernelForDispatchKey(c10::DispatchKey::Meta) &&
                        (name_ == "aten::index" || !op_.hasTag(at::Tag::dynamic_output_shape));
    TORCH_CHECK_NOT_IMPLEMENTED(can_be_sized || !is_needed, "An estimate cannot size ", name_, ": its results ",
                                "depend on values that it does not compute, or the op has no meta kernel.");
    try {
      at::AutoDispatchBelowADInplaceOrView below;
      if (can_be_sized) op_.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::Meta), &arguments), results = arguments;
    } catch (const std::exception&) {
      if (is_needed) throw;
    }
    if (is_grouped && results) (*results)[0] = (*results)[0].toTensor().to(argument("self").toTensor().scalar_type());
    Lock lock(mutex);
    auto& kept = known.try_emplace(key, std::move(results)).first->second;
    return kept ? &*kept : nullptr;
  }

  static void describe_to(std::vector<int64_t>& key, const c10::IValue& value) {
    if (value.isTensor() && value.toTensor().defined()) {
      auto& tensor = value.toTensor();
      key.insert(key.end(), {-1 - tensor.dim(), int64_t(tensor.scalar_type()), tensor.unsafeGetTensorImpl()->is_wrapped_number()});
      key.insert(key.end(), tensor.sizes().begin(), tensor.sizes().end());
      key.insert(key.end(), tensor.strides().begin(), tensor.strides().end());
    } else if (value.isList()) {
      key.push_back(value.toListRef().size());
      for (auto& item : value.toListRef()) describe_to(key, item);
    } else if (value.isDouble()) {
      key.push_back(std::bit_cast<int64_t>(value.toDouble()));
    } else if (value.isString()) {
      key.push_back(std::hash<std::string>()(value.toStringRef()));
    } else {
      key.push_back(value.isInt() ? value.toInt() : value.isBool() ? value.toBool() : INT64_MIN);
    }
  }

  int64_t count_selected(const at::Tensor& mask) {
    if (mask.is_cuda()) host_waits(end_of(current_stream(device_.index())));
    if (is_large(mask)) return tally.assumed.insert(name_), mask.numel();
    return on_host(mask).count_nonzero().item<int64_t>();
  }

  Results selection() {
    at::Tensor self = argument("self").toTensor(), mask = argument("mask").toTensor();
    int64_t all = c10::multiply_integers(at::infer_size(self.sizes(), mask.sizes()));
    int64_t count = count_selected(mask) * (all / std::max<int64_t>(mask.numel(), 1));
    return {at::Tensor(at::detail::empty_meta({count}, self.scalar_type()))};
  }

  // A mask becomes as many indices as it selects. One without values is taken to select all.
  c10::IValue without_masks(const c10::IValue& indices) {
    c10::impl::GenericList list(indices.toList().elementType());
    for (auto& item : indices.toListRef()) {
      if (!item.isTensor() || !item.toTensor().defined() || item.toTensor().scalar_type() != at::kBool) {
        list.push_back(item);
        continue;
      }
      auto& mask = item.toTensor();
      int64_t count = count_selected(mask);
      for (int n = 0; n < mask.dim(); n++) list.push_back(at::Tensor(at::detail::empty_meta({count}, at::kLong)));
    }
    return list;
  }

  c10::IValue result(size_t n, const Results* shapes) {
    auto& schema = op_.schema();
    for (size_t place = 0; schema.returns()[n].alias_info() && place < schema.arguments().size(); place++) {
      auto* alias = schema.arguments()[place].alias_info();
      if (!alias || alias->beforeSets() != schema.returns()[n].alias_info()->beforeSets()) continue;
      auto& given = (*stack_)[first_ + place];
      if (shapes && given.isTensor() && !given.toTensor().numel()) given.toTensor().resize_((*shapes)[n].toTensor().sizes());
      if (given.isTensor() && schema.arguments()[place].is_out()) fill_small(given.toTensor());
      return given;
    }
    return mapped((*shapes)[n], [&](const at::Tensor& shape) {
      c10::Allocator* from = device_.is_cuda() ? static_cast<c10::Allocator*>(&allocator) : &host_allocator;
      c10::DispatchKeySet keys(device_.is_cuda() ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU);
      return as_new(at::detail::empty_strided_generic(shape.sizes(), shape.strides(), from, keys, shape.scalar_type()));
    });
  }

  // On a GPU these are a device-side assert, which names no line.
  void check_operands() {
    for (size_t n = first_; n < stack_->size(); n++) {
      if (op_.schema().arguments()[n - first_].name() == "indices" || !name_.starts_with("aten::")) continue;
      mapped((*stack_)[n], [&](const at::Tensor& tensor) {
        TORCH_CHECK(tensor.device() == device_ || !tensor.dim(), "Expected all tensors to be on the same ",
                    "device, but found ", device_, " and ", tensor.device(), " (in ", name_, ")");
        return tensor;
      });
    }
    bool is_loss = name_ == "aten::nll_loss_forward";
    if (!is_loss && name_ != "aten::index_select" && name_ != "aten::gather") return;
    at::Tensor indices = argument(is_loss ? "target" : "index").toTensor();
    if (is_large(indices) || !indices.numel()) return;
    int64_t count = argument("self").toTensor().size(is_loss ? -1 : argument("dim").toInt());
    at::Tensor values = on_host(indices).to(at::kLong).contiguous();
    for (int64_t index : c10::ArrayRef<int64_t>(values.const_data_ptr<int64_t>(), values.numel())) {
      TORCH_CHECK_INDEX((index >= 0 && index < count) || (is_loss && index == argument("ignore_index").toInt()),
                        is_loss ? "The label " : "The token or index ", index, " is outside 0 to ", count - 1);
    }
  }

  // As a router would, that gives each expert the same number of tokens.
  void spread(const at::Tensor& indices) {
    int64_t choices = argument("self").toTensor().size(argument("dim").toInt());
    if (is_large(indices) || !indices.is_contiguous()) return;
    for (int64_t n = 0; n < indices.numel(); n++) indices.data_ptr<int64_t>()[n] = n % choices;
  }

  void on_the_device(const Results& results) {
    for (int n = 0; n < 2; n++) launch(current_stream(device_.index()), name_, {}, current_stack());
    bool is_backward = name_.find("backward") != std::string::npos;
    if (!name_.starts_with("aten::")) {
      tally.assumed.insert(name_);
    } else if (name_.starts_with("aten::convolution")) {
      at::Tensor weight = argument("weight").toTensor();
      at::Tensor output = is_backward ? argument("grad_output").toTensor() : results[0].toTensor();
      add_flops((is_backward ? 4.0 : 2.0) * output.numel() * (weight.numel() / weight.size(0)), weight);
    } else if (argument("query").isTensor() && argument("is_causal").isBool()) {
      at::Tensor query = argument("query").toTensor();
      int64_t keys = argument("max_k").isInt() ? argument("max_k").toInt() : argument("key").toTensor().size(2);
      add_flops((is_backward ? 10.0 : 4.0) * query.numel() * keys / (1 + argument("is_causal").toBool()), query);
      // The kernel adds up the queries' gradient in fp32.
      if (is_backward) allocator.allocate(4 * query.numel());
    }
  }

  bool finish(Results results) {
    stack_->resize(first_);
    stack_->insert(stack_->end(), results.begin(), results.end());
    return true;
  }

  const c10::OperatorHandle& op_;
  const std::string& name_;
  torch::jit::Stack* stack_;
  c10::Device device_;
  size_t first_;
  // Whether an `out=` has yet to get its size.
  bool is_unsized_ = false;
};

// With no values at one end, nothing is copied.
inline bool skip_copy(const at::Tensor& to, const at::Tensor& from) {
  if (!is_large(to) && !is_large(from)) return false;
  // Ids that are copied whole may be cut into batches later.
  if (to.scalar_type() == at::kLong && from.scalar_type() == at::kLong && from.is_cpu()) return false;
  fill_small(to);
  return true;
}

class HostKernel : public c10::OperatorKernel {
 public:
  explicit HostKernel(const c10::OperatorHandle& op)
      : upstream_(op.getComputedKernelForDispatchKey(c10::DispatchKey::CPU)), is_copy_(op.schema().name() == "aten::copy_") {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
    if (is_copy_) {
      auto arguments = torch::jit::last(*stack, 3);
      if (skip_copy(arguments[0].toTensor(), arguments[1].toTensor())) return torch::jit::drop(*stack, 2);
    } else if (!is_computing && Skipped(op, stack, c10::kCPU).run(true)) {
      return;
    }
    upstream_.callBoxed(op, keys, stack);
  }

  // For the device, which has decided already.
  static inline thread_local bool is_computing = false;

 private:
  c10::SafeKernelFunction upstream_;
  bool is_copy_;
};

}  // namespace standin
