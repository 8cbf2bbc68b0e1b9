// The collectives of a hollow job. The other ranks have what this one has, and add nothing to a sum.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "collectives.h"

namespace standin {

// From torch 2.14 a group asks its backend for its size, and gloo has no way to set that.
struct Sized : c10d::Backend {
  static void claim(c10d::Backend& backend, int size) { const_cast<int&>(backend.*&Sized::size_) = size; }
};

struct Done : c10d::Work {
  bool wait(std::chrono::milliseconds = kNoTimeout) override { return true; }
  bool isCompleted() override { return true; }
};

inline std::vector<at::Tensor> tensors_in(const c10::IValue& value) {
  std::vector<at::Tensor> found;
  mapped(value, [&](const at::Tensor& tensor) { return found.push_back(tensor), tensor; });
  return found;
}

inline void repeat_into(const at::Tensor& to, const at::Tensor& from) {
  if (is_large(to) || is_large(from) || !from.numel() || !from.is_contiguous()) return fill_small(to);
  for (size_t done = 0; done < to.nbytes(); done += from.nbytes()) {
    std::memmove(static_cast<char*>(to.data_ptr()) + done, from.const_data_ptr(), std::min(from.nbytes(), to.nbytes() - done));
  }
}

inline void echo(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  auto& schema = op.schema();
  auto arguments = torch::jit::pop(*stack, schema.arguments().size());
  auto outputs = tensors_in(arguments[0]), inputs = tensors_in(arguments[1]);
  double bytes[2] = {};
  std::vector<Operand> operands;
  for (size_t n = 0; n < outputs.size(); n++) {
    if (!inputs.empty()) repeat_into(outputs[n], inputs[n % inputs.size()]);
    bytes[0] += outputs[n].nbytes(), operands.push_back({outputs[n], true});
  }
  for (auto& input : inputs) bytes[1] += input.nbytes(), operands.push_back({input, false});
  tally.sent += std::max(bytes[0], bytes[1]) * (schema.name().starts_with("c10d::allreduce") ? 2 : 1);
  if (schema.returns().empty()) return;

  c10::intrusive_ptr<c10d::Work> work = c10::make_intrusive<Done>();
  if (!operands.empty() && operands[0].tensor.is_cuda()) {
    c10::Stream stream = stream_for(schema, arguments, operands[0].tensor.device());
    launch(stream, schema.name(), {}, current_stack());
    work = c10::make_intrusive<Work>(stream, std::move(operands), schema.name() == "c10d::barrier");
  }
  if (schema.returns().size() > 1) stack->push_back(arguments[0]);
  stack->push_back(work);
}

inline void register_echoes() {
  auto& dispatcher = c10::Dispatcher::singleton();
  for (Key key : {Key::CUDA, Key::CPU}) {
    auto& library = *new torch::Library(torch::Library::IMPL, "c10d", key, __FILE__, __LINE__);
    for (auto& name : dispatcher.getAllOpNames()) {
      auto op = dispatcher.findSchema(name);
      if (op && name.name.starts_with("c10d::") && op->schema().arguments().size() > 1) {
        library.impl(c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<&echo>());
      }
    }
  }
}

}  // namespace standin
